"""Flatten, map and pair trees.

optree does the walking. Only when it finds a mismatch does `_pair` walk the trees in Python, to
match keys that stand in another order or else to say where the trees differ.
"""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import optree
from optree import PyTreeSpec
from torch.compiler import is_dynamo_compiling
from torch.distributions import Distribution

from treetensor._errors import StructureError
from treetensor._torch import TORCH_2_11
from treetensor._tree.leaves import hides_tensors, show, splice, unregistered
from treetensor._tree.registry import NAMESPACE, NODES

IsLeaf = Callable[[Any], bool] | None
Path = tuple[Any, ...]


def too_deep() -> StructureError:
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
        raise too_deep() from None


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
            visit(child, path + splice([key]))

    try:
        visit(treedef, ())
    except RecursionError:
        raise too_deep() from None
    return paths


def _entries(spec: PyTreeSpec) -> Sequence[Any]:
    cls: Any = spec.type
    if optree.is_namedtuple_class(cls):
        return optree.namedtuple_fields(cls)
    return optree.structseq_fields(cls) if optree.is_structseq_class(cls) else spec.entries()


def tree_map(fn: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """Apply `fn` to each leaf, and to the matching leaves of the other trees.

    Dicts and structs pair by key, and the result keeps the order of the first tree.

    >>> tt.tree_map(lambda x, y: x + y, {"a": 1, "b": 2}, {"b": 20, "a": 10})
    {'a': 11, 'b': 22}
    """
    leaves, treedef = tree_flatten(tree, is_leaf)
    if not rest:
        return treedef.unflatten([fn(leaf) for leaf in leaves])
    others = [flatten_like(tree, treedef, other, is_leaf) for other in rest]
    return treedef.unflatten([fn(*column) for column in zip(leaves, *others)])


def tree_map_with_path(
    fn: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None
) -> Any:
    """Like `tree_map`, but `fn` takes the leaf's path first.

    >>> tt.tree_map_with_path(lambda path, x: path[-1], {"a": {"b": 0}})
    {'a': {'b': 'b'}}
    """
    leaves, treedef = tree_flatten(tree, is_leaf)
    others = [flatten_like(tree, treedef, other, is_leaf) for other in rest]
    return treedef.unflatten([fn(*column) for column in zip(paths_of(treedef), leaves, *others)])


def flatten_like(
    tree: Any, treedef: PyTreeSpec, other: Any, is_leaf: IsLeaf = None, path: Path = ()
) -> list[Any]:
    """The parts of `other` that stand where `tree`, of structure `treedef`, has its leaves."""
    parts = match_exactly(treedef, other)
    return _pair(tree, other, is_leaf, path) if parts is None else parts


def match_exactly(treedef: PyTreeSpec, other: Any) -> list[Any] | None:
    """The parts of `other` at the leaves of `treedef`, or None if it takes a walk in Python."""
    # Its tracer compares two classes by calling their instances' `__eq__`.
    if TORCH_2_11 and is_dynamo_compiling():
        return None
    try:
        return treedef.flatten_up_to(other)
    except ValueError:
        return None


def flatten_checked(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeSpec]:
    """`tree_flatten` for functions that must reach every tensor."""
    leaves, treedef = tree_flatten(tree, is_leaf)
    for i, leaf in enumerate(leaves):
        if not (is_leaf is not None and is_leaf(leaf)) and hides_tensors(leaf):
            raise unregistered(leaf, paths_of(treedef)[i])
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


def _pair(tree: Any, other: Any, is_leaf: IsLeaf, path: Path) -> list[Any]:
    if (is_leaf is not None and is_leaf(tree)) or not is_node(tree):
        return [other]
    ours, theirs = matching_children(tree, other, path)
    return [part for key in ours for part in _pair(ours[key], theirs[key], is_leaf, (*path, key))]


def matching_children(tree: Any, other: Any, path: Path) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The children of two nodes that differ at most in the order of their keys."""
    both_dicts = isinstance(tree, dict) and isinstance(other, dict) and is_node(other)
    if type(tree) is not type(other) and not both_dicts:
        raise StructureError(
            f"The trees differ at {show(path)}: expected {_kind(tree)}, found {_kind(other)}. "
            "Give all trees the same structure."
        )
    ours, theirs = one_level(tree)[0], one_level(other)[0]
    if isinstance(tree, Distribution) and list(ours) != list(theirs):
        raise StructureError(
            f"The {type(tree).__name__} distributions at {show(path)} differ in their "
            f"parameterisation: expected one made from {list(ours)}, found {list(theirs)}. Build "
            f"both from the same arguments: {', '.join([f'{key}=d.{key}' for key in ours])}."
        )
    check_keys(ours, theirs, path)
    known = NODES.get(type(tree))
    if not both_dicts and (known is None or known.level is None):
        first, second = (
            optree.tree_flatten_one_level(node, namespace=NAMESPACE)[1] for node in (tree, other)
        )
        if first != second:
            raise StructureError(
                f"The two {type(tree).__name__} nodes at {show(path)} differ in their static "
                f"data: expected {_brief(first)}, found {_brief(second)}. Make them agree."
            )
    return ours, theirs


def check_keys(expected: dict[Any, Any], found: dict[Any, Any], path: Path) -> None:
    missing = [key for key in expected if key not in found]
    extra = [key for key in found if key not in expected]
    if missing or extra:
        problems = [f"lacks {reprlib.repr(missing)}"] * bool(missing)
        problems += [f"has the extra {reprlib.repr(extra)}"] * bool(extra)
        raise StructureError(
            f"The trees differ at {show(path)}: expected the keys {reprlib.repr(list(expected))}, "
            f"but the other one {' and '.join(problems)}. Give all trees the same keys."
        )


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 300 else text[:300] + "..."
