"""`s.at[index]`: writes that give a new struct, as in JAX."""

from typing import Any, Generic, TypeVar

from treetensor._struct import row_writes
from treetensor._struct.store import as_keys, owner_of, take_apart
from treetensor._struct.tensor_like import TensorLike
from treetensor._tree.select import tree_at

Struct = TypeVar("Struct", bound=TensorLike)


class At(Generic[Struct]):
    """What `s.at` and `s.at[index]` return: a struct, and the index to write at."""

    def __init__(self, struct: Struct, index: Any) -> None:
        self._struct, self._index = struct, index

    def __getitem__(self, index: Any) -> "At[Struct]":
        if not (isinstance(self._index, tuple) and not self._index):
            raise TypeError("s.at takes one index. Write s.at[key].set(s[key].at[index].set(v)).")
        return At(self._struct, index)

    def set(self, value: Any) -> Struct:
        """Return a new struct with `value` at the index."""
        struct, keys = self._struct, as_keys(self._index)
        if keys is None:
            return row_writes.updated(struct, self._index, value, add=False)
        owner = owner_of(struct, keys, writing=True)
        layout, values = owner._layout.children[keys[-1]][2], owner._conform(keys[-1], value, keys)
        new = values[0] if layout.outline is None else struct._new(layout, values)
        return tree_at(struct, keys, new)

    def add(self, value: Any) -> Struct:
        """Return a new struct with `value` added at the index, as often as a row is named."""
        if as_keys(self._index) is None:
            return row_writes.updated(self._struct, self._index, value, add=True)
        value = self._struct._new(*take_apart(value)) if isinstance(value, dict) else value
        return self.set(self._struct[self._index] + value)
