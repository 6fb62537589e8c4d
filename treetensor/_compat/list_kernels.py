"""torch's private kernels that take whole lists of tensors, as an optimizer's step needs them.

They have no vmap rule, and some have no derivative, so ask `can_fuse` first.
"""

from typing import Any

import torch
from torch import Tensor

from treetensor._compat.fast_paths import any_requires_grad, optional
from treetensor._compat.levels import in_dual_level, is_eager

PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])


def _add_each(tensors: list[Tensor], others: list[Tensor], alpha: Any = 1) -> list[Tensor]:
    return [torch.add(x, y, alpha=alpha) for x, y in zip(tensors, others)]


def _multiply_each(tensors: list[Tensor], factor: Any) -> list[Tensor]:
    return [x * factor for x in tensors]


def _norm_each(tensors: list[Tensor], order: int, dtype: torch.dtype) -> list[Tensor]:
    return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]


add_all = optional("_foreach_add", _add_each)
multiply_all = optional("_foreach_mul", _multiply_each)
norm_all = optional("_foreach_norm", _norm_each)
_fused_adam = optional("_fused_adam_")


def can_fuse(values: list[Any]) -> bool:
    """Whether all values are ordinary tensors, and no transform, compiler or derivative acts."""
    if not is_eager() or in_dual_level() or not PLAIN_TYPES.issuperset(map(type, values)):
        return False
    return not (torch.is_grad_enabled() and any_requires_grad(values))


def has_adam_kernel(tensor: Tensor) -> bool:
    """Whether `add_adam_step` takes tensors of this dtype and device."""
    return _fused_adam is not None and not tensor.is_complex() and (tensor.is_cpu or tensor.is_cuda)


def add_adam_step(
    totals: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    counts: Tensor,
    lr: float,
    betas: tuple[float, float],
    eps: float,
) -> None:
    """Advance both moments in place, and add Adam's step to `totals`.

    The kernel ignores strides, so all tensors must be contiguous. `counts` has the number of this
    step for each tensor, from 1.
    """
    _fused_adam(
        totals,
        grads,
        means,
        squares,
        [],
        counts.float().unbind(),
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=0.0,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )
