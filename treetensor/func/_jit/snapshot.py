"""A note of what some variables, attributes and containers hold, which is quick to check."""

import enum
import itertools
import operator
import pathlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch

MISSING: Any = object()
# Values that cannot change, and hold nothing that can.
ATOMS = (
    *(type(None), int, float, complex, str, bytes, range, slice, type(...), enum.Enum, np.generic),
    *(np.dtype, torch.dtype, torch.device, torch.layout, torch.memory_format, pathlib.PurePath),
)


def atom_key(value: Any) -> Any:
    """Equal only for atoms that no code can tell apart, unlike 1 and 1.0, or 0.0 and -0.0."""
    return type(value), value if type(value) in (int, str, bool, bytes) else repr(value)


class Snapshot:
    """Watches objects by identity, and others by a function that sums up their contents."""

    def __init__(self) -> None:
        self._dicts: list[Any] = []
        self._keys: list[Any] = []
        self._objects: list[Any] = []
        self._attributes: list[str] = []
        self._collections: list[Collection[Any]] = []
        self._parts: list[list[Any]] = []
        self._summaries: list[tuple[Callable[[], Any], Any, str]] = []
        self._labels: tuple[list[str], list[str], list[str]] = [], [], []
        self._watched: set[tuple[int, Any]] = set()

    def _is_new(self, owner: Any, part: Any) -> bool:
        count = len(self._watched)
        self._watched.add((id(owner), part))
        return len(self._watched) > count

    def watch_entry(self, owner: dict[Any, Any], key: Any, label: str) -> None:
        if self._is_new(owner, key):
            self._dicts.append(owner)
            self._keys.append(key)
            self._labels[0].append(label)

    def watch_attribute(self, owner: Any, name: str, label: str) -> None:
        if self._is_new(owner, name):
            self._objects.append(owner)
            self._attributes.append(name)
            self._labels[1].append(label)

    def watch_items(self, collection: Collection[Any], label: str, parts: Any = None) -> None:
        """`parts` has what follows the label for each item."""
        self._parts.append(parts or [""] * len(collection))
        self._collections.append(collection)
        self._labels[2].append(label)

    def watch_summary(self, summarise: Callable[[], Any], label: str) -> None:
        self._summaries.append((summarise, summarise(), label))

    def take(self) -> "Snapshot":
        """Note what all that is watched holds now."""
        self._sizes, self._values = list(map(len, self._collections)), self._read()
        return self

    def _read(self) -> list[Any]:
        missing = itertools.repeat(MISSING)
        return [
            *map(dict.get, self._dicts, self._keys, missing),
            *map(getattr, self._objects, self._attributes, missing),
            *itertools.chain.from_iterable(self._collections),
        ]

    def first_change(self) -> tuple[str, bool] | None:
        """The label of what has changed, and whether it may change back, as a flag does."""
        sizes = list(map(len, self._collections))
        if sizes != self._sizes:
            return next(x for x, a, b in zip(self._labels[2], sizes, self._sizes) if a != b), False
        try:
            values = self._read()
        except ValueError:  # a closure's variable was deleted
            return "a variable", False
        if not all(map(operator.is_, values, self._values)):
            items = [
                f"{x}{part}" for x, parts in zip(self._labels[2], self._parts) for part in parts
            ]
            labels = [*self._labels[0], *self._labels[1], *items]
            for label, new, old in zip(labels, values, self._values):
                is_atom = isinstance(old, ATOMS)
                if new is not old and not (
                    is_atom and isinstance(new, ATOMS) and atom_key(new) == atom_key(old)
                ):
                    return label, is_atom
            self._values = values  # they are equal, and the next check is quick again
        for summarise, summary, label in self._summaries:
            if summarise() != summary:
                return label, False
        return None
