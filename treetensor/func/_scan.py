"""`scan`, written as a Python loop because torch's own fails under grad and vmap.

The inputs are taken apart once and the outputs stacked once, so that the time of the backward pass
grows linearly with the number of steps. `_compiled_scan` keeps torch.compile from unrolling it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor._axes.indexing import unstack
from treetensor._axes.joining import stack
from treetensor._axes.slots import has_own_rules, leaf_columns
from treetensor._compat import write_count
from treetensor._compat.dynamo.loop_counters import run_step
from treetensor._compat.dynamo.loop_tracing import can_trace_loops
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import ARRAYS, NUMBERS, is_lifted
from treetensor._tree.lifted_values import TENSORS
from treetensor._tree.walk import tree_leaves
from treetensor.func._carries import (
    as_tensor,
    check_carry,
    keeps_shape_and_dtype,
    number_dtype,
    snapshot,
    with_new_containers,
    with_own_tensors,
)
from treetensor.func._compiled_scan import CompiledScan, split_for_loop

Carry = TypeVar("Carry")


def scan(
    fn: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Loop over the leading axis of `xs`, and carry a state from each step to the next.

    `torch.compile` compiles the step once for all rows. It unrolls a short scan, and one whose step
    has side effects or draws from torch's generator.

    Args:
        fn: One step, as `fn(carry, x) -> (carry, y)`. It must keep the carry's structure, shapes
            and dtypes.
        init: The first carry. The steps get a copy, to which they may write.
        xs: A tree whose rows are the `x` of each step.
        length: The number of steps. It is needed only if `xs` has no leaves.
        reverse: Whether to go from the last row to the first.

    Returns:
        The last carry and the stacked `y`, which is in the order of `xs` even with `reverse`.
        Python numbers in `y` are stacked into tensors. With no steps, the result is `(init, None)`.

    Raises:
        StructureError: If a step does not return a pair or changes the form of the carry, or if
            `length` is missing, negative or not the number of rows.

    >>> func.scan(lambda total, x: (total + x, total), torch.tensor(0), torch.tensor([1, 2, 3]))
    (tensor(6), tensor([0, 1, 3]))
    """
    carry, floats = with_own_tensors(init), number_dtype(init, xs)
    ys: list[Any] = []
    with_tensors = functools.partial(_with_tensors, floats)
    inputs = split_for_loop(xs, length) if can_trace_loops() else None
    if inputs is not None:
        loop = CompiledScan(functools.partial(_take_step, fn), with_tensors, *inputs, reverse)
        carry, ys = loop.try_steps(carry)
        result = loop.finish(ys)
        if result is not None:
            return result
    rows, outputs = _inputs_per_step(xs, length), _Outputs()
    for done in range(len(ys), len(rows)):
        step = len(rows) - 1 - done if reverse else done
        carry, y = _take_step(fn, carry, rows[step], step)
        ys.append(outputs.keep(y))
    outputs.check()
    return carry, stack(with_tensors(ys[::-1] if reverse else ys)) if ys else None


def _take_step(fn: Any, carry: Any, x: Any, step: int) -> tuple[Any, Any]:
    before = snapshot(carry)  # taken before the call, since fn may change its carry
    result = run_step(fn, with_new_containers(carry), x)
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise StructureError(
            f"scan's function must return (carry, y), but it returned {describe(result)}. "
            "Return (carry, None) if there is no y."
        )
    check_carry(before, result[0], keeps_shape_and_dtype, f"Step {step} of scan changed the carry")
    # The compiler cannot count writes, but it drops the copies that are needless.
    return result[0], with_own_tensors(result[1]) if is_compiling() else result[1]


class _Outputs:
    """Keeps each `y` from the writes of later steps, as it may share memory with the carry.

    Most steps write to nothing. So the first `y` is copied, and the others only if a write to that
    one's original shows that they need it.
    """

    def __init__(self) -> None:
        self.first: list[tuple[Tensor, int]] = []  # each tensor, with its count of writes
        self.not_copied: list[tuple[Tensor, int]] = []

    def keep(self, y: Any) -> Any:
        if is_compiling():
            return with_own_tensors(y)
        leaves = [y] if isinstance(y, Tensor) else tree_leaves(y)
        counts = [(x, write_count(x)) for x in leaves if isinstance(x, Tensor)]
        if not self.first:
            self.first = counts
        elif not (_was_written(self.first) or torch.is_inference_mode_enabled()):
            self.not_copied += counts
            return y
        return with_own_tensors(y)

    def check(self) -> None:
        if _was_written(self.not_copied):
            raise StructureError(
                "A step of scan wrote in place to the y of an earlier step. Return a clone as y."
            )


def _was_written(counts: list[tuple[Tensor, int]]) -> bool:
    return any([write_count(x) != count for x, count in counts])


def _with_tensors(floats: torch.dtype | None, ys: list[Any]) -> list[Any]:
    """The `y` of several steps, with tensors in place of Python numbers."""
    if not any(isinstance(leaf, NUMBERS) for leaf in tree_leaves(ys, has_own_rules)):
        return ys
    found, _, treedef = leaf_columns(ys, has_own_rules, ())
    return [treedef.unflatten(row) for row in zip(*[_as_tensors(c, floats) for c in found])]


def _as_tensors(column: Any, floats: torch.dtype | None) -> list[Any]:
    """Turn the numbers in a column into tensors, like the tensors beside them."""
    tensors = [x for x in column if isinstance(x, TENSORS)]
    like = tensors[0] if tensors else torch.zeros((), dtype=torch.bool)
    return [as_tensor(x, like, floats) if isinstance(x, NUMBERS) else x for x in column]


def _inputs_per_step(xs: Any, length: int | None) -> list[Any]:
    if length is not None and length < 0:
        raise StructureError(f"scan got length={length}. It must be 0 or more.")
    if not tree_leaves(xs):
        if length is None:
            raise StructureError("scan has nothing to loop over. Pass xs or length.")
        return [xs] * length
    if not any([isinstance(leaf, ARRAYS) and leaf.ndim for leaf in tree_leaves(xs, is_lifted)]):
        raise StructureError(
            f"scan loops over axis 0 of the tensors in xs, but xs is {describe(xs)}. Pass a "
            "tensor, tt.untag a plated series, or give a number of steps as length=."
        )
    rows = unstack(xs)
    if length is not None and length != len(rows):
        raise StructureError(
            f"scan got length={length}, but xs has {len(rows)} rows. Leave length out."
        )
    return rows
