"""Results whose derivatives torch computes in ways that torch.func forbids or cannot batch."""

from typing import Any

import torch
from torch import Tensor

from treetensor import _torch


class _GammaSlope(torch.autograd.Function):
    """The derivative of a gamma draw by its concentration, with the batching rule it lacks."""

    @staticmethod
    def forward(concentration: Tensor, draw: Tensor) -> Tensor:
        return _torch.standard_gamma_grad(concentration, draw)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        raise NotImplementedError("torch has no second derivative of a gamma draw.")

    @staticmethod
    def vmap(info: Any, dims: Any, *tensors: Tensor) -> tuple[Tensor, int]:
        leading = [x[None] if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims)]
        return _GammaSlope.apply(*torch.broadcast_tensors(*leading)), 0


class _Gamma(torch.autograd.Function):
    """Ties a finished draw to its concentration."""

    generate_vmap_rule = True

    @staticmethod
    def forward(concentration: Tensor, draw: Tensor) -> Tensor:
        return draw.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return cotangent * _GammaSlope.apply(*ctx.saved_tensors), None


def gamma(concentration: Tensor, **options: Any) -> Tensor:
    """A reparameterised draw from Gamma(concentration, 1)."""
    draw: Tensor = _Gamma.apply(
        concentration, _torch.standard_gamma(concentration.detach(), **options)
    )
    return draw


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
    normaliser, pullback = _torch.differentiating(torch.func.vjp)(p._log_normalizer, *ours)[:2]
    result: Tensor = q._log_normalizer(*theirs) - normaliser
    for x, y, mean in zip(ours, theirs, pullback(torch.ones_like(normaliser))):
        term = (y - x) * mean
        event = x.ndim - len(p.batch_shape)
        result = result - (term.flatten(-event).sum(-1) if event > 0 else term)
    return result
