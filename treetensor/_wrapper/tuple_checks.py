"""Refuse a cut that would skip a tuple which looks like it has one entry for each row.

In a wrapper, a list is cut with its axis, while a tuple is a record whose parts all stay. But
`zip(*rows)` gives tuples, and those would stay whole beside tensors that were cut. The only sign of
that mistake is a tuple as long as the axis. The cut knows that length, so the checks are added to a
slot's `doubts` for it to run.
"""

from typing import Any

from treetensor._axes.rows import Rows, derive_rows
from treetensor._axes.slots import Slot
from treetensor._errors import StructureError
from treetensor._tree.leaves import show_path
from treetensor._tree.walk import Path
from treetensor._wrapper import boxes


def check_tuple_on_cut(boxed: Any, slots: list[Slot], path: Path, name: str) -> None:
    """Have a cut check the length of `boxed`, if it is a tuple of Python data."""

    def check(_: Slot, size: int) -> None:
        if len(boxed) == size:
            raise _tuple_error("The tuple", path, size, name, "static=True")

    if type(boxed) is tuple and slots and not boxes.has_child(boxes.outline_of(boxed)):
        slots[0].doubts += (check,)


def check_entries_on_cut(boxed: Any, slots: list[Slot], path: Path, name: str) -> None:
    """Have a cut of the sequence look for tuples in a list that it skips, or in one row of it."""

    def check(slot: Slot, size: int) -> None:
        rows = slot.values[0]  # compiled code must not read it, so the check runs later
        slot.values = [derive_rows(_without_tuples, [rows], (size, path, name), rows.depth)]

    if any(slot.axis is not None for slot in slots):
        return
    check_tuple_on_cut(boxed, slots, path, name)
    if type(boxed) is Rows and boxed.sealed:
        slots[0].doubts += (check,)


def _without_tuples(values: list[Any], size: int, path: Path, name: str) -> Any:
    """Return the first of `values` unchanged, unless a row of it is a tuple of `size` entries."""
    for row in values[0] if type(values[0]) is list else values:
        if type(row) is tuple and len(row) == size:
            raise _tuple_error("A row's tuple", path, size, name, "sequence=None")
    return values[0]


def _tuple_error(what: str, path: Path, size: int, name: str, option: str) -> StructureError:
    static = "" if option == "static=True" else " (static=True, if no cut should touch it)"
    return StructureError(
        f"{what} at {show_path(path)} has {size} entries, as the axis that is cut has, but a tuple "
        "is never cut. If it should follow the axis, make it a list. If not, declare "
        f"`{name} = tt.field({option})`{static}."
    )
