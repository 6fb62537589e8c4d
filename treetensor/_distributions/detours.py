"""The two results that torch computes with autograd calls which torch.func forbids."""

from typing import Any

import torch
from torch import Tensor

from treetensor import _torch


def dirichlet(concentration: Tensor) -> Tensor:
    """A reparameterised Dirichlet draw, as normalised gammas.

    Gamma(a) underflows for small a, so its logarithm is drawn as that of Gamma(a + 1) * U ** (1/a).
    """
    info = torch.finfo(concentration.dtype)
    uniform = torch.rand(
        concentration.shape, dtype=concentration.dtype, device=concentration.device
    )
    logs = _torch.standard_gamma(concentration + 1).log() + (-uniform).log1p() / concentration
    draw = logs.softmax(-1)
    # Off the boundary, as torch's draws are, so that log_prob stays finite.
    return draw.clamp(info.tiny, 1 - info.eps / 2)


def bregman_divergence(p: Any, q: Any) -> Tensor:
    """The KL divergence within one exponential family, from the gradient of its log normaliser."""
    ours, theirs = tuple(p._natural_params), tuple(q._natural_params)
    normaliser, pullback = torch.func.vjp(p._log_normalizer, *ours)[:2]
    result: Tensor = q._log_normalizer(*theirs) - normaliser
    for x, y, mean in zip(ours, theirs, pullback(torch.ones_like(normaliser))):
        term = (y - x) * mean
        event = x.ndim - len(p.batch_shape)
        result = result - (term.flatten(-event).sum(-1) if event > 0 else term)
    return result
