import dataclasses
import types

import numpy as np
import pytest
import torch

import treetensor as tt
from tests.corpus import CORPUS


def vector(tree):
    parts = [x.to(torch.complex128).numpy().ravel() for x in tt.tree_leaves(tree)]
    return np.concatenate([np.zeros(0), *parts])


@pytest.mark.parametrize("name", [name for name in CORPUS if "mixed" not in name])
def test_reductions_match_numpy(name):
    a = CORPUS[name]()
    b = tt.tree_map(lambda x: x * 2 + 1, a)
    assert complex(tt.tree_sum(a, ())) == pytest.approx(vector(a).sum(), rel=1e-4)
    assert complex(tt.tree_dot(a, b, ())) == pytest.approx(np.vdot(vector(a), vector(b)), rel=1e-4)
    assert float(tt.tree_norm(a, ())) == pytest.approx(np.linalg.norm(vector(a)), rel=1e-4)


def test_a_floating_dtype_leaves_integers_alone():
    tree = {"ids": torch.tensor([1001]), "on": torch.tensor([True]), "x": torch.ones(1), "n": "a"}
    for cast in (
        tt.tree_to(tree, torch.bfloat16),
        tt.tree_to(tree, "cpu", torch.bfloat16, True),
        tt.tree_to(tree, dtype=torch.bfloat16),
        tt.tree_to(tree, torch.ones(1, dtype=torch.bfloat16)),
    ):
        assert (cast["ids"].dtype, cast["ids"].item()) == (torch.int64, 1001)
        assert (cast["on"].dtype, cast["x"].dtype, cast["n"]) == (torch.bool, torch.bfloat16, "a")


def test_tree_to_keeps_imaginary_parts_and_moves_integers():
    assert tt.tree_to([torch.tensor(1j)], torch.float64)[0].dtype == torch.complex128
    assert tt.tree_to([torch.tensor(1)], "meta", torch.half)[0].is_meta


@pytest.mark.parametrize(
    "fn",
    [
        lambda tree: tt.tree_to(tree, torch.float64),
        tt.tree_detach,
    ],
)
def test_casts_keep_sharing_and_make_none(fn):
    x = torch.randn(2, 2)
    same, view, transposed, row, equal = fn([x, x.view(2, 2), x.T, x[0], x.clone()])
    assert same is view
    assert len({id(same), id(transposed), id(row), id(equal)}) == 4


def test_each_place_gets_its_own_zeros():
    x = torch.ones(2)
    first, second = tt.tree_zeros_like([x, x])
    first += 1
    assert second.tolist() == [0, 0]


def test_a_detached_twin_passes_no_gradient():
    x = torch.ones(2, requires_grad=True)
    for tree in ([x, x.detach()], [x.detach(), x]):
        expected = [leaf.requires_grad for leaf in tree]
        assert [y.requires_grad for y in tt.tree_to(tree, torch.float64)] == expected


def test_apply_updates():
    tree = {"w": torch.ones(2).half(), "frozen": {"a": torch.ones(1)}, "n": 3, "name": "a"}
    new = tt.apply_updates(tree, {"name": None, "n": 2, "frozen": None, "w": torch.ones(2)}, -0.5)
    assert new["w"].tolist() == [0.5, 0.5] and new["w"].dtype == torch.half
    assert new["frozen"]["a"] is tree["frozen"]["a"]
    assert (new["n"], new["name"], tree["w"].tolist()) == (2, "a", [1, 1])


def test_apply_updates_refuses_what_would_be_wrong():
    x = torch.ones(2)
    for other in (2 * x, None):
        with pytest.raises(tt.StructureError, match=r"\('a',\) and path \('b',\)"):
            tt.apply_updates({"a": x, "b": x}, {"a": x, "b": other})
    with pytest.raises(tt.StructureError, match=r"shape \(2, 1\), where \(2,\)"):
        tt.apply_updates([x], [torch.ones(2, 1)])
    with pytest.raises(tt.StructureError, match="int64"):
        tt.apply_updates([torch.tensor([1, 2])], [x])


def test_apply_updates_is_differentiable_in_its_scale():
    def loss(scale):
        return tt.tree_sum(tt.apply_updates([torch.ones(2)], [torch.tensor([2.0, 3.0])], scale))

    assert torch.func.grad(loss)(torch.tensor(1.0)) == 5


def test_tree_sum_counts_numbers_and_arrays():
    tree = [torch.ones(2), 3, 0.5, np.arange(3)[::-1], "text", np.array(["a"]), None]
    assert tt.tree_sum(tree) == 8.5
    assert tt.tree_sum({}) == tt.tree_norm({}) == tt.tree_dot({}, {}) == 0


def test_tree_dot_counts_none_as_zero():
    x = torch.ones(2)
    assert tt.tree_dot({"a": [x], "b": None, "c": x}, {"a": None, "b": [x], "c": x}) == 2
    with pytest.raises(tt.StructureError, match=r"\('a',\) has shape \(2, 1\)"):
        tt.tree_dot({"a": x}, {"a": torch.ones(2, 1)})


def test_tree_norm_survives_half_precision_and_zeros():
    assert tt.tree_norm([torch.full((16,), 2.0**15).half()]) == 2**17
    gradient = torch.func.grad(tt.tree_norm)([torch.zeros(1), torch.tensor([3.0, 4.0])])
    torch.testing.assert_close(gradient, [torch.zeros(1), torch.tensor([0.6, 0.8])])


@pytest.mark.parametrize(
    ("a", "b", "close"),
    [
        (torch.ones(2), torch.ones(2).double() + 1e-7, True),
        (torch.ones(2), torch.ones(2) + 1e-3, False),
        (torch.ones(2), torch.ones(1), False),
        (torch.tensor(10**7), torch.tensor(10**7 + 1), False),
        (torch.tensor(torch.nan), torch.tensor(torch.nan), False),
        (torch.ones(()), 1.0, False),
        (1, 1.0 + 1e-9, True),
        (10**7, 10**7 + 1, False),
        ("a", "b", False),
        (np.ones(2), np.ones(2), True),
        (np.array(["a", "b"]), np.array(["a", "b"]), True),
    ],
)
def test_tree_allclose(a, b, close):
    assert tt.tree_allclose([a], [b]) is tt.tree_allclose([b], [a]) is close


@dataclasses.dataclass
class Unregistered:
    value: object


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("holder", [Unregistered, Slotted, lambda x: types.SimpleNamespace(x=x)])
@pytest.mark.parametrize("fn", [tt.tree_detach, tt.tree_sum, lambda tree: tt.tree_index(tree, 0)])
def test_hidden_tensors_are_not_skipped(holder, fn):
    for content in (torch.ones(2), {"a": [torch.ones(2)]}):
        with pytest.raises(tt.StructureError, match=r"\('key',\) is not a registered node"):
            fn({"key": holder(content)})
    constant = holder("text")
    assert tt.tree_detach([constant])[0] is constant


def test_arithmetic_compiles(compiled):
    def step(tree, updates):
        new = tt.apply_updates(tt.tree_to(tree, torch.float64), tt.tree_detach(updates), -0.1)
        return new, tt.tree_norm(new), tt.tree_dot(new, updates), tt.tree_sum(new)

    tree = {"a": torch.randn(2), "b": [torch.randn(3)], "n": torch.tensor(1)}
    updates = {"b": [torch.randn(3)], "a": torch.randn(2), "n": None}
    torch.testing.assert_close(compiled(step)(tree, updates), step(tree, updates))
