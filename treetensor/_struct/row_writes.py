"""Write to the rows of a struct, either in place or into a new struct.

A write in place changes all tensors or none. Both kinds of write first turn the one index into an
index for each tensor, counting axes as `tree_index` does, and from then on deal with tensors only.
A wrapper's lists and NumPy arrays are replaced, not changed, because its clones share them.
"""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor import _compat
from treetensor._axes.foreign_slots import check_all_leafwise
from treetensor._axes.indexing import axes_used, index_array, one_axis_index, spare_last_axes
from treetensor._axes.joining import agreed_value, stack
from treetensor._axes.rows import Rows, derive_rows, python_values
from treetensor._axes.slots import (
    KEEP,
    Slot,
    Slots,
    concat_slots,
    leaf_columns,
    no_slots,
    slots_along,
)
from treetensor._compat.dynamo.compiled_writes import lasting_copy, safe_operand, surely
from treetensor._compat.memory import is_expanded
from treetensor._errors import PlateError, StructureError
from treetensor._struct.allowed_values import all_plain, without_caches
from treetensor._struct.fast_paths import write_plain
from treetensor._struct.in_place import check_separate
from treetensor._struct.store import Store, as_dict, values_in_order
from treetensor._tree.leaves import Lifted, has_own_axes, is_lifted, show_path
from treetensor._tree.lifted_values import TENSORS, raw_of
from treetensor._tree.registry import NODES
from treetensor._tree.walk import Path, is_node, tree_structure

Index = tuple[Any, ...]


class OutOfRangeError(StructureError, IndexError):
    """An index is out of range. It is an `IndexError` too, which torch's callers expect."""


def write(struct: Store, index: Any, rows: Any) -> None:
    """Carry out `struct[index] = rows`."""
    if not (isinstance(rows, (Mapping, Store)) or struct._is_bare()):
        raise StructureError(
            f"Rows are written from a dict or a TensorStruct, not a {type(rows).__name__}. "
            "Use s[key][index] = value for one tensor, or s.at[index].set(value) for all."
        )
    targets, sources = struct._values(), _new_values(struct, rows)
    if _compat.is_eager() and write_plain(targets, index, sources):
        return
    slots, rebuild = _plan_all(struct, index, sources)
    steps = [_checked_write(slot.path, *slot.values) for slot in slots]
    paths = [slot.path for slot in slots]
    check_separate([step[0] for step in steps], paths)
    _check_not_sliced(slots)
    _commit(steps, paths)
    if not all_plain(targets):
        values = rebuild([slot.values[0] for slot in slots])
        struct._replace([without_caches(value) for value in values])


def updated(struct: Store, index: Any, rows: Any, add: bool) -> Any:
    """A new struct, in which `rows` replace those at `index` or are added to them."""
    whole = _has_keys(struct, rows)
    sources = _new_values(struct, rows) if whole else [rows] * struct._layout.size
    slots, rebuild = _plan_all(struct, index, sources, add)
    return struct._new(struct._layout, rebuild([_put(s.path, add, *s.values) for s in slots]))


def _has_keys(struct: Store, rows: Any) -> bool:
    """Whether `rows` pair with the keys. A `TensorDict` may also be a row of one that is held."""
    if isinstance(rows, (dict, Store)):
        return True
    return isinstance(rows, Mapping) and type(rows) not in [type(x) for x in struct._values()]


def _new_values(struct: Store, rows: Any) -> list[Any]:
    """The values of `rows`, in the order of the values of `struct`."""
    if type(rows) is dict and not is_compiling():
        values: list[Any] = []
        if struct._layout.pick(rows, values):
            return values
    if not isinstance(rows, (dict, Store)) and _has_keys(struct, rows):
        rows = as_dict(rows)
    return values_in_order(struct._layout, rows)


def _plan_all(struct: Store, index: Any, sources: list[Any], add: bool = False) -> Slots:
    parts = index if isinstance(index, tuple) else (index,)
    pairs = zip(struct._values(), sources, struct._layout.paths)
    return concat_slots([_plan(target, parts, row, path, add) for target, row, path in pairs], list)


def _plan(target: Any, index: Index, row: Any, path: Path, add: bool) -> Slots:
    """Return a slot for each tensor in `target`, and a function that rebuilds `target`.

    The values of such a slot are the tensor, the index into it and its new rows.
    """
    if isinstance(target, np.ndarray):
        return no_slots(_put(path, add, torch.tensor(target.copy()), index, row).numpy())
    if isinstance(target, TENSORS):
        return [Slot(path, (target, index, row), None)], lambda values: values[0]
    if target is None or not is_node(target):
        return no_slots(agreed_value(Slot(path, (target, row), None)))
    node = NODES[type(target)] if has_own_axes(target) else None
    if node is not None and node.rows is not None:
        return _plan_wrapper(target, index, row, path, add)
    check_all_leafwise(target, path)
    columns, paths, treedef = leaf_columns([target, row], is_lifted if node else has_own_axes, path)
    indices = [index] * len(columns)
    if node is not None and node.rank is not None:
        rank = node.rank(target)
        if sum(axes_used(part) for part in index) > rank:
            raise OutOfRangeError(
                f"The {type(target).__name__} at {show_path(path)} has {rank} batch axes, but the "
                "index uses more. Index its batch axes only."
            )
        indices = [spare_last_axes(index, getattr(x, "ndim", rank) - rank) for x, _ in columns]
        _check_events(columns, paths, rank)
    parts = [_plan(x, i, y, p, add) for (x, y), i, p in zip(columns, indices, paths)]
    return concat_slots(parts, treedef.unflatten)


