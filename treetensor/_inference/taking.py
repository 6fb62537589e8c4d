"""Pick elements of a data plate by an index, as a hierarchical model does with its groups."""

import dataclasses
from typing import Any, cast

import torch
from torch import Tensor

from treetensor import _compat
from treetensor._errors import PlateError
from treetensor._inference.draw import Draw
from treetensor._plates.core.frame import Frame
from treetensor._plates.core.plate import Plate
from treetensor._plates.core.plated import (
    Plated,
    data_and_axes,
    frame_of,
    make_plated,
    merged_frame,
    plates_to_axes,
)
from treetensor._plates.core.tagging import has_hidden_lists
from treetensor._tree.describe import describe
from treetensor._tree.walk import Tree, flatten_checked


def take(tree: Tree, plate: str | Plate, index: Tensor | Plated | int) -> Tree:
    """Pick elements of a data plate by an integer index, whose plates take its place.

    Draws that live in `plate` are no longer independent from one element of the result to the next.
    `expectation` is then unbiased for `Pathwise`, and refuses every other estimator for those
    draws and for their ancestors in `plate`. `marginalize` refuses to sum over them.

    Args:
        tree: A plated value, or a tree of them. Values that lack `plate` stay as they are.
        plate: The data plate to pick from.
        index: One position for each element of its own plates, which may include `plate`.

    Returns:
        The tree, with the plates of `index` in place of `plate`.

    Raises:
        PlateError: If the tree has no such data plate, or the index is not one integer for each
            element, or is negative or too large; or if `plate` has a `total` and the index has data
            plates without one.

    >>> effect = tt.tag(torch.tensor([10.0, 20.0]), "county")
    >>> county_of_house = tt.tag(torch.tensor([1, 1, 0]), "house")
    >>> tt.untag(tt.take(effect, "county", county_of_house), "house")
    tensor([20., 20., 10.])
    """
    leaves, treedef = flatten_checked(tree, _is_whole)
    found = _source_plate(leaves, plate)
    positions = _checked_index(index, found)
    _check_total(found, frame_of(positions))
    picked = [_take(x, found, positions) if frame_of(x).get(found.name) else x for x in leaves]
    return cast(Tree, treedef.unflatten(picked))


def _is_whole(value: Any) -> bool:
    return isinstance(value, (Plated, Draw)) or has_hidden_lists(value)


def _source_plate(leaves: list[Any], plate: str | Plate) -> Plate:
    for leaf in leaves:
        if _is_whole(leaf) and not isinstance(leaf, Plated):
            raise PlateError(
                f"take cannot pick from a {type(leaf).__name__}, as only its tensors would follow. "
                "Pass the plated values alone, such as a draw's .value."
            )
    found = merged_frame(leaves).find(plate)
    if found._sample:
        raise PlateError(
            f"{found.name!r} is the plate of a draw, whose outcomes are weighted together. take "
            "picks from a data plate."
        )
    if found._links:
        raise PlateError(
            f"The draw {found._links[0]!r} lives in the plate {found.name!r}, but tt.vmap hides it "
            "here. Call take outside tt.vmap."
        )
    return found


def _checked_index(index: Any, plate: Plate) -> Any:
    index = index if isinstance(index, (Tensor, Plated)) else torch.as_tensor(index)
    dtype = index.dtype
    if index.ndim or dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        raise PlateError(
            f"take needs one integer for each element of the index, but found {describe(index)}. "
            + ("Tag its axes, as in tt.tag(index, 'house')." if index.ndim else "Use index.long().")
        )
    index = index.long()
    data = data_and_axes(index)[0]
    problem = f"An index is outside the plate {plate.name!r}. Number its elements from 0"
    inside = _compat.all_true((data >= 0) & (data < plate.size))
    if _compat.values_hidden():
        _compat.assert_async(inside, f"{problem}.")
    elif not inside.is_meta and not inside:
        raise PlateError(f"{problem} to {plate.size - 1}; negative positions are not allowed.")
    return index


def _check_total(plate: Plate, index: Frame) -> None:
    """Refuse to replace a plate whose sums are scaled by plates that say nothing of their own."""
    rows = [other for other in index.plates if not other._sample]
    if plate.total is None or plate.total == plate.size or index.get(plate.name):
        return
    if rows and all([other.total is None for other in rows]):
        name, size = rows[0].name, rows[0].size
        raise PlateError(
            f"take would lose the total of {plate!r}, as the plate {name!r} of the index has none. "
            f"Give it one: total={size * plate.total / max(plate.size, 1):g} scales its sums as "
            f"those of {plate.name!r} are, and total={size} leaves them unscaled."
        )


def _take(value: Plated, plate: Plate, index: Any) -> Any:
    data, axes = data_and_axes(value)
    plates = [
        dataclasses.replace(other, _taken=True) if plate.name in other._links else other
        for other in value._frame.plates
    ]
    frame = Frame.of(plates)
    if plate.name in axes:
        return plates_to_axes(Plated(data, frame, axes), [plate])[index]
    return make_plated(data, frame.without([plate.name]).merge(frame_of(index)), axes)
