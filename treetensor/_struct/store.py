"""How a struct holds its values, and reaches them by key.

The struct under a key is a view: it uses a stretch of its parent's list, so a change to either
shows in both. As with nested dicts, that lasts until the parent's key is bound to something else.
"""

import difflib
import keyword
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch.compiler import is_compiling

from treetensor._axes.slots import leaf_columns
from treetensor._compat.levels import without_transforms
from treetensor._compat.neighbours.tensordicts import is_collection_class
from treetensor._errors import StructureError
from treetensor._struct.allowed_values import admit, without_caches
from treetensor._struct.key_layout import BARE, KeyLayout, check_depth
from treetensor._tree.leaves import has_own_axes, show_path
from treetensor._tree.lifted_values import TENSORS
from treetensor._tree.registry import Keys, is_custom_node
from treetensor._tree.walk import Path

_CUTTING = threading.RLock()


class Store:
    """The base of `TensorStruct`: a stretch of a flat list of values, and its layout.

    Attributes:
        _layout: The nested keys.
        _store: The list of values, which the structs above and below this one share.
        _start: Where the values of this struct begin in that list.
        _views: The nested structs that were handed out, by key.
        _origin: None, except in a row from `lazy_rows.py` that has no `_store` yet. There it lists
            the tensors whose entries at `_position` are the values.
    """

    __slots__ = ("__weakref__", "_layout", "_origin", "_position", "_start", "_store", "_views")

    _layout: KeyLayout
    _origin: list[Any] | None
    _position: int
    _start: int
    _store: list[Any]
    _views: dict[str, Any]

    def _hold(self, layout: KeyLayout, store: list[Any], start: int = 0) -> Self:
        self._layout, self._store, self._start, self._views = layout, store, start, {}
        self._origin = None
        return self

    @classmethod
    def _new(cls, layout: KeyLayout, store: list[Any], start: int = 0) -> Self:
        return object.__new__(cls)._hold(layout, store, start)

    def _cut_out(self) -> None:
        """Give a lazy row its values, as plain tensors even if a transform is running."""
        if is_compiling():  # the compiler cannot trace the lock
            self._index_origin()
            return
        with _CUTTING, without_transforms():
            self._index_origin()

    def _index_origin(self) -> None:
        if self._origin is not None:  # another thread may have been first
            self._hold(self._layout, [tensor[self._position] for tensor in self._origin])

    def _values(self) -> list[Any]:
        if self._origin is not None:
            self._cut_out()
        return self._store[self._start : self._start + self._layout.size]

    def _replace(self, values: list[Any], start: int = 0) -> None:
        for position, value in enumerate(values, self._start + start):
            self._store[position] = value

    def _is_bare(self) -> bool:
        """Whether the struct is one value without keys, as `TensorStruct(tensor)` is."""
        return self._layout.outline is None

    def _child(self, key: str) -> Any:
        if self._origin is not None:
            self._cut_out()
        start, _, layout = self._layout.children[key]
        if layout.outline is None:
            return without_caches(self._store[self._start + start])
        if is_compiling():  # storing the view would change the input, and so recompile
            return self._new(layout, self._store, self._start + start)
        if key not in self._views:
            self._views.setdefault(key, self._new(layout, self._store, self._start + start))
        return self._views[key]

    def _level(self) -> tuple[dict[Any, Any], Callable[[list[Any]], Self]]:
        """Return the children one key deep, and a function that rebuilds from new ones.

        A Jacobian holds a whole struct or dict as one value. Rebuilding keeps that as one value.
        """
        if self._is_bare():
            return {Keys(()): self._values()[0]}, lambda new: self._new(BARE, list(new))
        children = {key: self._child(key) for key in self._layout.children}

        def rebuild(new: list[Any]) -> Any:
            parts, values = {}, []
            for (key, old), child in zip(children.items(), new):
                whole = self._layout.children[key][2].outline is None
                whole = whole and not isinstance(old, TENSORS)
                parts[key], found = (BARE, [child]) if whole else take_apart(child)
                values += found
            return self._new(KeyLayout(parts), values)

        return children, rebuild

    def _rebind(self, key: str, value: Any, path: Path) -> None:
        """Carry out `self[key] = value`. An earlier view of that key keeps the old values."""
        start, _, layout = self._layout.children[key]
        if layout.outline is not None and is_compiling():
            is_own = isinstance(value, Store) and value._layout is layout
            if is_own and value._store is self._store and value._start == self._start + start:
                return  # as at the end of `s[key] += x`
            raise StructureError(
                f"Under torch.compile, the dict at {show_path(path)} cannot be rebound in place. "
                "Use s = s.at[key].set(value), or rebind its tensors one by one."
            )
        values = self._conform(key, value, path)
        if layout.outline is not None and key in self._views and self._views[key] is not value:
            view = self._views.pop(key)
            view._move(view._values(), view._start)
        self._replace(values, start)

    def _conform(self, key: str, data: Any, path: Path) -> list[Any]:
        """The values of `data`, which must have the structure of what `key` holds now."""
        if self._origin is not None:
            self._cut_out()
        start, stop, layout = self._layout.children[key]
        values = values_in_order(layout, data, admit, path)
        old = self._store[self._start + start : self._start + stop]
        for keys, before, after in zip(layout.paths, old, values):
            if before is not None and after is not None:
                _check_same_types(before, after, (*path, keys))
        return values

    def _move(self, store: list[Any], offset: int) -> None:
        """Make this struct and its views use another list, in which they start `offset` earlier."""
        self._store, self._start = store, self._start - offset
        for view in self._views.values():
            view._move(store, offset)


