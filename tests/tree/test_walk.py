import collections
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data._utils.pin_memory import pin_memory

import treetensor as tt
from tests.corpus import Box, Layer, Pair

TREES = st.recursive(
    st.integers() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=2) | st.integers(0, 3), inner, max_size=3)
    ),
    max_leaves=12,
)


def walk(tree, path=()):
    if isinstance(tree, (dict, list, tuple)):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return [pair for key, child in items for pair in walk(child, (*path, key))]
    return [] if tree is None else [(path, tree)]


def reverse_keys(tree):
    if isinstance(tree, dict):
        return {key: reverse_keys(tree[key]) for key in reversed(tree)}
    return type(tree)(map(reverse_keys, tree)) if isinstance(tree, (list, tuple)) else tree


@given(TREES)
def test_leaves_and_paths_match_a_plain_walk(tree):
    assert list(zip(tt.tree_paths(tree), tt.tree_leaves(tree))) == walk(tree)


@given(TREES)
def test_dicts_pair_by_key_and_keep_the_first_order(tree):
    total = tt.tree_map(lambda x, y: x + 2 * y, tree, reverse_keys(tree))
    assert walk(total) == [(path, 3 * leaf) for path, leaf in walk(tree)]


@given(TREES)
def test_partition_splits_the_leaves(tree):
    odd, even = tt.partition(tree, lambda x: x % 2)
    assert walk(odd) == [pair for pair in walk(tree) if pair[1] % 2]
    assert walk(even) == [pair for pair in walk(tree) if not pair[1] % 2]
    assert tt.combine(odd, even) == tree


def test_add_dicts_in_another_order():
    total = tt.tree_map(lambda x, y: x + y, {"a": 1, "b": 2}, {"b": 20, "a": 10})
    assert list(total.items()) == [("a", 11), ("b", 22)]


def test_kinds_of_dict_pair():
    other = collections.OrderedDict(b=20, a=10)
    assert tt.tree_map(lambda x, y: x + y, {"a": 1, "b": 2}, other) == {"a": 11, "b": 22}


def test_paths_use_field_names():
    tree = [Pair(1, Layer(2, 3)), Box("label", 4), torch.ones(2).max(0)]
    assert tt.tree_map_with_path(lambda path, x, y: path, tree, tree)[0].left == (0, "left")
    assert tt.tree_paths(tree) == [
        (0, "left"),
        (0, "right", "weight"),
        (0, "right", "bias"),
        (1, 0),
        (2, "values"),
        (2, "indices"),
    ]


def test_is_leaf_stops_the_walk():
    tree = {"a": [1, 2], "b": (3,)}
    assert tt.tree_map(str, tree, is_leaf=lambda x: isinstance(x, list)) == {
        "a": "[1, 2]",
        "b": ("3",),
    }


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": {"b": [1, 2], "c": 3}}, r"\('a',\).*extra \['c'\]"),
        ({"a": {}}, r"\('a',\).*lacks \['b'\]"),
        ({"a": {"b": [1]}}, r"\('a', 'b'\).*lacks \[1\]"),
        ({"a": {"b": (1, 2)}}, r"\('a', 'b'\).*a list.*a tuple"),
        ({"a": None}, r"\('a',\).*a dict.*None"),
    ],
)
def test_a_mismatch_names_its_path(other, message):
    with pytest.raises(tt.StructureError, match=message):
        tt.tree_map(max, {"a": {"b": [1, 2]}}, other)


def test_static_data_must_agree():
    with pytest.raises(tt.StructureError, match=r"\(0,\).*'p'.*'q'"):
        tt.tree_map(max, [Layer(1, 2, "p")], [Layer(1, 2, "q")])


def test_unflatten_counts_the_leaves():
    with pytest.raises(tt.StructureError, match="takes 2 leaves, but 3"):
        tt.tree_unflatten(tt.tree_structure([1, 2]), [1, 2, 3])


def cycle():
    tree = []
    tree.append(tree)
    return tree


