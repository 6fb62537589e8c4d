"""Pick parts of a tree by path or by predicate."""

from collections.abc import Callable, Sequence
from typing import Any

from treetensor._errors import StructureError
from treetensor._tree.leaves import is_inexact, show
from treetensor._tree.walk import (
    IsLeaf,
    Path,
    check_keys,
    is_node,
    matching_children,
    one_level,
    too_deep,
    tree_flatten,
    tree_leaves,
)


def tree_at(tree: Any, path: Sequence[Any] | str | int, value: Any) -> Any:
    """A copy of `tree` with the subtree at `path` replaced. A lone key serves as a path.

    >>> tt.tree_at({"a": [1, 2], "b": 3}, ("a", 0), 10)
    {'a': [10, 2], 'b': 3}
    """
    keys = tuple(path) if isinstance(path, (tuple, list)) else (path,)
    trail = []
    for depth, key in enumerate(keys):
        children, rebuild = one_level(tree) if is_node(tree) else ({}, None)
        if (
            isinstance(tree, (list, tuple))
            and isinstance(key, int)
            and -len(tree) <= key < len(tree)
        ):
            key = list(children)[key]
        if rebuild is None or key not in children:
            raise StructureError(
                f"There is no {key!r} at {show(keys[:depth])}: the keys there are "
                f"{list(children)[:20]}. tt.tree_paths(tree) lists the paths."
            )
        trail.append((children, key, rebuild))
        tree = children[key]
    for children, key, rebuild in reversed(trail):
        value = rebuild(list({**children, key: value}.values()))
    return value


def partition(tree: Any, predicate: Callable[[Any], bool] | None = None) -> tuple[Any, Any]:
    """Split a tree in two: the leaves for which `predicate` holds, and the rest.

    Each half has `None` where the other has a leaf. The default picks floating and complex
    tensors.

    >>> tt.partition({"w": torch.ones(1), "step": 3})
    ({'w': tensor([1.]), 'step': None}, {'w': None, 'step': 3})
    """
    leaves, treedef = tree_flatten(tree)
    picks = [bool((predicate or is_inexact)(leaf)) for leaf in leaves]
    return (
        treedef.unflatten([leaf if pick else None for leaf, pick in zip(leaves, picks)]),
        treedef.unflatten([None if pick else leaf for leaf, pick in zip(leaves, picks)]),
    )


def combine(*trees: Any) -> Any:
    """Undo `partition`: at each place, take the first tree's leaf that is not `None`.

    >>> tt.combine({"w": 1, "step": None}, {"w": None, "step": 3})
    {'w': 1, 'step': 3}
    """
    try:
        return _combine(trees, ())
    except RecursionError:
        raise too_deep() from None


def _combine(trees: Sequence[Any], path: Path) -> Any:
    present = [tree for tree in trees if tree is not None]
    if len(present) < 2 or not any(is_node(tree) for tree in present):
        return present[0] if present else None
    first = next(tree for tree in present if is_node(tree))
    levels = [matching_children(first, tree, path)[1] for tree in present]
    children, rebuild = one_level(first)
    return rebuild([_combine([level[key] for level in levels], (*path, key)) for key in children])


def broadcast_prefix(prefix: Any, tree: Any, is_leaf: IsLeaf, path: Path = ()) -> list[Any]:
    """For each leaf of `tree`, the entry of `prefix` at or above it. `None` is an entry.

    They pair by key, so a dict may stand for a struct and a tuple for a list.
    """
    if prefix is None or not is_node(prefix):
        return [prefix] * len(tree_leaves(tree, is_leaf))
    if not is_node(tree) or (is_leaf is not None and is_leaf(tree)):
        raise StructureError(
            f"Expected one entry for the {type(tree).__name__} at {show(path)}, but found a "
            f"{type(prefix).__name__}. Give an int or None there."
        )
    entries, children = one_level(prefix)[0], one_level(tree)[0]
    if type(prefix) in (tuple, list) and isinstance(tree, tuple) and len(prefix) == len(tree):
        entries = dict(zip(children, prefix))
    check_keys(children, entries, path)
    return [
        entry
        for key, child in children.items()
        for entry in broadcast_prefix(entries[key], child, is_leaf, (*path, key))
    ]
