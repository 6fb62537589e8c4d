"""The slots of a `TensorDict`, a lazy stack or a tensorclass.

An axis number counts the batch axes. One beyond them means that axis of each entry.

Strings, and the members of a lazy stack that differ in shape, cannot be put in an array. Their slot
holds their positions in a list instead, so that each cut and join moves them like any other rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from treetensor._axes import slots as slot_tools
from treetensor._compat.neighbours import tensordicts
from treetensor._errors import StructureError
from treetensor._tree.foreign import COLLECTION, KINDS
from treetensor._tree.leaves import ARRAYS, same_values, show_path
from treetensor._tree.pairing import check_keys
from treetensor._tree.walk import Path, tree_leaves


class _Unmapped(list[Any]):
    """The strings of all rows, which `vmap` and `tag` cannot map and so leave whole."""

    def __init__(self, entry: Any) -> None:
        super().__init__(entry.tolist())
        self.entry = entry


def along_dim(
    column: Sequence[Any], dim: int, change: str, path: Path, inside: bool = False
) -> "slot_tools.Slots":
    """The slots of collections along `dim`, and a function that builds one from new values.

    `inside` says that they are entries of other collections.
    """
    _check_alike(column, path)
    rank = column[0].batch_dims
    count = rank + 1 if change in (slot_tools.ADD, slot_tools.REVEAL) else rank
    beyond = count == 0 or dim >= count
    axis = None if beyond else slot_tools.resolve_axis(dim, rank, change, path)
    if tensordicts.is_non_tensor(column[0]):
        return _non_tensor_slots(column, axis, change, path, inside)
    if any(_is_ragged(collection) for collection in column):
        return _member_slots(column, axis, change, path)
    return _entry_slots(column, dim, axis, change, path)


def _check_alike(column: Sequence[Any], path: Path) -> None:
    def form(x: Any) -> Any:
        if not tensordicts.is_collection_class(type(x)):
            return type(x)
        if tensordicts.is_non_tensor(x):
            return "non-tensor data", x.batch_dims
        kind = "TensorDict" if tensordicts.storage(x) is x else type(x)
        return kind, x.batch_dims, tensordicts.plain_fields(x)

    expected = form(column[0])
    for other in column[1:]:
        if form(other) != expected:
            raise StructureError(
                f"The trees differ at {show_path(path)} in their class, their number of batch "
                f"axes or their constants: expected {expected}, found {form(other)}. "
                "Make them agree."
            )


def _entry_slots(
    column: Sequence[Any], dim: int, axis: int | None, change: str, path: Path
) -> "slot_tools.Slots":
    """The slots of all entries. `axis` is the batch axis that `dim` names, if it names one."""
    first, entries = column[0], [dict(tensordicts.storage(x).items()) for x in column]
    for other in entries[1:]:
        check_keys(entries[0], other, path)
    keys, along = list(entries[0]), dim if axis is None else axis
    parts = []
    for key in keys:
        values, at = [found[key] for found in entries], (*path, key)
        if tensordicts.is_non_tensor(values[0]):
            parts.append(along_dim(values, along, change, at, inside=True))
        else:
            parts.append(slot_tools.slots_along(values, along, change, at))
    if axis is not None and not any(s.axis is not None for slots, _ in parts for s in slots):
        shapes = [_shape_carrier(x, change) for x in column]
        parts.append(([slot_tools.Slot(path, shapes, axis)], slot_tools.first_value))
    slots, rebuild_entries = slot_tools.concat_slots(parts, list)

    def rebuild(values: Sequence[Any]) -> Any:
        batch_size, names = list(first.batch_size), list(first.names)
        if axis is not None:
            moved = next(x for slot, x in zip(slots, values) if slot.axis is not None)
            batch_size = _resized(batch_size, axis, change, moved)
            names = _renamed(names, axis, change)
        new = dict(zip(keys, rebuild_entries(values)))
        new = {key: _fitted(x, batch_size, (*path, key)) for key, x in new.items()}
        inner = tensordicts.dense(first, new, batch_size, names if any(names) else None)
        return tensordicts.in_class_of(first, _lazy_again(first, inner, change))

    return slots, rebuild


def _shape_carrier(collection: Any, change: str) -> Any:
    """An empty array of the batch's shape. Cutting it tells the new batch size."""
    shape = (*collection.batch_size, 0)
    return torch.empty(shape) if change in (slot_tools.HIDE, slot_tools.REVEAL) else np.empty(shape)