def take_apart(
    data: Any, check: Callable[[Any, Path], Any] | None = None, path: Path = ()
) -> tuple[KeyLayout, list[Any]]:
    """Return the layout and values of a nested dict, in which structs count as dicts.

    Each value that is not already in a struct is replaced by `check(value, path)`, if that is
    given.
    """
    if isinstance(data, Store):
        if path:
            check_depth(len(path) + max([0, *map(len, data._layout.paths)]) - 1)
        return data._layout, data._values()
    if not _is_dict(data):
        return BARE, [data if check is None else check(data, path)]
    check_depth(len(path))
    parts, values = {}, []
    for key, value in data.items():
        if not isinstance(key, str):
            raise TypeError(
                f"The keys of a TensorStruct are strings, but found {key!r} at {show_path(path)}. "
                "Convert it with str, or use a plain dict with tt.tree_map."
            )
        parts[key], found = take_apart(value, check, (*path, key))
        values += found
    return KeyLayout(parts), values


def values_in_order(layout: KeyLayout, data: Any, check: Any = None, path: Path = ()) -> list[Any]:
    """The values that `take_apart` finds in `data`, which must have the keys of `layout`."""
    try:
        return layout.arrange(*take_apart(data, check, path), path)
    except TypeError as error:
        raise StructureError(str(error)) from None


def _is_dict(value: Any) -> bool:
    """Whether a struct opens `value` as a dict. A registered node stays whole, even a mapping."""
    if isinstance(value, TENSORS):
        return False
    return isinstance(value, Mapping) and not is_custom_node(value)


def as_dict(mapping: Mapping[Any, Any], depth: int = 0) -> dict[Any, Any]:
    """The entries of any mapping. The nested parts of a `TensorDict` become dicts too."""
    if isinstance(mapping, dict):
        return dict(mapping)
    check_depth(depth)
    entries = {key: mapping[key] for key in mapping.keys()}  # noqa: SIM118  It may iterate by row.
    if not is_collection_class(type(mapping)):
        return entries
    return {k: as_dict(x, depth + 1) if isinstance(x, Mapping) else x for k, x in entries.items()}


def _check_same_types(before: Any, after: Any, path: Path) -> None:
    """Refuse a new value whose structure or types differ from those of the old one."""
    found, paths, _ = leaf_columns([before, after], has_own_axes, path)
    for (x, y), inner in zip(found, paths):
        if type(x) is not type(y) and not (isinstance(x, TENSORS) and isinstance(y, TENSORS)):
            raise StructureError(
                f"Expected a {type(x).__name__} at {show_path(inner)}, found a {type(y).__name__}. "
                "A key keeps its structure: use s.assign to change it."
            )


def as_keys(index: Any) -> tuple[str, ...] | None:
    """The keys that an index spells, or None if it is an index for tensors."""
    if isinstance(index, str):
        return (index,)
    if isinstance(index, list) and len(index) > 0 and _starts_with_str(index[0]):
        raise StructureError(
            f"A list picks rows, not keys. Use s.pick({', '.join([repr(key) for key in index])}) "
            "to keep several keys, s.assign to replace them, or a tuple for one nested key."
        )
    if not isinstance(index, tuple):
        return None
    strings = [isinstance(part, str) for part in index]
    if any(strings) and not all(strings):
        raise TypeError("An index holds keys or positions, not both. Write s[keys][positions].")
    return tuple(index) if any(strings) else None


def _starts_with_str(key: Any) -> bool:
    return isinstance(key[0] if isinstance(key, tuple) and len(key) > 0 else key, str)


def has_key(value: Any, key: str) -> bool:
    """Whether `value` is a struct with `key`. It may be the value of another, as in a Jacobian."""
    return isinstance(value, Store) and key in value._layout.children


def owner_of(struct: Store, keys: tuple[str, ...], writing: bool = False) -> Store:
    """Follow `keys`, and return the struct that holds the last one, or raise `KeyError`."""
    for depth, key in enumerate(keys):
        if not has_key(struct, key):
            known = list(struct._layout.children) if isinstance(struct, Store) else []
            near = difflib.get_close_matches(key, known)
            hint = f"Near ones: {near}." if near else f"The keys there: {known[:20]}."
            if writing:
                hint += f" To add a key, use s = s.assign({_as_argument(keys)})."
            raise KeyError(f"There is no key {key!r} at {show_path(keys[:depth])}. {hint}")
        if depth < len(keys) - 1:
            struct = struct._child(key)
    return struct


def _as_argument(keys: tuple[str, ...]) -> str:
    """How `assign` is given a value for `keys`."""
    if len(keys) == 1 and keys[0].isidentifier() and not keyword.iskeyword(keys[0]):
        return f"{keys[0]}=value"
    return f"{{{keys[0] if len(keys) == 1 else keys!r}: value}}"
