"""`vmap` for any tree. `_axes/slots.py` works out what an axis number means for each node."""

import functools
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
    Slots,
    common_size,
    concat_slots,
    fixed_slot,
    slots_along,
)
from treetensor._compat.interrupts import NO_MODE, run_under
from treetensor._compat.rules.function_mode import batchable
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import is_inexact, show_path
from treetensor._tree.lifted_values import TENSORS, raw_of, with_raw
from treetensor._tree.pairing import pair_with_prefix
from treetensor._tree.split import Split, merge_by_key
from treetensor._tree.walk import Tree, flatten_checked
from treetensor.func._flat_calls import P, named_after


def vmap(
    func: Callable[P, Tree],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[P, Tree]:
    """Make a function that runs `func` on each row of its arguments, all at once.

    Strings, numbers and `None` pass through unchanged, in both the arguments and the result. Axis
    numbers count the batch axes of a distribution, the element axes of a `Plated`, and the batch
    and then the sequence of a `TensorWrapper`.

    Args:
        func: A function of one row. Its keyword arguments are not mapped.
        in_dims: The axis to map: an int, or a prefix of the positional arguments, paired with them
            by key. `None` marks a part that is not mapped.
        out_dims: Where the mapped axis goes in the result, in the same form.
        randomness: "error" forbids random operations, "same" gives all rows the same draw, and
            "different" draws anew for each row, from every distribution.
        chunk_size: How many rows to compute at once. The default is all.

    Returns:
        A function with the parameters of `func`, which returns its results stacked.

    Raises:
        StructureError: At the call, if the dims do not match their trees, the mapped sizes differ,
            there is no tensor to map, or a result that differs between rows gets no axis.
        TypeError: At the call, if the dims hold something other than ints and `None`.

    >>> scale = func.vmap(lambda row: {"y": row["x"] * row["k"], "mode": "train"})
    >>> scale({"x": torch.tensor([1, 2]), "k": 10})
    {'y': tensor([10, 20]), 'mode': 'train'}
    """

    def mapped(*args: Any, **kwargs: Any) -> Any:
        inputs = _split_by_dims(args, in_dims, HIDE)
        _check_inputs(inputs, in_dims)
        results = []

        def flat(*tensors: Tensor) -> list[Tensor]:
            result = run_under(batchable(), func, *inputs.fill(tensors), **kwargs)
            # As in torch, out_dims may be a tuple of one axis if the result is one tensor.
            lone = isinstance(result, Tensor) and type(out_dims) is tuple and len(out_dims) == 1
            outputs = _split_by_dims(result, out_dims[0] if lone else out_dims, REVEAL)
            _check_outputs(outputs)
            results.append(outputs)
            return outputs.tensors

        empty = inputs.tensors[0].shape[inputs.axes[0]] == 0
        chunks = None if empty else chunk_size
        run = torch.func.vmap(flat, tuple(inputs.axes), 0, randomness, chunk_size=chunks)
        run = functools.partial(run_under, NO_MODE, run)
        tensors = _run_empty(run, inputs) if empty else run(*inputs.tensors)
        outputs = results[-1]
        return outputs.fill([x.movedim(0, i) if i else x for x, i in zip(tensors, outputs.axes)])

    return named_after(func, mapped)


class AxisSplit(Split):
    """A tree, split into the raw tensors of the slots that have an axis, and the rest.

    Attributes:
        axes: That axis, for each of `tensors`.
        plated: Those of `positions` whose tensor was inside a `Plated`.
    """

    def __init__(self, slots: Slots) -> None:
        self.slots, rebuild = slots
        values = [slot.values[0] for slot in self.slots]
        positions, axes = [], []
        self.plated: list[int] = []
        for i, slot in enumerate(self.slots):
            if slot.axis is not None and isinstance(values[i], TENSORS):
                positions.append(i)
                axes.append(slot.axis)
                if not isinstance(values[i], Tensor):
                    self.plated.append(i)
                    values[i] = raw_of(values[i])
        super().__init__(values, rebuild, positions, lambda raw: merge_by_key(raw, raw, axes))
        self.axes = self.per_tensor(axes)

    def leaves_with(self, tensors: Sequence[Any], others: Sequence[Any] | None = None) -> list[Any]:
        leaves = super().leaves_with(tensors, others)
        for i in self.plated:
            leaves[i] = with_raw(self.slots[i].values[0], leaves[i])
        return leaves


def _split_by_dims(tree: Any, dims: Any, change: str) -> AxisSplit:
    name = "in_dims" if change == HIDE else "out_dims"
    parts, outer = pair_with_prefix(tree, dims, name)
    groups = []
    for path, subtree, dim in parts:
        if dim is None:
            groups.append(fixed_slot([subtree], path))
        elif isinstance(dim, int) and not isinstance(dim, bool):
            groups.append(slots_along([subtree], dim, change, path))
        else:
            raise TypeError(
                f"{name} holds {describe(dim)} at {show_path(path)}. Use an int or None."
            )
    return AxisSplit(concat_slots(groups, outer))


def _run_empty(run: Callable[..., Any], inputs: AxisSplit) -> Any:
    """Run a mapped function on zero rows.

    torch reads the first row to find the dtype of arithmetic on 0-D tensors, and fails if there is
    none. The function then runs on one made-up row, which is sliced off again. The results are
    detached, because a gradient through that row could be 0 times infinity.
    """
    try:
        return run(*inputs.tensors)
    except IndexError:
        rows = [
            x.new_full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), 1 if is_inexact(x) else 0)
            for x, axis in zip(inputs.tensors, inputs.axes)
        ]
        return [x.detach()[:0] for x in run(*rows)]


def _check_inputs(inputs: AxisSplit, in_dims: Any) -> None:
    for slot in inputs.slots:
        if slot.axis is not None and isinstance(slot.values[0], np.ndarray):
            raise StructureError(
                f"vmap cannot map the NumPy array at {show_path(slot.path)}. Make it a tensor, "
                "or give it None in in_dims."
            )
    if not inputs.tensors:
        raise StructureError(
            f"With in_dims={describe(in_dims)}, no positional argument holds a tensor with an axis "
            "to map. Pass one; to map over plates, use tt.vmap."
        )
    common_size([inputs.slots[i] for i in inputs.positions])


def _check_outputs(outputs: AxisSplit) -> None:
    """Refuse a result that differs between rows but gets no mapped axis."""
    for slot, value in zip(outputs.slots, outputs.others):
        if type(value) is Rows:  # compiled code must not read a list that holds no tensor
            value = None if value.sealed else value.value
        if value is not None and any(_varies_by_row(leaf) for leaf in flatten_checked(value)[0]):
            raise StructureError(
                f"The result at {show_path(slot.path)} differs from row to row, but it gets no "
                "mapped axis. " + (slot.hint or "Give it an axis in out_dims.")
            )


def _varies_by_row(leaf: Any) -> bool:
    """Whether the innermost running `vmap` maps a leaf. The compiler cannot tell vmaps apart."""
    if not (isinstance(leaf, Tensor) and _compat.is_batched(leaf)):
        return False
    return is_compiling() or _compat.is_at_top_level(leaf)
