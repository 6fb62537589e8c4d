"""Calls that one element refuses, and whose batching rules would mix the elements instead.

They take a mapped axis for an axis that an operand lacks. `tests/sweep/refused_samples.py` finds
them. Each test takes the call's arguments under torch's names.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from treetensor._compat.rules.vmap_autocast import tensors_in
from treetensor._compat.rules.vmap_rules import RULES, apply_rule


def _has_rows(input: Any = None, b: Any = None, *args: Any, **kwargs: Any) -> bool:
    """Whether a vector on the right of a linear system has an entry for each equation."""
    matrix, vector = kwargs.get("A", input), kwargs.get("B", b)
    return bool(vector.ndim != 1 or matrix.shape[-2:-1] == vector.shape)


def _has_axes(input: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> bool:
    return input.ndim >= (1 if isinstance(normalized_shape, int) else len(normalized_shape))


FITS: dict[Any, Callable[..., bool]] = {
    **dict.fromkeys([torch.multinomial, Tensor.multinomial], lambda input, *_, **k: input.ndim > 0),
    **dict.fromkeys(
        [torch.tril, torch.triu, Tensor.tril, Tensor.triu, Tensor.tril_, Tensor.triu_],
        lambda input, *_, **k: input.ndim > 1,
    ),
    **dict.fromkeys(
        [torch.linalg.householder_product, torch.orgqr, Tensor.orgqr],
        lambda input, *_, **k: input.ndim > 1,
    ),
    **dict.fromkeys([F.layer_norm, torch.layer_norm, torch.native_layer_norm], _has_axes),
    **dict.fromkeys([torch.linalg.lstsq, torch.linalg.solve, torch.linalg.solve_ex], _has_rows),
    torch.searchsorted: lambda sorted_sequence, *_, **k: sorted_sequence.ndim > 0,
}


def check_ranks(func: Any, args: Any, kwargs: Any) -> Any:
    """A rewrite that refuses what one element would, and then applies any rule of `func`."""
    if apply_rule(func, args, kwargs, _fits) is False:
        shapes = [tuple(x.shape) for x in tensors_in([*args, *kwargs.values()])]
        raise RuntimeError(
            f"{func.__name__} cannot take one element's operands, of shapes {shapes}."
        )
    return apply_rule(func, args, kwargs) if func in RULES else NotImplemented


def _fits(func: Any, *args: Any, **kwargs: Any) -> bool:
    return FITS[func](*args, **kwargs)
