"""vmap for mixed trees. Each node says which of its axes a number means: see `_tree.slots`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor import _compat
from treetensor._axes.rows import Rows
from treetensor._axes.slots import (
    HIDE,
    REVEAL,
    Slot,
    Slots,
    common_size,
    concat_slots,
    first_value,
    slots_along,
)
from treetensor._compat.function_mode import batchable
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import Lifted, is_inexact, show_path
from treetensor._tree.pairing import pair_with_prefix
from treetensor._tree.walk import flatten_checked
from treetensor.func._flat_calls import named_after, raw_of, with_raw


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Map `func` over one axis of any tree. Strings, numbers and `None` pass through, in and out.

    `in_dims` and `out_dims` pair by key. They count the batch axes of a distribution, the element
    axes of a `Plated`, and the batch and then the sequence of a `TensorWrapper`. With
    `randomness="different"`, every distribution draws anew for each row.

    >>> scale = func.vmap(lambda row: {"y": row["x"] * row["k"], "mode": "train"})
    >>> scale({"x": torch.tensor([1, 2]), "k": 10})
    {'y': tensor([10, 20]), 'mode': 'train'}
    """

    def mapped(*args: Any, **kwargs: Any) -> Any:
        inputs = _Mapped(args, in_dims, HIDE)
        _check_inputs(inputs, in_dims)
        results = []

        def flat(*tensors: Tensor) -> list[Tensor]:
            with batchable():
                result = func(*inputs.fill(tensors), **kwargs)
            # As in torch, a tuple of one axis serves for a lone tensor.
            lone = isinstance(result, Tensor) and type(out_dims) is tuple and len(out_dims) == 1
            outputs = _Mapped(result, out_dims[0] if lone else out_dims, REVEAL)
            _check_outputs(outputs)
            results.append(outputs)
            return outputs.tensors

        empty = inputs.tensors[0].shape[inputs.axes[0]] == 0
        chunks = None if empty else chunk_size
        run = torch.func.vmap(flat, tuple(inputs.axes), 0, randomness, chunk_size=chunks)
        tensors = _run_empty(run, inputs) if empty else run(*inputs.tensors)
        outputs = results[-1]
        return outputs.fill([x.movedim(0, i) if i else x for x, i in zip(tensors, outputs.axes)])

    return named_after(func, mapped)


class _Mapped:
    """The distinct tensors of a tree that have, or will get, the mapped axis, and those axes."""

    def __init__(self, tree: Any, dims: Any, change: str) -> None:
        name = "in_dims" if change == HIDE else "out_dims"
        parts, outer = pair_with_prefix(tree, dims, name)
        groups: list[Slots] = []
        for path, subtree, dim in parts:
            if dim is None:
                groups.append(([Slot(path, [subtree], None)], first_value))
            elif isinstance(dim, int) and not isinstance(dim, bool):
                groups.append(slots_along([subtree], dim, change, path))
            else:
                raise TypeError(
                    f"{name} holds {describe(dim)} at {show_path(path)}. Use an int or None."
                )
        self.slots, self.rebuild = concat_slots(groups, outer)
        self.tensors: list[Tensor] = []
        self.axes: list[int] = []
        self.positions: list[int | None] = []
        seen: dict[int, dict[Tensor, int]] = {}
        for slot in self.slots:
            value, axis = slot.values[0], slot.axis
            if axis is None or not isinstance(value, (Tensor, Lifted)):
                self.positions.append(None)
                continue
            raw = raw_of(value)
            position = seen.setdefault(axis, {}).setdefault(raw, len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(raw)
                self.axes.append(axis)
            self.positions.append(position)

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        values = [
            slot.values[0] if i is None else with_raw(slot.values[0], tensors[i])
            for slot, i in zip(self.slots, self.positions)
        ]
        return self.rebuild(values)


def _run_empty(run: Callable[..., Any], inputs: _Mapped) -> Any:
    """torch reads the first row to find the dtype of arithmetic on 0-D tensors, so lend it one."""
    try:
        return run(*inputs.tensors)
    except IndexError:
        rows = [
            x.new_full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), 1 if is_inexact(x) else 0)
            for x, axis in zip(inputs.tensors, inputs.axes)
        ]
        # The made-up row must send nothing back, not even 0 times infinity.
        return [x.detach()[:0] for x in run(*rows)]


def _check_inputs(inputs: _Mapped, in_dims: Any) -> None:
    for slot in inputs.slots:
        if slot.axis is not None and isinstance(slot.values[0], np.ndarray):
            raise StructureError(
                f"vmap cannot map the NumPy array at {show_path(slot.path)}. Make it a tensor, or give "
                "it None in in_dims."
            )
    if not inputs.tensors:
        raise StructureError(
            f"With in_dims={describe(in_dims)}, no positional argument holds a tensor with an axis "
            "to map. Pass one; to map over plates, use tt.vmap."
        )
    common_size([slot for slot, i in zip(inputs.slots, inputs.positions) if i is not None])


def _check_outputs(outputs: _Mapped) -> None:
    for slot, position in zip(outputs.slots, outputs.positions):
        value = slot.values[0]
        if type(value) is Rows:  # compiled code must not read a list that holds no tensor
            value = None if value.sealed else value.value
        if position is None and any(_varies(leaf) for leaf in flatten_checked(value)[0]):
            raise StructureError(
                f"The result at {show_path(slot.path)} differs from row to row, but it gets no mapped "
                "axis. " + (slot.hint or "Give it an axis in out_dims.")
            )


def _varies(leaf: Any) -> bool:
    if not (isinstance(leaf, Tensor) and _compat.is_batched(leaf)):
        return False
    return is_compiling() or _compat.is_at_top_level(leaf)
