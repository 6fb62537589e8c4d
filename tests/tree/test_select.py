"""tree_at with a function, and partition by a prefix tree."""

import pytest
import torch

import treetensor as tt


def test_tree_at_applies_a_function():
    tree = {"a": [1, 2], "b": 3}
    assert tt.tree_at(tree, ("a", -1), fn=lambda x: 10 * x) == {"a": [1, 20], "b": 3}
    assert tt.tree_at(tree, "a", fn=sum) == {"a": 3, "b": 3}
    assert tt.tree_at(tree, "a", None) == {"a": None, "b": 3}
    assert tree == {"a": [1, 2], "b": 3}
    for arguments in ({}, {"value": 1, "fn": sum}):
        with pytest.raises(TypeError, match="either"):
            tt.tree_at(tree, "a", **arguments)


def test_partition_by_a_prefix_of_bools():
    tree = {"body": {"w": 1, "b": 2}, "head": [3, 4], "none": None}
    picked, rest = tt.partition(tree, {"head": [True, False], "none": True, "body": False})
    assert picked == {"body": {"w": None, "b": None}, "head": [3, None], "none": None}
    assert tt.combine(picked, rest) == tree == tt.partition(tree, True)[0]
    assert tt.partition(tree, False)[1] == tree
    with pytest.raises(tt.StructureError, match=r"head.*True or False"):
        tt.partition(tree, {"head": 1, "none": True, "body": False})
    with pytest.raises(tt.StructureError, match="body"):
        tt.partition(tree, {"head": True, "none": True})


def test_partition_pairs_a_struct_and_a_plated_value_by_key():
    x = torch.ones(2)
    tree = [tt.TensorStruct({"z": x, "a": {"b": x + 1}, "c": x + 2}), tt.tag(x, "data")]
    picked, rest = tt.partition(tree, [{"c": False, "a": True, "z": False}, False])
    assert [x.tolist() for x in tt.tree_leaves(picked) if x is not None] == [[2, 2]]
    assert tt.is_plated(rest[1])
