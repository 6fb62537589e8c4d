"""Join rows of uneven length: each sequence grows to the longest of its kind, and is joined."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from treetensor._axes.joining import cat, join_slot, stack
from treetensor._axes.rows import sealed_rows
from treetensor._axes.slots import (
    ADD,
    KEEP,
    Slot,
    first_value,
    has_own_rules,
    is_foreign,
    leaf_columns,
    sizes_by_owner,
    slots_of_leaf,
)
from treetensor._errors import StructureError
from treetensor._tree.leaves import ARRAYS, NUMBERS, has_own_axes, show_path
from treetensor._tree.registry import NODES
from treetensor._tree.walk import Path, is_node, tree_leaves
from treetensor._wrapper import boxes, field_slots
from treetensor._wrapper.padding import Padding
from treetensor._wrapper.roles import BATCH
from treetensor._wrapper.wrapper import TensorWrapper

Row = TypeVar("Row")

_NUMBERS = (*NUMBERS, np.number, np.bool_)


def pad(
    wrappers: Iterable[Row],
    value: Any = 0,
    side: str = "right",
    multiple_of: int | dict[Any, Any] = 1,
) -> Row:
    """Join rows of uneven length into one batch. This serves as a `collate_fn`.

    A dict or a struct is one row. Axis 0 of each tensor grows to the longest that this key has in
    any row, and 0-D tensors are stacked. As in a `DataLoader`, numbers become a tensor and strings
    a list. A list of numbers becomes a padded tensor, and a list of strings a padded list.

    The fields of a wrapper share one length, apart from those with a `sequence_name`. A wrapper is
    one row, whatever its sizes, unless it comes from `stack`, `cat` or `pad`. Pass a batch that was
    built by hand as its rows, `tt.unstack(batch)`.

    Args:
        wrappers: Dicts, structs or wrappers of one structure. Wrappers may also be batches.
        value: What pads numbers, while bools get False and strings "". A dict gives a value of any
            type by key or field, and those that it leaves out get 0, False or "". One number other
            than 0 needs rows with one sequence of numbers.
        side: Where the padding goes: "right" or "left".
        multiple_of: Each padded length is rounded up to a multiple of this. A dict gives it by key
            or field. One number needs wrappers, or rows whose keys all have one length.

    Returns:
        One batch of the same class. A mapping that is no node, such as a tokenizer's output, gives
        a dict.

    Raises:
        StructureError: If there are no rows, they do not match, a wrapper has lost its sequence
            axis, `value` does not fit a field, or one number would reach keys that differ.
        TypeError: If a row is not a mapping, a struct or a wrapper.
        ValueError: If `side` is neither "left" nor "right", or `multiple_of` is no positive int.

    >>> rows = [{"ids": torch.tensor([5]), "label": 0}, {"ids": torch.tensor([6, 7]), "label": 1}]
    >>> batch = tt.pad(rows, multiple_of=4)
    >>> batch["ids"].tolist(), batch["label"]
    ([[5, 0, 0, 0], [6, 7, 0, 0]], tensor([0, 1]))

    >>> class Text(tt.TensorWrapper):
    ...     ids: torch.Tensor
    ...     tokens: list
    >>> rows = [Text(torch.tensor([5]), ["a"]), Text(torch.tensor([6, 7]), ["b", "c"])]
    >>> batch = tt.pad(rows, value={"ids": -1}, side="left")
    >>> batch.ids.tolist(), batch.tokens
    ([[-1, 5], [6, 7]], [['', 'a'], ['b', 'c']])
    """
    padding = Padding(value, side, multiple_of)
    if isinstance(wrappers, Mapping):
        raise TypeError(
            "pad takes a list of dicts, structs or wrappers, but found one dict. For columns, pass "
            "[dict(zip(columns, row)) for row in zip(*columns.values())]."
        )
    rows = [_checked_row(row) for row in wrappers]
    if not rows:
        raise StructureError("There is nothing to pad. Pass at least one row.")
    if isinstance(rows[0], TensorWrapper):
        batch = _pad_wrappers(rows, padding, ())
    else:
        batch = _pad_trees(rows, padding, ())
    padding.check_reach(declared=isinstance(rows[0], TensorWrapper))
    return batch


def _checked_row(row: Any) -> Any:
    if type(row) in NODES or isinstance(row, Mapping):
        return row
    raise TypeError(
        f"pad takes a list of dicts, structs or wrappers, but found a {type(row).__name__} in it. "
        "Give the parts of each row names, as in {'ids': ids}."
    )


def _pad_trees(rows: Sequence[Any], padding: Padding, path: Path) -> Any:
    """Pad and stack each place of some trees on its own."""
    rows = [dict(row) if _is_other_mapping(row) else row for row in rows]
    columns, paths, treedef = leaf_columns(rows, _is_taken_whole, path)
    return treedef.unflatten([_pad_column(c, padding, p) for c, p in zip(columns, paths)])


def _is_other_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and not is_node(value)


def _is_taken_whole(value: Any) -> bool:
    if isinstance(value, ARRAYS):
        return True
    if type(value) is list:
        return not boxes.holds_tensors(value)
    return has_own_rules(value) or _is_other_mapping(value)


def _kind(value: Any) -> Any:
    """What the values in one place of all rows must have in common."""
    if isinstance(value, ARRAYS):
        return "array"
    return "number" if isinstance(value, _NUMBERS) else type(value)


def _pad_column(column: Sequence[Any], padding: Padding, path: Path) -> Any:
    """Make one value of the batch from what the rows have in one place."""
    first = column[0]
    for other in column:
        if _kind(other) != _kind(first):
            raise StructureError(
                f"The rows differ at {show_path(path)}: expected a {type(first).__name__}, found a "
                f"{type(other).__name__}. Give them all the same structure."
            )
    if isinstance(first, TensorWrapper):
        if any(row._blueprint.lost is None and row._blueprint.batched for row in column):
            raise StructureError(
                f"The {type(first).__name__} at {show_path(path)} is a batch, but the tree around "
                "it is one row. Pad the wrappers on their own, or pass the rows, tt.unstack(tree)."
            )
        return _pad_wrappers(column, padding, path)
    if isinstance(first, ARRAYS) or has_own_axes(first):
        return _pad_arrays(column, padding, path)
    if is_foreign(first):
        raise StructureError(
            f"Cannot pad the {type(first).__name__} at {show_path(path)}, which has rules of its "
            "own. Put its tensors in a dict, or convert a mapping with tt.TensorStruct(mapping)."
        )
    if isinstance(first, Mapping):
        return _pad_trees(column, padding, path)
    if type(first) is list:
        return _pad_lists(column, padding, path)
    if isinstance(first, _NUMBERS):
        # A DataLoader gives float64 too, but only if the first number is a float.
        inexact = any(isinstance(number, float) for number in column)
        return torch.tensor(column, dtype=torch.float64 if inexact else None)
    return list(column)


def _pad_arrays(column: Sequence[Any], padding: Padding, path: Path) -> Any:
    """Pad and stack tensors, NumPy arrays or distributions."""
    views = [slots_of_leaf([value], 0, KEEP, path) for value in column]
    grown = padding.grow_all(views, [sizes_by_owner(slots) for slots, _ in views])
    ranks = {x.ndim if isinstance(x, ARRAYS) else None for x in grown}
    if len(ranks) == 1 and None not in ranks and len({x.shape for x in grown}) > 1:
        raise StructureError(
            f"The rows at {show_path(path)} have the shapes "
            f"{list(dict.fromkeys([tuple(x.shape) for x in column]))[:4]}, but only axis 0 is "
            "padded. Put the sequence first, and drop a leading batch axis of size 1."
        )
    slots, rebuild = slots_of_leaf(grown, 0, ADD, path)
    return rebuild([join_slot(slot, new_axis=True) for slot in slots])


def _pad_lists(column: Sequence[Any], padding: Padding, path: Path) -> Any:
    """Pad lists of numbers to a tensor, and other lists to a list of lists."""
    entries = [entry for row in column for entry in row]
    leaves = tree_leaves(entries, lambda x: x is None or isinstance(x, Mapping))
    if leaves and all(isinstance(leaf, _NUMBERS) for leaf in leaves):
        try:
            joined = torch.tensor(entries)
        except (TypeError, ValueError) as error:
            raise StructureError(
                f"The lists at {show_path(path)} make no tensor ({error}). Only their outermost "
                "level is padded, so give the inner ones one length."
            ) from None
        return _pad_arrays(joined.split([len(row) for row in column]), padding, path)
    views = [([Slot(path, [sealed_rows(row)], 0)], first_value) for row in column]
    return [box.value for box in padding.grow_all(views, [{None: len(row)} for row in column])]


def _pad_wrappers(given: Sequence[Any], padding: Padding, path: Path) -> Any:
    """Make each wrapper a batch, grow each of its sequences, and join the batches."""
    views = [field_slots.along_all_sequences(batch, path) for batch in _as_batches(given)]
    try:
        sizes = [sizes_by_owner(slots) for slots, _ in views]
    except StructureError as error:
        raise _with_row_hint(error, given) from None
    padded = padding.grow_all(views, sizes)
    try:
        return cat(padded)
    except StructureError as error:
        raise _with_row_hint(error, given) from None


def _as_batches(given: Sequence[Any]) -> list[Any]:
    """Turn each single row into a batch of one."""
    for other in given:
        if not isinstance(other, TensorWrapper):
            raise TypeError(f"pad cannot join a TensorWrapper and a {type(other).__name__}.")
    all_lost = [wrapper._blueprint.lost for wrapper in given]
    if any(lost is not None and (lost.gone, lost.hidden) != ((BATCH,), ()) for lost in all_lost):
        raise StructureError(
            "pad takes rows or batches that have their sequence axis, outside vmap. To join single "
            "steps, call tt.stack(steps, dim=1)."
        )
    return [
        wrapper if lost is None and wrapper._blueprint.batched else stack([wrapper])
        for wrapper, lost in zip(given, all_lost)
    ]


def _with_row_hint(error: StructureError, given: Sequence[Any]) -> StructureError:
    """Add to `error` how `pad` treats a wrapper that was built by hand, if there is one."""
    if all(w._blueprint.lost is not None or w._blueprint.batched for w in given):
        return error
    return StructureError(
        f"{error} Note that pad takes a wrapper that was built by hand as one row, and gives it a "
        "batch axis. If it is a batch, pass its rows, tt.unstack(batch). If the sequence of a row "
        "is not its first axis, declare it, as in tt.field(sequence=2)."
    )
