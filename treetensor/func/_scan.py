"""scan as a Python loop, since torch's own fails under grad and vmap.

The inputs are unbound once and the outputs stacked once, so that the backward pass is linear too.
"""

from collections.abc import Callable
from typing import Any

import torch

from treetensor._axes.indexing import unstack
from treetensor._axes.joining import stack
from treetensor._axes.slots import leaf_columns
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import ARRAYS, NUMBERS, has_own_axes, has_roles, is_lifted, show_path
from treetensor._tree.pairing import flatten_like
from treetensor._tree.walk import Path, is_node, one_level, paths_of, tree_flatten, tree_leaves

Outline = tuple[list[Any], Any, list[Any]]


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Loop `fn(carry, x) -> (carry, y)` over the leading axis of `xs`, or `length` times.

    It gives the last carry and the stacked `y`, in the order of `xs` even with `reverse`. The carry
    keeps its structure, shapes and dtypes. Python numbers in `y` are stacked into tensors. With no
    steps, the result is `(init, None)`.

    >>> func.scan(lambda total, x: (total + x, total), torch.tensor(0), torch.tensor([1, 2, 3]))
    (tensor(6), tensor([0, 1, 3]))
    """
    rows = _rows(xs, length)
    carry, ys = init, []
    for step in reversed(range(len(rows))) if reverse else range(len(rows)):
        before = _outline(carry)  # first, as fn may write to its carry
        result = fn(carry, rows[step])
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise StructureError(
                f"scan's function must return (carry, y), but it returned {describe(result)}. "
                "Return (carry, None) if there is no y."
            )
        carry, y = result
        _check_carry(before, carry, step)
        ys.append(y)
    return carry, _stack(ys[::-1] if reverse else ys) if ys else None


def _stack(ys: list[Any]) -> Any:
    if not any(isinstance(leaf, NUMBERS) for leaf in tree_leaves(ys, has_own_axes)):
        return stack(ys)
    found, _, treedef = leaf_columns(ys, has_own_axes, ())
    return stack([treedef.unflatten(row) for row in zip(*[_as_tensors(c) for c in found])])


def _as_tensors(column: Any) -> list[Any]:
    """A number takes the dtype and device of the tensors that other steps give in its place."""
    tensors = [x for x in column if isinstance(x, torch.Tensor) or is_lifted(x)]
    like = tensors[0] if tensors else torch.zeros((), dtype=torch.bool)
    zero = torch.zeros((), dtype=like.dtype, device=like.device)
    return [zero + x if isinstance(x, NUMBERS) else x for x in column]


def _rows(xs: Any, length: int | None) -> list[Any]:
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


def _outline(tree: Any) -> Outline:
    """The leaves and structure of a carry. A wrapper is opened apart, as its lists may change."""
    leaves, treedef = tree_flatten(tree, _is_whole)
    inner = [_outline(one_level(leaf)[0]) if has_roles(leaf) else None for leaf in leaves]
    return leaves, treedef, inner


def _is_whole(value: Any) -> bool:
    return is_lifted(value) or has_roles(value)


def _check_carry(before: Outline, carry: Any, step: int, path: Path = ()) -> None:
    leaves, treedef, inner = before
    found, structure = tree_flatten(carry, _is_whole)
    if structure != treedef:
        try:
            found = flatten_like(treedef.unflatten(leaves), treedef, carry, _is_whole, path)
        except StructureError as error:
            raise StructureError(f"Step {step} of scan changed the carry. {error}") from None
    paths = paths_of(treedef) if any(inner) else []
    for i, (old, new, fields) in enumerate(zip(leaves, found, inner)):
        if fields is not None and type(new) is type(old):
            _check_carry(fields, one_level(new)[0], step, path + paths[i])
        elif fields is not None or not _same_kind(old, new):
            raise StructureError(
                f"Step {step} of scan changed the carry at {show_path(path + paths_of(treedef)[i])} "
                f"from {describe(old)} to {describe(new)}. Give init the shapes and dtypes that "
                "the function returns."
            )


def _same_kind(old: Any, new: Any) -> bool:
    """Plates may come and go, and a Python number may turn into a 0-D tensor."""
    if not isinstance(new, ARRAYS):
        return not isinstance(old, ARRAYS) and not is_node(new)
    if not isinstance(old, ARRAYS):
        return isinstance(old, NUMBERS) and new.ndim == 0
    return bool(old.shape == new.shape and old.dtype == new.dtype)  # type: ignore[union-attr]
