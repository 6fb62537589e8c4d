"""Show a function's second run the Python state of its first, and undo what it assigns.

The search starts at the function and its arguments. It enters modules, distributions, the user's
own objects and functions, small containers and random generators. Other libraries' objects, such as
a queue or a progress bar, are left alone.
"""

import argparse
import functools
import itertools
import operator
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.utils import _pytree

from treetensor._compat.names import BUFFERS, PARAMETERS, SUBMODULES
from treetensor._compat.replay.closures import NotRepeatable

MAX_DEPTH, MAX_ITEMS = 6, 256  # neither limits submodules
_ABSENT: Any = object()
_ATOMS = {type(None), bool, int, float, str, type, types.ModuleType, nn.Parameter}
_OPEN_CLASSES = (Distribution, Transform, types.SimpleNamespace, argparse.Namespace)
_OWN_KEYS = frozenset(vars(nn.Module()))


class _Place:
    """A dict or a variable's cell, with what it held before the first run.

    Attributes:
        names: The keys to look at, if not all.
        written: The keys that the first run changed.
        dropped: The keys whose old values were let go.
        histories: For a key, the ids of the tensors beneath it that have an autograd history.
    """

    written: Sequence[Any] = ()
    dropped: Sequence[Any] = ()

    def __init__(self, holder: Any, lives_long: bool, names: list[str] | None = None) -> None:
        self.holder, self.lives_long, self.names = holder, lives_long, names
        self.saved = self.read()
        self.histories: dict[Any, list[int]] = {}

    def read(self) -> dict[Any, Any]:
        if isinstance(self.holder, dict):
            if self.names is None:
                return dict(self.holder)
            return {name: self.holder[name] for name in self.names if name in self.holder}
        return {} if self.holder == types.CellType() else {0: self.holder.cell_contents}

    def changes(self) -> dict[Any, Any]:
        """The present values that differ from the saved ones."""
        is_plain = type(self.holder) is dict and self.names is None
        now, saved = self.holder if is_plain else self.read(), self.saved
        if len(now) == len(saved) and all(map(operator.is_, now.values(), saved.values())):
            return {}
        present = {key: now.get(key, _ABSENT) for key in {**saved, **now}}
        return {key: x for key, x in present.items() if x is not saved.get(key, _ABSENT)}

    def write(self, values: dict[Any, Any]) -> None:
        for key, value in values.items():
            if isinstance(self.holder, types.CellType):
                if value is not _ABSENT:
                    self.holder.cell_contents = value
            elif value is _ABSENT:
                self.holder.pop(key, None)
            else:
                self.holder[key] = value


class _Items(_Place):
    """A list, a deque or a set. Of a long list, only what is appended counts."""

    def __init__(self, holder: Any, lives_long: bool) -> None:
        self.start = len(holder) if len(holder) > MAX_ITEMS else 0
        super().__init__(holder, lives_long)

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.holder[self.start :] if self.start else self.holder))

    def write(self, values: dict[Any, Any]) -> None:
        items = self.read() | values
        count = max([i + 1 for i, x in items.items() if x is not _ABSENT], default=0)
        while len(self.holder) > self.start:
            self.holder.pop()
        add = self.holder.update if isinstance(self.holder, set) else self.holder.extend
        add([items.get(i) for i in range(count)])


class _Stream(_Place):
    """A random generator or a small array, as the functions that get and set its state."""

    def read(self) -> dict[Any, Any]:
        return {0: pickle.dumps(self.holder[0]())}  # bytes, to compare the arrays within

    def changes(self) -> dict[Any, Any]:
        return {} if (now := self.read()) == self.saved else now

    def write(self, values: dict[Any, Any]) -> None:
        for state in values.values():
            self.holder[1](pickle.loads(state))


def _state_functions(value: Any) -> tuple[Any, Any] | None:
    if value is random or type(value) is random.Random:
        return value.getstate, value.setstate
    if value is np.random or isinstance(value, np.random.RandomState):
        return functools.partial(value.get_state, legacy=False), value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if type(value) is np.ndarray and value.size <= MAX_ITEMS and not value.dtype.hasobject:
        return value.copy, functools.partial(np.copyto, value)
    return None


