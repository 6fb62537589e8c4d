"""Turn the leading axes of a tree into plates, and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor._axes.slots import HIDE, REVEAL, slots_along
from treetensor._errors import PlateError
from treetensor._plates.core.frame import Frame, check_rank, draws_by_plate
from treetensor._plates.core.plate import Plate, name_of, plate_list
from treetensor._plates.core.plated import (
    Plated,
    axes_to_plates,
    frame_of,
    is_plated,
    merged_frame,
    plates_to_axes,
)
from treetensor._tree.leaves import ARRAYS, has_own_axes, show_path
from treetensor._tree.walk import Path, flatten_checked, tree_leaves


def plates_of(tree: Any) -> tuple[Plate, ...]:
    """The plates of all values in a tree, sorted by name.

    >>> tt.plates_of({"x": tt.tag(torch.ones(3, 2), "rows", "columns")})
    (Plate('columns', 2), Plate('rows', 3))
    """
    return merged_frame(tree_leaves(tree, is_plated)).plates


def tag(tree: Any, *plates: str | Plate) -> Any:
    """Turn the leading axes of each tensor into plates. A str takes its size from the data.

    >>> tt.tag({"x": torch.ones(3, 2)}, "data")
    {'x': Plated(float32[2], plates={'data': 3})}
    """
    for plate in plate_list(plates):
        if isinstance(tree, (Tensor, Plated)):
            found = _measure(tree, 0 if tree.ndim else None, plate, ())
            tree = axes_to_plates(tree, [found], Frame.of_one(found))
        else:
            tree = _tag_tree(tree, plate)
    return tree


def _tag_tree(tree: Any, plate: str | Plate) -> Any:
    slots, rebuild = slots_along([tree], 0, HIDE)
    frame, values = None, []
    done: dict[Any, Any] = {}
    for slot in slots:
        value = slot.values[0]
        # A wrapper's roles may exempt a field. Any other array must have the axis.
        if isinstance(value, ARRAYS) and (slot.axis is not None or slot.owner is None):
            key = (id(value) if isinstance(value, np.ndarray) else value, slot.axis)
            if key not in done:
                array = torch.tensor(value) if isinstance(value, np.ndarray) else value
                plate = _measure(array, slot.axis, plate, slot.path)
                frame = frame or Frame.of([plate])
                done[key] = axes_to_plates(array, [plate], frame, slot.axis or 0)
            value = done[key]
        values.append(value)
    if frame is None:
        raise PlateError(
            f"There is no tensor to carry the plate {name_of(plate)!r}. Pass a tensor, or a tree "
            "of them; torch.tensor(values) converts a list of numbers."
        )
    return rebuild(values)


def _measure(value: Any, axis: int | None, plate: str | Plate, path: Path) -> Plate:
    name = name_of(plate)
    if frame_of(value).get(name) is not None:
        raise PlateError(
            f"The value at {show_path(path)} has the plate {name!r} already. Pick another name."
        )
    if axis is None:
        raise PlateError(
            f"The value at {show_path(path)} has no leading axis left to become the plate {name!r}. "
            "Tag only the batched values: a plain tensor is the same for all elements."
        )
    size = value.shape[axis]
    if isinstance(plate, str):
        return Plate(plate, size)
    if size != plate.size:
        raise PlateError(
            f"The plate {name!r} has size {plate.size}, but the value at {show_path(path)} has "
            f"{size} along its axis {axis}. Make them agree."
        )
    return plate


def untag(tree: Any, *names: str | Plate) -> Any:
    """Turn plates back into leading axes, in the order given: by default all, in name order.

    A value with no plate left is a plain tensor. One that has none of the named plates stays as
    it is, and one that has some is expanded along the others.

    >>> x = tt.tag(torch.ones(3, 2), "rows", "columns")
    >>> tt.untag(x, "columns", "rows").shape
    torch.Size([2, 3])
    """
    frame = merged_frame(tree_leaves(tree, is_plated))
    plates = [frame.find(name) for name in plate_list(names)] if names else list(frame.plates)
    check_rank(plates, "Take off a few at a time, and squeeze those of size 1.")
    leaves, treedef = flatten_checked(tree, has_own_axes)
    done: dict[Plated, Any] = {}
    results = []
    for leaf in leaves:
        if has_own_axes(leaf) and _loses_any(leaf, plates):
            if not isinstance(leaf, Plated):
                leaf = _untag_node(leaf, plates)
            else:
                if leaf not in done:  # tied values stay tied
                    done[leaf] = plates_to_axes(leaf, plates)
                leaf = done[leaf]
        results.append(leaf)
    return treedef.unflatten(results)


def _loses_any(node: Any, plates: list[Plate]) -> bool:
    frame = merged_frame(tree_leaves(node, is_plated))
    names = {plate.name for plate in plates if frame.get(plate.name) is not None}
    homes = draws_by_plate(frame)
    for name in sorted(names):
        left = [draw for draw in homes.get(name, ()) if draw not in names]
        if left:
            raise PlateError(
                f"The draw {left[0]!r} lives in the plate {name!r}, so its rows must stay apart. "
                f"To inspect the value, take both off: tt.untag(x, {left[0]!r}, {name!r})."
            )
    return bool(names)


def _untag_node(node: Any, plates: list[Plate]) -> Any:
    for plate in reversed(plates):
        slots, rebuild = slots_along([node], 0, REVEAL)
        node = rebuild(
            [
                plates_to_axes(slot.values[0], [plate], slot.axis or 0)
                if isinstance(slot.values[0], (Tensor, Plated))
                and (slot.axis is not None or frame_of(slot.values[0]).get(plate.name))
                else slot.values[0]
                for slot in slots
            ]
        )
    return node