def _resized(batch_size: list[int], axis: int, change: str, moved: Any) -> list[int]:
    """The batch size after a change, given one of the arrays that it was made to."""
    before, after = batch_size[:axis], batch_size[axis + 1 :]
    if change in (slot_tools.DROP, slot_tools.HIDE):
        return before + after
    if change in (slot_tools.ADD, slot_tools.REVEAL):
        after = batch_size[axis:]
    # The positions of a ragged stack's members have one axis only.
    return [*before, moved.shape[min(axis, moved.ndim - 1)], *after]


def _renamed(names: list[Any], axis: int, change: str) -> list[Any]:
    if change in (slot_tools.ADD, slot_tools.REVEAL):
        return [*names[:axis], None, *names[axis:]]
    gone = change in (slot_tools.DROP, slot_tools.HIDE)
    return names[:axis] + names[axis + 1 :] if gone else names


def _lazy_again(like: Any, inner: Any, change: str) -> Any:
    """`inner` as a lazy stack if `like` is one and keeps its axes, as a carry of `scan` must."""
    lazy = tensordicts.lazy_stack_of(like)
    if lazy is None or change not in (slot_tools.KEEP, slot_tools.JOIN) or not inner.numel():
        return inner
    return _stack_like(lazy, inner.unbind(lazy.stack_dim))


def _stack_like(lazy: Any, members: Sequence[Any]) -> Any:
    name = lazy.names[lazy.stack_dim]
    return type(lazy)(*members, stack_dim=lazy.stack_dim, stack_dim_name=name)


class _Constant:
    """The one value of a non-tensor entry, until its collection knows its new batch size."""

    def __init__(self, value: Any, revealed: bool = False) -> None:
        self.value, self.revealed = value, revealed


def _fitted(entry: Any, batch_size: list[int], path: Path) -> Any:
    """Turn a `_Constant` into non-tensor data of the new batch size."""
    if type(entry) is not _Constant:
        return entry
    if not (entry.revealed and type(entry.value) is _Unmapped):
        return tensordicts.library().NonTensorData(data=entry.value, batch_size=batch_size)
    if len(batch_size) != 1 or list(entry.value.entry.batch_size) != batch_size:
        raise StructureError(
            f"The entry at {show_path(path)} has one value for each row and was not mapped, so it "
            "cannot follow the new batch axes. Map `td.filter_non_tensor_data()` instead."
        )
    return entry.value.entry


def _non_tensor_slots(
    column: Sequence[Any], axis: int | None, change: str, path: Path, inside: bool
) -> "slot_tools.Slots":
    """The slots of non-tensor data: none for a constant, and one of positions for rows."""
    first = column[0]
    if not inside and change in (slot_tools.HIDE, slot_tools.REVEAL):
        return slot_tools.no_slots(first)
    per_row = any(tensordicts.is_per_row(x) for x in column)
    if inside and not per_row and all(same_values(first.data, x.data) for x in column[1:]):
        revealed = axis is not None and change == slot_tools.REVEAL
        return slot_tools.no_slots(_Constant(first.data, revealed))
    if axis is not None and change == slot_tools.HIDE:
        return slot_tools.no_slots(_Constant(_Unmapped(first)))
    if change in (slot_tools.HIDE, slot_tools.REVEAL):
        if axis is None:
            return slot_tools.no_slots(first)
        carrier = slot_tools.Slot(path, [_shape_carrier(first, change)], axis)
        return [carrier], lambda values: torch.stack([first] * values[0].shape[axis], axis)
    table: list[Any] = []
    positions = [_list_values(x, table) for x in column]
    if axis is None and all(_same_lists(table, positions[0], p) for p in positions[1:]):
        return slot_tools.no_slots(first)
    hint = "Its non-tensor entries differ, and follow the batch axes alone."
    return [slot_tools.Slot(path, positions, axis, hint)], lambda xs: _non_tensor_at(xs[0], table)


