"""Writes to a tensor that inductor, torch.compile's default backend, gets wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treetensor._compat.levels import values_hidden

# The in-place methods that inductor runs as a loop over positions, while it reads their operands.
_SCATTERS = frozenset(
    "index_add_ index_copy_ index_fill_ index_put_ index_reduce_ put_ scatter_ scatter_add_ "
    "scatter_reduce_".split()
)
# On a slice of bools these give C++ that does not compile, unless another operation comes last.
_LOGICAL = frozenset(
    "__iadd__ __imul__ __iand__ __ior__ __ixor__ add_ mul_ bitwise_and_ bitwise_or_ bitwise_xor_ "
    "logical_and_ logical_or_ logical_xor_ copy_".split()
)


def lasting_copy(tensor: Tensor) -> Tensor:
    """A copy that is really made. inductor drops a `clone`, as in `x[order] = x.clone()`."""
    if not values_hidden():
        return tensor.clone()
    return torch.where(tensor.new_ones((), dtype=torch.bool), tensor, tensor)


def safe_operand(value: Any) -> Any:
    """An operand of a scatter, kept apart from the memory that compiled code is writing to."""
    if not values_hidden():
        return value
    if type(value) in (tuple, list):
        return type(value)([safe_operand(x) for x in value])
    return lasting_copy(value) if isinstance(value, Tensor) else value


def surely(condition: bool) -> bool:
    """`condition`, or False if it is about a size that compiled code learns only from a mask."""
    if not values_hidden():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # noqa: PLC0415 (slow import)

    return guard_or_false(condition)


def mended_write(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, which is the in-place method or operator `name`, in a form that inductor gets right."""

    def scatter(target: Any, *args: Any, **kwargs: Any) -> Any:
        keywords = {key: safe_operand(value) for key, value in kwargs.items()}
        return fn(target, *safe_operand(args), **keywords)

    def combine(target: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(target, Tensor) or target.dtype != torch.bool:
            return fn(target, *args, **kwargs)
        return target.copy_(lasting_copy(fn(target.clone(), *args, **kwargs)))

    if not values_hidden():
        return fn
    return scatter if name in _SCATTERS else combine if name in _LOGICAL else fn
