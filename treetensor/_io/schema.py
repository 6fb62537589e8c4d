"""What the writer and the reader of the format agree on: its version, limits and names.

A name in a file is only ever looked up among classes that the program has defined already.
Nothing is imported, so a file cannot bring in code.
"""

import collections
import contextlib
import inspect
import json
import pathlib
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import optree
import torch

from treetensor._errors import FormatError, StructureError
from treetensor._tree.foreign import adopt_new_classes
from treetensor._tree.registry import NAMESPACE, NODES_BY_NAME, Node, qualified_name

VERSION = 2
MAX_DEPTH = 200
MAX_TEXT = 100_000_000  # the largest header that safetensors reads
MAX_EXACT_INT = 2**53  # other languages read larger JSON numbers as rounded floats
MAX_STATIC_RANGE = 65_536  # a huge range is short as text, but a node may loop over it

# Errors that say nothing about the data that is read.
SYSTEM_ERRORS = (MemoryError, torch.OutOfMemoryError, OSError)

# The tag of each kind of path. A concrete Path loads as the loading system's own kind.
PATHS: dict[str, Any] = {
    "Path": type(pathlib.Path()),
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}

# Classes that may stand as values, such as the factory of a defaultdict.
BUILTIN_TYPES = {
    qualified_name(cls): cls
    for cls in (bool, int, float, complex, str, bytes, list, tuple, dict, set)
}
DTYPES = {
    str(x).removeprefix("torch."): x for x in vars(torch).values() if isinstance(x, torch.dtype)
}


class MissingKeyError(StructureError):
    """A file lacks the path that was asked for, which is no fault of the file."""


def too_deep() -> FormatError:
    """The error for a tree that is nested too deeply or contains itself."""
    return FormatError(
        f"The tree contains itself, or is nested more than {MAX_DEPTH} levels deep, which is the "
        "limit of the format. Break the cycle, or hold the items in one list."
    )


def check_size(characters: int) -> None:
    """Refuse a text that is longer than the format allows."""
    if characters > MAX_TEXT:
        raise FormatError(
            f"The text of this tree exceeds the limit of {MAX_TEXT:,} characters. Hold bulk data "
            "in tensors and write them with tt.save, or split the tree."
        )


def check_version(version: Any) -> None:
    """Refuse a format version that is malformed, or newer than this code."""
    if type(version) is not int or version < 1:
        raise ValueError(f"the format version is {reprlib.repr(version)}")
    if version > VERSION:
        raise FormatError(
            f"The data has format version {version}, but this treetensor reads up to version "
            f"{VERSION}. Upgrade treetensor."
        )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise FormatError(f"This torch has no dtype {reprlib.repr(name)}. Upgrade torch.")
    return DTYPES[name]


def dumps(document: Any) -> str:
    """Compact, strict JSON within the size limit."""
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    check_size(len(text))
    return text


def loads(text: str | bytes, object_hook: Callable[[Any], Any] | None = None) -> Any:
    """Parse strict JSON, which has no NaN or Infinity."""
    return json.loads(text, object_hook=object_hook, parse_constant=_refuse_constant)


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not strict JSON")


@contextlib.contextmanager
def reading(source: str) -> Iterator[None]:
    """Turn the errors that malformed data causes into a FormatError that names `source`.

    Lack of memory and I/O errors pass unchanged. Sound data may fail here too, so the message does
    not call it damaged: only a wrong checksum shows that.
    """
    try:
        yield
    except FormatError as error:
        raise FormatError(f"Cannot read {source}. {error}") from error.__cause__
    except RecursionError:
        raise FormatError(f"Cannot read {source}. {too_deep()}") from None
    except (MissingKeyError, *SYSTEM_ERRORS):
        raise
    except Exception as error:
        raise FormatError(
            f"Cannot read {source}. A part of it cannot be rebuilt ({show_error(error)}). If it is "
            "as treetensor wrote it, read it with the classes and libraries that wrote it."
        ) from error


def show_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"


def known_nodes() -> dict[str, Node]:
    """Our nodes, and those that other libraries registered with torch, by their names in files."""
    adopt_new_classes()
    registry: Any = optree.register_pytree_node
    entries = registry.get(namespace=NAMESPACE)
    ours = {node.cls for node in NODES_BY_NAME.values()}
    foreign = [
        _foreign_node(entry)
        for entry in entries.values()
        if entry.namespace == NAMESPACE and entry.type not in ours
    ]
    return {**{node.name: node for node in foreign}, **NODES_BY_NAME}


def _foreign_node(entry: Any) -> Node:
    """A `Node` for an entry of optree's registry that another library made."""
    name = qualified_name(entry.type)
    return Node(entry.type, name, lambda obj: entry.flatten_func(obj)[:2], entry.unflatten_func)


def check_static(static: Any) -> None:
    """Refuse tensors and long ranges in static data.

    A node may loop over its static data, and a tiny file can describe a huge range or a huge
    broadcast tensor.
    """
    for leaf in optree.tree_iter(static, namespace=NAMESPACE):
        if isinstance(leaf, torch.Tensor):
            raise FormatError("The static data holds a tensor. Make it a child of the node.")
        if type(leaf) is collections.Counter:
            check_static(list(leaf.items()))
        if type(leaf) is range and leaf[MAX_STATIC_RANGE:]:
            raise FormatError(
                f"The static data holds a range of over {MAX_STATIC_RANGE:,} numbers, which is the "
                "limit there. Hold its start and stop instead."
            )


def subclasses(base: Any) -> Iterator[type]:
    """Every class now defined that derives from `base`. A redefinition follows its original."""
    for cls in base.__subclasses__():
        yield cls
        yield from subclasses(cls)


def is_replaced(cls: type) -> bool:
    """Whether the module of `cls` has defined its name again. The old class may live on."""
    names = getattr(inspect.getmodule(cls), "__dict__", {})
    return names.get(cls.__qualname__, cls) is not cls and not any(x is cls for x in names.values())


def tuple_fields(cls: type) -> tuple[str, ...] | None:
    """The fields of a namedtuple or of one of torch.return_types, and None for other classes."""
    if optree.is_namedtuple_class(cls):
        return optree.namedtuple_fields(cls)
    if cls.__module__ == "torch.return_types":
        return optree.structseq_fields(cls)
    return None
