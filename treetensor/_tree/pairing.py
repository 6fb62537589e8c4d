"""Pair the parts of two trees. Every function that takes several trees goes through here.

optree pairs trees of one structure quickly. Only when it finds a mismatch does `pair_subtrees` walk
them in Python, to match keys that stand in another order or else to say where the trees differ.
"""

import reprlib
from collections.abc import Callable
from typing import Any

import optree
from optree import PyTreeSpec
from torch.distributions import Distribution

from treetensor._compat.pytree import match_exactly
from treetensor._errors import StructureError
from treetensor._tree.leaves import has_own_axes, show_path
from treetensor._tree.registry import NAMESPACE, NODES
from treetensor._tree.walk import (
    IsLeaf,
    Path,
    is_node,
    one_level,
    paths_of,
    too_deep_error,
    tree_flatten,
    tree_leaves,
)

Children = dict[Any, Any]
Pairs = tuple[list[tuple[Path, Any, Any]], Callable[[list[Any]], Any]]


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
    if parts is not None:
        return parts

    def stop(ours: Any, _: Any) -> bool:
        return (is_leaf is not None and is_leaf(ours)) or not is_node(ours)

    return [theirs for _, _, theirs in pair_subtrees(tree, other, stop, path=path)[0]]


def pair_subtrees(
    tree: Any, other: Any, stop: Callable[[Any, Any], bool], match: Any = None, path: Path = ()
) -> Pairs:
    """Walk down two trees together, by key, until `stop(ours, theirs)` holds.

    It gives a (path, ours, theirs) triple for each place where it stopped, and a function that
    builds `tree` with new values at those places. `match(ours, theirs, path)` gives the children
    of two nodes or raises, and is `matching_children` by default.
    """
    pairs: list[tuple[Path, Any, Any]] = []

    def visit(ours: Any, theirs: Any, path: Path) -> Callable[[list[Any]], Any]:
        if stop(ours, theirs):
            position = len(pairs)
            pairs.append((path, ours, theirs))
            return lambda values: values[position]
        children, others = (match or matching_children)(ours, theirs, path)
        builders = [visit(child, others[key], (*path, key)) for key, child in children.items()]
        return lambda values: one_level(ours)[1]([build(values) for build in builders])

    try:
        return pairs, visit(tree, other, path)
    except RecursionError:
        raise too_deep_error() from None


def pair_with_prefix(tree: Any, prefix: Any, name: str, path: Path = ()) -> Pairs:
    """`pair_subtrees` with a shorter tree, such as `in_dims`, whose leaves stand for subtrees.

    torch pairs dicts by position here, which silently maps the wrong axis. We pair by key.
    """

    def stop(node: Any, entry: Any) -> bool:
        return entry is None or not is_node(_simplified(entry, node))

    try:
        pairs, rebuild = pair_subtrees(tree, prefix, stop, _prefix_children, path)
    except StructureError as error:
        raise StructureError(
            f"The {name} do not match the tree that they describe. {error}"
        ) from None
    return [(at, node, _simplified(entry, node)) for at, node, entry in pairs], rebuild


def _simplified(entry: Any, node: Any) -> Any:
    """A node with one int at all leaves, as `tree_map` makes it, stands for that axis of `node`."""
    if type(entry) is not type(node) or not has_own_axes(node):
        return entry
    leaves = tree_leaves(entry, lambda leaf: leaf is None)
    return leaves[0] if leaves and all(type(x) is int and x == leaves[0] for x in leaves) else entry


def _prefix_children(node: Any, entry: Any, path: Path) -> tuple[Children, Children]:
    if node is None or not is_node(node):
        raise StructureError(
            f"They hold a {type(entry).__name__} at {show_path(path)}, where the tree has a leaf. "
            "Give one entry for it."
        )
    # A dict may stand for a struct or a dataclass, and a list for a tuple.
    if isinstance(node, tuple) and type(entry) in (list, tuple) and len(entry) == len(node):
        children = one_level(node)[0]
        return children, dict(zip(children, entry))
    loose = type(entry) in (dict, list, tuple)
    return (children_by_key if loose else matching_children)(node, entry, path)


def children_by_key(tree: Any, other: Any, path: Path) -> tuple[Children, Children]:
    """The children of two nodes of any classes, which must have the same keys."""
    ours, theirs = one_level(tree)[0], one_level(other)[0]
    check_keys(ours, theirs, path)
    return ours, theirs


def matching_children(tree: Any, other: Any, path: Path) -> tuple[Children, Children]:
    """The children of two nodes that differ at most in the order of their keys."""
    both_dicts = isinstance(tree, dict) and isinstance(other, dict) and is_node(other)
    if type(tree) is not type(other) and not both_dicts:
        raise StructureError(
            f"The trees differ at {show_path(path)}: expected {_kind(tree)}, found {_kind(other)}. "
            "Give all trees the same structure."
        )
    ours, theirs = one_level(tree)[0], one_level(other)[0]
    if isinstance(tree, Distribution) and list(ours) != list(theirs):
        raise StructureError(
            f"The {type(tree).__name__} distributions at {show_path(path)} differ in their "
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
                f"The two {type(tree).__name__} nodes at {show_path(path)} differ in their static "
                f"data: expected {_brief(first)}, found {_brief(second)}. Make them agree."
            )
    return ours, theirs


def check_keys(expected: Children, found: Children, path: Path) -> None:
    missing = [key for key in expected if key not in found]
    extra = [key for key in found if key not in expected]
    if missing or extra:
        problems = [f"lacks {reprlib.repr(missing)}"] * bool(missing)
        problems += [f"has the extra {reprlib.repr(extra)}"] * bool(extra)
        raise StructureError(
            f"The trees differ at {show_path(path)}: expected the keys {reprlib.repr(list(expected))}, "
            f"but the other one {' and '.join(problems)}. Give all trees the same keys."
        )


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 300 else text[:300] + "..."
