"""A tree as JSON values, with its arrays set aside.

A value that JSON holds exactly stands for itself. Any other is a list that starts with a tag,
as in `["tuple", 1, 2]`, so no user data can be mistaken for markup.
"""

import base64
import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from treetensor._errors import FormatError
from treetensor._io import schema
from treetensor._tree.leaves import expand_keys, hides_tensors, show_path, unregistered_error
from treetensor._tree.registry import NODES, Node, qualified_name
from treetensor._tree.sharing import sharing_key
from treetensor._tree.walk import Path

HeadAndItems = tuple[list[Any], Iterable[tuple[Any, Any]]]

_PATH_TAGS = {cls: tag for tag, cls in schema.PATHS.items()}


def to_base64(data: Any) -> str:
    return base64.b64encode(data).decode("ascii")


def array_key(array: Any) -> Hashable:
    """A key that is equal for arrays that should load as one object.

    A parameter and its detached view share memory, but get different keys.
    """
    if not isinstance(array, Tensor) or array.is_nested:
        return id(array)
    return sharing_key(array), type(array), array.requires_grad


def encode(tree: Any) -> tuple[Any, list[tuple[Path, Any]]]:
    """A tree as JSON values, and the distinct arrays that they refer to, each with a path."""
    encoder = _Encoder()
    try:
        return encoder.encode(tree), encoder.arrays
    except RecursionError:
        raise schema.too_deep() from None


class _Encoder:
    """The state of one call of `encode`.

    A subtree that is held twice is encoded once. So a small tree that would unfold to a huge text
    reaches the size limit quickly.

    Attributes:
        arrays: The distinct arrays found so far, each with its first path.
        _positions: The index in `arrays` for each `array_key`.
        _ancestors: The ids of the values being encoded, to detect a cycle.
        _done: For each finished id and depth: the value, its encoding and its size. Holding the
            value keeps its id from being reused.
        _size: A lower bound on the length of the text so far.
    """

    def __init__(self) -> None:
        self.arrays: list[tuple[Path, Any]] = []
        self._positions: dict[Hashable, int] = {}
        self._ancestors: set[int] = set()
        self._done: dict[tuple[int, int], tuple[Any, Any, int]] = {}
        self._size = 0

    def encode(self, value: Any, path: Path = (), depth: int = 0) -> Any:
        if is_plain(value):
            return value
        if depth > schema.MAX_DEPTH or id(value) in self._ancestors:
            raise schema.too_deep()
        if (id(value), depth) in self._done:
            _, encoded, size = self._done[id(value), depth]
            self._add_size(size)
            return encoded
        start = self._size
        self._ancestors.add(id(value))
        encoded, items = self._split(value, path)
        for key, item in items:
            if key is _STATIC:
                item = self._encode_static(item, value, path, depth + 1)
            elif not is_plain(item):
                item = self.encode(item, path if key is _NO_KEY else (*path, key), depth + 1)
            encoded.append(item)
        self._add_size(sum(len(item) + 3 if type(item) is str else 2 for item in encoded))
        self._ancestors.remove(id(value))
        self._done[id(value), depth] = value, encoded, self._size - start
        return encoded

    def _encode_static(self, data: Any, node: Any, path: Path, depth: int) -> Any:
        """Encode the static data of `node`, and name that node in any error."""
        try:
            encoded = self.encode(data, path, depth)
            schema.check_static(data)
        except FormatError as error:
            raise FormatError(
                f"Cannot save the static data of the {type(node).__name__} at {show_path(path)}. "
                f"{error}"
            ) from None
        return encoded

    def _add_size(self, characters: int) -> None:
        self._size += characters
        schema.check_size(self._size)

    @functools.cached_property
    def _nodes_by_class(self) -> dict[type, Node]:
        return {node.cls: node for node in schema.known_nodes().values()}

    def _split(self, value: Any, path: Path) -> HeadAndItems:
        """The start of a value's list, and the keys and values that are still to be encoded."""
        cls = type(value)
        if isinstance(value, Tensor) or cls is np.ndarray:
            return ["array", self._array_index(value, path)], ()
        if cls in (list, tuple, torch.Size):
            schema.check_size(2 * len(value))
            return [cls.__name__], enumerate(value)
        if cls in (dict, collections.OrderedDict, collections.Counter):
            return [cls.__name__], _pairs(value)
        if cls is collections.defaultdict:
            return [cls.__name__], [(_NO_KEY, value.default_factory), *_pairs(value)]
        if cls is collections.deque:
            return [cls.__name__], [(_NO_KEY, value.maxlen), *enumerate(value)]
        if cls in (set, frozenset):  # sorted, so that equal sets have equal text
            return [cls.__name__], _unkeyed(*sorted(value, key=repr))
        if cls in (slice, range):
            return [cls.__name__], _unkeyed(value.start, value.stop, value.step)
        if cls in _PATH_TAGS:
            return [_PATH_TAGS[cls]], _unkeyed(value.as_posix())
        if cls is complex:
            return [cls.__name__], _unkeyed(value.real, value.imag)
        if isinstance(value, np.generic):
            return ["scalar"], _unkeyed(np.asarray(value))
        if cls in NODES:
            return _split_node(NODES[cls], value)
        fields = schema.tuple_fields(cls)
        if fields is not None and not getattr(value, "__dict__", None):
            return ["namedtuple", qualified_name(cls)], [(_NO_KEY, fields), *zip(fields, value)]
        atom = self._encode_atom(value)
        if atom is not None:
            return atom, ()
        if cls in self._nodes_by_class:
            return _split_node(self._nodes_by_class[cls], value)
        raise _cannot_save(value, path)

    def _encode_atom(self, value: Any) -> list[Any] | None:
        """The tagged list for a value that has no parts, or None for any other value."""
        cls = type(value)
        if cls is int:
            return ["int", hex(value)]  # decimal text is quadratic, and Python caps its length
        if cls is float:
            return ["float", repr(value)]
        if cls in (str, TorchVersion):
            return ["str", to_base64(value.encode("utf-8", "surrogatepass"))]
        if cls is bytes:
            schema.check_size(len(value))
            return ["bytes", to_base64(value)]
        if cls is torch.dtype:
            return ["dtype", schema.dtype_name(value)]
        if cls is torch.device:
            return ["device", str(value)]
        if value is Ellipsis:
            return ["ellipsis"]
        if isinstance(value, enum.Enum) and value.name in cls.__members__:
            return ["enum", qualified_name(cls), value.name]
        if isinstance(value, type):
            if value in schema.BUILTIN_TYPES.values():
                return ["type", qualified_name(value)]
            node = NODES.get(value) or self._nodes_by_class.get(value)
            return None if node is None else ["type", node.name]
        return None

    def _array_index(self, array: Any, path: Path) -> int:
        """The index of `array` in `arrays`, to which it is added if it is new."""
        key = array_key(array)
        if key not in self._positions:
            self._positions[key] = len(self.arrays)
            self.arrays.append((expand_keys(path), array))
        return self._positions[key]


