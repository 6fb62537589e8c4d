"""Turn a key's words into numbers of a law. Any change to what this computes changes results.

`keys` has a row for each key. It is an array for the CPU, and a tensor for an accelerator.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor._compat.widest_float import float64_device
from treetensor.random import _device, _host
from treetensor.random._philox import DIRECT, halves, high_word

_FRACTION_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


def fill(
    keys: Any,
    run: int,
    purpose: int,
    law: str,
    shape: Sequence[int],
    dtype: Any,
    option: Any = None,
) -> Tensor:
    """A tensor of numbers, whose leading axes have an entry for each key.

    The laws are "uniform", "normal", "words", "integers" (below `option`, on the CPU only) and
    "mask", which for `option = (p, value)` is `value` with probability `p`, and else 0.
    """
    source: Any = _device if isinstance(keys, Tensor) else _host
    where = keys, run, purpose, math.prod(shape) // len(keys)
    if law == "words":
        return _tensor(source.words(*where), shape).view(dtype)
    if law == "integers":
        return _tensor(source.integers(*where, option), shape)
    if law == "mask":
        values, wide = source.mask(*where, option[0]), dtype is torch.float64
        if source is _host:  # NumPy converts bools several times as fast
            values = values.astype(np.float64 if wide else np.float32)
        else:
            values = values.double() if wide else values.float()
        values *= option[1]
    elif dtype.is_complex:
        parts = fill(keys, run, purpose, law, [*shape, 2], dtype.to_real())
        return torch.complex(*(parts * math.sqrt(0.5) if law == "normal" else parts).unbind(-1))
    elif dtype not in _FRACTION_BITS:
        raise TypeError(f"A {law} draw needs a floating or complex dtype, not {dtype}.")
    elif law == "uniform":
        bits = _FRACTION_BITS[dtype]  # with more, rounding could give 1
        values = source.fractions(*where, bits)
        values *= 2.0**-bits
    else:  # the midpoints of equal cells from -1 to 1, so that the law is symmetric and finite
        bits = 53 if dtype is torch.float64 else 24
        values = source.fractions(*where, bits)
        values -= 2.0 ** (bits - 1)
        values += 0.5
        values *= 2.0 ** (1 - bits)
    result = _tensor(values, shape)
    if law == "normal":
        result.erfinv_().mul_(math.sqrt(2))
    return result if result.dtype is dtype else result.to(dtype)


def _tensor(values: Any, shape: Sequence[int]) -> Tensor:
    values = values.reshape(shape)
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


def _fractions(keys: Any, shape: Sequence[int]) -> Tensor:
    """Whole numbers below `2**53`, in int64, which every device has."""
    return (fill(keys, 0, DIRECT, "words", shape, torch.int64) >> 11) & (2**53 - 1)


def _compact(x: Tensor, whole_axes: int = 0) -> Tensor:
    """`x` without the repeats of `expand`. One number becomes 0-D, which any device takes."""
    strides = x.stride()[: x.ndim - whole_axes]
    x = x[tuple([slice(None) if stride else slice(1) for stride in strides])]
    return x.reshape(()) if x.numel() == 1 and not whole_axes else x


def bernoulli(keys: Any, p: Tensor) -> Tensor:
    noise, p = _fractions(keys, p.shape), _compact(p)
    if not ((p >= 0) & (p <= 1)).all():
        raise ValueError("bernoulli needs p from 0 to 1. If these are logits, use p.sigmoid().")
    return noise < (p.to(torch.promote_types(p.dtype, torch.float32)) * 2.0**53).ceil().long()


def randint(keys: Any, low: Tensor, high: Tensor) -> Tensor:
    """The span times a fraction of 128 bits, so that no draw need be rejected."""
    first, second = fill(keys, 0, DIRECT, "words", [*low.shape, 2], torch.int64).unbind(-1)
    low, high = [x.to(first.device) if x.ndim else x for x in map(_compact, (low, high))]
    if not (low < high).all():
        raise ValueError("randint needs low < high, as high itself is never drawn. Raise high.")
    span = high - low
    parts = halves(span)
    # Whether the two products' middle words carry. Flipping the sign bits compares them unsigned.
    carry = (high_word(halves(second), parts) ^ -(2**63)) > (~(first * span) ^ -(2**63))
    return high_word(halves(first), parts) + carry + low


def categorical(keys: Any, logits: Tensor) -> Tensor:
    """Search the cumulative sums. Keys that share their logits share the sums too."""
    device = float64_device(logits.device)
    noise = _fractions(keys, logits.shape[:-1]).to(device).double() * 2.0**-53
    edges = _compact(logits, 1).to(device).double().softmax(-1).cumsum(-1)
    if edges[..., -1].isnan().any():
        raise ValueError(
            "categorical got logits that are all -inf, or hold NaN or +inf. Leave at least one "
            "finite logit in each row: a mask may not rule out every outcome."
        )
    shared = [axis for axis, size in enumerate(edges.shape[:-1]) if size == 1]
    last = list(range(-len(shared), 0))
    points = (noise * edges[..., -1]).movedim(shared, last)
    rows = edges.reshape(-1, edges.shape[-1]).contiguous()
    found = torch.searchsorted(rows, points.reshape(len(rows), -1).contiguous(), right=True)
    return found.view(points.shape).movedim(last, shared).to(logits.device)


WITH_PARAMETERS: dict[str, Any] = {x.__name__: x for x in (bernoulli, randint, categorical)}
