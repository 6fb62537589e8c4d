"""`stack`, `cat` and `unstack`, which act along a plate here and leave an axis to `_axes`."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch

from treetensor._axes import indexing, joining
from treetensor._axes.slots import Slot, leaf_columns
from treetensor._errors import PlateError
from treetensor._plates.core import along
from treetensor._plates.core.plate import Plate
from treetensor._plates.core.plated import plates_to_axes
from treetensor._tree.leaves import ARRAYS
from treetensor._tree.walk import Tree


def stack(trees: Iterable[Tree], dim: int | str | Plate = 0) -> Tree:
    """Stack the tensors of several trees along a new axis or plate.

    Args:
        trees: Trees of one structure. Their constants must be equal, and are passed on.
        dim: The position of the new axis, counted as in `tree_index`; or a new plate, or its
            name.

    Returns:
        One tree of that structure.

    Raises:
        StructureError: If there is no tree, `dim` is out of range, or the trees differ in their
            structure, their constants or their shapes.
        PlateError: If the trees have the plate already.

    >>> tt.stack([{"x": torch.tensor(1), "name": "a"}, {"x": torch.tensor(2), "name": "a"}])
    {'x': tensor([1, 2]), 'name': 'a'}
    """
    trees = list(trees)
    if not (isinstance(dim, (str, Plate)) and trees):
        return joining.stack(trees, cast(int, dim))
    along.check_new(along.values_of(trees, "stack")[2], dim, "stack")
    return cast(Tree, _join(trees, None, along.successor([], dim, len(trees), None)))


def cat(trees: Iterable[Tree], dim: int | str | Plate = 0) -> Tree:
    """Concatenate the tensors of several trees along an existing axis or plate.

    Args:
        trees: Trees of one structure. Their constants and 0-D tensors must be equal, and are passed
            on.
        dim: The axis to join along, counted as in `tree_index`; or the name of a data plate; or
            the result's `Plate`, to give it a total.

    Returns:
        One tree of that structure.

    Raises:
        StructureError: If there is no tree, `dim` is out of range, or the trees differ in their
            structure, their constants or the sizes of their other axes.
        PlateError: If a tree lacks the plate, a draw lives in it, or its total would be lost.

    >>> tt.cat([{"x": torch.tensor([1])}, {"x": torch.tensor([2, 3])}])
    {'x': tensor([1, 2, 3])}
    """
    trees = list(trees)
    if not (isinstance(dim, (str, Plate)) and trees):
        return joining.cat(trees, cast(int, dim))
    name, total = (dim, None) if isinstance(dim, str) else (dim.name, dim.total)
    old = [along.data_plates(along.values_of(x, "cat")[2], name, "cat")[0] for x in trees]
    size = sum([plate.size for plate in old])
    if total is None and any([along.is_scaled(plate) for plate in old]):
        raise PlateError(
            f"cat would lose the totals of {old[:4]}, which may be samples of one set or of "
            f"several. Pass tt.Plate({name!r}, {size}, total=...) as dim."
        )
    return cast(Tree, _join(trees, old, along.successor(old, dim, size, None)))


def _join(trees: list[Any], old: list[Plate] | None, new: Plate) -> Any:
    """Concatenate trees along the plate that each has in `old`, or stack them if that is None."""
    columns, paths, treedef = leaf_columns(trees, along.is_whole, ())
    joined = []
    for column, path in zip(columns, paths):
        if old is None and isinstance(column[0], ARRAYS):
            parts = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in column]
        elif old is not None and any([along.has_any(x, old[:1]) for x in column]):
            parts = [plates_to_axes(x, [plate]) for x, plate in zip(column, old)]
        else:
            hint = f"To join it, make it a tensor{'' if old is None else ' with that plate'}."
            joined.append(joining.agreed_value(Slot(path, column, None, hint)))
            continue
        joined.append(along.with_plate(joining.join_slot(Slot(path, parts, 0), old is None), new))
    return treedef.unflatten(joined)


def unstack(tree: Tree, dim: int | str | Plate = 0) -> list[Tree]:
    """Take a tree apart along an axis or plate. This undoes `stack`.

    Args:
        tree: A tree whose tensors have one size along `dim`.
        dim: The axis to remove, counted as in `tree_index`; or a data plate, or its name.

    Returns:
        One tree for each entry along the axis. Constants and 0-D tensors are repeated in each.

    Raises:
        StructureError: If the sizes differ, `dim` is out of range, or no tensor has an axis.
        PlateError: If the tree lacks the plate, or a draw lives in it.

    >>> tt.unstack({"x": torch.tensor([1, 2]), "name": "a"})
    [{'x': tensor(1), 'name': 'a'}, {'x': tensor(2), 'name': 'a'}]
    """
    if not isinstance(dim, (str, Plate)):
        return indexing.unstack(tree, dim)
    leaves, treedef, frame = along.values_of(tree, "unstack")
    plates = along.data_plates(frame, dim, "unstack")
    columns = [
        plates_to_axes(x, plates).unbind(0) if along.has_any(x, plates) else [x] * plates[0].size
        for x in leaves
    ]
    return [treedef.unflatten(row) for row in zip(*columns)]
