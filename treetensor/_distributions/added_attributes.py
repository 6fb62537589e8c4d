"""The attributes that a user has set on a distribution, which its rebuilt copies get too.

They are told from the class's own by reading which names the class's code assigns. Watching the
assignments instead would slow every constructor, and miss objects from older pickles.
"""

import dis
import functools
import inspect
from typing import Any

from torch.compiler import is_compiling
from torch.distributions.utils import lazy_property

from treetensor import _compat
from treetensor._compat.names import VALIDATE
from treetensor._distributions.families import FAMILIES, STORED
from treetensor._distributions.plated import MAPPED_METHODS, PerElement
from treetensor._distributions.rebuilt import STAGE
from treetensor._tree.leaves import ARRAYS, refers_to_tensors

# An instance may override these class attributes, as Pyro's `has_rsample_` does.
FLAGS = ("has_rsample", "has_enumerate_support")
# By class: the names that its constructor sets, and those that its other methods may cache.
_CONSTRUCTED: dict[type, set[str]] = {}
_CACHED: dict[type, set[str]] = {}


@functools.cache
def _assigned(code: Any) -> frozenset[str]:
    return frozenset(x.argval for x in dis.get_instructions(code) if x.opname == "STORE_ATTR")


def _read_class(cls: type) -> None:
    constructed = {VALIDATE, STORED, STAGE, *FAMILIES[cls].names, *FAMILIES[cls].events}
    cached: set[str] = set()
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, (lazy_property, functools.cached_property)):
                constructed.add(name)
                member = getattr(member, "wrapped", None) or member.func  # type: ignore[union-attr]
            function = member.fget if isinstance(member, property) else member
            while inspect.isfunction(function):  # and each function that it decorates
                (constructed if name == "__init__" else cached).update(_assigned(function.__code__))
                function = getattr(function, "__wrapped__", None)
    _CACHED[cls] = cached
    _CONSTRUCTED[cls] = constructed - {*FLAGS}


def note_constructed(obj: Any) -> None:
    """Learn from a new object which other names its constructor sets, as by `setattr`."""
    if type(obj) not in _CONSTRUCTED:
        _read_class(type(obj))
    _CONSTRUCTED[type(obj)].update(vars(obj).keys() - {*FLAGS, *MAPPED_METHODS})


def _foreign_names(cls: type, names: Any) -> tuple[str, ...]:
    if cls not in _CONSTRUCTED:
        _read_class(cls)
    own = _CONSTRUCTED[cls]
    return tuple([name for name in names if name not in own and not name.startswith("_tt_")])


@_compat.run_while_tracing
def _foreign_names_while_tracing(cls: type, names: tuple[str, ...]) -> tuple[str, ...]:
    return _foreign_names(cls, names)


@_compat.run_while_tracing
def _may_be_cached(cls: type, name: str) -> bool:
    return name in _CACHED[cls]


def added_attributes(obj: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The entries of `state`, the attributes of `obj`, that do not follow from its parameters.

    What one of its methods has set counts only if it is a bool, as anything else may be derived.
    """
    cls = type(obj)
    if is_compiling():
        names = _foreign_names_while_tracing(cls, tuple([name for name in state]))  # noqa: C416
    elif cls in _CONSTRUCTED and _CONSTRUCTED[cls].issuperset(state):  # the usual case
        return {}
    else:
        names = _foreign_names(cls, state)
    added = {}
    for name in names:
        value = state[name]
        if isinstance(value, PerElement):
            continue
        if isinstance(value, bool) or not _may_be_cached(cls, name):
            added[name] = value
    return added


def suits_any_leaves(value: Any) -> bool:
    """Whether an attribute stays true when the leaves change.

    A tensor may have one row for each of the batch, and a function may refer to the old object.
    """
    return not (isinstance(value, ARRAYS) or callable(value) or refers_to_tensors(value))
