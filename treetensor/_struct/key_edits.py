"""Add, keep and remove the keys of a struct. Only the dicts on the way to a key are opened."""

from collections.abc import Mapping, Sequence
from typing import Any

from treetensor._errors import StructureError
from treetensor._struct.allowed_values import admit
from treetensor._struct.key_layout import KeyLayout, check_depth
from treetensor._struct.store import Store, as_dict, owner_of, take_apart
from treetensor._tree.leaves import show_path

Keys = tuple[str, ...]
Part = tuple[KeyLayout, list[Any]]  # what a key holds: a layout and its values
Level = dict[str, Any]  # for each key its `Part`, or a `Level` once that has been opened


def assigned(struct: Store, mapping: Any, values: dict[str, Any]) -> Part:
    """Carry out `struct.assign(mapping, **values)`."""
    if isinstance(mapping, Store):
        given = {key: mapping._child(key) for key in _top_level(mapping)}
    elif mapping is None or isinstance(mapping, Mapping):
        given = {} if mapping is None else as_dict(mapping)
    else:
        raise TypeError(
            f"assign takes a mapping or keywords, not a {type(mapping).__name__}. Write "
            "s.assign({key: value})."
        )
    top = _top_level(struct)
    for key, value in [*given.items(), *values.items()]:
        keys = _checked_key(key, "assign")
        check_depth(len(keys) - 1)
        _level_above(top, keys)[keys[-1]] = take_apart(value, admit, keys)
    return _close(top)


def picked(struct: Store, keys: Sequence[Any]) -> Part:
    """Carry out `struct.pick(*keys)`."""
    top = _top_level(struct)
    kept: Level = {}
    for path in _outermost(struct, keys, "pick"):
        _level_above(kept, path)[path[-1]] = _level_above(top, path)[path[-1]]
    return _close(kept)


def dropped(struct: Store, keys: Sequence[Any]) -> Part:
    """Carry out `struct.drop(*keys)`."""
    top = _top_level(struct)
    for path in _outermost(struct, keys, "drop"):
        del _level_above(top, path)[path[-1]]
    return _close(top)


def _checked_key(key: Any, call: str) -> Keys:
    keys = key if isinstance(key, tuple) else (key,)
    if not keys or not all(isinstance(part, str) for part in keys):
        several = call != "assign" and isinstance(key, (list, set))
        fix = f" Pass several as s.{call}(*keys)." if several else ""
        raise TypeError(f"A key is a str, or a tuple of them if it is nested, not {key!r}.{fix}")
    return keys


def _outermost(struct: Store, keys: Sequence[Any], call: str) -> list[Keys]:
    """Check that all `keys` exist, and list once each that does not lie beneath another."""
    paths = dict.fromkeys([_checked_key(key, call) for key in keys])
    for path in paths:
        owner_of(struct, path)
    return [path for path in paths if not any(path[:n] in paths for n in range(1, len(path)))]


def _top_level(struct: Store) -> Level:
    if struct._is_bare():
        raise StructureError(
            "A struct of one bare tensor has no keys. Give it one: "
            "tt.TensorStruct({key: s.data()})."
        )
    return _open(struct._layout, struct._values())


def _open(layout: KeyLayout, values: list[Any]) -> Level:
    return {key: (part, values[start:stop]) for key, (start, stop, part) in layout.children.items()}


def _level_above(level: Level, keys: Keys) -> Level:
    """Open or make each dict on the way to the last of `keys`, and return the innermost."""
    for depth, key in enumerate(keys[:-1]):
        inner = level.get(key, {})
        if isinstance(inner, tuple):
            layout, values = inner
            if layout.outline is None:
                raise StructureError(
                    f"The {type(values[0]).__name__} at {show_path(keys[: depth + 1])} is one "
                    f"value of the struct, so the key {keys[depth + 1]!r} cannot be changed in it. "
                    "Assign a whole new value there."
                )
            inner = _open(layout, values)
        level[key] = inner
        level = inner
    return level


def _close(level: Level) -> Part:
    layouts, values = {}, []
    for key, part in level.items():
        layouts[key], found = part if isinstance(part, tuple) else _close(part)
        values += found
    return KeyLayout(layouts), values