_NO_KEY = object()  # the key of a part that has no path of its own
_STATIC = object()  # the key of a node's static data


def is_plain(value: Any) -> bool:
    """Whether JSON holds `value` exactly."""
    cls = type(value)
    if cls is str:
        try:
            return bool(value.isascii() or value.encode())
        except UnicodeEncodeError:  # a lone surrogate
            return False
    if cls is int:
        return bool(abs(value) <= schema.MAX_EXACT_INT)
    return value is None or cls is bool or (cls is float and math.isfinite(value))


def _unkeyed(*values: Any) -> list[tuple[Any, Any]]:
    """Items for parts that add no key to the path."""
    return [(_NO_KEY, value) for value in values]


def _pairs(mapping: dict[Any, Any]) -> Iterable[tuple[Any, Any]]:
    """The items of a mapping: each key, then its value."""
    for key, value in mapping.items():
        yield _NO_KEY, key
        yield key, value


def _split_node(node: Node, value: Any) -> HeadAndItems:
    """A registered node's tag and name, and its items: the static data, then the children."""
    children, aux = node.flatten(value)
    items = enumerate(children) if node.keys is None else zip(node.keys(aux), children)
    return ["node", node.name], [(_STATIC, node.dump(aux)), *items]


def _cannot_save(value: Any, path: Path) -> FormatError:
    """The error for a value of an unknown class, with the fix that suits it."""
    if hides_tensors(value):
        return FormatError(f"Cannot save this tree. {unregistered_error(value, path)}")
    name = type(value).__name__
    if isinstance(value, torch.nn.Module):
        fix = "Save its state_dict() instead."
    elif callable(value):
        fix = "Files hold no code: put a name or plain data in its place."
    elif dataclasses.is_dataclass(value):
        fix = f"Call tt.register_dataclass({name}) first."
    else:
        fix = f"Replace it with builtin values, or call tt.register_node({name}, ...) first."
    return FormatError(
        f"Cannot save the {qualified_name(type(value))} at {show_path(path)}, as its class is not "
        f"registered. {fix}"
    )
