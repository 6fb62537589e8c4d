"""Reductions and casts reach every value, or say that they cannot."""

import dataclasses
import io
import itertools
import logging
import types

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import treetensor as tt
from treetensor import func

NET = torch.nn.Linear(2, 2)
ON_VALUES = [
    tt.tree_sum,
    tt.tree_norm,
    tt.tree_detach,
    tt.tree_zeros_like,
    lambda x: tt.tree_to(x, torch.half),
    lambda x: tt.tree_dot(x, x),
    lambda x: tt.tree_allclose(x, x),
    lambda x: tt.apply_updates(x, None),
]
OTHERS = [tt.flatten_params, tt.Packer, lambda x: tt.tree_index(x, 0), func.grad(tt.tree_sum)]


@pytest.mark.parametrize("call", ON_VALUES + OTHERS)
@pytest.mark.parametrize(
    "make", [NET.parameters, NET.state_dict().values, lambda: {"p": map(abs, NET.parameters())}]
)
def test_iterators_and_views_are_refused(call, make):
    with pytest.raises(tt.StructureError, match=r"list\(\.\.\.\).*from_module"):
        call(make())


@pytest.mark.parametrize("call", ON_VALUES)
def test_modules_are_refused(call):
    with pytest.raises(tt.StructureError, match=r"Linear at path \('net',\).*from_module"):
        call({"net": NET})


@pytest.mark.parametrize("call", [*ON_VALUES, lambda x: tt.tree_index([torch.ones(2), x], 0)])
def test_tensors_are_found_at_any_depth(call):
    held = torch.ones(2)
    for level in range(30):
        held = types.SimpleNamespace(inner=[held] if level % 2 else held)
    with pytest.raises(tt.StructureError, match="SimpleNamespace"):
        call({"held": held})


def test_a_constant_may_refer_to_itself():
    config = types.SimpleNamespace(log=logging.getLogger())
    config.parents = [config] * 10
    assert tt.tree_index([torch.ones(2), config], 0)[1] is config


def test_what_holds_no_tensor_still_passes():
    tree = [torch.ones(1), torch.nn.Tanh(), io.StringIO(), types.SimpleNamespace(n=iter([1]))]
    assert tt.tree_norm(tree) == 1
    holder = types.SimpleNamespace(w=torch.ones(2), steps=itertools.count())
    assert len(tt.flatten_params(holder)[0]) == 2


def test_the_norm_has_second_derivatives_at_a_zero_leaf():
    point = {"b": torch.zeros(1), "w": torch.ones(1)}
    assert_close(func.hessian(lambda p: tt.tree_norm(p) ** 2)(point)["b"]["b"].item(), 2.0)
    assert func.grad(tt.tree_norm)([torch.zeros(2)])[0].tolist() == [0, 0]
    assert tt.tree_norm([torch.tensor(torch.nan)]).isnan()


def test_numbers_count():
    tree = {"a": torch.tensor([3.0]), "b": 4, "name": "x"}
    assert tt.tree_norm(tree) == 5 and tt.tree_dot(tree, tree) == 25
    assert tt.tree_norm([3, 4j]) == 5 and tt.tree_dot([2j], [2j]) == 4
    assert tt.tree_dot([0.5], [torch.tensor(3)]) == tt.tree_dot([torch.tensor(3)], [0.5]) == 1.5


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float16, torch.bfloat16])
def test_the_inner_product_is_wide(dtype):
    x = [torch.full((7,), 255, dtype=dtype)]
    assert tt.tree_dot(x, x).item() == 7 * 255**2


def test_zeros_for_numpy():
    array, text = np.ones(2, np.int16), np.array(["a"])
    a, b, scalar, kept = tt.tree_zeros_like([array, array, np.float32(2), text])
    assert a is not b and a.dtype == np.int16 and not a.any() and array.all()
    assert scalar == 0 and type(scalar) is np.float32 and kept is text


def test_a_dict_updates_a_struct():
    one = torch.ones(1)
    s = tt.TensorStruct({"a": one, "n": {"b": 2 * one}, "m": {"c": 3 * one}})
    new = tt.apply_updates(s, {"m": None, "n": {"b": one}, "a": one}, 2)
    assert type(new) is tt.TensorStruct and [x.item() for x in new.values()] == [3, 4, 3]
    assert tt.apply_updates([s.data()], [s])[0]["n"]["b"] == 4
    with pytest.raises(tt.StructureError, match=r"\('n',\).*lacks \['b'\]"):
        tt.apply_updates(s, {"m": None, "n": {}, "a": one})


def test_a_dataclass_inherits_static():
    @dataclasses.dataclass
    class Base:
        name: object = tt.field(static=True)

    @tt.register_dataclass
    @dataclasses.dataclass
    class Child(Base):
        name: str

    assert tt.tree_leaves(Child("x")) == []


def point_class(build):
    class Point:
        def __init__(self, x):
            self.x = x
            build(self)

    return tt.register_node(Point, lambda p: ([p.x], None), lambda _, xs: Point(*xs))


@pytest.mark.parametrize("grad", [func.grad, torch.func.grad])
@pytest.mark.parametrize(
    "build",
    [
        lambda p: setattr(p, "square", (p.x * p.x).sum()),
        lambda p: setattr(p, "x", p.x / p.x.norm()),
        lambda p: setattr(p, "x", p.x.detach()),
    ],
)
def test_an_unflatten_that_computes_is_refused(build, grad):
    with pytest.raises(tt.StructureError, match=r"Point keeps a tensor.*property"):
        grad(lambda p: p.x.sum())(point_class(build)(torch.ones(2)))


def test_an_unflatten_that_makes_parameters_is_refused():
    point = point_class(lambda p: setattr(p, "x", torch.nn.Parameter(p.x)))(torch.ones(2))
    with pytest.raises(tt.StructureError, match="Point keeps a tensor"):
        func.grad(lambda p: p.x.sum())(point)


@pytest.mark.parametrize("grad", [func.grad, torch.func.grad])
def test_an_unflatten_may_check_its_children_and_make_constants(grad):
    def build(p):
        assert (p.x + 1 > 0).all()
        p.x, p.size, p.twos = torch.as_tensor(p.x), p.x.shape[0], 2 * torch.ones(2)

    gradient = grad(lambda p: (p.x * p.twos).sum())(point_class(build)(torch.ones(2)))
    assert gradient.x.tolist() == [2, 2]
