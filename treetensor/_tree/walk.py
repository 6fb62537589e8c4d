"""Flatten trees, and look into one node. optree does the walking."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import optree
from optree import PyTreeSpec

from treetensor._errors import StructureError
from treetensor._tree.leaves import expand_keys, hides_tensors, unregistered_error
from treetensor._tree.registry import NAMESPACE, NODES

IsLeaf = Callable[[Any], bool] | None
Path = tuple[Any, ...]


def too_deep_error() -> StructureError:
    return StructureError(
        f"The tree contains itself, or is nested too deeply (the limit is "
        f"{optree.MAX_RECURSION_DEPTH} levels). Break the cycle, or hold the items in one list."
    )


def tree_flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeSpec]:
    """The leaves of a tree, in order, and its structure. `None` holds no leaf.

    >>> leaves, treedef = tt.tree_flatten({"b": 1, "a": (2, None)})
    >>> leaves
    [1, 2]
    """
    try:
        return optree.tree_flatten(tree, is_leaf, namespace=NAMESPACE)
    except RecursionError:
        raise too_deep_error() from None


def tree_unflatten(treedef: PyTreeSpec, leaves: Iterable[Any]) -> Any:
    """Rebuild a tree from its structure and new leaves.

    >>> tt.tree_unflatten(tt.tree_structure({"a": 0, "b": [0]}), [1, 2])
    {'a': 1, 'b': [2]}
    """
    leaves = list(leaves)
    if len(leaves) != treedef.num_leaves:
        raise StructureError(
            f"The structure takes {treedef.num_leaves} leaves, but {len(leaves)} were given. "
            "Pass one for each leaf that tree_flatten returned."
        )
    return treedef.unflatten(leaves)


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of a tree, in order.

    >>> tt.tree_leaves({"a": [1, None], "b": 2})
    [1, 2]
    """
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: Any, is_leaf: IsLeaf = None) -> PyTreeSpec:
    """The structure of a tree, as an optree `PyTreeSpec`. The order of keys is part of it.

    >>> tt.tree_structure([1, 2]) == tt.tree_structure([3, 4])
    True
    """
    return tree_flatten(tree, is_leaf)[1]


def tree_paths(tree: Any, is_leaf: IsLeaf = None) -> list[Path]:
    """The path of each leaf: a tuple of keys, field names and list positions.

    >>> tt.tree_paths({"a": [1, 2], "b": 3})
    [('a', 0), ('a', 1), ('b',)]
    """
    return paths_of(tree_flatten(tree, is_leaf)[1])


def paths_of(treedef: PyTreeSpec) -> list[Path]:
    paths: list[Path] = []

    def visit(spec: PyTreeSpec, path: Path) -> None:
        if spec.is_leaf():
            paths.append(path)
            return
        for key, child in zip(_entries(spec), spec.children()):
            visit(child, path + expand_keys([key]))

    try:
        visit(treedef, ())
    except RecursionError:
        raise too_deep_error() from None
    return paths


def _entries(spec: PyTreeSpec) -> Sequence[Any]:
    cls: Any = spec.type
    if optree.is_namedtuple_class(cls):
        return optree.namedtuple_fields(cls)
    return optree.structseq_fields(cls) if optree.is_structseq_class(cls) else spec.entries()


def flatten_checked(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeSpec]:
    """`tree_flatten` for functions that must reach every tensor."""
    leaves, treedef = tree_flatten(tree, is_leaf)
    for i, leaf in enumerate(leaves):
        if not (is_leaf is not None and is_leaf(leaf)) and hides_tensors(leaf):
            raise unregistered_error(leaf, paths_of(treedef)[i])
    return leaves, treedef


def is_node(value: Any) -> bool:
    return not optree.tree_is_leaf(value, namespace=NAMESPACE)


def one_level(node: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]]:
    """The children of a node by key, and a function that rebuilds it from new ones."""
    known = NODES.get(type(node))
    if known is not None and known.level is not None:
        return known.level(node)
    children, aux, keys, unflatten = optree.tree_flatten_one_level(node, namespace=NAMESPACE)
    if optree.is_namedtuple(node):
        keys = optree.namedtuple_fields(node)
    elif optree.is_structseq(node):
        keys = optree.structseq_fields(node)
    return dict(zip(keys, children)), lambda new: unflatten(aux, new)
