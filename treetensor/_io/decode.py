"""JSON values back to a tree.

The data is not trusted. Only arrays can be referred to twice, and nothing is allocated from a
number in the text, so the work is linear in its length. Callers wrap this in `schema.reading`,
which turns the errors of malformed data into a FormatError.
"""

import base64
import collections
import enum
import functools
import math
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch

from treetensor._errors import FormatError
from treetensor._io import schema
from treetensor._plates.core import plated
from treetensor._tree.arithmetic import tree_to
from treetensor._tree.registry import Node, qualified_name


def from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _fill_mapping(mapping: dict[Any, Any], items: Sequence[Any]) -> dict[Any, Any]:
    """Fill an empty mapping from `items`, in which keys and values alternate."""
    mapping.update(zip(items[::2], items[1::2], strict=True))
    if 2 * len(mapping) != len(items):
        raise ValueError("a dict has one key twice")
    return mapping


def _deque(maxlen: int | None, *items: Any) -> Any:
    if maxlen is not None and len(items) > maxlen:
        raise ValueError("a deque is longer than its maxlen")
    return collections.deque(items, maxlen)


def _device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise FormatError(
            f"This torch knows no device {reprlib.repr(name)}. First import the package that "
            "adds it."
        ) from None


_BUILDERS: dict[str, Callable[..., Any]] = {
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "Size": lambda *items: torch.Size(items),
    "dict": lambda *items: _fill_mapping({}, items),
    "OrderedDict": lambda *items: _fill_mapping(collections.OrderedDict(), items),
    "defaultdict": lambda factory, *items: _fill_mapping(collections.defaultdict(factory), items),
    "Counter": lambda *items: collections.Counter(_fill_mapping({}, items)),
    "deque": _deque,
    "range": lambda start, stop, step: range(start, stop, step),
    "slice": lambda start, stop, step: slice(start, stop, step),
    "ellipsis": lambda: ...,
    "int": lambda text: int(text, 16),
    "float": lambda text: {"nan": float("nan"), "inf": math.inf, "-inf": -math.inf}[text],
    "complex": lambda real, imag: complex(real, imag),
    "str": lambda text: from_base64(text).decode("utf-8", "surrogatepass"),
    "bytes": from_base64,
    "dtype": schema.dtype_named,
    "device": _device,
    "scalar": lambda array: array.reshape(())[()],
    **schema.PATHS,
}
_TAGS = {*_BUILDERS, "array", "enum", "namedtuple", "node", "type"}  # these five have a method
_TAGS_WITH_NAME = {"device", "dtype", "enum", "namedtuple", "node", "type"}


def _check_count(name: str, expected: int, found: int) -> None:
    if expected != found:
        raise FormatError(
            f"The class {name!r} has {expected} children, but {found} were saved. Load it with the "
            "definition that it was saved with."
        )


