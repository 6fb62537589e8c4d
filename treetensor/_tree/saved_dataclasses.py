"""Fit a saved dataclass to a class that has changed its fields since."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from treetensor._errors import FormatError


class SavedNames(tuple[Any, ...]):
    """The static data as it is read from a file.

    Attributes:
        extras: The children that were attributes of the instance, and no fields of its class. None
            if the file does not say.
    """

    extras: Any

    def __new__(cls, dumped: Sequence[Any]) -> "SavedNames":
        saved = super().__new__(cls, dumped[:2])
        saved.extras = dumped[2] if len(dumped) > 2 else None
        return saved


def complete_dataclass(
    cls: Any, static: tuple[str, ...], aux: Any, children: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Fit what a file holds to the fields that the class has today."""
    names, constants = aux
    saved = dict([*zip(names, children, strict=True), *constants])
    if len(saved) != len(names) + len(constants):
        raise ValueError(f"a {cls.__name__} has one field twice")
    fields = {field.name: field for field in dataclasses.fields(cls)}
    extras = getattr(aux, "extras", None)
    if extras is None:  # attributes are saved after all fields
        extras = names[max([i + 1 for i, name in enumerate(names) if name in fields], default=0) :]
    allowed = {*fields, *(extras if cls.__dictoffset__ else ())}
    for name in saved:
        if name not in allowed:
            raise FormatError(
                f"The saved {cls.__name__} has the field {name!r}, which the class lacks. Add the "
                "field to the class, or load with the definition that it was saved with."
            )
    values = {
        name: saved[name] if name in saved else _default(cls, f) for name, f in fields.items()
    }
    values.update(saved)
    for name in static:
        if isinstance(values[name], torch.Tensor):
            raise FormatError(
                f"The field {name!r} of {cls.__name__} is static, but a tensor was saved in it. "
                "Remove static=True from it."
            )
    names = tuple(name for name in values if name not in static)
    constants = tuple((name, values[name]) for name in static)
    return (names, constants), [values[name] for name in names]


def _default(cls: type, field: "dataclasses.Field[Any]") -> Any:
    if field.default is not dataclasses.MISSING:
        return field.default
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    raise FormatError(
        f"The saved {cls.__name__} lacks the field {field.name!r}, which has no default. Give it "
        "one, or load with the definition that it was saved with."
    )
