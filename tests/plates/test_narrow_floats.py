"""Plated values in bfloat16 and float16, and under autocast."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import treetensor as tt
from tests.plates.oracle import arg, assert_agrees
from treetensor import func

SIZES = {"a": 2, "b": 3}
NARROW = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", NARROW)
def test_a_plated_linear_gives_the_dtype_of_autocast(dtype):
    layer, x = nn.Linear(3, 2), arg(SIZES, "ab", (3,), torch.float32)
    with torch.autocast("cpu", dtype):
        assert layer(x.plated(SIZES)).dtype == func.vmap(layer)(x.data).dtype == dtype
        assert tt.vmap(layer, "a")(x.plated(SIZES)).dtype == dtype
        for lifted in (layer, tt.vmap(layer)):
            assert_agrees(layer, [x], SIZES, lifted, layer.parameters())


@pytest.mark.parametrize("lift", [lambda fn: fn, tt.vmap])
def test_autocast_in_compiled_code(compiled, lift):
    layer, x = nn.Linear(3, 2), tt.tag(torch.randn(4, 3), "data")
    run = compiled(lambda x: lift(lambda x: (layer(x), x.dot(x)))(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert [y.dtype for y in run(x)] == [torch.bfloat16, torch.float32]
    assert [y.dtype for y in run(x)] == [torch.float32, torch.float32]


def test_autocast_leaves_float64_and_other_devices_alone():
    with torch.autocast("cpu", torch.bfloat16):
        for like in (torch.ones(2, 3, dtype=torch.float64), torch.ones(2, 3, device="meta")):
            assert F.linear(tt.tag(like, "data"), like, like[:, 0]).dtype == like.dtype


@pytest.mark.parametrize(
    "fn", [torch.addcmul, torch.clamp, lambda x, y, z: torch.where(x > 0.5, y, z)]
)
def test_a_mapped_scalar_does_not_widen(fn):
    args = [arg(SIZES, "a", (3,), torch.float32), arg(SIZES, "", (3,), torch.float32)]
    for lifted in (fn, tt.vmap(fn)):
        assert_agrees(fn, [*args, arg(SIZES, "b")], SIZES, lifted)


@pytest.mark.parametrize("dtype", NARROW)
def test_sums_of_terms_accumulate_in_float32(dtype):
    rows, pair = tt.tag(torch.ones(1000, dtype=dtype), "data"), torch.ones(2, dtype=dtype)
    assert tt.MultiFrameTensor(rows).sum_to([]).item() == 1000
    assert tt.MultiFrameTensor(100 * rows, pair[0]).sum_to([]).item() == 100_001
    assert tt.MultiFrameTensor(*[pair[0]] * 1000).sum_to([]).item() == 1000
    terms = tt.MultiFrameTensor(*[tt.tag(pair, "data")] * 1000)
    assert tt.untag(terms.sum_to("data")).tolist() == [1000, 1000]
    assert tt.untag(terms.items()[0][1]).tolist() == [1000, 1000]
