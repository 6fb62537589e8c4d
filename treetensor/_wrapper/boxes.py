"""Split the value of a field into tensors and Python data, and put it together again.

A value has three forms. *Plain* is what the user sees. *Boxed* has `Rows` in place of each list
or constant, within the same dicts and tuples. Its *outline* has `CHILD` in place of everything
else: the outline is the static data of the node, and what it leaves out is the node's child.
"""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from treetensor._axes.rows import Rows, sealed_rows
from treetensor._tree.leaves import ARRAYS, has_own_axes, hides_tensors
from treetensor._tree.walk import is_node, tree_leaves

CHILD = None
UNKNOWN = "unknown"  # the outline of a value that has not been seen before

_ATOMS = frozenset({str, int, float, bool, bytes, complex, type(None)})


def is_branch(value: Any) -> bool:
    return type(value) is dict or type(value) is tuple


def entries(branch: Any) -> dict[Any, Any]:
    """The parts of a dict or a tuple, by key or position."""
    return branch if type(branch) is dict else dict(enumerate(branch))


def like(branch: Any, parts: list[Any]) -> Any:
    """A dict or tuple with the keys of `branch` and new parts."""
    return {key: parts[i] for i, key in enumerate(branch)} if type(branch) is dict else (*parts,)


def _map(fn: Callable[[Any], Any], branch: Any) -> Any:
    return like(branch, [fn(part) for part in entries(branch).values()])


def is_list(value: Any) -> bool:
    return type(value) is list


def holds_tensors(value: Any) -> bool:
    if isinstance(value, ARRAYS):
        return True
    if isinstance(value, str) or value is None or isinstance(value, (int, float)):
        return False
    if type(value) is list or is_branch(value):
        parts = list(value.values()) if type(value) is dict else value
        if is_compiling() and type(value) is list and _starts_with_text(value):
            return False
        if not is_compiling() and _ATOMS.issuperset(map(type, parts)):
            return False
        return any(holds_tensors(part) for part in parts)
    return any(isinstance(leaf, ARRAYS) or hides_tensors(leaf) for leaf in tree_leaves(value))


def _starts_with_text(value: Any) -> bool:
    """The compiler would trace a step for each token, if all were looked at."""
    while type(value) is list and len(value) > 0:
        value = value[0]
    return isinstance(value, str)


def _is_child(value: Any) -> bool:
    if holds_tensors(value) or has_own_axes(value):
        return True
    if value is None or type(value) is list or not is_node(value):
        return False
    # Cuts must reach the lists in a node of another kind, such as an OrderedDict.
    return any(is_list(leaf) for leaf in tree_leaves(value, is_list))


def is_current(known: Any, value: Any) -> bool:
    """Whether `known` is a box of `value`. Compiled code cannot look, and takes it on trust."""
    if type(known) is not Rows:
        return False
    if is_compiling():
        return True
    return known.value is value and (type(value) is not list or known.length == len(value))


def box(value: Any, known: Any = UNKNOWN) -> Any:
    """The boxed form of a plain value, given the outline that it had before.

    What was a child stays one, since transforms put ints and None in place of tensors.
    """
    if known is CHILD:
        return value
    if is_current(known, value) and (is_compiling() or not is_branch(value)):
        return known
    if is_branch(value):
        before = entries(known) if is_branch(known) else {}
        parts = entries(value).items()
        return like(value, [box(part, before.get(key, UNKNOWN)) for key, part in parts])
    return value if _is_child(value) else sealed_rows(value)


def unbox(boxed: Any) -> Any:
    if type(boxed) is Rows:
        return boxed.value
    return _map(unbox, boxed) if is_branch(boxed) else boxed


def outline_of(boxed: Any) -> Any:
    if type(boxed) is Rows:
        return boxed
    if not is_branch(boxed):
        return CHILD
    outline = _map(outline_of, boxed)
    parts = entries(outline).values()
    return CHILD if len(parts) > 0 and all(part is CHILD for part in parts) else outline


def has_child(outline: Any) -> bool:
    if is_branch(outline):
        return any(has_child(part) for part in entries(outline).values())
    return outline is CHILD


def child_of(outline: Any, boxed: Any) -> Any:
    """What the outline leaves out. A mixed tuple gives a dict by position, so paths stay true."""
    if outline is CHILD:
        return boxed
    parts = entries(boxed)
    return {k: child_of(part, parts[k]) for k, part in entries(outline).items() if has_child(part)}


def fill(outline: Any, child: Any) -> Any:
    """The boxed value with this outline and child."""
    if outline is CHILD:
        return child
    if not has_child(outline):
        return outline
    parts = entries(outline)
    keys = [key for key in parts if has_child(parts[key])]
    if type(child) is not dict or len(child) != len(keys) or any(key not in child for key in keys):
        return box(child)  # the whole field was replaced, as by tree_at
    return like(outline, [fill(part, child.get(key)) for key, part in parts.items()])
