"""New token strings in a wrapper record nothing anew, unless the function reads them."""

import pytest
import torch

import treetensor as tt
from tests.jit.support import check
from treetensor import func


class Batch(tt.TensorWrapper):
    x: torch.Tensor
    tokens: list
    names: list
    scale: float = 1.0


def batch(tag, scale=1.0):
    tokens = [[f"{tag}{i}{j}" for j in range(2)] for i in range(3)]
    return Batch(torch.randn(3, 2), tokens, [f"{tag}{i}" for i in range(3)], scale)


UNREAD = {
    "passed on": lambda b: b,
    "left out": lambda b: b.x * b.scale,
    "mapped": lambda b: tt.tree_map(torch.exp, b),
    "cut": lambda b: {"cut": b.slice_batch(slice(1, None))[:1]},
    "sorted by values": lambda b: b.slice_batch(b.x[:, 0].argsort()),
    "joined": lambda b: tt.cat([b, b.slice_batch(slice(1))]),
    "aux of a gradient": lambda b: func.grad(lambda x, b: (x.sum(), b), has_aux=True)(b.x, b),
    "in a struct": lambda b: tt.TensorStruct({"batch": b, "x": b.x})[:2],
    "lists of its own": lambda b: Batch(b.x * 2, [["a", "b"]] * 3, list("abc"))[1:],
}


@pytest.mark.parametrize("name", UNREAD)
def test_new_strings_are_passed_through_one_record(name):
    check(UNREAD[name], [(batch(tag),) for tag in "abcd"])


@pytest.mark.parametrize(
    "fn",
    [lambda b: b.x * len(b.names[0]), lambda b: (b[1:].tokens[0][0], b), lambda b: repr(b.names)],
)
def test_strings_that_are_read_are_checked(fn):
    check(fn, [(batch(tag),) for tag in ("a", "bb", "a", "bb")], runs=2)


def test_a_number_in_a_wrapper_is_part_of_the_signature():
    check(lambda b: b.x * b.scale, [(batch("a", x),) for x in (1.0, 2.0, 1.0)], runs=2)


def test_a_list_of_a_result_is_its_own():
    jitted = func.jit(lambda x: Batch(x, [["a"]], ["b"]))
    for _ in range(3):
        result = jitted(torch.ones(1, 1))
        assert (result.tokens, result.names) == ([["a"]], ["b"])
        result.tokens[0][0] = result.names[0] = "changed"


def test_a_list_of_a_wrapper_in_the_closure_is_checked():
    outer = batch("a")
    jitted = func.jit(lambda: outer.slice_batch(slice(1)).names)
    assert jitted() == ["a0"]
    outer.names[0] = "new"
    assert jitted() == ["new"]


def test_a_change_to_a_list_among_the_arguments_is_refused():
    with pytest.raises(tt.StructureError, match="Change a copy"):
        func.jit(lambda b: b.names.reverse())(batch("a"))
