import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treetensor as tt
from tests.corpus import CORPUS


class Inner:
    def __init__(self):
        self.ids, self.b = torch.tensor([16777217]), torch.tensor([[3.0]])


def example():
    a = torch.tensor([1.0, 2.0])
    inner = Inner()
    return {"a": a, "in": inner, "again": (a,), "notes": ["x"], "table": np.zeros(1)}


@pytest.mark.parametrize("name", CORPUS)
@pytest.mark.parametrize("unique", [True, False])
def test_the_corpus_round_trips(name, unique):
    tree = CORPUS[name]()
    packer = tt.Packer(tree)
    by_list = packer.construct_from_tensor_list(packer.get_param_tensor_list(unique), unique)
    by_vector = packer.construct_from_tensor(packer.get_param_tensor(unique), unique)
    for found in (by_list, by_vector):
        assert tt.tree_structure(found) == tt.tree_structure(tree)
        assert_close(tt.tree_leaves(found), tt.tree_leaves(tree), rtol=0, atol=0)


def test_lists_hold_every_tensor_in_insertion_order():
    obj = example()
    packer, expected = tt.Packer(obj), [obj["a"], obj["in"].ids, obj["in"].b]
    assert list(map(id, packer.get_param_tensor_list())) == list(map(id, expected))
    assert list(map(id, packer.get_param_tensor_list(False))) == [*map(id, expected), id(obj["a"])]


def test_construct_needs_no_earlier_call():
    found = tt.Packer(example()).construct_from_tensor(torch.arange(5.0), unique=False)
    assert (found["a"].tolist(), found["in"].b, found["again"][0].tolist()) == ([0, 1], 2, [3, 4])
    assert found["in"].ids == 16777217


def test_a_shared_container_counts_twice_unless_unique():
    shared = [torch.ones(1)]
    packer = tt.Packer([shared, shared])
    shared.clear()
    assert packer.construct_from_tensor(torch.tensor([2.0, 3.0]), unique=False) == [[2], [3]]
    assert packer.construct_from_tensor(torch.tensor([2.0])) == [[2], [2]]


def test_a_lone_tensor_and_none():
    lone = torch.ones(2, 3)
    assert tt.Packer([lone, lone]).get_param_tensor() is lone
    assert tt.Packer([torch.zeros(2, 3)]).construct_from_tensor(lone)[0] is lone
    empty = tt.Packer({"n": 1})
    assert empty.get_param_tensor() is None and empty.get_param_tensor_list() == []
    assert empty.construct_from_tensor(None) == empty.construct_from_tensor_list([]) == {"n": 1}


def test_changes_reach_neither_the_packer_nor_other_copies():
    obj = example()
    packer = tt.Packer(obj)
    vector = packer.get_param_tensor()
    for changed in (obj, packer.construct_from_tensor(vector)):
        changed["notes"].append("y")
        changed["table"] += 1
        changed["in"].b = None
    packer.get_param_tensor_list().clear()
    found = packer.construct_from_tensor(vector)
    assert (found["notes"], found["table"], found["in"].b) == (["x"], 0, 3)


def test_the_lists_of_a_wrapper_are_copied():
    class Words(tt.TensorWrapper):
        x: torch.Tensor
        tokens: list

    words = Words(torch.ones(1), ["a"])
    packer = tt.Packer(words)
    words.tokens[0] = packer.construct_from_tensor(words.x).tokens[0] = "b"
    assert packer.construct_from_tensor(words.x).tokens == ["a"]


def test_a_packer_pickles():
    packer = pickle.loads(pickle.dumps(tt.Packer([tt.TensorStruct({"a": torch.ones(1)})])))
    assert packer.construct_from_tensor(torch.zeros(1))[0]["a"] == 0


def test_a_module_gives_its_buffers_too():
    model = nn.BatchNorm1d(2).eval()
    packer = tt.Packer(model)
    assert_close(packer.get_param_tensor_list(), list(model.state_dict().values()))
    found = packer.construct_from_tensor(torch.tensor([1.0, 1, 0, 0, 1, 1, 4, 4]))
    assert_close(found(torch.full((1, 2), 5.0)), torch.full((1, 2), 2.0))


def test_wrong_lengths_and_shapes_are_runtime_errors_too():
    packer = tt.Packer([torch.ones(2), torch.ones(1)])
    calls = {
        "Expected 2 tensors, found 1": lambda: packer.construct_from_tensor_list([torch.ones(2)]),
        r"\(1,\) for tensor 1": lambda: packer.construct_from_tensor_list([torch.ones(2)] * 2),
        "length 3, found length 4": lambda: packer.construct_from_tensor(torch.ones(4)),
        r"found float32\[2, 2\]": lambda: packer.construct_from_tensor(torch.ones(2, 3)),
    }
    for message, call in calls.items():
        with pytest.raises(RuntimeError, match=message) as caught:
            call()
        assert isinstance(caught.value, tt.StructureError)


def test_construct_compiles_and_differentiates(compiled):
    packer = tt.Packer({**example(), "table": None})  # torch cannot compile NumPy under grad

    def loss(vector):
        obj = packer.construct_from_tensor(vector)
        return (obj["a"] * obj["again"][0] * obj["in"].b).sum()

    assert compiled(torch.func.grad(loss))(packer.get_param_tensor()).tolist() == [6, 12, 5]
