"""Trees seen along one axis, so that each cut and join is written once for all nodes.

Nodes disagree about what an axis number means. A distribution counts only its batch axes, a
plated tensor only those of one element, and a wrapper gives each field its own batch and
sequence axis, lists included. `along` settles that, and leaves the caller with plain slots.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch.compiler import is_compiling

from treetensor._axes.rows import Rows, derive_rows, lengths
from treetensor._errors import StructureError
from treetensor._tree.leaves import ARRAYS, has_own_axes, is_lifted, show_path
from treetensor._tree.pairing import flatten_like
from treetensor._tree.registry import NODES
from treetensor._tree.walk import Path, flatten_checked

# What an operation does to the axis. vmap hides an axis of the arrays, but leaves lists whole.
KEEP, JOIN, DROP, ADD, HIDE, REVEAL = "keep", "join", "drop", "add", "hide", "reveal"


class Slot:
    """One place in several trees: the value that each has there, and the axis to act on.

    A value is an array, `Rows` or a constant. `axis` is None where the operation passes it by.
    `hint` is the fix to suggest if the sizes turn out wrong, and `owner` the path of the wrapper
    whose slots must all have one size. `doubts` are checks for a cut to run, as
    `doubt(slot, size)`, on Python data that it passes by although it may belong to the axis.
    """

    __slots__ = ("axis", "doubts", "hint", "owner", "path", "values")

    def __init__(self, path: Path, values: Sequence[Any], axis: int | None, hint: str = "") -> None:
        self.path, self.values, self.axis, self.hint = path, values, axis, hint
        self.owner: Path | None = None
        self.doubts: tuple[Callable[[Slot, int], None], ...] = ()

    def sizes(self, tree: int = 0) -> list[int]:
        """The lengths along the axis: one, or one for each row of a list of lists."""
        value, axis = self.values[tree], self.axis
        if axis is None:
            return []
        return lengths(value.value, axis) if type(value) is Rows else [value.shape[axis]]


Rebuild = Callable[[Sequence[Any]], Any]
Slots = tuple[list[Slot], Rebuild]


def leaf_columns(
    trees: Sequence[Any], is_leaf: Any, path: Path
) -> tuple[list[Any], list[Path], Any]:
    """The matching leaves of several trees, their paths, and the first tree's structure."""
    leaves, treedef = flatten_checked(trees[0], is_leaf)
    others = [flatten_like(trees[0], treedef, tree, is_leaf, path) for tree in trees[1:]]
    return list(zip(leaves, *others)), [path + p for p in treedef.paths()], treedef


def slots_along(trees: Sequence[Any], dim: int, change: str, path: Path = ()) -> Slots:
    """The slots of `trees` along `dim`, and a function that builds one tree from new values."""
    found, paths, treedef = leaf_columns(trees, has_own_axes, path)
    return concat_slots(
        [slots_of_leaf(c, dim, change, p) for c, p in zip(found, paths)], treedef.unflatten
    )


def slots_of_leaf(column: Sequence[Any], dim: int, change: str, path: Path) -> Slots:
    """`along` for values that are leaves, or nodes with their own axes."""
    first = column[0]
    if isinstance(first, ARRAYS):
        axis = resolve_axis(dim, first.ndim, change, path)
        return [Slot(path, column, axis)], first_value
    node = NODES.get(type(first))
    if node is not None and node.rows is not None:
        slots: Slots = node.rows(column, dim, change, path)
        return slots
    if node is None or node.rank is None:
        return [Slot(path, column, None)], first_value
    return slots_along_batch(column, resolve_axis(dim, node.rank(first), change, path), path)


def slots_along_batch(column: Sequence[Any], axis: int | None, path: Path, hint: str = "") -> Slots:
    """The slots of nodes whose arrays all share their leading axes."""
    found, paths, treedef = leaf_columns(column, is_lifted, path)
    slots = [
        Slot(p, c, axis if isinstance(c[0], ARRAYS) else None, hint) for c, p in zip(found, paths)
    ]
    return slots, treedef.unflatten


def first_value(values: Sequence[Any]) -> Any:
    return values[0]


def concat_slots(parts: Sequence[Slots], outer: Callable[[list[Any]], Any]) -> Slots:
    """Put the slots of a node's children in one list."""

    def rebuild(values: Sequence[Any]) -> Any:
        children, start = [], 0
        for slots, build in parts:
            children.append(build(values[start : start + len(slots)]))
            start += len(slots)
        return outer(children)

    return [slot for slots, _ in parts for slot in slots], rebuild


def resolve_axis(dim: int, rank: int, change: str, path: Path) -> int | None:
    """`dim` as a non-negative axis, or None for a value with no axis at all."""
    count = rank + 1 if change in (ADD, REVEAL) else rank
    if count == 0:
        return None
    if not -count <= dim < count:
        raise StructureError(
            f"The value at {show_path(path)} has {rank} axes, so dim={dim} is out of range. "
            f"Use a dim from {-count} to {count - 1}."
        )
    return dim % count


def common_size(slots: Sequence[Slot], tree: int = 0) -> int | None:
    """The length that all slots have along their axes, or None if none has an axis.

    Compiled code must not read lists, so there each is swapped for one that checks itself later.
    """
    active = [slot for slot in slots if slot.axis is not None]
    arrays = [slot for slot in active if type(slot.values[tree]) is not Rows]
    lists = [slot for slot in active if type(slot.values[tree]) is Rows]
    later = is_compiling() and len(arrays) > 0
    sizes = [size for slot in (arrays if later else arrays + lists) for size in slot.sizes(tree)]
    if not sizes:
        return None
    if any(size != sizes[0] for size in sizes):
        raise _uneven([(slot, size) for slot in arrays + lists for size in slot.sizes(tree)])
    for slot in lists if later else ():
        values = list(slot.values)
        facts = (slot.axis, sizes[0], slot.path, slot.hint)
        values[tree] = derive_rows(_of_size, [values[tree]], facts, values[tree].depth)
        slot.values = values
    return sizes[0]


def _uneven(found: list[tuple[Slot, int]]) -> StructureError:
    """Blame a slot that differs from most. Arrays come first, so a tie blames the list."""
    usual = Counter(size for _, size in found).most_common(1)[0][0]
    witness = next(slot for slot, size in found if size == usual)
    slot, size = next((slot, size) for slot, size in found if size != usual)
    return _misfit(
        slot.path, slot.axis, size, f"the one at {show_path(witness.path)}", usual, slot.hint
    )


def _of_size(lists: list[Any], axis: int, size: int, path: Path, hint: str) -> Any:
    for found in lengths(lists[0], axis):
        if found != size:
            raise _misfit(path, axis, found, "each tensor beside it", size, hint)
    return lists[0]


def _misfit(
    path: Path, axis: int | None, found: int, witness: str, size: int, hint: str
) -> StructureError:
    has = "a row that is no list" if found < 0 else f"size {found}"
    return StructureError(
        f"The value at {show_path(path)} has {has} along its axis {axis}, but {witness} has {size}. "
        + (hint or "Give them the same size, or keep them in separate trees.")
    )