def _check_events(columns: Sequence[Any], paths: Sequence[Path], rank: int) -> None:
    """Refuse new parameters whose event axes differ, which broadcasting would let through."""
    for (target, row), path in zip(columns, paths):
        event = tuple(getattr(target, "shape", ())[rank:])
        if event and tuple(row.shape[-len(event) :]) != event:
            raise StructureError(
                f"The parameter at {show_path(path)} has event axes {event}, but the new one has "
                f"shape {tuple(row.shape)}. Write a distribution over the same events."
            )


def _plan_wrapper(target: Any, index: Index, row: Any, path: Path, add: bool) -> Slots:
    """Do what `_plan` does for a wrapper, whose fields each have their own batch axis.

    If the wrapper has lists or NumPy arrays, its slots get an `owner`, for `_check_not_sliced`.
    """
    if len(index) != 1 or type(row) is not type(target):
        raise StructureError(
            f"The {type(target).__name__} at {show_path(path)} is written by whole rows: give one "
            f"index and a {type(target).__name__}, not {len(index)} and a {type(row).__name__}."
        )
    where: Any = slice(None) if index[0] is ... else one_axis_index(index[0], path)
    if isinstance(where, int) or (isinstance(where, Tensor) and not where.ndim):
        where, row = [where] if isinstance(where, int) else where[None], stack([row])
    slots, rebuild = slots_along([target, row], 0, KEEP, path)
    parts: list[Slots] = []
    for slot in slots:
        old, new = slot.values
        if slot.axis is not None and not isinstance(old, Rows):
            parts.append(_plan(old, (*[slice(None)] * slot.axis, where), new, slot.path, add))
        else:
            value = agreed_value(slot) if slot.axis is None else _put_list(slot, where, add)
            parts.append(no_slots(value))
    writes, rebuild = concat_slots(parts, rebuild)
    if any(slot.axis is not None and not isinstance(slot.values[0], TENSORS) for slot in slots):
        for slot in writes:
            slot.owner = path
    return writes, rebuild


def _put_list(slot: Slot, index: Any, add: bool) -> Rows:
    """Return a copy of a wrapper's list with new entries at `index`."""
    if add or slot.axis != 0:
        raise StructureError(
            f"The list at {show_path(slot.path)} can only have whole rows set. Use .set, not .add, "
            "on a list whose first axis is the batch."
        )
    return derive_rows(_set_entries, slot.values, (index, slot.path), slot.values[0].depth)


def _set_entries(lists: list[Any], index: Any, path: Path) -> list[Any]:
    entries, new = list(lists[0]), lists[1]
    index = python_values(index, path) if isinstance(index, Tensor) else index
    positions = index_array(np.arange(len(entries)), (index,), path, OutOfRangeError).tolist()
    if len(new) != len(positions) or len(set(positions)) != len(positions):
        raise StructureError(
            f"The list at {show_path(path)} takes one new entry for each row, and each row once, "
            f"but got {len(new)} entries for the rows {reprlib.repr(positions)}."
        )
    for position, entry in zip(positions, new):
        entries[position] = entry
    return entries


@_compat.run_while_tracing
def _can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    return torch.can_cast(source, target)


def _fit_row(row: Any, old: Tensor, path: Path) -> Tensor:
    """Give `row` the shape, dtype and device of the entries `old` that it replaces."""
    if isinstance(row, (np.ndarray, np.generic)):
        row = torch.tensor(row.copy())
    if not isinstance(row, (Tensor, int, float, complex)):
        raise StructureError(
            f"Expected a tensor or a number for {show_path(path)}, found a {type(row).__name__}."
        )
    dtype = row.dtype if isinstance(row, Tensor) else torch.as_tensor(row).dtype
    if not _can_cast(dtype, old.dtype):
        raise StructureError(
            f"The tensor at {show_path(path)} has dtype {old.dtype}, which cannot hold the {dtype} "
            "of the new rows. Cast them first."
        )
    try:
        row = row.to(old.device, old.dtype) if isinstance(row, Tensor) else old.new_full((), row)
    except RuntimeError as error:
        raise StructureError(f"The new rows do not fit {show_path(path)}: {error}") from None
    shape = tuple(row.shape)
    while row.ndim > old.ndim and surely(row.shape[0] == 1):  # as torch's own assignment does
        row = row[0]
    sizes = zip(reversed(row.shape), reversed(old.shape))
    if row.ndim > old.ndim or any(surely(a != 1) and surely(a != b) for a, b in sizes):
        raise StructureError(
            f"The rows at {show_path(path)} have shape {tuple(old.shape)}, but the new ones have "
            f"{shape}. Give that shape, or one that broadcasts to it."
        )
    return row.expand(old.shape)


