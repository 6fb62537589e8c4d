"""What `pad` was asked for, and how one array or list grows by it."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from treetensor._axes.rows import Rows, derive_rows
from treetensor._axes.slots import Slot, Slots
from treetensor._errors import StructureError
from treetensor._tree.leaves import expand_keys, show_path
from treetensor._tree.walk import Path


class Padding:
    """The options of one call of `pad`.

    Attributes:
        paths: The places padded so far. `check_fields` refuses a value that was given for another.
    """

    def __init__(self, value: Any, side: str, multiple_of: int) -> None:
        if side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {side!r}.")
        whole = isinstance(multiple_of, (int, np.integer)) and not isinstance(multiple_of, bool)
        if not whole or multiple_of < 1:
            raise ValueError(f"multiple_of must be an int of 1 or more, not {multiple_of!r}.")
        self.value, self.left, self.multiple_of = value, side == "left", int(multiple_of)
        self.paths: dict[Path, None] = {}

    def grow_all(self, views: Sequence[Slots], sizes: Sequence[dict[Any, Any]]) -> list[Any]:
        """Rebuild each row with its sequences grown to the longest that they are in any row.

        `views` has the slots of each row, and `sizes` their `sizes_by_owner`.
        """
        lengths: dict[Any, int] = {}
        for owner in dict.fromkeys([owner for found in sizes for owner in found]):
            longest = max([found.get(owner) or 0 for found in sizes])
            lengths[owner] = (longest + self.multiple_of - 1) // self.multiple_of * self.multiple_of
        samples = _sample_entries([slot for slots, _ in views for slot in slots])
        grown = []
        for (slots, rebuild), found in zip(views, sizes):
            counts = [lengths[slot.owner] - (found[slot.owner] or 0) for slot in slots]
            grown.append(rebuild([self._grow(s, n, samples) for s, n in zip(slots, counts)]))
        return grown

    def _grow(self, slot: Slot, count: int, samples: dict[Path, Rows]) -> Any:
        """Return the value of a slot with `count` entries of padding along its axis."""
        array, axis = slot.values[0], slot.axis
        if axis is None:
            return array
        path = expand_keys(slot.path)
        self.paths[path] = None
        fill, exact = _padding_at(self.value, path)
        if type(array) is Rows:
            facts = (axis, count, fill, exact, self.left)
            return derive_rows(_grow_list, [array, samples[slot.path]], facts, array.depth)
        if isinstance(fill, torch.Tensor) and fill.ndim == 0 and not fill.requires_grad:
            fill = fill.item()
        fill = _fill_for(array.dtype, fill, exact, path)
        return _grow_array(array, axis, (count, 0) if self.left else (0, count), fill)

    def check_fields(self) -> None:
        _check_fields(self.value, list(self.paths), ())


def _check_fields(value: Any, paths: list[Path], at: Path) -> None:
    """Refuse a padding value for a field that is not among `paths`, which have a sequence."""
    if not isinstance(value, dict):
        return
    keys = list(dict.fromkeys([path[0] for path in paths if path]))
    for key in value:
        if key not in keys:
            raise StructureError(
                f"There is a padding value for {show_path((*at, key))}, but no sequence to pad "
                f"there. The fields with one are {keys}."
            )
        _check_fields(value[key], [path[1:] for path in paths if path[:1] == (key,)], (*at, key))


def _padding_at(value: Any, path: Path) -> tuple[Any, bool]:
    """The padding for a path, and whether it was given for that very field."""
    if not isinstance(value, dict):
        return value, False
    for key in path:
        if isinstance(value, dict):
            if key not in value:
                return 0, False
            value = value[key]
    return value, True


def _grow_array(array: Any, axis: int, widths: tuple[int, int], fill: Any) -> Any:
    if isinstance(array, np.ndarray):
        if array.dtype.kind in "US":  # a fixed width would cut the padding short
            text = np.asarray(fill, array.dtype.kind)
            array, fill = array.astype(np.promote_types(array.dtype, text.dtype)), text
        all_widths = [widths if i == axis else (0, 0) for i in range(array.ndim)]
        return np.pad(array, all_widths, constant_values=fill)
    # torch.nn.functional.pad would round a large integer to a float.
    return torch.constant_pad_nd(array, (0, 0) * (array.ndim - axis - 1) + widths, fill)


def _fill_for(dtype: Any, fill: Any, exact: bool, path: Path) -> Any:
    """The padding for an array of `dtype`. `exact` says that `fill` was given for this field."""
    if isinstance(dtype, torch.dtype):
        inexact = dtype.is_floating_point or dtype.is_complex
        kind = "b" if dtype == torch.bool else "f" if inexact else "i"
    else:
        kind = dtype.kind
    if kind in "bUSO":
        return fill if exact else {"b": False, "U": "", "S": b"", "O": None}[kind]
    fits = isinstance(fill, numbers.Number)
    if fits and kind in "iu":
        limits: Any = torch.iinfo(dtype) if isinstance(dtype, torch.dtype) else np.iinfo(dtype)
        fits = limits.min <= fill <= limits.max and fill == int(fill)
    if not fits:
        raise StructureError(
            f"The padding {fill!r} does not fit the {dtype} values at {show_path(path)}. Give each "
            f"field its own, as in value={{{(*path, 'field')[0]!r}: 0}}."
        )
    return fill


def _sample_entries(all_slots: Sequence[Slot]) -> dict[Path, Rows]:
    """Find one entry of each list field, whose type decides the padding even of an empty row."""
    found: dict[Path, list[Slot]] = {}
    for slot in all_slots:
        if slot.axis is not None and type(slot.values[0]) is Rows:
            found.setdefault(slot.path, []).append(slot)
    return {
        path: derive_rows(_first_entry, [slot.values[0] for slot in slots], (slots[0].axis,), 0)
        for path, slots in found.items()
    }


def _first_entry(lists: list[Any], axis: int) -> Any:
    rows = [row for rows in lists for row in rows] if axis else lists
    return next((entry for row in rows for entry in row if entry is not None), None)


def _grow_list(values: list[Any], axis: int, count: int, fill: Any, exact: bool, left: bool) -> Any:
    rows, sample = values[0] if axis else values[:1], values[1]
    if not exact and isinstance(sample, (str, bytes, bool)):
        fill = type(sample)()
    elif not exact and not isinstance(sample, numbers.Number):
        fill = None
    grown = [[fill] * count + row if left else row + [fill] * count for row in rows]
    return grown if axis else grown[0]
