"""Writes to structs, against NumPy. A refused write must have changed nothing."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.testing import assert_close

import treetensor as tt
from treetensor import TensorStruct


def make(*rows):
    return TensorStruct.randn({"a": 3, "in": {"b": 3, "c": 3}}, rows)


POSITIONS = st.lists(st.integers(0, 3), unique=True, min_size=1)
INDICES = (
    st.integers(-4, 3)
    | st.slices(4).filter(lambda part: (part.step or 1) > 0)
    | POSITIONS
    | POSITIONS.map(lambda rows: torch.tensor(rows) - 4).filter(lambda rows: len(rows) > 1)
    | arrays.arrays(bool, st.sampled_from([(4,), (4, 3)]))
    | st.sampled_from([(..., 1), (slice(1, 3), [2, 0]), (None, 2), ...])
)


@given(INDICES, st.sampled_from([lambda s: s, TensorStruct.data, lambda s: s.double()]))
def test_writes_match_numpy(index, form):
    s = make(4)
    rows, before = make(4)[index], s.clone()
    pure, added = s.at[index].set(form(rows)), s.at[index].add(form(rows))
    assert torch.equal(s, before)
    s[index] = form(rows)
    for key, tensor in before.items():
        expected, total = tensor.numpy().copy(), tensor.numpy().copy()
        expected[index] = rows[key].numpy()
        total[index] += rows[key].numpy()
        assert_close([x[key].numpy() for x in (s, pure, added)], [expected, expected, total])


def test_a_list_of_rows():
    s = TensorStruct.zeros({"x": ()}, (3,))
    s[[0, 2]] = {"x": torch.tensor([1.0, 2.0])}
    assert s["x"].tolist() == [1, 0, 2]


def test_rows_pair_by_key_and_broadcast():
    s = make(4)
    s[1:3] = {"in": {"c": np.arange(3), "b": 2}, "a": torch.ones(1, 1, 3)}
    assert s[2].tolist() == {"a": [1, 1, 1], "in": {"b": [2, 2, 2], "c": [0, 1, 2]}}
    s["in"][2:4] = {"b": 5.0, "c": 6.0}
    assert s[3]["in"].tolist() == {"b": [5, 5, 5], "c": [6, 6, 6]}


def test_add_counts_a_repeated_row_each_time():
    s = TensorStruct.zeros({"x": ()}, (3,))
    assert s.at[[0, 0, 2]].add(1)["x"].tolist() == [2, 0, 1]


LAST = {
    "shape": torch.ones(5),
    "dtype": torch.tensor(1j),
    "type": "text",
    "hole": None,
    "overflow": 1e300,
    "dict": {"d": torch.ones(3)},
}


@pytest.mark.parametrize("index", [1, slice(1, 3), [0, 2], torch.tensor([True, False] * 2)])
@pytest.mark.parametrize("fault", [*LAST, "missing", "extra"])
def test_bad_rows_change_nothing(index, fault):
    s = make(4)
    rows, before = make(4)[index].data(), s.clone()
    if fault == "missing":
        del rows["in"]["c"]
    else:
        rows["in"]["other" if fault == "extra" else "c"] = LAST.get(fault, torch.ones(3))
    with pytest.raises(tt.StructureError, match="'in'"):
        s[index] = rows
    with pytest.raises(tt.StructureError, match="'in'"):
        s.at[index].set(rows)
    assert torch.equal(s, before)


TARGETS = {
    "out of": lambda s: torch.zeros(2, 3),
    "dtype": lambda s: torch.zeros(4, 3, dtype=torch.long),
    "expanded": lambda s: torch.zeros(3).expand(4, 3),
    "requires grad": lambda s: torch.zeros(4, 3, requires_grad=True),
    "Cannot write": lambda s: torch.zeros(5, 3, requires_grad=True)[1:],
    "One tensor": lambda s: s["a"].view(4, 3),
}


@pytest.mark.parametrize("index", [3, [0, 3]])
@pytest.mark.parametrize("fault", TARGETS)
def test_bad_targets_change_nothing(index, fault):
    s = make(4)
    s["in", "c"] = TARGETS[fault](s)
    before = s.clone()
    with pytest.raises(tt.StructureError, match=fault) as caught:
        s[index] = make(4)[index]
    assert "('in', 'c')" in str(caught.value)
    assert torch.equal(s, before)


@pytest.mark.parametrize("rows", [0, torch.ones(3), [1, 2]])
def test_rows_must_have_keys(rows):
    with pytest.raises(ValueError, match="dict or a TensorStruct"):
        make(4)[0] = rows


@pytest.mark.parametrize("index", [0, slice(None), torch.tensor([1, 0])])
def test_rows_are_read_before_any_is_written(index):
    s = TensorStruct.randn({"a": 3, "b": 3}, (2,))
    before = s.clone()
    rows = s[index] if isinstance(index, int) else s
    old = rows.clone()
    s[index] = {"a": rows["b"], "b": rows["a"]}
    assert_close(s[index].data(), {"a": old["b"], "b": old["a"]})
    assert not torch.equal(s, before)


def test_shifting_and_a_mask_that_is_written():
    s = TensorStruct({"done": torch.tensor([True, False, True]), "x": torch.arange(3)})
    s[1:] = s[:-1]
    assert s.tolist() == {"done": [True, True, False], "x": [0, 0, 1]}
    s[s["done"]] = {"done": False, "x": 7}
    assert s.tolist() == {"done": [False] * 3, "x": [7, 7, 1]}


def test_autograd_sees_writes():
    w = torch.ones(3, requires_grad=True)
    s = TensorStruct.zeros({"x": 3}, (2,))
    s[0], s[1] = {"x": 2 * w}, {"x": 3 * w}
    assert torch.autograd.grad(s["x"].sum(), w)[0].tolist() == [5, 5, 5]
    s = make(4)
    loss = (s["a"] * w).sum()
    s[0] = make()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_pure_writes_run_under_transforms():
    s, rows, positions = make(4), make(2), torch.tensor([3, 1])
    found = torch.vmap(lambda i, row: s.at[i].set(row))(positions, rows)
    for one, position, row in zip(found, positions.tolist(), rows):
        expected = s.clone()
        expected[position] = row
        assert torch.equal(one, expected)
    gradient = torch.func.grad(lambda t: tt.tree_sum(t.at[1:].set(0)))(s)
    assert gradient["a"][:, 0].tolist() == [1, 0, 0, 0]


def test_writes_compile(compiled):
    def step(s, row, positions):
        s[0] = row
        s["in"]["b"] = s["a"] * 2
        s[positions] = s[:2]
        return s.at[1].add(row).at["in"].add(1)

    fast, row, positions = compiled(step), make(), torch.tensor([3, 1])
    for _ in range(2):
        s = make(4)
        twin = s.clone()
        assert_close(fast(s, row, positions).data(), step(twin, row, positions).data())
        assert_close(s.data(), twin.data())
    assert len(compiled.graphs) == 1


def test_rebinding_reaches_the_parent_but_not_the_source():
    data, new = make(4).data(), torch.ones(9)
    s = TensorStruct(data)
    inner, twin = s["in"], copy.copy(s)
    s["in"]["b"] = s["in", "c"] = s["a"] = new
    assert all(x is new for x in (*s.values(), *inner.values()))
    assert all(x is not new for x in (*tt.tree_leaves(data), *twin.values()))


def test_a_part_that_was_replaced_keeps_its_values():
    s = TensorStruct.randn({"first": 1, "now": {"in": {"x": 2}}, "next": {"in": {"x": 2}}})
    _, now, after = s.values()
    inner = s["now", "in"]
    s["now"], s["next"] = s["next"], s["now"]
    assert s["now", "in", "x"] is after and s["next", "in", "x"] is now and inner["x"] is now
    inner["x"] = torch.ones(1)
    assert s["now", "in", "x"] is after


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("a", {"b": torch.ones(1)}),
        ("a", [torch.ones(1)]),
        ("a", 3),
        ("in", torch.ones(1)),
        ("in", {"b": torch.ones(1)}),
        ("in", {"b": torch.ones(1), "c": "text"}),
    ],
)
def test_rebinding_keeps_the_structure(key, value):
    s = make(4)
    before = s.clone()
    with pytest.raises(tt.StructureError, match=repr(key)):
        s[key] = value
    with pytest.raises(tt.StructureError, match=repr(key)):
        s.at[key].set(value)
    with pytest.raises(KeyError, match="new"):
        s["new"] = value
    assert torch.equal(s, before)


def test_pure_writes_by_key():
    s = make(4)
    before, one = s.clone(), torch.ones(1)
    assert s.at["in", "b"].set(one)["in", "b"] is one
    assert s.at["in"].set({"c": one, "b": -one}).tolist()["in"] == {"b": [-1], "c": [1]}
    assert_close(s.at["in"].add({"c": 0 * one, "b": one})["in", "b"], s["in", "b"] + 1)
    assert torch.equal(s, before)
