"""Classes that other libraries registered with torch are nodes here too."""

import pytest
import torch
from tensordict import TensorDict
from transformers.modeling_outputs import BaseModelOutput

import treetensor as tt


@pytest.fixture(params=["transformers", "tensordict"])
def node(request):
    x = torch.arange(6.0).view(3, 2)
    if request.param == "tensordict":
        return TensorDict({"last_hidden_state": x, "inner": {"y": x + 1}}, batch_size=[3])
    return BaseModelOutput(last_hidden_state=x, hidden_states=(x + 1,))


def test_map_and_reduce(node):
    doubled = tt.tree_map(torch.add, node, node)
    assert type(doubled) is type(node)
    assert torch.equal(doubled["last_hidden_state"], 2 * node["last_hidden_state"])
    assert tt.tree_sum(node) == 15 + 21
    assert tt.tree_dot(node, node) == 55 + 91
    assert tt.tree_to(node, torch.half)["last_hidden_state"].dtype == torch.half


def test_cut_and_join(node):
    x = node["last_hidden_state"]
    assert torch.equal(tt.tree_index(node, [2, 0])["last_hidden_state"], x[[2, 0]])
    assert torch.equal(tt.cat([node, node])["last_hidden_state"], torch.cat([x, x]))
    assert torch.equal(tt.stack([node, node])["last_hidden_state"], torch.stack([x, x]))


def test_paths_serve_tree_at(node):
    new = tt.tree_at(node, tt.tree_paths(node)[0], torch.zeros(3, 2))
    assert tt.tree_sum(new) == 21


def test_in_a_struct(node):
    struct = tt.TensorStruct({"out": node})
    assert type(struct["out"]) is type(node)
    assert struct[1:]["out"]["last_hidden_state"].tolist() == [[2, 3], [4, 5]]
    struct[:1] = struct[2:] * 2
    assert struct["out"]["last_hidden_state"][0].tolist() == [8, 10]
