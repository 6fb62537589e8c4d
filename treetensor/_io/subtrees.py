"""Find one subtree of an encoded tree, without decoding what lies beside it.

Each container on the way is built with an `Unread` in place of each child, and is asked for its
keys. So a path means here what it means in the whole tree, also for a class that has gained fields.
"""

import collections
import dataclasses
import difflib
import functools
from typing import Any

from treetensor._io import schema
from treetensor._io.decode import Decoder
from treetensor._tree.leaves import show_path
from treetensor._tree.pairing import tree_map
from treetensor._tree.registry import NODES, Keys, attribute_names
from treetensor._tree.walk import Path, is_node, one_level, tree_leaves

_SHOWN_KEYS = 20
# For each tag of a container: how many items come before the children, and whether those alternate
# with keys.
_CONTAINERS = {
    **dict.fromkeys(["list", "tuple"], (0, False)),
    **dict.fromkeys(["dict", "OrderedDict", "Counter"], (0, True)),
    "defaultdict": (1, True),
    "deque": (1, False),
    "namedtuple": (2, False),
    "node": (2, False),
}


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Unread:
    """A leaf that stands for an encoded subtree."""

    encoded: Any


def find(encoded: Any, keys: Path, decoder: Decoder) -> Any:
    """The part of a tree that `keys` lead to, as a tree whose parts may still be `Unread`."""
    part: Any = Unread(encoded)
    for depth, key in enumerate(keys):
        part, children = _children(part, decoder)
        length = len(part) if isinstance(part, (list, tuple, collections.deque)) else 0
        if isinstance(key, int) and -length <= key < length:
            key = list(children)[key]
        if key not in children:
            raise _missing_key_error(key, keys[:depth], list(children))
        part = children[key]
    return part


def array_positions(part: Any, count: int) -> list[int]:
    """The arrays that the unread parts refer to. `decode` refuses a position that is wrong."""
    found = set()
    pending = [leaf.encoded for leaf in tree_leaves(part) if type(leaf) is Unread]
    while pending:
        match pending.pop():
            case ["array", int(position)] if 0 <= position < count:
                found.add(position)
            case list(items):
                pending += items
    return sorted(found)


def finish(part: Any, decoder: Decoder) -> Any:
    """Decode all that is unread in `part`."""
    return tree_map(lambda x: decoder.decode(x.encoded) if type(x) is Unread else x, part)


def _children(part: Any, decoder: Decoder) -> tuple[Any, dict[Any, Any]]:
    """`part` with its first level decoded, and its children by key."""
    if type(part) is Unread:
        part = _open(part.encoded, decoder)
    node = NODES.get(type(part))
    if isinstance(part, dict):
        return part, dict(part)
    if node is not None and node.attributes and dataclasses.is_dataclass(part):
        # Static fields and a wrapper's lists are no children, but can be asked for all the same.
        names = attribute_names(part, [field.name for field in dataclasses.fields(part)])
        return part, {name: getattr(part, name) for name in names if hasattr(part, name)}
    children = one_level(part)[0] if is_node(part) else {}
    if node is not None and Keys(()) in children:  # a bare struct adds no key to a path
        return _children(children[Keys(())], decoder)
    return part, children


def _tag(encoded: Any) -> str | None:
    is_tagged = type(encoded) is list and len(encoded) > 0 and type(encoded[0]) is str
    return encoded[0] if is_tagged else None


def _open(encoded: Any, decoder: Decoder, unread: Any = Unread) -> Any:
    """Build a container with `unread(child)` for each child. Any other value gives None."""
    tag = _tag(encoded)
    if tag not in _CONTAINERS:
        return decoder.decode(encoded) if tag == "Size" else None  # a Size holds only ints
    first, keyed = _CONTAINERS[tag]
    if tag == "node":
        node = decoder.find_node(encoded[1])
        if node.keys is None:  # its own code may not take placeholders, and its keys are positions
            return [Unread(child) for child in encoded[3:]]
        if node.rows is not None:
            unread = functools.partial(_with_open_dicts, decoder)
    items = [
        decoder.decode(item) if i < 0 or (keyed and i % 2 == 0) else unread(item)
        for i, item in enumerate(encoded[1:], -first)
    ]
    return decoder.build(tag, items)


def _with_open_dicts(decoder: Decoder, encoded: Any) -> Any:
    """Like `Unread`, but dicts are built, since a wrapper merges its Python data into them."""
    unread = functools.partial(_with_open_dicts, decoder)
    return _open(encoded, decoder, unread) if _tag(encoded) == "dict" else Unread(encoded)


def _missing_key_error(key: Any, path: Path, known: list[Any]) -> schema.MissingKeyError:
    if not known:
        return schema.MissingKeyError(
            f"The file has no {key!r} at {show_path(path)}, as the value there has no keys. Load "
            f"at={path!r}."
        )
    hint = f"The keys there are {known[:_SHOWN_KEYS]}"
    if len(known) > _SHOWN_KEYS:
        hint += f" and {len(known) - _SHOWN_KEYS:,} more"
        near = difflib.get_close_matches(str(key), [x for x in known if type(x) is str])
        hint += f", such as {near}" if near else ""
    return schema.MissingKeyError(f"The file has no {key!r} at {show_path(path)}. {hint}.")
