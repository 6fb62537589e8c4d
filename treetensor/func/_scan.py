"""`scan`, written as a Python loop because torch's own fails under grad and vmap.

The inputs are taken apart once and the outputs stacked once, so that the time of the backward pass
grows linearly with the number of steps. `_compiled_scan` keeps torch.compile from unrolling it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from treetensor._axes.indexing import unstack
from treetensor._axes.joining import stack
from treetensor._axes.slots import has_own_rules, leaf_columns
from treetensor._compat import write_count
from treetensor._compat.dynamo.loop_tracing import can_trace_loops
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import ARRAYS, NUMBERS, is_lifted
from treetensor._tree.lifted_values import TENSORS
from treetensor._tree.walk import tree_flatten, tree_leaves
from treetensor.func._carries import (
    check_carry,
    keeps_shape_and_dtype,
    snapshot,
    with_new_containers,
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
        init: The first carry.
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
    carry = init
    ys: list[Any] = []
    inputs = split_for_loop(xs, length) if can_trace_loops() else None
    if inputs is not None:
        loop = CompiledScan(functools.partial(_take_step, fn), _with_tensors, *inputs, reverse)
        carry, ys = loop.try_steps(init)
        result = loop.finish(ys)
        if result is not None:
            return result
    rows = _inputs_per_step(xs, length)
    for done in range(len(ys), len(rows)):
        step = len(rows) - 1 - done if reverse else done
        carry, y = _take_step(fn, carry, rows[step], step)
        ys.append(y)
    return carry, stack(_with_tensors(ys[::-1] if reverse else ys)) if ys else None


def _take_step(fn: Any, carry: Any, x: Any, step: int) -> tuple[Any, Any]:
    before = snapshot(carry)  # taken before the call, since fn may change its carry
    tensors = [leaf for leaf in before[0] if isinstance(leaf, torch.Tensor)]
    writes = None if is_compiling() else list(map(write_count, tensors))
    result = fn(with_new_containers(carry), x)
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise StructureError(
            f"scan's function must return (carry, y), but it returned {describe(result)}. "
            "Return (carry, None) if there is no y."
        )
    check_carry(before, result[0], keeps_shape_and_dtype, f"Step {step} of scan changed the carry")
    # The compiler cannot count writes, so there any step may have written to its carry.
    if writes is None or writes != list(map(write_count, tensors)):
        return result[0], _apart_from(result[1], tensors)
    return result[0], result[1]


def _apart_from(y: Any, carried: list[torch.Tensor]) -> Any:
    """`y` with copies in place of the carry's tensors, which the next step may write to again."""
    leaves, treedef = tree_flatten(y, has_own_rules)
    is_carried = [any([leaf is tensor for tensor in carried]) for leaf in leaves]
    copies: list[Any] = [x.clone() if shared else x for x, shared in zip(leaves, is_carried)]
    return treedef.unflatten(copies) if any(is_carried) else y


def _with_tensors(ys: list[Any]) -> list[Any]:
    """The `y` of several steps, with tensors in place of Python numbers."""
    if not any(isinstance(leaf, NUMBERS) for leaf in tree_leaves(ys, has_own_rules)):
        return ys
    found, _, treedef = leaf_columns(ys, has_own_rules, ())
    return [treedef.unflatten(row) for row in zip(*[_as_tensors(c) for c in found])]


def _as_tensors(column: Any) -> list[Any]:
    """Turn the numbers in a column into tensors, on the device of the tensors beside them.

    They also take the dtype of those tensors, unless a number needs a wider kind.
    """
    tensors = [x for x in column if isinstance(x, TENSORS)]
    like = tensors[0] if tensors else torch.zeros((), dtype=torch.bool)
    zero = torch.zeros((), dtype=like.dtype, device=like.device)
    return [zero + x if isinstance(x, NUMBERS) else x for x in column]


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
