"""Pick parts of a tree by path or by predicate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from treetensor._errors import StructureError
from treetensor._tree.leaves import is_inexact, show_path
from treetensor._tree.pairing import pair_subtrees
from treetensor._tree.walk import is_node, one_level, tree_flatten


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
                f"There is no {key!r} at {show_path(keys[:depth])}: the keys there are "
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
    return functools.reduce(_combine_two, trees, None)


def _combine_two(first: Any, second: Any) -> Any:
    def stop(a: Any, b: Any) -> bool:
        return a is None or b is None or not (is_node(a) or is_node(b))

    pairs, rebuild = pair_subtrees(first, second, stop)
    return rebuild([b if a is None else a for _, a, b in pairs])
