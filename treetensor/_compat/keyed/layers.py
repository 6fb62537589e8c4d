"""The operators of layers that hold noise, written in terms of a stream's draws.

They take their arguments as those of `keyed_samplers` do, and are called only in training.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treetensor._compat import levels
from treetensor._compat.keyed.samplers import require
from treetensor._compat.keyed.stream import Stream
from treetensor._compat.rules.function_mode import batchable

_SELU_FLOOR = 1.7580993408473766  # minus the value that SELU tends to on the left
_ATTENTION = torch.ops.aten._scaled_dot_product_attention_math.default


def _dropout(
    stream: Stream, input: Tensor, p: float, channels: bool = False, alpha: bool = False, **_: Any
) -> Tensor:
    """Dropout of entries or of whole `channels`. `alpha` keeps SELU's mean and variance."""
    if not 0 < p < 1:
        require(p in (0, 1), f"dropout probability has to be between 0 and 1, but got {p}")
        return input * 0 if p else input
    shape, dtype = input.shape, input.dtype
    if not dtype.is_floating_point:
        require(dtype.is_complex, f"Dropout needs a floating input, not {dtype}.")
        dtype = dtype.to_real()
    if channels:
        require(len(shape) > 1, "Dropout of channels needs an input with 2 axes or more.")
        shape = torch.Size([*shape[:2], *[1] * (len(shape) - 2)])
    scale = 1 / math.sqrt((_SELU_FLOOR**2 * p + 1) * (1 - p)) if alpha else 1 / (1 - p)
    mask = stream.draw("mask", shape, dtype, input.device, (1 - p, scale))
    return input * mask + (mask - scale * (1 - p)) * _SELU_FLOOR if alpha else input * mask


def _native_dropout(stream: Stream, input: Tensor, p: float, **_: Any) -> tuple[Tensor, Tensor]:
    mask = _dropout(stream, input.new_ones(input.shape), p)
    return input * mask, mask != 0


def _rrelu_slopes(stream: Stream, input: Tensor, lower: float, upper: float) -> Tensor:
    require(lower <= upper, f"rrelu needs lower <= upper, but got {lower} and {upper}.")
    noise = stream.draw("uniform", input.shape, input.dtype, input.device)
    return torch.where(input > 0, 1, noise * (upper - lower) + lower)


def _rrelu(
    stream: Stream, input: Tensor, lower: float, upper: float, noise: Any = None, **_: Any
) -> Tensor:
    slopes = _rrelu_slopes(stream, input, lower, upper)
    if noise is not None:
        noise.copy_(slopes)
    return input * slopes


def _rrelu_and_slopes(stream: Stream, input: Tensor, lower: float, upper: float, **_: Any) -> Any:
    slopes = _rrelu_slopes(stream, input, lower, upper)
    return input * slopes, slopes


def _unfused_attention(stream: Stream, **given: Any) -> Any:
    """torch's own formula, run at this level so that its dropout comes back to the stream."""
    return _ATTENTION._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, **given)


def _attention(
    stream: Stream, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, **options: Any
) -> Tensor:
    """The fused kernels draw for themselves. Autocast comes after us, so we make its casts."""
    device, casts = query.device.type, contextlib.nullcontext[Any]()
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        query, key, value, attn_mask = [_cast(x, device) for x in (query, key, value, attn_mask)]
        casts = torch.autocast(device, enabled=False)  # type: ignore[assignment]
    require(query.dtype == key.dtype == value.dtype, "Attention needs inputs of one dtype.")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    require(attn_mask is None or attn_mask.is_floating_point(), "attn_mask must be bool or float.")
    with casts:
        given = {"query": query, "key": key, "value": value, "attn_mask": attn_mask, **options}
        return _unfused_attention(stream, **given)[0]


def _cast(x: Tensor | None, device: str) -> Any:
    if x is None or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    return x.to(torch.get_autocast_dtype(device))


def _recurrent(
    run: Callable[..., Any], stream: Stream, hx: Any, params: list[Tensor], **given: Any
) -> tuple[Tensor, ...]:
    """Run one layer at a time, with dropout in between. Time comes first, as in `recurrent`."""
    layers, both_ways = given["num_layers"], given["bidirectional"]
    options = [given["has_biases"], 1, 0.0, True, both_ways]
    is_packed, swap = "data" in given, given.get("batch_first")
    x = given["data"] if is_packed else given["input"]
    x = x.transpose(0, 1) if swap else x
    count, directions, states = len(params) // layers, 2 if both_ways else 1, []
    for layer in range(layers):
        x = _dropout(stream, x, given["dropout"]) if layer else x
        rows = slice(layer * directions, (layer + 1) * directions)
        first = hx[rows] if isinstance(hx, Tensor) else [part[rows] for part in hx]
        own = params[layer * count : (layer + 1) * count]
        # A mapped key makes the input of later layers mapped, and the fused kernels cannot be.
        with batchable() if levels.is_mapped(x) else contextlib.nullcontext():
            if is_packed:
                x, *last = run(x, given["batch_sizes"], first, own, *options)
            else:
                x, *last = run(x, first, own, *options, False)
        states.append(last)
    return x.transpose(0, 1) if swap else x, *[torch.cat(parts) for parts in zip(*states)]


LAYERS: dict[str, Callable[..., Any]] = {
    "dropout": _dropout,
    "feature_dropout": functools.partial(_dropout, channels=True),
    "alpha_dropout": functools.partial(_dropout, alpha=True),
    "feature_alpha_dropout": functools.partial(_dropout, channels=True, alpha=True),
    "native_dropout": _native_dropout,
    "rrelu": _rrelu,
    "rrelu_with_noise": _rrelu,
    "rrelu_with_noise_functional": _rrelu_and_slopes,
    "scaled_dot_product_attention": _attention,
    "_scaled_dot_product_attention_math": _unfused_attention,
    **{
        name: functools.partial(_recurrent, getattr(torch, name))
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
}
