"""Join wrappers of uneven length: each becomes a batch, grows to the longest, and is joined."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from treetensor._axes.joining import cat, stack
from treetensor._axes.rows import Rows, derive_rows
from treetensor._axes.slots import KEEP, Slot, Slots, common_size
from treetensor._errors import StructureError
from treetensor._tree.leaves import expand_keys, show_path
from treetensor._tree.walk import Path
from treetensor._wrapper import field_slots
from treetensor._wrapper.roles import BATCH, SEQUENCE
from treetensor._wrapper.wrapper import TensorWrapper

W = TypeVar("W", bound=TensorWrapper)


def pad(wrappers: Iterable[W], value: Any = 0, side: str = "right") -> W:
    """Join single rows, or batches, of uneven length into one batch.

    A wrapper is one row, whatever its sizes, unless it comes from `stack`, `cat` or `pad`. Pass a
    batch that was built by hand as its rows, `tt.unstack(batch)`.

    Args:
        wrappers: Rows or batches of one class.
        value: What pads numbers, while bools get False and strings "". A dict gives a value of any
            type by field, and the fields that it leaves out get 0, False or "".
        side: Where the padding goes: "right" or "left".

    Returns:
        One wrapper of the same class with all the rows, each as long as the longest.

    Raises:
        StructureError: If there are no wrappers, they do not match, one has lost its sequence axis,
            or `value` does not fit a field.
        TypeError: If an item is not a `TensorWrapper`.
        ValueError: If `side` is neither "left" nor "right".

    >>> class Text(tt.TensorWrapper):
    ...     ids: torch.Tensor
    ...     tokens: list
    >>> rows = [Text(torch.tensor([5]), ["a"]), Text(torch.tensor([6, 7]), ["b", "c"])]
    >>> batch = tt.pad(rows, value={"ids": -1}, side="left")
    >>> batch.ids.tolist(), batch.tokens
    ([[-1, 5], [6, 7]], [['', 'a'], ['b', 'c']])
    """
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}.")
    given = list(wrappers)
    if not given:
        raise StructureError("There is nothing to pad. Pass at least one wrapper.")
    for wrapper in given:
        if not isinstance(wrapper, TensorWrapper):
            raise TypeError(f"pad joins TensorWrapper objects, not a {type(wrapper).__name__}.")
    batches = _as_batches(given)
    # With flat=False, a 1-D batch is not mistaken for a sequence and padded.
    views = [field_slots.along_axis([batch], SEQUENCE, KEEP, flat=False) for batch in batches]
    paths = [expand_keys(slot.path) for slot in views[0][0] if slot.axis is not None]
    _check_fields(value, paths, ())
    try:
        sizes = [common_size(slots) or 0 for slots, _ in views]
    except StructureError as error:
        raise _with_row_hint(error, given) from None
    longest, left, samples = max(sizes), side == "left", _sample_entries(views)
    padded = [
        rebuild([_grow(slot, longest - size, value, left, samples) for slot in slots])
        for (slots, rebuild), size in zip(views, sizes)
    ]
    try:
        return cat(padded)
    except StructureError as error:
        raise _with_row_hint(error, given) from None


def _as_batches(given: list[Any]) -> list[Any]:
    """Turn each single row into a batch of one."""
    all_lost = [wrapper._blueprint.frame for wrapper in given]
    if any(lost is not None and (lost.gone, lost.hidden) != ((BATCH,), ()) for lost in all_lost):
        raise StructureError(
            "pad takes rows or batches that have their sequence axis, outside vmap. To join single "
            "steps, call tt.stack(steps, dim=1)."
        )
    return [
        wrapper if lost is None and wrapper._blueprint.batched else stack([wrapper])
        for wrapper, lost in zip(given, all_lost)
    ]


def _with_row_hint(error: StructureError, given: list[Any]) -> StructureError:
    """Add to `error` how `pad` treats a wrapper that was built by hand, if there is one."""
    if all(w._blueprint.frame is not None or w._blueprint.batched for w in given):
        return error
    return StructureError(
        f"{error} Note that pad takes a wrapper that was built by hand as one row, and gives it a "
        "batch axis. If it is a batch, pass its rows, tt.unstack(batch). If the sequence of a row "
        "is not its first axis, declare it, as in tt.field(sequence=2)."
    )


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
    for key in expand_keys(path):
        if isinstance(value, dict):
            if key not in value:
                return 0, False
            value = value[key]
    return value, True


def _grow(slot: Slot, count: int, value: Any, left: bool, samples: dict[Path, Rows]) -> Any:
    """Return the value of a slot with `count` entries of padding along its axis."""
    array, axis = slot.values[0], slot.axis
    if axis is None:
        return array
    fill, exact = _padding_at(value, slot.path)
    if type(array) is Rows:
        facts = (axis, count, fill, exact, left)
        return derive_rows(_grow_list, [array, samples[slot.path]], facts, array.depth)
    if isinstance(fill, torch.Tensor) and fill.ndim == 0 and not fill.requires_grad:
        fill = fill.item()
    fill = _fill_for(array.dtype, fill, exact, slot.path)
    widths = (count, 0) if left else (0, count)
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
            f"field its own, as in value={{{expand_keys(path)[0]!r}: 0}}."
        )
    return fill


def _sample_entries(views: Sequence[Slots]) -> dict[Path, Rows]:
    """Find one entry of each list field, whose type decides the padding even of an empty row."""
    found: dict[Path, list[Slot]] = {}
    for slots, _ in views:
        for slot in slots:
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
