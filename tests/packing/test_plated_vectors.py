"""A vector with plates, for a tree that has plates of its own."""

import pytest
import torch

import treetensor as tt
from tests.jit.support import check
from treetensor import func

TREE = {"w": tt.tag(torch.zeros(3, 1, 2), "group", "one"), "b": torch.zeros(()), "step": 7}


@pytest.mark.parametrize("name", ["chain", "walker"])  # before and after the tree's plates
def test_each_element_is_the_tree_of_its_vector(name):
    unflatten, vectors = tt.flatten_params(TREE)[1], torch.randn(4, 7)
    found = unflatten(tt.tag(vectors, name))
    assert found["step"] == 7 and found["b"].plates == (tt.Plate(name, 4),)
    expected = torch.stack([tt.untag(unflatten(vector)["w"]) for vector in vectors])
    assert torch.equal(tt.untag(found["w"], name, "group", "one"), expected)

    def gradient(vectors):
        return func.grad(lambda v: tt.tree_norm(unflatten(v) | {"step": None}, keep=()) ** 2)(
            vectors
        )

    torch.testing.assert_close(tt.untag(gradient(tt.tag(vectors, name))), 2 * vectors)
    check(gradient, [(tt.tag(torch.randn(4, 7), name),) for _ in range(2)])


def test_one_name_for_both_is_refused():
    with pytest.raises(tt.PlateError, match="rename the vector's"):
        tt.flatten_params(TREE)[1](tt.tag(torch.zeros(3, 7), "group"))
