"""Join wrappers of uneven length: each becomes a batch, grows to the longest, and is joined."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from treetensor._containers import axes
from treetensor._containers.roles import BATCH, SEQUENCE
from treetensor._containers.wrapper import TensorWrapper
from treetensor._errors import StructureError
from treetensor._tree.join import cat, stack
from treetensor._tree.leaves import ARRAYS, show, splice
from treetensor._tree.rows import Rows, derive
from treetensor._tree.slots import ADD, KEEP, Slot, common_size
from treetensor._tree.walk import Path

__all__ = ["pad"]

W = TypeVar("W", bound=TensorWrapper)


def pad(wrappers: Iterable[W], value: Any = 0, side: str = "right") -> W:
    """Join single rows, or batches, of uneven length into one batch.

    Args:
        wrappers: Rows or batches of one class.
        value: What pads numbers, while bools get False and strings "". A dict gives a value of
            any type by field, and the fields that it leaves out get 0, False or "".
        side: "right" or "left".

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
    # A batch made of rows with no sequence is 1-D, and there the batch must not stand in for one.
    views = [axes.along_axis([batch], SEQUENCE, KEEP, flat=False) for batch in batches]
    _check_fields(value, [splice(slot.path) for slot in views[0][0] if slot.axis is not None], ())
    sizes = [common_size(slots) or 0 for slots, _ in views]
    longest, left = max(sizes), side == "left"
    padded = [
        rebuild([_grow(slot, longest - size, value, left) for slot in slots])
        for (slots, rebuild), size in zip(views, sizes)
    ]
    result: W = cat(padded)
    return result


def _as_batches(given: list[Any]) -> list[Any]:
    frames = [wrapper._blueprint.frame for wrapper in given]
    if any(frame is not None and (frame.gone, frame.hidden) != ((BATCH,), ()) for frame in frames):
        raise StructureError(
            "pad takes rows or batches that have their sequence axis, outside vmap. To join single "
            "steps, call tt.stack(steps, dim=1)."
        )
    rows = [frame is not None or axes.is_flat(w) for w, frame in zip(given, frames)]
    unsure = [wrapper for wrapper, row in zip(given, rows) if not row]
    batches = len(unsure) > 0 and _are_batches(unsure)
    return [w if batches and not row else stack([w]) for w, row in zip(given, rows)]


def _are_batches(wrappers: Sequence[Any]) -> bool:
    """Tell batches `(B, T)` from rows `(T, D)`, by what could not be so in rows."""
    views = [axes.along_axis([wrapper], BATCH, ADD)[0] for wrapper in wrappers]
    shapes = []
    for slots in views:
        leading = [slot.values[0] for slot in slots if slot.axis == 0]
        if any(type(x) is Rows and x.depth > 1 for x in leading):
            return True
        shapes.append([tuple(x.shape) for x in leading if isinstance(x, ARRAYS) and x.ndim > 1])  # type: ignore[union-attr]
    if any(a[1] != b[1] for found in shapes for a, b in zip(shapes[0], found)):
        return True
    return len(shapes[0]) > 0 and all(shape[0] == 1 for found in shapes for shape in found)


def _check_fields(value: Any, paths: list[Path], at: Path) -> None:
    if not isinstance(value, dict):
        return
    keys = list(dict.fromkeys([path[0] for path in paths if path]))
    for key in value:
        if key not in keys:
            raise StructureError(
                f"There is a padding value for {show((*at, key))}, but no sequence to pad there. "
                f"The fields with one are {keys}."
            )
        _check_fields(value[key], [path[1:] for path in paths if path[:1] == (key,)], (*at, key))


def _value_at(value: Any, path: Path) -> tuple[Any, bool]:
    """The padding for a path, and whether it was given for that very field."""
    if not isinstance(value, dict):
        return value, False
    for key in splice(path):
        if isinstance(value, dict):
            if key not in value:
                return 0, False
            value = value[key]
    return value, True


def _grow(slot: Slot, count: int, value: Any, left: bool) -> Any:
    array, axis = slot.values[0], slot.axis
    if axis is None:
        return array
    fill, exact = _value_at(value, slot.path)
    if type(array) is Rows:
        return derive(_grow_list, [array], (axis, count, fill, exact, left), array.depth)
    widths = (count, 0) if left else (0, count)
    if isinstance(array, np.ndarray):
        fill = fill if exact else {"b": False, "U": "", "S": b""}.get(array.dtype.kind, fill)
        if array.dtype.kind in "iu":
            _check_fits(fill, np.iinfo(array.dtype), slot.path)
        all_widths = [widths if i == axis else (0, 0) for i in range(array.ndim)]
        return np.pad(array, all_widths, constant_values=fill)
    if array.dtype == torch.bool:
        fill = bool(fill) if exact else False
    elif not (array.dtype.is_floating_point or array.dtype.is_complex):
        _check_fits(fill, torch.iinfo(array.dtype), slot.path)
    return torch.nn.functional.pad(array, (0, 0) * (array.ndim - axis - 1) + widths, value=fill)


def _check_fits(fill: Any, limits: Any, path: Path) -> None:
    if not (isinstance(fill, numbers.Real) and limits.min <= fill <= limits.max and fill % 1 == 0):
        raise StructureError(
            f"The padding {fill!r} does not fit the {limits.dtype} values at {show(path)}. Give "
            f"each field its own, as in value={{{splice(path)[0]!r}: 0}}."
        )


def _grow_list(lists: list[Any], axis: int, count: int, fill: Any, exact: bool, left: bool) -> Any:
    rows = lists[0] if axis else lists
    if not exact:
        fill = _blank_like(next((row[0] for row in rows if row), ""), fill)
    grown = [[fill] * count + row if left else row + [fill] * count for row in rows]
    return grown if axis else grown[0]


def _blank_like(entry: Any, number: Any) -> Any:
    if isinstance(entry, (str, bytes, bool)):
        return type(entry)()
    return number if isinstance(entry, numbers.Number) else None
