"""How many axes the values in a wrapper have.

A wrapper is *flat* if nothing in it has more than one axis. Its batch then serves as its sequence
too.
"""

from typing import Any

from treetensor._axes.rows import Rows
from treetensor._tree.leaves import ARRAYS, has_own_axes
from treetensor._tree.registry import NODES
from treetensor._tree.walk import is_node, tree_leaves
from treetensor._wrapper import boxes, fields, roles
from treetensor._wrapper.dataclass_setup import schema_of
from treetensor._wrapper.roles import SEQUENCE, UNDECLARED, Declared


def are_flat(cls: type, boxed: dict[str, Any], outer: Declared) -> bool:
    """Whether the boxed fields of a wrapper that has lost no axis are flat, nested ones too."""
    if len(schema_of(cls).sequence_names) > 0:  # one axis cannot be several sequences
        return False
    declared = schema_of(cls).axes
    for name, value in boxed.items():
        own = declared.get(name, UNDECLARED)
        if own != roles.EXCLUDED and not _is_flat_value(value, outer if own == UNDECLARED else own):
            return False
    return True


def _is_flat_value(value: Any, declared: Declared) -> bool:
    if isinstance(value, fields.WrapperBase):
        if value._blueprint.lost is not None:
            return value._blueprint.lost.flat
        return are_flat(type(value), fields.boxed_fields(value), declared)
    rank = rank_of(value)
    if rank is None:
        parts = tree_leaves(value, has_one_role) if is_node(value) else []
        return all(_is_flat_value(part, declared) for part in parts)
    return rank == 0 or (rank == 1 and declared[SEQUENCE] == roles.AUTO)


def rank_of(value: Any) -> int | None:
    """The number of axes of a value that has a role, and None for any other."""
    if isinstance(value, ARRAYS):
        return value.ndim
    if type(value) is Rows or type(value) is list:
        return as_rows(value).depth
    node = NODES.get(type(value))
    return None if node is None or node.rank is None else node.rank(value)


def has_one_role(value: Any) -> bool:
    """Whether `value` gets one role as a whole, and is not taken apart further."""
    return type(value) is list or has_own_axes(value)


def as_rows(value: Any) -> Rows:
    return value if type(value) is Rows else Rows(boxes.unbox(value))