def deep():
    tree = torch.ones(1)
    for _ in range(5000):
        tree = [tree]
    return tree


@pytest.mark.parametrize("build", [cycle, deep])
@pytest.mark.parametrize(
    "call",
    [
        tt.tree_leaves,
        tt.tree_paths,
        tt.tree_detach,
        tt.tree_sum,
        tt.partition,
        tt.unstack,
        lambda tree: tt.tree_map(abs, tree),
        lambda tree: tt.tree_dot(tree, tree),
        lambda tree: tt.combine(tree, tree),
        lambda tree: tt.stack([tree, tree]),
        lambda tree: tt.TensorStruct({"a": tree}),
    ],
)
def test_cycles_and_great_depth_are_refused(build, call):
    with pytest.raises(tt.StructureError, match="contains itself, or is nested too deeply"):
        call(build())


def test_tree_at_copies():
    tree = {"a": [1, Pair(2, 3)], "b": Layer(4, None)}
    assert tt.tree_at(tree, ("a", -1, "left"), [9])["a"] == [1, Pair([9], 3)]
    assert tt.tree_at(tree, ("a", 1, 1), 9)["a"] == [1, Pair(2, 9)]
    assert tt.tree_at(tree, ("b", "bias"), 9)["b"] == Layer(4, 9)
    assert tt.tree_at(tree, "b", 9)["b"] == tt.tree_at(tree, (), 9) == 9
    assert tree == {"a": [1, Pair(2, 3)], "b": Layer(4, None)}


@pytest.mark.parametrize("path", [("c",), ("a", 2), ("a", 0, "x"), ("b", "x")])
def test_tree_at_refuses_a_missing_path(path):
    with pytest.raises(tt.StructureError, match=f"no {path[-1]!r}"):
        tt.tree_at({"a": [1, 2], "b": None}, path, 0)


def test_partition_picks_what_has_derivatives():
    tree = [torch.ones(1), torch.ones(1) * 1j, torch.tensor(1), 1.0, "text"]
    picked, rest = tt.partition(tree)
    assert [x is not None for x in picked] == [True, True, False, False, False]
    assert [x is None for x in rest] == [True, True, False, False, False]


def test_combine_refuses_other_keys():
    with pytest.raises(tt.StructureError, match="extra"):
        tt.combine({"a": 1}, {"a": None, "b": 2})


def test_a_dataclass_is_rebuilt_without_its_constructor():
    @tt.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Doubled:
        x: int

        def __post_init__(self):
            object.__setattr__(self, "x", 2 * self.x)
            object.__setattr__(self, "extra", 7)

    rebuilt = tt.tree_map(lambda x: x + 1, Doubled(1))
    assert (rebuilt.x, rebuilt.extra) == (3, 8)


def test_a_data_loader_pins_registered_nodes(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: -x)  # pinning itself needs a GPU
    one = torch.ones(())
    pinned = pin_memory([Layer(one, 2), Box("label", one), tt.TensorStruct({"a": one})])
    assert tt.tree_leaves(pinned) == [-1, 2, -1, -1]


def test_registration_refuses_bad_input():
    with pytest.raises(tt.StructureError, match="already"):
        tt.register_dataclass(Layer)
    with pytest.raises(TypeError, match="@dataclass"):
        tt.register_dataclass(Box)
    with pytest.raises(tt.StructureError, match="static field 'name'"):
        tt.tree_leaves(Layer(1, 2, torch.ones(1)))


def test_ten_thousand_leaves():
    tree = {str(i): [torch.tensor(float(i))] for i in range(10_000)}
    shuffled = dict(reversed(tree.items()))
    assert tt.tree_paths(tree)[-1] == ("9999", 0)
    assert tt.tree_allclose(tt.apply_updates(tree, shuffled, -1), tt.tree_zeros_like(tree))
    struct, other = tt.TensorStruct(tree), tt.TensorStruct(shuffled)
    assert tt.tree_sum(struct - other) == 0
    assert tt.tree_allclose(struct, other)
