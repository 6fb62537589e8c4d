# mypy: warn-unused-ignores
"""A user's program, which test_types.py both runs and checks with mypy.

`assert_type` states what mypy must infer. Each `type: ignore` marks a mistake that mypy must
find, since an unused one is an error.
"""

from typing import Any, assert_type

import torch
from torch import Tensor

import treetensor as tt
from treetensor import func

Params = dict[str, Tensor]


class Batch(tt.TensorWrapper):
    x: Tensor


def loss(params: Params, x: Tensor, *, scale: float = 1.0) -> Tensor:
    return scale * (params["w"] * x).sum()


def step(params: Params, x: Tensor) -> tuple[Params, Tensor]:
    return {"w": params["w"] + x}, x


def double(x: Tensor) -> Tensor:
    return 2 * x


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def by_depth(path: tuple[object, ...], x: Tensor) -> Tensor:
    return len(path) * x


x = torch.ones(2)
mask = torch.tensor([True, False])
params: Params = {"w": torch.ones(2)}
struct = tt.TensorStruct({"w": torch.ones(2)})
batch = Batch(x=torch.ones(2, 3))


def a_tree_keeps_its_type() -> None:
    assert_type(tt.tree_to(params, torch.float64), Params)
    assert_type(tt.tree_detach(batch), Batch)
    assert_type(tt.tree_zeros_like(struct), tt.TensorStruct)
    assert_type(tt.apply_updates(params, func.grad(loss)(params, x), -0.1), Params)
    assert_type(tt.tree_at(params, "w", x), Params)
    assert_type(tt.stack([params, params]), Params)
    assert_type(tt.cat(part for part in (batch, batch)), Batch)
    assert_type(tt.unstack(struct), list[tt.TensorStruct])
    assert_type(tt.tree_index(params, 0), Params)
    assert_type(tt.tree_where(mask, batch, batch), Batch)
    assert_type(func.scan(step, params, x)[0], Params)
    assert_type(tt.tree_map(double, params), Params)
    assert_type(tt.tree_map(add, struct, struct), tt.TensorStruct)
    assert_type(tt.tree_map(torch.sin, batch), Batch)
    assert_type(tt.tree_map_with_path(by_depth, [params]), list[Params])


def tree_map_may_change_the_type() -> None:
    assert_type(tt.tree_map(len, params), Any)
    assert_type(tt.tree_map(torch.as_tensor, {"n": 1}), Any)
    assert_type(tt.tree_map_with_path(lambda path, a: path, params), Any)


def containers_keep_their_class() -> None:
    assert_type(struct[:1], tt.TensorStruct)
    assert_type(struct + struct, tt.TensorStruct)
    assert_type(2 * struct, tt.TensorStruct)
    assert_type(-struct, tt.TensorStruct)
    assert_type(batch[:1], Batch)
    assert_type(batch.to(torch.float64), Batch)
    assert_type(batch.detach(), Batch)


def plates_go_on_and_come_off() -> None:
    plated = assert_type(tt.tag(x, "data"), tt.Plated)
    assert_type(tt.untag(plated), Tensor)
    assert_type(tt.untag(tt.tag(struct, "data")), tt.TensorStruct)
    assert_type(tt.vmap(double)(plated), tt.Plated)


def transforms_keep_their_parameters() -> None:
    func.grad(loss)(params, x, scale=2.0)
    assert_type(func.grad_and_value(loss)(params, x)[1], Tensor)
    assert_type(func.vmap(loss)(params, x), Tensor)
    func.jacrev(loss)(params, x)
    func.jacfwd(loss)(params, x)
    func.hessian(loss)(params, x)


def mistakes() -> None:
    """Never called."""
    func.grad(loss)(params)  # type: ignore[call-arg]
    func.grad(loss)(params, x, scael=2.0)  # type: ignore[call-arg]
    func.grad(loss)(params, "x")  # type: ignore[arg-type]
    func.grad_and_value(loss)(params)  # type: ignore[call-arg]
    func.jacrev(loss)(params)  # type: ignore[call-arg]
    func.jacfwd(loss)(params)  # type: ignore[call-arg]
    func.hessian(loss)(params)  # type: ignore[call-arg]
    func.vmap(loss)(params)  # type: ignore[call-arg]
    func.vmap(func.grad(loss))(params)  # type: ignore[call-arg]
    func.scan(double, x, x)  # type: ignore[arg-type]
    print(tt.tree_detach(params).shape)  # type: ignore[attr-defined]
    print(tt.tree_map(double, params).shape)  # type: ignore[attr-defined]
    Batch(y=x)  # type: ignore[call-arg]


if __name__ == "__main__":
    a_tree_keeps_its_type()
    tree_map_may_change_the_type()
    containers_keep_their_class()
    plates_go_on_and_come_off()
    transforms_keep_their_parameters()
