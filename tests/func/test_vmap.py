import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import treetensor as tt
from tests.corpus import Pair
from treetensor import func

A, B = torch.arange(9.0).reshape(3, 3), torch.arange(9.0).reshape(3, 3) ** 2


@pytest.mark.parametrize("container", [dict, tt.TensorStruct])
def test_in_dims_pair_by_key(container):
    subtract = func.vmap(lambda t: t["a"] - t["b"], in_dims=({"b": 1, "a": 0},))
    assert_close(subtract(container({"a": A, "b": B})), A - B.T)


def test_out_dims_pair_by_key():
    found = func.vmap(lambda x: {"a": x, "b": x, "c": B}, out_dims={"c": None, "b": -1, "a": 0})(A)
    assert_close(found, {"a": A, "b": A.T, "c": B})


def test_constants_pass_in_and_out():
    def fn(row, k, *, shift):
        return {"y": row["x"] * k + row["t"] + shift, "mode": row["mode"], "no": None, "k": k}

    found = func.vmap(fn)({"x": A, "mode": "train", "t": torch.tensor(1.0)}, 2, shift=B[0])
    assert_close(found.pop("y"), 2 * A + 1 + B[0])
    assert found == {"mode": "train", "no": None, "k": 2}


@given(st.integers(-3, 2), st.integers(-3, 2), st.sampled_from([None, 1, 2]))
def test_any_axes_match_a_loop(in_dim, out_dim, chunk_size):
    x, fixed = torch.randn(3, 3, 3), torch.randn(3, 3)
    mapped = func.vmap(
        lambda p: [p.left @ p.right, fixed], ((in_dim, None),), out_dim, chunk_size=chunk_size
    )
    rows = [[row @ fixed, fixed] for row in x.unbind(in_dim)]
    assert_close(mapped(Pair(x, fixed)), [torch.stack(column, out_dim) for column in zip(*rows)])


def test_one_object_stays_one_only_along_one_axis():
    def same(a, b):
        return a is b, a, b

    is_one, a, b = func.vmap(same)(A, A)
    assert is_one and a is b
    is_one, a, b = func.vmap(same, (0, 1))(A, A)
    assert not is_one and torch.equal(b, A.T)


def test_an_inner_result_may_vary_with_the_outer_map_only():
    found = func.vmap(lambda a: func.vmap(lambda b: (a * b, a), out_dims=(0, None))(B[0]))(A)
    assert_close(found, (A[:, None] * B[0, :, None], A))


def test_randomness():
    def draw(mean):
        return torch.distributions.Normal(mean, 1.0).rsample()

    assert len(func.vmap(draw, randomness="different")(torch.zeros(5)).unique()) == 5
    assert len(func.vmap(draw, randomness="same")(torch.zeros(5)).unique()) == 1
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(draw)(torch.zeros(5))


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({}, ({"a": A, "b": A[:2]},), r"\(0, 'b'\) has size 2"),
        ({}, ("text", 1), "no positional argument holds a tensor"),
        ({}, ([A, np.ones(3)],), r"NumPy array at path \(0, 1\)"),
        ({"in_dims": 2}, (A,), "dim=2 is out of range"),
        ({"in_dims": (0, 0)}, (A,), "in_dims do not match"),
        ({"in_dims": ({"b": 0},)}, ({"a": A},), r"lacks \['a'\]"),
        ({"in_dims": ([0],)}, (A,), "where the tree has a leaf"),
        ({"out_dims": None}, (A,), "differs from row to row"),
    ],
)
def test_refusals(options, args, message):
    with pytest.raises(tt.StructureError, match=message):
        func.vmap(lambda *xs: xs, **options)(*args)


def test_an_axis_must_be_an_int():
    with pytest.raises(TypeError, match="in_dims holds 'data'"):
        func.vmap(torch.sin, "data")(A)