def _put(path: Path, add: bool, target: Any, index: Index, row: Any) -> Any:
    """Return a copy of `target` with `row` set or added at `index`.

    It uses `index_put`. Unlike a write into a copy, that works under vmap whichever argument is
    mapped, and adds once for each time that a position is named.
    """
    for value in (target, row, *index):
        if isinstance(value, Lifted):
            return value._call_per_element(lambda *xs: _put(path, add, *xs), target, index, row)
    positions = torch.arange(target.numel(), device=target.device).view(target.shape)
    positions = _pick(positions, index, path)
    row = _fit_row(row, target.new_empty(()).expand(positions.shape), path)
    row = safe_operand(row.reshape(-1))
    flat = target.reshape(-1).index_put((positions.reshape(-1),), row, add)
    return flat.view(target.shape)


def _pick(positions: Tensor, index: Index, path: Path) -> Any:
    """`positions[index]`. torch would read a 0-D tensor into Python, as a compiled loop cannot."""
    for i, part in enumerate(index):
        if isinstance(part, Tensor) and not part.ndim and part.dtype in (torch.int32, torch.int64):
            axis = sum(axes_used(x) for x in index[:i])
            if any(x is ... for x in index[:i]):
                axis = positions.ndim - sum(axes_used(x) for x in index[i:])
            row = index_array(positions, (*[slice(None)] * axis, part[None]), path, OutOfRangeError)
            return _pick(row, (*index[:i], 0, *index[i + 1 :]), path)
    return index_array(positions, index, path, OutOfRangeError)


def _checked_write(path: Path, target: Any, index: Index, row: Any) -> tuple[Tensor, Index, Tensor]:
    """Check one write in place, and return its target, index and row as plain tensors.

    The index and the row are copied, because the write to another tensor may change them, as in
    `s[s["done"]] = rows` or `s[1:] = s[:-1]`.
    """
    if any(map(is_lifted, index)) or (is_lifted(row) and not is_lifted(target)):
        raise _new_plates_error(path)
    old = index_array(target, index, path, OutOfRangeError)
    if isinstance(target, Lifted):
        row = old._call_per_element(lambda new, old: _fit_row(new, old, path), row, old)
        if tree_structure(row) != tree_structure(old):
            raise _new_plates_error(path)
        raw, row = raw_of(target), raw_of(row)
        return _checked_write(path, raw, spare_last_axes(index, raw.ndim - target.ndim), row)
    if is_expanded(target):
        raise StructureError(
            f"The tensor at {show_path(path)} is expanded, so its rows share memory. Write to "
            "s.clone()."
        )
    if torch.is_grad_enabled() and target.requires_grad and target.is_leaf:
        raise StructureError(
            f"The tensor at {show_path(path)} requires grad, so it cannot be written in place. Use "
            "s.at[index].set(rows), or write under torch.no_grad()."
        )
    index = tuple([lasting_copy(part) if isinstance(part, Tensor) else part for part in index])
    return target, index, lasting_copy(_fit_row(row, old, path))


def _new_plates_error(path: Path) -> PlateError:
    return PlateError(
        f"A write in place cannot give the tensor at {show_path(path)} new plates, nor take a "
        "plated index. Use s.at[index].set(rows)."
    )


def _check_not_sliced(slots: list[Slot]) -> None:
    """Refuse to write to a slice of a wrapper that has lists.

    The write would reach the tensors of the wrapper that was sliced, but not its lists.
    """
    has_storage = not (is_compiling() or _compat.in_transform())
    for slot in slots if has_storage else ():
        target = slot.values[0]
        owned = slot.owner is not None and type(target) is Tensor
        if owned and target.numel() and target.untyped_storage().nbytes() > target.nbytes:
            raise StructureError(
                f"The tensor at {show_path(slot.path)} is part of a larger one, whose lists would "
                "not follow this write. Write to the whole struct, or to s.clone()."
            )


def _commit(steps: list[Any], paths: list[Path]) -> None:
    """Carry out all writes. If torch refuses one, undo the earlier ones."""
    done: list[tuple[Tensor, Index, Tensor]] = []
    try:
        for target, index, row in steps:
            old = target.detach()[index].clone()
            target[index] = row
            done.append((target, index, old))
    except RuntimeError as error:
        for target, index, old in reversed(done):
            target[index] = old
        raise StructureError(f"Cannot write to {show_path(paths[len(done)])}: {error}") from error
