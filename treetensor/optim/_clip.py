"""Clip gradients by their joint norm (Pascanu et al., 2013)."""

from typing import Any

import torch

from treetensor._compat.list_kernels import can_fuse, multiply_all, norm_all
from treetensor._plates.core.plated import is_narrow
from treetensor._tree.lifted_values import wide_dtype, widen
from treetensor.optim._groups import as_factor, safe_sqrt
from treetensor.optim._leaves import ParamLeaves
from treetensor.optim._optimizer import BuiltIn, Extras, Optimizer
from treetensor.optim._settings import Scalar, as_node, beside, checked_scalar

_NORM_OFFSET = 1e-6  # what torch.nn.utils.clip_grad_norm_ adds to the norm


@as_node
class ClipByNorm(BuiltIn):
    def _init(self, leaves: ParamLeaves) -> Any:
        return {}

    def _update(self, grads: Any, state: Any, leaves: ParamLeaves, extras: Extras) -> Any:
        self._check_state(state, ())
        gradients = leaves.read_gradients(grads)
        given = [x for x in gradients if x is not None]
        clipped = iter(_clip(given, self._settings["max_norm"], leaves.uniform))
        return leaves.build_updates([None if x is None else next(clipped) for x in gradients]), {}


def _clip(grads: list[Any], max_norm: Any, uniform: bool) -> list[Any]:
    if not grads:
        return []
    first = grads[0]
    if can_fuse(grads if isinstance(max_norm, float) else [*grads, max_norm]) and (
        uniform or len({(x.dtype, x.device) for x in grads}) == 1
    ):
        norms = torch.stack(norm_all(grads, 2, dtype=torch.float32 if is_narrow(first) else None))
        factor = _factor(torch.linalg.vector_norm(norms), max_norm)
        if factor.dtype == first.dtype:
            return list(multiply_all(grads, factor))
    else:
        squares = [beside(_sum_of_squares(x), first.device) for x in grads]
        factor = _factor(safe_sqrt(sum(squares[1:], squares[0])), max_norm)
    return [_scaled(x, factor) for x in grads]


def _sum_of_squares(grad: Any) -> Any:
    grad = widen(grad)
    return (grad.conj() * grad).real.sum() if grad.dtype.is_complex else (grad * grad).sum()


def _factor(norm: Any, max_norm: Any) -> Any:
    """`min(1, max_norm / norm)`, in a form whose derivative is finite if `max_norm` is not."""
    norm = norm + _NORM_OFFSET
    if isinstance(max_norm, float):
        return norm.clamp(max=max_norm) / norm
    return torch.minimum(norm, as_factor(max_norm, norm.dtype, norm.device)) / norm


def _scaled(grad: Any, factor: Any) -> Any:
    """The product in the gradient's dtype. A narrow one could not hold a small factor."""
    dtype = wide_dtype(grad.dtype)
    factor = as_factor(factor, dtype, grad.device)
    return grad * factor if grad.dtype == dtype else (grad.to(dtype) * factor).to(grad.dtype)


def clip_by_norm(max_norm: Scalar) -> Optimizer:
    """Make an optimizer that only scales the gradients, as `torch.nn.utils.clip_grad_norm_` does.

    The norm is that of all leaves together. Each element of a plate has its own norm.

    Args:
        max_norm: The largest norm that passes unscaled: a number, a 0-D tensor or a `Plated`.

    Returns:
        An `Optimizer` to put first in a `chain`. Its state is an empty dict.

    >>> from treetensor import optim
    >>> clip, params = optim.clip_by_norm(1.0), [torch.zeros(1), torch.zeros(1)]
    >>> clip.update([torch.tensor([3.0]), torch.tensor([4.0])], clip.init(params), params)[0]
    [tensor([0.6000]), tensor([0.8000])]
    """
    return ClipByNorm(max_norm=checked_scalar(max_norm, "max_norm", limit=None))
