"""Take one value apart: a node, a plain object, a module, or a function bound to one of these.

Pickles of a `Packer` name `_Fields`, `_shell`, `_fill` and the `_build_*` functions.
"""

import functools
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optree
from torch.distributions import Distribution, Transform

from treetensor._compat import bind_method
from treetensor._compat.names import COMPILED_CALL
from treetensor._tree.registry import NAMESPACE, NODES
from treetensor._tree.walk import is_node, one_level

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
ATOMS = (*_SCALARS, type, types.FunctionType, types.ModuleType)  # never opened, and never copied
_COPYABLE_BASES = (object, types.SimpleNamespace, dict, OrderedDict, defaultdict, list)
_DEFINED_AT_RUN_TIME = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class ObjectParts(NamedTuple):
    """The children of a value, and how `build(aux, children)` makes a new one.

    An object is made in two steps, so that its children can refer back to it: `shell(aux)` makes
    it empty, and `build` gets that as a last child, to fill.
    """

    keys: Sequence[Any]
    children: Sequence[Any]
    build: Callable[[Any, list[Any]], Any]
    aux: Any = None
    shell: Callable[[Any], Any] | None = None


def open_value(value: Any) -> ObjectParts | None:
    """Return the parts of `value`, or None if it can only be carried along whole.

    An unregistered distribution is not opened, as its attributes hold each parameter in several
    forms.
    """
    cls = type(value)
    if cls is dict or cls is OrderedDict:
        return ObjectParts(tuple(value), list(value.values()), _build_dict, (cls, tuple(value)))
    if cls is list or cls is tuple:
        build: Any = _build_list if cls is list else _build_tuple
        return ObjectParts(range(len(value)), list(value), build)
    if cls in NODES:
        node = NODES[cls]
        children, aux = node.flatten(value)
        children = list(children)
        keys = range(len(children)) if node.keys is None else node.keys(aux)
        return ObjectParts(keys, children, _build_node, (cls, aux))
    if is_node(value):
        children, aux, _, unflatten = optree.tree_flatten_one_level(value, namespace=NAMESPACE)
        return ObjectParts(list(one_level(value)[0]), children, unflatten, aux)
    if cls is types.MethodType:
        return ObjectParts(["__self__"], [value.__self__], _build_method, value.__func__)
    if cls is functools.partial:
        children = [value.func, value.args, value.keywords]
        return ObjectParts(["func", "args", "keywords"], children, _build_partial)
    return None if isinstance(value, (Distribution, Transform)) else _open_object(value)


def _build_node(aux: tuple[type, Any], children: list[Any]) -> Any:
    return NODES[aux[0]].unflatten(aux[1], children)  # looked up late, so that a plan pickles


def _build_dict(aux: tuple[type, Sequence[Any]], children: list[Any]) -> Any:
    return aux[0](zip(aux[1], children))


def _build_list(_: None, children: list[Any]) -> list[Any]:
    return children


def _build_tuple(_: None, children: list[Any]) -> tuple[Any, ...]:
    return tuple(children)


def _build_method(function: Any, children: list[Any]) -> Any:
    return bind_method(function, children[0])


def _build_partial(_: None, children: list[Any]) -> Any:
    return functools.partial(children[0], *children[1], **children[2])


class _Fields(NamedTuple):
    """Where an object keeps its children: in its items, its `__dict__` and its `__slots__`."""

    cls: type
    base: Any
    items: tuple[Any, ...]
    attributes: tuple[str, ...]
    slots: tuple[str, ...]


def _open_object(value: Any) -> ObjectParts | None:
    """Return the parts of a plain object, or None if a base class written in C hides its state."""
    cls = type(value)
    base = next(base for base in cls.__mro__ if _is_native(base))
    if base not in _COPYABLE_BASES:
        return None
    items: dict[Any, Any] = {}
    if isinstance(value, (dict, list)):
        items = dict(enumerate(value) if base is list else base.items(value))  # type: ignore[attr-defined]
    attributes = dict(vars(value)) if cls.__dictoffset__ else {}
    attributes.pop(COMPILED_CALL, None)  # Module.compile() bound it to the original
    slots = {
        name: getattr(value, name)
        for owner in reversed(cls.__mro__)
        for name, member in vars(owner).items()
        if isinstance(member, types.MemberDescriptorType) and name != "__dict__"
        if hasattr(value, name)
    }
    fields = _Fields(cls, base, tuple(items), tuple(attributes), tuple(slots))
    children = [*items.values(), *attributes.values(), *slots.values()]
    return ObjectParts([*items, *attributes, *slots], children, _fill, fields, _shell)


def _is_native(cls: type) -> bool:
    """Whether `cls` is written in C."""
    made_in_c = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return made_in_c or not cls.__flags__ & _DEFINED_AT_RUN_TIME


def _shell(fields: _Fields) -> Any:
    """Make an empty object of the class, without running its `__init__`."""
    return fields.base.__new__(fields.cls)


def _fill(fields: _Fields, children: list[Any]) -> Any:
    """Store the children directly, past any `__setattr__` or `__setitem__` of the class."""
    shell, start = children[-1], len(fields.items)
    for key, child in zip(fields.items, children):
        if fields.base is list:
            list.append(shell, child)
        else:
            fields.base.__setitem__(shell, key, child)
    for name, child in zip(fields.attributes, children[start:]):
        shell.__dict__[name] = child
    for name, child in zip(fields.slots, children[start + len(fields.attributes) :]):
        object.__setattr__(shell, name, child)
    return shell
