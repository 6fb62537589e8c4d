"""Rows of a struct that are cut out only when they are used, for the `DataLoader`.

A loader asks for a list of rows, and hands it to a `collate_fn`, which may do anything with it.
Most only stack the rows again. So each row is a true struct with no values yet: it has the whole
tensors in `_origin`, and its `_position` there. Stacking such rows takes one gather for each
tensor. Any other use of a row calls `Store._cut_out`, which makes it what `s[position]` gives.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor import _compat
from treetensor._struct.allowed_values import all_plain
from treetensor._struct.store import Store

_INTEGERS = frozenset({int, np.int32, np.int64})


def rows_at(struct: Store, positions: Sequence[Any]) -> list[Any] | None:
    """The rows at `positions`, or None if they must be cut out now, as for an error."""
    tensors = struct._values()
    if not (_compat.is_eager() and all_plain(tensors)) or _compat.in_dual_level():
        return None
    if type(positions) is not list or not positions or not set(map(type, positions)) <= _INTEGERS:
        return None
    last = max(positions)
    if min(positions) < 0 or not all(_can_wait(tensor, last) for tensor in tensors):
        return None
    layout = struct._layout
    rows = list(map(object.__new__, itertools.repeat(type(struct), len(positions))))
    for row, position in zip(rows, map(int, positions)):
        row._layout, row._origin, row._position = layout, tensors, position
    return rows


def _can_wait(tensor: Tensor, position: int) -> bool:
    """Whether `tensor[position]` is valid, and the same whenever it is computed."""
    if tensor.requires_grad or tensor.is_nested or tensor.layout is not torch.strided:
        return False
    shape = tensor.shape
    if len(shape) >= 4 and not tensor.is_contiguous():  # stack keeps channels last, a gather not
        return False
    return len(shape) > 0 and position < shape[0]


def gather(rows: list[Any]) -> Any:
    """Stack rows of one origin, or return None if there are others, or any has been cut out."""
    origin = rows[0]._origin
    if origin is None:
        return None
    try:
        positions = [row._position for row in rows if row._origin is origin]
        if len(positions) != len(rows):
            return None
        index = torch.from_numpy(np.array(positions, np.int64))
        gathered = [
            tensor.index_select(0, index if tensor.is_cpu else index.to(tensor.device))
            for tensor in origin
        ]
    except (AttributeError, RuntimeError):  # a row is no struct, or a dtype has no gather
        return None
    return rows[0]._new(rows[0]._layout, gathered)
