"""`scan`, written as a Python loop because torch's own fails under grad and vmap.

The inputs are taken apart once and the outputs stacked once, so that the time of the backward pass
grows linearly with the number of steps.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from treetensor._axes.indexing import unstack
from treetensor._axes.joining import stack
from treetensor._axes.slots import has_own_rules, leaf_columns
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import ARRAYS, NUMBERS, has_roles, is_lifted, show_path
from treetensor._tree.pairing import flatten_like
from treetensor._tree.walk import Path, is_node, one_level, paths_of, tree_flatten, tree_leaves

Carry = TypeVar("Carry")
Snapshot = tuple[list[Any], Any, list[Any]]


def scan(
    fn: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Loop over the leading axis of `xs`, and carry a state from each step to the next.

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
    rows = _inputs_per_step(xs, length)
    carry, ys = init, []
    for step in reversed(range(len(rows))) if reverse else range(len(rows)):
        before = _snapshot(carry)  # taken before the call, since fn may change its carry
        result = fn(carry, rows[step])
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise StructureError(
                f"scan's function must return (carry, y), but it returned {describe(result)}. "
                "Return (carry, None) if there is no y."
            )
        carry, y = result
        _check_carry(before, carry, step)
        ys.append(y)
    return carry, _stack_outputs(ys[::-1] if reverse else ys) if ys else None


def _stack_outputs(ys: list[Any]) -> Any:
    """Stack the `y` of all steps. Python numbers become tensors first."""
    if not any(isinstance(leaf, NUMBERS) for leaf in tree_leaves(ys, has_own_rules)):
        return stack(ys)
    found, _, treedef = leaf_columns(ys, has_own_rules, ())
    return stack([treedef.unflatten(row) for row in zip(*[_as_tensors(c) for c in found])])


def _as_tensors(column: Any) -> list[Any]:
    """Turn the numbers in a column into tensors, on the device of the tensors beside them.

    They also take the dtype of those tensors, unless a number needs a wider kind.
    """
    tensors = [x for x in column if isinstance(x, torch.Tensor) or is_lifted(x)]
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
    rows = unstack(xs)
    if length is not None and length != len(rows):
        raise StructureError(
            f"scan got length={length}, but xs has {len(rows)} rows. Leave length out."
        )
    return rows


def _snapshot(tree: Any) -> Snapshot:
    """Record the leaves and the structure of a carry, to compare it after a step.

    Each wrapper gets a snapshot of its own fields, because its lists are allowed to change.
    """
    leaves, treedef = tree_flatten(tree, _is_plated_or_wrapper)
    inner = [_snapshot(one_level(leaf)[0]) if has_roles(leaf) else None for leaf in leaves]
    return leaves, treedef, inner


def _is_plated_or_wrapper(value: Any) -> bool:
    return is_lifted(value) or has_roles(value)


def _check_carry(before: Snapshot, carry: Any, step: int, path: Path = ()) -> None:
    """Raise an error if a step changed the structure, a shape or a dtype of the carry."""
    leaves, treedef, inner = before
    found, structure = tree_flatten(carry, _is_plated_or_wrapper)
    if structure != treedef:
        try:
            old_carry = treedef.unflatten(leaves)
            found = flatten_like(old_carry, treedef, carry, _is_plated_or_wrapper, path)
        except StructureError as error:
            raise StructureError(f"Step {step} of scan changed the carry. {error}") from None
    paths = paths_of(treedef) if any(inner) else []
    for i, (old, new, fields) in enumerate(zip(leaves, found, inner)):
        if fields is not None and type(new) is type(old):
            _check_carry(fields, one_level(new)[0], step, path + paths[i])
        elif fields is not None or not _keeps_shape_and_dtype(old, new):
            raise StructureError(
                f"Step {step} of scan changed the carry at "
                f"{show_path(path + paths_of(treedef)[i])} from {describe(old)} to "
                f"{describe(new)}. Give init the shapes and dtypes that the function returns."
            )


def _keeps_shape_and_dtype(old: Any, new: Any) -> bool:
    """Whether a leaf of the carry kept its form.

    It may gain or lose plates, and a Python number may turn into a 0-D tensor.
    """
    if not isinstance(new, ARRAYS):
        return not isinstance(old, ARRAYS) and not is_node(new)
    if not isinstance(old, ARRAYS):
        return isinstance(old, NUMBERS) and new.ndim == 0
    return bool(old.shape == new.shape and old.dtype == new.dtype)  # type: ignore[union-attr]
