"""Estimators as nodes. Their tensors are leaves, and their numbers and functions are static."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

from treetensor._plates.core.plate import Plate, dump_plate, load_plate
from treetensor._tree.registry import Node, register
from treetensor._tree.walk import is_node

T = TypeVar("T")


def estimator_node(cls: type[T]) -> type[T]:
    """Register a dataclass of settings as a node."""
    fields = tuple([field.name for field in dataclasses.fields(cls)])  # type: ignore[arg-type]

    def flatten(obj: Any) -> tuple[list[Any], Any]:
        names = getattr(obj, "_child_names", None)
        if names is None:
            names = tuple([name for name in fields if not _is_static(getattr(obj, name))])
        static = tuple([(name, getattr(obj, name)) for name in fields if name not in names])
        return [getattr(obj, name) for name in names], (names, static)

    def unflatten(aux: Any, children: Iterable[Any]) -> Any:
        obj = object.__new__(cls)
        # The names are remembered, because a transform may put ints or None in the tensors' place.
        for name, value in (*zip(aux[0], children), *aux[1], ("_child_names", aux[0])):
            object.__setattr__(obj, name, value)
        return obj

    def dump(aux: Any) -> Any:
        return aux[0], tuple([(k, dump_plate(x) if isinstance(x, Plate) else x) for k, x in aux[1]])

    def load(state: Any) -> Any:
        names = tuple(state[0])
        static = [(k, load_plate(x) if isinstance(x, (tuple, list)) else x) for k, x in state[1]]
        found = [*names, *[name for name, _ in static]]
        if sorted(found) != sorted(fields):
            raise ValueError(f"{cls.__name__} has the settings {list(fields)}, not {found}.")
        return names, tuple(static)

    name = f"treetensor.estimators.{cls.__name__}"
    register(Node(cls, name, flatten, unflatten, lambda aux: aux[0], True, dump, load))
    return cls


def _is_static(value: Any) -> bool:
    if value is None or isinstance(value, (int, float, str, Plate)):
        return True
    return callable(value) and not is_node(value)
