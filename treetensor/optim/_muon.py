"""Muon (Jordan et al., 2024), which steps along the nearest orthogonal matrix."""

import math
from typing import Any

import torch

from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor.optim._groups import LeafGroup
from treetensor.optim._leafwise import Leafwise, add_decay, checked_rates, descend
from treetensor.optim._leaves import ParamLeaves
from treetensor.optim._optimizer import Optimizer
from treetensor.optim._rates import Rate
from treetensor.optim._settings import Scalar, as_node, checked_count, checked_flag, checked_scalar

_PRODUCT_DTYPE = torch.bfloat16


def _orthogonalise(group: LeafGroup, grads: list[Any]) -> list[Any]:
    settings = group.settings
    means = group.average(group.moments[0], grads, settings["momentum"])
    group.moments = [means]
    ahead = group.average(grads, means, 1 - settings["momentum"]) if settings["nesterov"] else means
    return [_newton_schulz(x, settings).to(group.dtype) * _gain(x.shape, settings) for x in ahead]


def _newton_schulz(matrix: Any, settings: dict[str, Any]) -> Any:
    """Push all singular values towards 1, by a quintic polynomial. As in torch, in bfloat16."""
    linear, cubic, quintic = settings["ns_coefficients"]
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.transpose(0, 1) if is_tall else matrix).to(_PRODUCT_DTYPE)
    x = x / torch.linalg.vector_norm(x).clamp(min=settings["eps"])
    for _ in range(settings["ns_steps"]):
        gram = x @ x.transpose(0, 1)
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.transpose(0, 1) if is_tall else x


def _gain(shape: torch.Size, settings: dict[str, Any]) -> float:
    if settings["adjust_lr_fn"] == "match_rms_adamw":
        return 0.2 * math.sqrt(max(shape))
    return math.sqrt(max(1, shape[0] / max(shape[1], 1)))


@as_node
class Muon(Leafwise):
    _formulas, _static_names = (_orthogonalise, add_decay, descend), ("ns_coefficients",)

    def _moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def _rates(self, count: Any, leaves: ParamLeaves) -> Any:
        for i, x in zip(leaves.positions, leaves.tensors):
            if x.ndim != 2 or x.dtype.is_complex:
                raise StructureError(
                    f"muon trains real matrices, but the parameter at {leaves.show(i)} is "
                    f"{describe(x)}. Give it to another optimizer, with optim.partition."
                )
        return super()._rates(count, leaves)


def muon(
    lr: Rate,
    weight_decay: Rate = 0.1,
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> Optimizer:
    """Make an optimizer for matrices that takes the steps of `torch.optim.Muon`.

    Args:
        lr, weight_decay: As in `adamw`.
        momentum, nesterov: The decay rate of the running mean, and whether to look ahead.
        ns_coefficients, eps, ns_steps: The polynomial of the Newton-Schulz iteration, the least
            norm that it divides by, and its number of steps.
        adjust_lr_fn: How a matrix's shape scales its step: "original" or "match_rms_adamw".

    Returns:
        An `Optimizer`. Its state is a dict of `count` and `momentum_buffer`.

    Raises:
        StructureError: From `init` and `update`, if a parameter is no real matrix.

    >>> opt, params = tt.optim.muon(1.0), torch.zeros(2, 2)
    >>> grads = torch.tensor([-9.0, -1.0]).diag()
    >>> opt.update(grads, opt.init(params), params)[0].diag().round()
    tensor([1., 1.])
    """
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ValueError(f"adjust_lr_fn is {adjust_lr_fn!r}. Give 'original' or 'match_rms_adamw'.")
    if not isinstance(ns_coefficients, (tuple, list)) or len(ns_coefficients) != 3:
        raise ValueError(f"ns_coefficients is {describe(ns_coefficients)}. Give three numbers.")
    return Muon(
        **checked_rates(lr, weight_decay),
        momentum=checked_scalar(momentum, "momentum", 1),
        nesterov=checked_flag(nesterov, "nesterov"),
        ns_coefficients=tuple([float(x) for x in ns_coefficients]),
        eps=float(checked_scalar(eps, "eps")),
        ns_steps=checked_count(ns_steps, "ns_steps", 0),
        adjust_lr_fn=adjust_lr_fn or "original",
    )
