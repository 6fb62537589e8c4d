"""Methods, operators and torch functions on structs, against the same call on each tensor."""

import operator

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import treetensor as tt
from treetensor import TensorStruct


def make():
    return TensorStruct({"a": torch.rand(4, 3) + 1, "in": {"b": torch.rand(4, 3, 3) + 1}})


def reorder(s):
    return TensorStruct(dict(reversed(s.data().items())))


def assert_leafwise(found, fn, *structs):
    assert found.keys() == structs[0].keys()
    for key, value in found.items():
        assert_close(value, fn(*[s[key] for s in structs]))


CALLS = {
    "add": lambda s, t: s + t,
    "reflected": lambda s, t: 2 / s - 3**t,
    "tensor_first": lambda s, t: torch.ones(3) - s,
    "numpy_first": lambda s, t: np.float32(2) * s,
    "matmul": lambda s, t: s @ torch.ones(3, 2),
    "torch_matmul": lambda s, t: torch.matmul(s, torch.eye(3).roll(1, 0)),
    "tensor_second": lambda s, t: (s - torch.ones(3)) / torch.full((), 2) ** t < torch.ones(()),
    "compare": lambda s, t: (s > t) | (s == t),
    "invert": lambda s, t: ~(s != t),
    "unary": lambda s, t: abs(-s),
    "method": lambda s, t: s.unsqueeze(dim=1).sum(0),
    "method_of_two": lambda s, t: s.lerp(t, weight=s),
    "cast": lambda s, t: s.to(torch.float64),
    "function": lambda s, t: torch.where(s > t, s, other=t),
    "list": lambda s, t: torch.hstack([s, t]),
    "functional": lambda s, t: torch.nn.functional.softmax(s, dim=1),
    "index": lambda s, t: s[1:, 0] + t[torch.tensor([-1, 0, 1]), 0],
    "stack": lambda s, t: torch.stack([s, t], 1),
    "several": lambda s, t: s.max(0).values + t.split(1)[2],
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("arrange", [lambda t: t, reorder], ids=["same", "reordered"])
def test_calls_apply_leaf_by_leaf(name, arrange):
    s, t = make(), arrange(make())
    assert_leafwise(CALLS[name](s, t), CALLS[name], s, t)


def test_calls_compile(compiled):
    calls = [fn for name, fn in CALLS.items() if name not in ("numpy_first", "invert")]
    fast = compiled(lambda s, t: [fn(s, t) for fn in calls])
    for _ in range(2):
        s, t = make(), reorder(make())
        for found, fn in zip(fast(s, t), calls):
            assert_leafwise(found, fn, s, t)
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize("other", [3, 2.5, "struct"])
def test_fused_operators_promote_and_broadcast_as_torch_does(op, other):
    s = TensorStruct(
        {"int": torch.tensor([4, 5]), "half": torch.ones(2, 1).half(), "z": torch.tensor(1j)}
    )
    if other == "struct":
        t = TensorStruct({"int": torch.ones(2), "half": torch.ones(3), "z": torch.tensor([2])})
        assert_leafwise(op(s, t), op, s, t)
    else:
        assert_leafwise(op(s, other), lambda x: op(x, other), s)


def test_operators_keep_derivatives_apart():
    s = TensorStruct({"w": torch.ones(2, requires_grad=True), "x": torch.ones(2)})
    assert [x.requires_grad for x in (s + s).values()] == [True, False]
    with forward_ad.dual_level():
        dual = TensorStruct({"a": forward_ad.make_dual(torch.ones(2), torch.ones(2))})
        assert forward_ad.unpack_dual((dual * 3)["a"]).tangent.tolist() == [3, 3]


def test_operators_run_under_transforms():
    s = make()
    assert_leafwise(torch.vmap(lambda row: row * row + 1)(s), lambda x: x * x + 1, s)
    assert_leafwise(torch.func.grad(lambda t: tt.tree_sum(t * t))(s), lambda x: 2 * x, s)


def test_in_place_calls_return_the_struct():
    s = alias = make()
    before = s.clone()
    s += 1
    s["in"] *= 2
    assert s.sub_(before) is s is alias
    assert_close(s.data(), {"a": torch.ones(4, 3), "in": {"b": before["in", "b"] + 2}})
    with pytest.raises(TypeError, match="Pick a key"):
        torch.zeros(4, 3).add_(s)


def test_python_results():
    s = make()
    assert s.size() == {"a": (4, 3), "in": {"b": (4, 3, 3)}}
    assert s.numpy()["in"]["b"].shape == (4, 3, 3)
    assert torch.equal(s, s.clone()) is True
    assert torch.allclose(s, s.at["in", "b"].add(1)) is False
    assert operator.eq(s, None) is False


def test_errors_name_the_key():
    s = make()
    with pytest.raises(tt.StructureError, match=r"\('in',\).*lacks \['b'\].*extra \['c'\]"):
        s + TensorStruct({"a": s["a"], "in": {"c": s["a"]}})
    with pytest.raises(tt.StructureError, match=r"\('in',\).*one value"):
        s + TensorStruct({"a": s["a"], "in": s["a"]})
    with pytest.raises(RuntimeError, match=r"\('in', 'b'\)"):
        s + s.at["in", "b"].set(torch.ones(5))
    with pytest.raises(tt.StructureError, match="pieces"):
        s.flatten().unbind()


def test_a_bare_struct_broadcasts_to_all_keys():
    s = make()
    assert_leafwise(TensorStruct(torch.ones(3)) + s, lambda x: x + 1, s)


def test_export():
    class Step(torch.nn.Module):
        def forward(self, s):
            return TensorStruct({"out": s["in"] * 2, "a": s["a"].sum(1)})

    s = make()
    program = torch.export.export(Step(), (make(),))
    assert_close(program.module()(s).data(), Step()(s).data())


@pytest.mark.cuda
def test_devices():
    s = make()
    assert all(x.is_pinned() for x in s.pin_memory().values())
    moved = s.to("cuda")
    for index in (torch.tensor([-1, 0]), torch.tensor([-1, 0], device="cuda")):
        assert_close(moved[index].cpu().data(), s[[3, 0]].data())
    moved[0], moved[[1, 2]] = s[3], s[:2]
    assert_close(moved.cpu().data(), s[[3, 0, 1, 3]].data())
