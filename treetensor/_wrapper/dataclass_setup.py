"""Make each subclass of TensorWrapper a true dataclass, with or without @dataclass on top.

A decorator runs after `__init_subclass__`, and a class cannot be made a dataclass twice. So we wait
until the fields are first needed, and call `dataclass` then, unless a decorator has done so.
"""

import dataclasses
import functools
import inspect
import re
import threading
from typing import Any

from treetensor import _compat
from treetensor._tree.registry import declaration
from treetensor._wrapper.roles import EXCLUDED, UNDECLARED, Declared

_FIELDS = "__dataclass_fields__"
_TEXT_ANNOTATION = re.compile(r"(list\[)+str\]+( \| None)?")
_LOCK = threading.RLock()


class Schema:
    """What a class declares.

    Attributes:
        axes: The declared axes of each field, in order.
        sequence_names: The name of each field's own sequence, for the fields that have one.
        static: The fields declared with `static=True`, which stay whole in one box.
        text: The fields annotated as lists of strings. Compiled code boxes those unread.
        computed: The properties, cached or not, whose values are not stored with an instance.
    """

    def __init__(self, cls: Any) -> None:
        fields = dataclasses.fields(cls)
        declared = {field.name: declaration(cls, field.name) for field in fields}
        self.static = tuple(name for name in declared if declared[name].get("static"))
        self.axes: dict[str, Declared] = {
            name: EXCLUDED if name in self.static else declared[name].get("axes", UNDECLARED)
            for name in declared
        }
        named = {name: declared[name].get("sequence_name") for name in declared}
        self.sequence_names = {name: own for name, own in named.items() if own is not None}
        self.text = tuple(f.name for f in fields if _TEXT_ANNOTATION.fullmatch(str(f.type)))
        self.computed = tuple(
            name
            for base in cls.__mro__
            for name, value in vars(base).items()
            if isinstance(value, (property, functools.cached_property))
        )


class _LazyFields:
    """Stands in for `__dataclass_fields__`, and makes the class a dataclass when it is read."""

    def __get__(self, instance: Any, cls: type) -> Any:
        prepare(cls)
        return vars(cls)[_FIELDS]


class _Default:
    """A field's default on the class. A plain one would hide a value that is still in its box."""

    def __init__(self, name: str, default: Any) -> None:
        self.name, self.default = name, default

    def __get__(self, instance: Any, cls: type) -> Any:
        if instance is not None and self.name in instance._blueprint.outlines:
            return instance.__getattr__(self.name)
        return self.default


def check_names(cls: type, root: type) -> None:
    """Refuse a field that would hide a method of `root`, or take any method as its default."""
    own = inspect.get_annotations(cls)
    mixins = [base for base in cls.__mro__ if not issubclass(base, root)]
    inherited = [name for base in mixins for name in vars(base).get(_FIELDS, ())]
    for name in [*own, *inherited]:
        bases = cls.__mro__[1:] if name in own and name not in vars(cls) else (root,)
        for base in bases:
            method = inspect.isfunction(vars(base).get(name))
            if method and name not in inspect.get_annotations(base):
                raise TypeError(
                    f"The field {name!r} of {cls.__name__} has the name of the method "
                    f"{base.__name__}.{name}. Rename the field, as in `{name}_`."
                )


def _is_generated(method: Any) -> bool:
    """Whether @dataclass wrote a method, as it does for a mixin."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and (
        code.co_filename == dataclasses.__file__ or "__create_fn__" in code.co_qualname
    )


def defer(cls: Any) -> None:
    """Set up a new subclass to become a dataclass later.

    With slots=True, @dataclass makes a second class, which is a dataclass already. The inherited
    special methods are set on the class itself, because @dataclass then does not replace them.
    """
    cls._schema = None
    if _FIELDS not in vars(cls):
        setattr(cls, _FIELDS, _LazyFields())
    for name in ("__eq__", "__repr__", "__getstate__", "__setstate__"):
        methods = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
        setattr(cls, name, next(method for method in methods if not _is_generated(method)))


@_compat.run_while_tracing
def prepare(cls: Any) -> bool:
    """Make `cls` a dataclass if it is none yet, and record its schema."""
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


def has_default(field: dataclasses.Field[Any]) -> bool:
    missing = dataclasses.MISSING
    return field.default is not missing or field.default_factory is not missing


def default_of(cls: Any, name: str) -> Any:
    field = getattr(cls, _FIELDS).get(name, dataclasses.field())
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


def schema_of(cls: Any) -> Schema:
    if cls._schema is None:
        prepare(cls)
    return cls._schema
