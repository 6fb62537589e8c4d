"""Taking the tensors out of a tree and putting others back, against `tree_map`."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import treetensor as tt
from treetensor._tree.split import split_tree

TENSORS = [torch.zeros(2) for _ in range(3)]
trees = st.recursive(
    st.sampled_from([*TENSORS, None, "text", 3]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
)


@given(trees)
def test_filling_a_split_replaces_each_tensor_at_all_its_places(tree):
    split = split_tree(tree)
    ids = [id(x) for x in split.tensors]
    assert len(set(ids)) == len(ids)
    assert split.fill(ids) == tt.tree_map(lambda x: id(x) if torch.is_tensor(x) else x, tree)
    assert not any(torch.is_tensor(x) for x in split.others)
