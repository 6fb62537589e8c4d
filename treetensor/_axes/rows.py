"""A box for Python data, so that torch.compile passes the data on without reading it.

The compiler specialises on the length of each list and on each string that it reads, so every new
batch of text would cause a recompilation. Compiled code therefore only passes boxes on. A cut or a
join there gives a box with a pending call: a function, its source boxes and its other arguments.
The call runs when the value is first needed.
"""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from treetensor import _compat
from treetensor._errors import StructureError
from treetensor._tree.leaves import show_path

Call = tuple[Callable[..., Any], list["Rows"], tuple[Any, ...]]


class Rows:
    """A box that holds a list with one entry for each row, or a constant.

    Attributes:
        sealed: Whether the value is known to hold no tensor. Only then can work on it be put off.
        length: The length that a list had when it was boxed, to detect later changes in place.
    """

    __slots__ = ("_depth", "_pending", "_value", "length", "sealed")

    def __init__(self, value: Any, sealed: bool = False, call: Call | None = None) -> None:
        self._value, self._pending, self.sealed = value, call, sealed
        self._depth = None if is_compiling() else _depth(value)
        self.length = len(value) if not is_compiling() and type(value) is list else None

    @property
    def depth(self) -> int:
        """0 for a constant, 1 for a list, and 2 or more for a list of lists."""
        return _depth(self._value) if self._depth is None else self._depth

    @property
    def value(self) -> Any:
        return self._value if self._pending is None else _run_pending(self)

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Rows):
            return self is other
        a, b = self.value, other.value
        return bool(a == b or (a != a and b != b))

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self.value, self.sealed)

    def __repr__(self) -> str:
        return reprlib.repr(self.value)


def sealed_rows(value: Any) -> Rows:
    """Box data that is known to hold no tensor."""
    if not is_compiling():
        return Rows(value, True)
    rows = Rows(None, True)  # the compiler would read a value passed to the constructor
    rows._value = value
    return rows


def _depth(value: Any) -> int:
    if type(value) is not list:
        return 0
    return 2 if any(isinstance(entry, list) for entry in value) else 1


def derive_rows(
    fn: Callable[..., Any], sources: Sequence[Rows], args: tuple[Any, ...], depth: int
) -> Rows:
    """Box the result of `fn(values of the sources, *args)`, which has `depth` levels of lists.

    In compiled code, the call is put off if all sources are sealed. Tensors among `args` are then
    copied, because the caller may write to them before the call runs.
    """
    sealed = all(source.sealed for source in sources)
    if not (sealed and is_compiling()):
        return Rows(fn([source.value for source in sources], *args), sealed)
    args = tuple([arg.clone() if isinstance(arg, Tensor) else arg for arg in args])
    rows = Rows(None, True, (fn, list(sources), args))
    rows._depth = depth
    return rows


def _run_pending(rows: Rows) -> Any:
    """Compute the value of a box, and first those of the boxes that it is made from.

    Outside compiled code this uses a loop, because repeating a compiled step can chain more calls
    than recursion could follow.
    """
    if is_compiling() and rows._pending is not None:
        fn, sources, args = rows._pending
        return fn([source.value for source in sources], *args)
    stack = [rows]
    while stack:
        top = stack.pop()
        call = top._pending
        if call is None:
            continue
        fn, sources, args = call
        waiting = [source for source in sources if source._pending is not None]
        if waiting:
            stack += [top, *waiting]
        else:
            top._value = fn([source._value for source in sources], *args)
            top._pending = None
    return rows._value


def lengths(entries: list[Any], axis: int) -> list[int]:
    """The distinct sizes of a list along axis 0 or 1. A row that is not a list counts as -1."""
    if axis == 0:
        return [len(entries)]
    return list({len(row) if isinstance(row, list) else -1 for row in entries})


def python_values(index: Any, path: Sequence[Any]) -> Any:
    """An index or a mask as Python numbers, to cut the list at `path`."""
    if not is_compiling():
        plain = _compat.physical(index) if isinstance(index, Tensor) else None
        if plain is None or plain.ndim != index.ndim:
            raise StructureError(
                f"The index varies along a mapped axis or a plate, so the list at "
                f"{show_path(path)} cannot follow it. Index the tensors alone, or set the list to "
                "None first."
            )
        index = plain
    return index.tolist()
