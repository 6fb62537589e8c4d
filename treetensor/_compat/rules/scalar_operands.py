"""0-D operands, to which torch gives rights that a mapped one loses with its hidden axes.

A 0-D tensor does not widen a result of its own kind, and may stay on the CPU when the other
operands are on a device. These functions take tensors, or nodes with the same attributes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch


def _kind(dtype: torch.dtype) -> int:
    """The rank of a dtype's kind in torch's promotion: integer, then floating, then complex."""
    return 2 if dtype.is_complex else int(dtype.is_floating_point)


def promoted(value: Any, operands: Sequence[Any]) -> Any:
    """`value`, in the dtype that torch would promote it to beside `operands` if it is 0-D."""
    dtypes = [x.dtype for x in operands if x.ndim and x.dtype != torch.bool]
    if value.ndim or not dtypes:
        return value
    dtype = functools.reduce(torch.promote_types, dtypes)
    needs_cast = value.dtype not in (dtype, torch.bool) and _kind(value.dtype) <= _kind(dtype)
    return value.to(dtype) if needs_cast else value


def device_for_scalars(name: str, operands: Sequence[Any]) -> torch.device | None:
    """The device to which the 0-D CPU operands of the call `name` must move, if there is one."""
    elsewhere = [x for x in operands if not x.is_cpu]
    if len(elsewhere) in (0, len(operands)):
        return None
    if name == "to" or name.endswith("_as") or name.startswith("new_"):
        return None  # these only copy a property of their other operand
    return elsewhere[0].device if any([x.is_cpu and not x.ndim for x in operands]) else None
