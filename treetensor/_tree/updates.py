"""Add a tree of updates to a tree of values."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor._compat.list_kernels import add_all, can_fuse
from treetensor._compat.neighbours.tensordicts import is_non_tensor
from treetensor._compat.pytree import match_exactly
from treetensor._errors import StructureError
from treetensor._tree.history import detached, drops_history
from treetensor._tree.leaves import Lifted, is_lifted, same_values
from treetensor._tree.lifted_values import (
    TENSORS,
    element_mismatch,
    holds_tensor,
    unwrap_non_tensor,
    widen,
)
from treetensor._tree.packed import packing_error, packing_positions
from treetensor._tree.pairing import flatten_updates
from treetensor._tree.sharing import refuse_shared
from treetensor._tree.values import flatten_values
from treetensor._tree.walk import Tree, paths_of, show_leaf_path, tree_flatten

_shape = operator.attrgetter("shape")
_kind = operator.attrgetter("dtype", "layout")
_FUSED_KINDS = [{(torch.float32, torch.strided)}, {(torch.float64, torch.strided)}]


def apply_updates(
    tree: Tree,
    updates: Any,
    scale: float | Tensor | Lifted = 1.0,
    *,
    differentiable: bool | None = None,
) -> Tree:
    """Compute `tree + scale * updates`, leaf by leaf.

    Args:
        tree: The values to update, such as a model's parameters.
        updates: A tree with the same keys, where a dict may stand for a struct or the reverse.
            `None` leaves a leaf or a subtree unchanged.
        scale: The factor of each update, such as minus the learning rate. It may be a `Plated`.
        differentiable: Whether the result has autograd history, which `.backward()` through steps
            needs. By default it has none. Inside `func.grad` and its kin it always has.

    Returns:
        A new tree with the structure and dtypes of `tree`. An updated value gains the plates of its
        update and of `scale`.

    Raises:
        StructureError: If the structures or shapes differ, one tensor stands at two places, or
            an update would change the dtype of an integer or bool tensor.
        ValueError: If `tree` or `scale` requires grad, and `differentiable` is left out.

    >>> tt.apply_updates({"w": torch.ones(1), "n": 3}, {"w": torch.ones(1), "n": None}, -0.5)
    {'w': tensor([0.5000]), 'n': 3}
    """
    leaves, treedef = flatten_values(tree)
    show = functools.partial(show_leaf_path, treedef)
    refuse_shared(leaves, show)
    steps = match_exactly(treedef, updates)
    if steps is not None and type(scale) in (int, float) and _can_add_at_once(leaves, steps):
        return treedef.unflatten(add_all(leaves, steps, alpha=scale))
    if drops_history(differentiable, leaves, show, [scale] if isinstance(scale, TENSORS) else []):
        if differentiable is False:
            return apply_updates(*detached((tree, updates, scale)))
        updates, steps = detached((updates, steps))
    if isinstance(scale, Tensor) and scale.ndim:  # it broadcasts against the raw leaves
        steps = flatten_updates(tree, treedef, updates)
    elif steps is None or is_compiling() or any([is_lifted(x) for x in (scale, *steps)]):
        # Add whole Plated values, so that plates are matched by name. Compiled code always does,
        # because a Plated that was rebuilt from its raw tensor would make the next call recompile.
        raw = leaves
        leaves, treedef = tree_flatten(tree, holds_tensor)
        unplated = treedef.unflatten(raw) if any([is_lifted(x) for x in leaves]) else tree
        steps = flatten_updates(unplated, treedef, updates)
        steps = [unwrap_non_tensor(x) for x in steps]
    for i in packing_positions(tree, leaves):
        if steps[i] is not None and not same_values(leaves[i], steps[i]):
            raise packing_error(paths_of(treedef)[i][:-1])
        steps[i] = None
    return treedef.unflatten(
        [_updated(x, step, scale, treedef, i) for i, (x, step) in enumerate(zip(leaves, steps))]
    )


def _can_add_at_once(leaves: list[Any], steps: list[Any]) -> bool:
    """Whether all are ordinary tensors of one wide dtype, with matching shapes."""
    tensors = leaves + steps
    return (
        can_fuse(tensors)
        and set(map(_kind, tensors)) in _FUSED_KINDS
        and list(map(_shape, leaves)) == list(map(_shape, steps))
    )


def _updated(leaf: Any, step: Any, scale: Any, treedef: Any, position: int) -> Any:
    """`leaf + scale * step`, in float32 at least, so that a narrow leaf is rounded only once."""
    if step is None:
        return leaf
    if not isinstance(leaf, TENSORS):
        return leaf if isinstance(leaf, str) or is_non_tensor(leaf) else leaf + scale * step
    problem = element_mismatch(leaf, step)
    if problem:
        raise StructureError(f"The update at {show_leaf_path(treedef, position)} {problem}.")
    is_one = not isinstance(scale, TENSORS) and scale == 1
    new = widen(leaf) + (widen(step) if is_one else widen(scale) * widen(step))
    if is_lifted(scale) and new.shape != leaf.shape:
        raise StructureError(
            f"The scale has shape {tuple(scale.shape)}, which would change the shape of the value "
            f"at {show_leaf_path(treedef, position)}. Give one number for each element."
        )
    if new.dtype == leaf.dtype:
        return new
    if not (leaf.dtype.is_floating_point or leaf.dtype.is_complex):
        raise StructureError(
            f"The update at {show_leaf_path(treedef, position)} would turn {leaf.dtype} into "
            f"{new.dtype}. Give None as the update of an integer or bool tensor."
        )
    return new.to(leaf.dtype)
