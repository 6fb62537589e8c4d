"""The formula of dropout, for where torch's kernels cannot serve: with a key, or a dynamic size."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_SELU_FLOOR = 1.7580993408473766  # minus the value that SELU tends to on the left
# torch's operators, each with its options for `dropout`.
DROPOUTS: dict[str, dict[str, Any]] = {
    "dropout": {},
    "feature_dropout": {"channels": True},
    "alpha_dropout": {"alpha": True},
    "feature_alpha_dropout": {"channels": True, "alpha": True},
}


def _global_mask(shape: Any, dtype: torch.dtype, device: Any, kept: float, scale: float) -> Tensor:
    return (torch.rand(shape, device=device) < kept).to(dtype) * scale


def dropout(
    input: Tensor,
    p: float,
    draw_mask: Callable[..., Tensor] = _global_mask,
    channels: bool = False,
    alpha: bool = False,
) -> Tensor:
    """Drop entries, or whole `channels`. `alpha` keeps SELU's mean and variance.

    `draw_mask` gives entries that are `scale` with the probability `kept`, and otherwise 0.
    """
    if p in (0, 1):
        return input * 0 if p else input
    if not 0 < p < 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    shape, dtype = input.shape, input.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"Dropout needs a floating input, not {dtype}.")
    if channels:
        if len(shape) < 2:
            raise RuntimeError("Dropout of channels needs an input with 2 axes or more.")
        shape = torch.Size([*shape[:2], *[1] * (len(shape) - 2)])
    scale = 1 / math.sqrt((_SELU_FLOOR**2 * p + 1) * (1 - p)) if alpha else 1 / (1 - p)
    mask = draw_mask(shape, dtype.to_real(), input.device, 1 - p, scale)
    return input * mask + (mask - scale * (1 - p)) * _SELU_FLOOR if alpha else input * mask
