import os
import types

import pytest
import torch
from torch.distributions import Bernoulli

import treetensor as tt
from tests.corpus import Box
from tests.distributed.test_collectives import batch_of
from tests.distributed.world import World, on_each_rank
from treetensor.distributed import all_gather, all_reduce, broadcast

CALLS = (all_reduce, broadcast, all_gather)
X = torch.ones(2)

# What most ranks have, what the last one has, and the message.
DIFFERENT = [
    ({"a": X}, {"a": X, "b": X}, r"\('t', 'b'\).*nothing"),
    ({"a": X}, {"a": X.long()}, r"\('t', 'a'\).*float32.*int64"),
    ({"a": X}, {"a": X[None]}, r"\('t', 'a'\)"),
    ({"a": X}, {"a": None}, r"\('t', 'a'\)"),
    ({"a": X}, {"a": X.numpy()}, r"\('t', 'a'\).*NumPy"),
    ([X], (X,), r"\('t',\).*list.*tuple"),
    (Box("p", X), Box("q", X), r"\('t',\).*\"p\".*\"q\""),
    (tt.tag(X, "rows"), tt.tag(X, "columns"), "rows.*columns"),
    (Bernoulli(probs=X), Bernoulli(logits=X), "probs.*logits"),
    (torch.relu, torch.tanh, "relu.*tanh"),
]


def assert_still_in_step(size):
    assert all_reduce(torch.tensor(1)).item() == size


@on_each_rank
def test_trees_that_differ_raise_on_each_rank(rank, size):
    for most, last, message in DIFFERENT:
        for call in CALLS:
            with pytest.raises(tt.StructureError, match=message) as error:
                call({"t": last if rank == size - 1 else most})
            assert f"rank {size - 1} has" in str(error.value)
    assert_still_in_step(size)


@on_each_rank
def test_shapes_that_differ_but_fill_the_same_buffer(rank, size):
    for call in CALLS:
        with pytest.raises(tt.StructureError, match=r"'w'.*\(2, 3\).*\(3, 2\)"):
            call({"w": torch.ones((3, 2) if rank else (2, 3))})


@on_each_rank
def test_constants_must_agree(rank, size):
    for call in (lambda tree: all_reduce(tree, "max"), all_gather):
        with pytest.raises(tt.StructureError, match="'step'"):
            call({"x": X, "step": rank})
    with pytest.raises(tt.StructureError, match="'tokens'"):
        all_reduce(batch_of([rank]))
    with pytest.raises(tt.StructureError, match="'loss'"):
        all_gather({"loss": torch.tensor(rank)})


@on_each_rank
def test_a_short_token_list_on_one_rank(rank, size):
    batch = batch_of([1, 2])
    with pytest.raises(tt.StructureError, match="'tokens'"):
        all_gather(batch.replace(tokens=batch.tokens[:1]) if rank else batch)


@on_each_rank
def test_calls_that_differ(rank, size):
    with pytest.raises(tt.StructureError, match=r"'sum'.*'max'"):
        all_reduce(X, "max" if rank else "sum")
    with pytest.raises(tt.StructureError, match=r"src=0.*src=1"):
        broadcast(X, rank)
    with pytest.raises(tt.StructureError, match=r"broadcast.*all_gather"):
        all_gather(X) if rank else broadcast(X)
    assert_still_in_step(size)


@on_each_rank
def test_an_error_on_one_rank_reaches_the_others(rank, size):
    loop = []
    loop.append(loop)
    bad = {
        "to_dense": X.to_sparse(),
        "register_node": types.SimpleNamespace(x=X),
        "state_dict": torch.nn.Linear(1, 1),
        "contains itself": loop,
    }
    for message, tree in bad.items():
        for call in CALLS:
            with pytest.raises(tt.StructureError, match=message) as error:
                call(tree if rank == 1 else X)
            assert ("Rank 1 could not" in str(error.value)) == (rank != 1)
    with pytest.raises(ValueError, match="op must be one of"):
        all_reduce(X, "median" if rank else "sum")
    with pytest.raises(ValueError, match="src must be one of"):
        broadcast(X, size if rank else 0)
    with pytest.raises(ValueError, match=r"Cannot send.*'a'.*builtins\.object"):
        broadcast({"a": object() if rank else 1})
    assert_still_in_step(size)


@on_each_rank
def test_reductions_with_no_meaning(rank, size):
    for x, op in [(X.long(), "mean"), (X * 1j, "max"), (X.to(torch.float8_e5m2), "sum")]:
        with pytest.raises(tt.StructureError, match=rf"{op} of the {x.dtype}.*'x'"):
            all_reduce({"x": x}, op)
    with pytest.raises(tt.StructureError, match=r"torch\.func transform"):
        tt.func.grad(lambda x: all_reduce(x).sum())(X)


def last_rank_dies(rank, size, call):
    assert_still_in_step(size)
    if rank == size - 1:
        os._exit(1)
    with pytest.raises(RuntimeError, match=r"(?i)connection|timed out"):
        call(X)


@pytest.mark.parametrize(("size", "call"), [(2, broadcast), (2, all_gather), (3, all_reduce)])
def test_a_rank_that_dies_gives_the_others_an_error(size, call):
    World(size).run(last_rank_dies, dying=[size - 1], call=call)
