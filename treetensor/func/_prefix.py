"""Pair a tree with a shorter one whose leaves stand for whole subtrees, such as `in_dims`.

torch pairs dicts by position here, which maps the wrong axis without a word. We pair by key.
"""

from collections.abc import Callable
from typing import Any

from treetensor._errors import StructureError
from treetensor._tree.leaves import show
from treetensor._tree.slots import has_own_axes
from treetensor._tree.walk import (
    Path,
    check_keys,
    is_node,
    matching_children,
    one_level,
    too_deep,
    tree_leaves,
)

Part = tuple[Path, Any, Any]


def broadcast_prefix(
    prefix: Any, tree: Any, name: str, path: Path = ()
) -> tuple[list[Part], Callable[[list[Any]], Any]]:
    """The (path, entry of `prefix`, subtree) triples, and a function that puts new subtrees in."""
    parts: list[Part] = []

    def visit(entry: Any, node: Any, path: Path) -> Callable[[list[Any]], Any]:
        if has_own_axes(node) and type(entry) is type(node):
            entry = _uniform(entry)
        if entry is None or not is_node(entry):
            position = len(parts)
            parts.append((path, entry, node))
            return lambda subtrees: subtrees[position]
        entries = _entries(entry, node, path)
        children, rebuild = one_level(node)
        builders = [visit(entries[key], child, (*path, key)) for key, child in children.items()]
        return lambda subtrees: rebuild([build(subtrees) for build in builders])

    try:
        return parts, visit(prefix, tree, path)
    except StructureError as error:
        raise StructureError(
            f"The {name} do not match the tree that they describe. {error}"
        ) from None
    except RecursionError:
        raise too_deep() from None


def _uniform(entry: Any) -> Any:
    """One axis for all of a node, as tree_map gives it, counts that node's own axes."""
    leaves = tree_leaves(entry, lambda leaf: leaf is None)
    if leaves and all(type(leaf) is int and leaf == leaves[0] for leaf in leaves):
        return leaves[0]
    return entry


def _entries(entry: Any, node: Any, path: Path) -> dict[Any, Any]:
    if node is None or not is_node(node):
        raise StructureError(
            f"They hold a {type(entry).__name__} at {show(path)}, where the tree has a leaf. "
            "Give one entry for it."
        )
    # A dict may stand for a struct or a dataclass, and a list for a tuple.
    if type(entry) in (dict, list, tuple):
        entries, children = one_level(entry)[0], one_level(node)[0]
        if isinstance(node, tuple) and type(entry) is not dict and len(entry) == len(node):
            return dict(zip(children, entry))
        check_keys(children, entries, path)
        return entries
    return matching_children(node, entry, path)[1]