class PythonState:
    """What `fn` and its arguments can reach, noted before the first run.

    Attributes:
        objects: The modules and other objects that were found.
    """

    def __init__(self, fn: Any, arguments: list[Any]) -> None:
        self.objects: list[Any] = []
        self._places: list[_Place] = [
            _Stream(_state_functions(x), True) for x in (random, np.random)
        ]
        self._counts: list[tuple[Any, str]] = []
        self._empty: list[dict[str, Any]] = []  # most dicts of modules, which seldom need a place
        self._seen: dict[int, list[int]] = {}
        self._own = fn  # `with_present_variables` keeps its variables
        self._search([fn, *arguments], 0)
        self._own, self._seen = None, {}

    def is_sharded(self) -> bool:
        """Whether a module is under FSDP, whose hooks need the graph of the first run."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
        return any([isinstance(x, kinds) for x in self.objects])

    def _add_filled(self) -> None:
        for held in filter(None, self._empty):
            self._places.append(_Place(held, True))
            self._places[-1].saved = {}
        self._empty = []

    def undo(self) -> None:
        self._add_filled()
        for place in self._places:
            place.write({key: place.saved.get(key, _ABSENT) for key in place.changes()})

    def lend_copies(self, copy: Callable[[Tensor], Tensor]) -> None:
        """Until `undo`, put copies in the place of the tensors that are no parameters."""
        copy = functools.cache(copy)
        for place in self._places:
            if found := {key: copy(x) for key, x in place.saved.items() if type(x) is Tensor}:
                place.write(found)

    def end_first_run(self, used: set[int]) -> None:
        """Note what the run assigned, and let go of histories in which it `used` no tensor.

        Such a history may hold the last step's checkpoint, and so all those before it.
        """
        if any([repr(count) != before for count, before in self._counts]):
            raise NotRepeatable(
                "The function of func.checkpoint advances an itertools.count, which cannot be "
                "set back for its second run. Count in an int, or pass the number as an argument."
            )
        self._add_filled()
        for place in self._places:
            place.written = list(place.changes())
            if place.histories:
                place.dropped = [k for k, ids in place.histories.items() if used.isdisjoint(ids)]
                place.saved.update(dict.fromkeys(place.dropped, _ABSENT))
        self.objects = []
        self._places = [x for x in self._places if x.written or type(x) is not _Stream]
        self._places = [
            x for x in self._places if x.lives_long or not 0 < len(x.histories) == len(x.dropped)
        ]

    def replay(self, fn: Callable[[], Any]) -> Any:
        """Call `fn` with the old state, and put the present one back. A dict keeps its new keys."""
        swaps = []
        for place in self._places:
            if (changes := place.changes()) or place.written:
                now = place.read()
                keys = [*[key for key in changes if key in place.saved], *place.written]
                keys += [*place.saved, *now] if type(place) is _Items else []  # items shift
                present = {key: now.get(key, _ABSENT) for key in keys}
                old = {k: place.saved.get(k, _ABSENT) for k in keys if k not in place.dropped}
                swaps.append((place, old, present))
        try:
            for place, old, _ in swaps:
                place.write(old)
            return fn()
        finally:
            for place, _, present in swaps:
                place.write(present)

    def _visit(self, value: Any, depth: int) -> list[int]:
        """Note the places beneath `value`. Gives the ids of its tensors that have a history."""
        if isinstance(value, Tensor):
            return [] if value.grad_fn is None else [id(value)]
        if type(value) in _ATOMS or (depth > MAX_DEPTH and not isinstance(value, nn.Module)):
            return []
        if id(value) not in self._seen:
            self._seen[id(value)] = []
            self._seen[id(value)] = self._enter(value, depth + 1)
        return self._seen[id(value)]

    def _enter(self, value: Any, depth: int) -> list[int]:
        if isinstance(value, nn.Module):
            self.objects.append(value)
            self._note(_Place(vars(value), True), 2, skip=_OWN_KEYS)
            for name in (PARAMETERS, BUFFERS, SUBMODULES):
                held = vars(value)[name]
                if isinstance(held, dict) and held:  # a scripted module has views instead
                    self._note(_Place(held, True), 2)
                elif isinstance(held, dict):
                    self._empty.append(held)
            return []
        if isinstance(value, types.FunctionType):
            return self._enter_function(value, depth)
        if isinstance(value, types.MethodType):
            return self._search([value.__self__, value.__func__], depth)
        if isinstance(value, functools.partial):
            return self._search([value.func, *value.args, *value.keywords.values()], depth)
        if isinstance(value, (dict, list, tuple, deque, set)):
            if len(value) > MAX_ITEMS and not isinstance(value, list):
                return []
            if isinstance(value, tuple):
                return self._search(value, depth)
            kind = _Place if isinstance(value, dict) else _Items
            return self._note(kind(value, depth < 3), depth)
        if functions := _state_functions(value):
            self._places.append(_Stream(functions, True))
        elif type(value) is itertools.count:
            self._counts.append((value, repr(value)))
        is_open = isinstance(value, _OPEN_CLASSES) or _is_users(type(value).__module__)
        if is_open and type(getattr(value, "__dict__", None)) is dict:
            self.objects.append(value)
            return self._note(_Place(vars(value), depth < 3), depth)
        leaves = [x for x in _pytree.tree_leaves(value) if isinstance(x, Tensor)]
        return self._search(leaves, depth)

    def _enter_function(self, fn: types.FunctionType, depth: int) -> list[int]:
        places = [_Place(cell, True) for cell in fn.__closure__ or ()]
        is_users = _is_users(fn.__module__)
        if is_users:
            places.append(_Place(fn.__globals__, True, names_in(fn.__code__)))
        self._search([*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()], depth)
        for place in places:
            if is_users and fn is not self._own:
                self._note(place, depth)
            else:
                self._search(place.saved.values(), depth)
        return []

    def _search(self, values: Any, depth: int) -> list[int]:
        return [i for value in values for i in self._visit(value, depth)]

    def _note(self, place: _Place, depth: int, skip: Any = ()) -> list[int]:
        self._places.append(place)
        found = []
        for key, value in place.saved.items():
            if key not in skip and type(value) not in _ATOMS and (ids := self._visit(value, depth)):
                place.histories[key] = ids
                found += ids
        return found


def names_in(code: types.CodeType) -> list[str]:
    """The global names and the attributes that `code` may use."""
    inner = [x for x in code.co_consts if isinstance(x, types.CodeType)]
    return [*code.co_names, *[name for x in inner for name in names_in(x)]]


@functools.cache
def _is_users(module: str | None) -> bool:
    """Whether a module is part of the user's program, and not of Python or of a library."""
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    package = (module or "").partition(".")[0]
    is_installed = "site-packages" in path or "dist-packages" in path
    return not (is_installed or package in (*sys.stdlib_module_names, "treetensor", "torch"))