class Decoder:
    """Decodes the parts of one tree. Each tag has a builder, which gets the decoded items.

    `arrays` gives an array for each position. The defaults of new fields are moved to `device`.
    """

    def __init__(self, arrays: Any, device: torch.device | None = None) -> None:
        self._arrays, self._device = arrays, device

    def decode(self, value: Any, depth: int = 0) -> Any:
        if type(value) is not list:
            if type(value) in (dict, tuple):  # a tuple is an object that was parsed as a record
                raise ValueError("a JSON object stands where a value should")
            return value
        if depth > schema.MAX_DEPTH:
            raise schema.too_deep()
        if len(value) == 2 and value[0] == "array":  # by far the most common, so it skips the rest
            return self._array(value[1])
        if not value or type(value[0]) is not str or value[0] not in _TAGS:
            raise ValueError(f"the list {reprlib.repr(value)} starts with no known tag")
        if value[0] in _TAGS_WITH_NAME and type(value[1]) is not str:
            raise ValueError(f"the tag {value[0]!r} is not followed by a string")
        items = [x if type(x) is str else self.decode(x, depth + 1) for x in value[1:]]
        return self.build(value[0], items)

    def build(self, tag: str, items: Sequence[Any]) -> Any:
        return _BUILDERS[tag](*items) if tag in _BUILDERS else getattr(self, f"_{tag}")(*items)

    @functools.cached_property
    def _nodes(self) -> dict[str, Node]:
        return schema.known_nodes()

    @functools.cached_property
    def _tuple_classes(self) -> dict[tuple[str, Any], type]:
        """Every namedtuple class that is defined, by its name and fields."""
        found = ((cls, schema.tuple_fields(cls)) for cls in schema.subclasses(tuple))
        return {(qualified_name(cls), fields): cls for cls, fields in found if fields is not None}

    @functools.cached_property
    def _enums(self) -> dict[str, Any]:
        return {qualified_name(cls): cls for cls in schema.subclasses(enum.Enum)}

    def _array(self, position: int) -> Any:
        if type(position) is not int or not 0 <= position < len(self._arrays):
            raise ValueError(f"there is no array {reprlib.repr(position)}")
        return self._arrays[position]

    def _type(self, name: str) -> type:
        return schema.BUILTIN_TYPES.get(name) or self.find_node(name).cls

    def find_node(self, name: str) -> Node:
        if name not in self._nodes:
            raise FormatError(
                f"The class {name[:200]!r} is not registered, and files import nothing. First "
                "import the module that defines it, or register a class of that name."
            )
        return self._nodes[name]

    def _node(self, name: str, aux: Any, *children: Any) -> Any:
        node = self.find_node(name)
        schema.check_static(aux)
        try:
            aux = node.load(aux)
            if node.keys is not None:
                _check_count(name, len(node.keys(aux)), len(children))
            if node.complete is not None:
                saved = {id(child) for child in children}
                aux, completed = node.complete(aux, children)
                children = tuple(x if id(x) in saved else self._on_device(x) for x in completed)
            if node.cls is plated.Plated:
                return plated.loaded(aux, *children)
            rebuilt = node.unflatten(aux, children)
            # Unflattening only stores, so it would not notice a child too many or too few.
            _check_count(name, len(list(node.flatten(rebuilt)[0])), len(children))
        except (FormatError, *schema.SYSTEM_ERRORS):
            raise
        except Exception as error:
            raise FormatError(
                f"The class {name!r} raised an error as it was rebuilt from its saved parts "
                f"({schema.show_error(error)}). If the class has changed, load it with the "
                "definition that it was saved with."
            ) from error
        return rebuilt

    def _on_device(self, default: Any) -> Any:
        return default if self._device is None else tree_to(default, self._device)

    def _namedtuple(self, name: str, fields: tuple[str, ...], *items: Any) -> Any:
        cls: Any = self._tuple_classes.get((name, fields))
        if cls is None or schema.is_replaced(cls):
            cls = self._tuple_classes[name, fields] = self._grown_tuple_class(name, fields)
        if len(items) != len(fields):
            raise ValueError(f"{name} has {len(fields)} fields and {len(items)} values")
        if not optree.is_namedtuple_class(cls):
            return cls(items)
        saved = dict(zip(fields, items))
        values = [
            saved[field] if field in saved else self._on_device(cls._field_defaults[field])
            for field in cls._fields
        ]
        return tuple.__new__(cls, values)

    def _grown_tuple_class(self, name: str, fields: tuple[str, ...]) -> type:
        """The namedtuple class that has the saved `fields`, and a default for each other one."""
        found = [cls for (known, _), cls in self._tuple_classes.items() if known == name]
        if not found:
            raise FormatError(
                f"No namedtuple {name[:200]!r} is defined, and files import nothing. First import "
                "the module that defines it."
            )
        for cls in sorted(found, key=lambda cls: not schema.is_replaced(cls))[::-1]:  # newest first
            declared = set(schema.tuple_fields(cls) or ())
            defaults = getattr(cls, "_field_defaults", {})
            if len(declared & {*fields}) == len(fields) and declared <= {*fields, *defaults}:
                return cls
        raise FormatError(
            f"The saved {name} has the fields {reprlib.repr(fields)}, but the class has "
            f"{schema.tuple_fields(found[-1])}. Keep each saved field, and give each new one a "
            "default."
        )

    def _enum(self, name: str, member: str) -> Any:
        if name not in self._enums or member not in self._enums[name].__members__:
            raise FormatError(
                f"No enum {name[:200]!r} with the member {reprlib.repr(member)} is defined, and "
                "files import nothing. First import the module that defines it."
            )
        return self._enums[name][member]
