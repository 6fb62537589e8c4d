"""Make each subclass of TensorWrapper a true dataclass, with or without @dataclass on top.

A decorator runs after `__init_subclass__`, and a class cannot be processed twice. So ours waits
until someone needs the fields, and by then a decorator has taken its place if there is one.
"""

import dataclasses
import functools
import re
import threading
from typing import Any

from treetensor import _torch
from treetensor._containers.roles import EXCLUDED, UNDECLARED, Declared

_FIELDS = "__dataclass_fields__"
_TEXT = re.compile(r"(list\[)+str\]+( \| None)?")
_LOCK = threading.RLock()


class Schema:
    """What a class declares.

    Attributes:
        axes: The declared axes of each field, in order.
        static: The fields that are never split.
        text: The fields annotated as lists of strings. Compiled code boxes those unseen.
        computed: The properties, cached or not, whose values are no state of an instance.
    """

    def __init__(self, cls: Any) -> None:
        fields = dataclasses.fields(cls)
        self.static = tuple(field.name for field in fields if field.metadata.get("static"))
        self.axes: dict[str, Declared] = {
            f.name: EXCLUDED if f.name in self.static else f.metadata.get("axes", UNDECLARED)
            for f in fields
        }
        self.text = tuple(f.name for f in fields if _TEXT.fullmatch(str(f.type)))
        self.computed = tuple(
            name
            for base in cls.__mro__
            for name, value in vars(base).items()
            if isinstance(value, (property, functools.cached_property))
        )


class _LazyFields:
    def __get__(self, instance: Any, cls: type) -> Any:
        prepare(cls)
        return vars(cls)[_FIELDS]


class _Default:
    """A default on the class, which would otherwise hide a value that is still in its box."""

    def __init__(self, name: str, default: Any) -> None:
        self.name, self.default = name, default

    def __get__(self, instance: Any, cls: type) -> Any:
        if instance is not None and self.name in instance._blueprint.outlines:
            return instance.__getattr__(self.name)
        return self.default


def defer(cls: Any) -> None:
    """Set up a new subclass. With slots=True, @dataclass makes a second one, already processed."""
    cls._schema = None
    if _FIELDS not in vars(cls):
        setattr(cls, _FIELDS, _LazyFields())
    # @dataclass leaves alone what the class itself defines.
    for name in ("__eq__", "__repr__", "__getstate__", "__setstate__"):
        setattr(cls, name, getattr(cls, name))


@_torch.run_while_tracing
def prepare(cls: Any) -> bool:
    with _LOCK:
        if cls._schema is not None:
            return True
        if isinstance(vars(cls)[_FIELDS], _LazyFields):
            bases: list[Any] = [base for base in cls.__mro__[1:] if dataclasses.is_dataclass(base)]
            frozen = any(base.__dataclass_params__.frozen for base in bases)
            dataclasses.dataclass(cls, frozen=frozen, init="__init__" not in vars(cls))
        for field in dataclasses.fields(cls):
            default = field.default
            if default is not dataclasses.MISSING and getattr(cls, field.name, None) is default:
                setattr(cls, field.name, _Default(field.name, default))
        cls._schema = Schema(cls)
    return True


def default_of(cls: Any, name: str) -> Any:
    field = getattr(cls, _FIELDS).get(name, dataclasses.field())
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


def schema_of(cls: Any) -> Schema:
    if cls._schema is None:
        prepare(cls)
    schema: Schema = cls._schema
    return schema