def _list_values(entry: Any, table: list[Any]) -> np.ndarray:
    """Append the values of a non-tensor entry to `table`, and return their positions in it."""
    values = [entry.tolist()]
    for _ in entry.batch_size:
        values = [value for row in values for value in row]
    table += values
    return np.arange(len(table) - len(values), len(table)).reshape(tuple(entry.batch_size))


def _same_lists(table: list[Any], a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and all(
        same_values(table[i], table[j]) for i, j in zip(a.flat, b.flat)
    )


def _non_tensor_at(positions: Any, table: list[Any]) -> Any:
    library = tensordicts.library()
    if not positions.size:
        return library.NonTensorData(data=None, batch_size=positions.shape)
    if not positions.ndim:
        return library.NonTensorData(data=table[int(positions)], batch_size=[])
    return library.NonTensorStack(*[_non_tensor_at(row, table) for row in positions], stack_dim=0)


def holds_lazy_stack(tree: Any, strings: bool = False) -> bool:
    """Whether a tree holds a lazy stack. With `strings`, a `NonTensorStack` counts as one."""

    def is_lazy(value: Any) -> bool:
        return KINDS.get(type(value)) == COLLECTION and tensordicts.lazy_stack_of(value) is not None

    found = [x for x in tree_leaves(tree, is_lazy) if is_lazy(x)]
    return any(strings or not tensordicts.is_non_tensor(x) for x in found)


def _is_ragged(collection: Any) -> bool:
    """Whether a collection is a lazy stack whose members differ in their keys or shapes."""
    lazy = tensordicts.lazy_stack_of(collection)
    if lazy is None:
        return False
    if any(_is_ragged(member) for member in lazy.tensordicts):
        return True
    forms = [_shapes(member) for member in lazy.tensordicts]
    return any(form is None or form != forms[0] for form in forms)


def _shapes(member: Any) -> dict[str, Any] | None:
    """The shape of each entry, by key, or None if one is a ragged stack."""
    shapes: dict[str, Any] = {}
    for key, entry in tensordicts.storage(member).items():
        if isinstance(entry, ARRAYS) or tensordicts.is_non_tensor(entry):
            shapes[key] = tuple(entry.shape)
        elif _is_ragged(entry) or (inner := _shapes(entry)) is None:
            return None
        else:
            shapes[key] = inner
    return shapes


def _member_slots(
    column: Sequence[Any], axis: int | None, change: str, path: Path
) -> "slot_tools.Slots":
    """One slot for lazy stacks whose members can only be moved whole."""
    stacks = [tensordicts.lazy_stack_of(collection) for collection in column]
    movable = change in (slot_tools.KEEP, slot_tools.JOIN, slot_tools.DROP)
    if not movable or any(lazy is None or lazy.stack_dim != axis for lazy in stacks):
        raise StructureError(
            f"The members of the lazy stack at {show_path(path)} differ in their keys or shapes, "
            "so they can only be picked and concatenated. Loop over `td.unbind(td.stack_dim)`, "
            "and join with `tensordict.lazy_stack`."
        )
    members: list[Any] = []
    positions = []
    for lazy in stacks:
        positions.append(np.arange(len(members), len(members) + len(lazy.tensordicts)))
        members += lazy.tensordicts

    def rebuild(values: Sequence[Any]) -> Any:
        picked = values[0]
        if not picked.size:
            return column[0][(slice(None),) * stacks[0].stack_dim + (slice(0),)]
        if not picked.ndim:
            return tensordicts.in_class_of(column[0], members[int(picked)])
        return tensordicts.in_class_of(
            column[0], _stack_like(stacks[0], [members[i] for i in picked])
        )

    return [slot_tools.Slot(path, positions, 0)], rebuild
