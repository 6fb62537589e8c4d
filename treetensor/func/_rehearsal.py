"""Find out whether the Python state that a call has changed matters to the next call.

A counter, a cache and an attribute that is only written look alike after one call. So a copy is
called again and again, and its later calls must equal those of fresh copies. This runs once for
each set of changed attributes, on plain tensors. What it leaves in those attributes is kept, to
try the module's other methods and modes with.
"""

import collections
import contextlib
import copy
import dis
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from treetensor._compat.names import BUFFERS
from treetensor._compat.replay.python_state import PythonState
from treetensor._compat.watched_calls import first_element, guarded, noise_rewinder, static_or
from treetensor._packing.object_graph import ObjectGraph

if TYPE_CHECKING:
    from treetensor.func._module_calls import ModuleCaller

_MANY = 10_000  # entries to add to a list that grows, so that a use which would come later shows
_LARGE = 2**24  # elements of a tensor that is taken to be data, which no call writes to

# By the name of a submodule, whether a buffer is meant, and the name of that or of an attribute.
Leftovers = dict[tuple[str, bool, str], Any]


class Rehearsal:
    """Trial calls of one method, on copies of the module and of the arguments."""

    def __init__(self, caller: "ModuleCaller", method: Any, tensors: Any, inputs: Any) -> None:
        self.caller, self.method, self.inputs = caller, method, inputs
        self.tensors = [first_element(x) for x in tensors]
        self.copies: list[list[Any]] = []

    @contextlib.contextmanager
    def _without_traces(self) -> Iterator[None]:
        """Spare the random streams, and what the method closes over, such as a teacher."""
        forwards = [getattr(cls, "forward", None) for cls in self.caller.classes]
        shared = [x for x in self.caller.copier.plan.constants if not callable(x)]
        rewind, outside = noise_rewinder(), PythonState(None, [self.method, *forwards, *shared])
        try:
            outside.lend_copies(lambda x: x if x.numel() > _LARGE else first_element(x).clone())
            yield
        finally:
            outside.undo()
            rewind()
            for values in self.copies:
                self.caller.copier.clear(values)

    def _call(self, values: list[Any], own: list[Tensor], vary: Any) -> dict[Any, Any]:
        self.copies.append(values)
        for x in own[: self.caller.trained]:
            x.requires_grad_(x.is_floating_point())
        with guarded([own[i] for i in self.caller.fixed]) as touched:
            output = self.caller.invoke(values, self.method, *_copied(self.inputs, vary))
        if touched:
            raise RuntimeError("The module wrote to a parameter.")
        leaves = [x.value for x in ObjectGraph(output).vertices]
        return {"output": dict(enumerate(leaves)), **self.caller.copier.contents(values)}

    def _unlike_fresh(self, used: list[Any], own: list[Tensor], vary: Any, ignored: Any) -> bool:
        """Whether a call of `used` and one of a fresh copy differ, outside `ignored` positions."""
        again, start = noise_rewinder(), [x.detach() for x in self.caller.with_copies(own)]

        def fresh() -> dict[Any, Any]:
            again()
            tensors = self.caller.with_copies(start)
            return self._call(self.caller.build(tensors), tensors, vary)

        expected, other = fresh(), functools.cache(fresh)  # some differ anyway, such as the time
        again()
        try:
            found = self._call(used, own, vary)
        except Exception:
            return True
        return len(found["output"]) != len(expected["output"]) or any(
            _differ(value, found[at].get(key)) and not _differ(value, other()[at].get(key))
            for at, held in expected.items()
            for key, value in (() if at in ignored else held.items())
        )

    def leftovers(self, spots: Iterable[Any]) -> Leftovers | None:
        """What a call leaves at the changed `spots`, or None if that matters to the next."""
        caller, copier, trained = self.caller, self.caller.copier, self.caller.trained
        with self._without_traces():
            for vary in (_varied, torch.clone):  # other values, unless the module rejects those
                own = caller.with_copies(self.tensors)
                # Training changes the parameters too, so there a cache of them would go stale.
                own[:trained] = map(vary if caller.training else Tensor.detach, own[:trained])
                used = caller.build(own)
                before, varied = copier.contents(used), [x.detach() for x in own[:trained]]
                with contextlib.suppress(Exception if vary is _varied else ()):  # type: ignore[arg-type]
                    self._call(used, own, vary)
                    break
            left = self._left_at(spots, used)
            grown = [i for i in {*before, *copier.empty} if _has_grown(used[i], before.get(i, ()))]
            for at in grown:
                used[at].extend([None] * _MANY)
            # Both orders, as a running maximum shows only when smaller values follow larger ones.
            for change, values in ((torch.clone, self.tensors), (vary, varied)):
                for parameter, value in zip(own[:trained], values):
                    parameter.data = value
                if self._unlike_fresh(used, caller.collect(used, own), change, grown):
                    return None
        return left

    def reads(self, left: Leftovers) -> bool:
        """Whether the output or the state depends on what another method or mode has left."""
        caller = self.caller
        with self._without_traces():
            own = caller.with_copies(self.tensors)
            used = caller.build(own)
            modules = dict(used[caller.copier.plan.root].named_modules())
            compared = set(caller.registries)
            for (path, is_buffer, name), value in _copied(left, torch.clone).items():
                held = getattr(modules[path], BUFFERS) if is_buffer else vars(modules[path])
                held[name] = value
                compared = {at for at in compared if used[at] is not held}
            return self._unlike_fresh(used, own, torch.clone, set(range(len(used))) - compared)

    def _left_at(self, spots: Iterable[Any], values: list[Any]) -> Leftovers:
        """Copies of the attributes that were assigned, or that lead to a changed object."""
        copier, assigned = self.caller.copier, {(id(values[at]), key) for at, key in spots}
        changed, found = set[int](), {at for at, _ in spots} - set(self.caller.registries)
        while found := {at for at in found - changed if not isinstance(values[at], nn.Module)}:
            changed |= found
            found = {at for at, held in copier.children.items() if not found.isdisjoint(held)}
        ids, left = {id(values[at]) for at in changed}, Leftovers()
        for path, module in values[copier.plan.root].named_modules():
            buffers = getattr(module, BUFFERS)
            left |= {(path, True, k): x for k, x in buffers.items() if (id(buffers), k) in assigned}
            for name, x in vars(module).items():  # each `apply` has training modes of its own
                if name != "training" and ((id(module), name) in assigned or id(x) in ids):
                    left[path, False, name] = x
        with torch.no_grad():
            for key, x in left.items():
                try:
                    if any([isinstance(v.value, nn.Module) for v in ObjectGraph([x]).vertices]):
                        return {}  # it fits only this copy of the module
                    _copied(x, Tensor.detach)
                except Exception:
                    left[key] = object()  # it cannot be copied, and any use of this raises
            return _copied(left, torch.clone)  # type: ignore[no-any-return]


def _has_grown(value: Any, before: Any) -> bool:
    return isinstance(value, (list, collections.deque)) and len(value) > len(before)


def _varied(x: Tensor) -> Tensor:
    """Other values, which are still positive, or within 0 and 1, if these are."""
    return 0.6 * x + 0.17 if x.is_floating_point() and not x.is_sparse else x.clone()


def _copied(inputs: Any, change: Any) -> Any:
    """A deep copy of the arguments, as a call may fill a cache among them."""
    tensors = [x.value for x in ObjectGraph(inputs).vertices if isinstance(x.value, Tensor)]
    memo = {id(x): change(first_element(x)) for x in tensors}
    for x in [x for x in tensors if x.requires_grad and torch.is_grad_enabled()]:
        memo[id(x)] = memo[id(x)].requires_grad_().clone()
    return copy.deepcopy(inputs, memo)


def _differ(a: Any, b: Any) -> bool:
    """Whether two tensors, numbers or strings differ. Other objects are not compared."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a.shape != b.shape or a.dtype != b.dtype:
            return True
        if a.is_meta or a.is_nested or a.layout is not torch.strided or a.is_set_to(b):
            return False
        return not torch.allclose(a, b, 1e-6, 0.0, equal_nan=True)
    if isinstance(a, (Tensor, int, float, str, type(None))):
        return type(a) is not type(b) or (a != b and a == a)
    return False


def names_in_code(classes: Iterable[type], method: Any) -> set[str]:
    """The names in the methods that a call may reach, and "setattr" if they assign to anything."""
    codes = collections.defaultdict(list, {"": [getattr(method, "__code__", None)]})
    for cls in {base for x in classes for base in x.__mro__}:
        for name, value in () if cls.__module__.startswith("torch.nn.") else vars(cls).items():
            if inspect.isfunction(value := value.fget if type(value) is property else value):
                codes[name].append(getattr(inspect.unwrap(value), "__code__", None))
    codes.pop(
        "unmerge", None
    )  # adapters run it by their flags alone, so at the first call or never
    names = ["", "forward", "__call__", *(method.split(".") if isinstance(method, str) else ())]
    for name in names:  # grows as it is read
        for code in filter(None, codes.pop(name, ())):
            stores = {dis.opname[op] for op in code.co_code[::2]} & {"STORE_ATTR", "STORE_SUBSCR"}
            names += [*code.co_names, *["setattr"] * len(stores)]
    return set(names)


class Outline(NamedTuple):
    """What compiled code knows of a tensor."""

    shape: Any
    dtype: torch.dtype
    device: torch.device


def outline(value: Any) -> Any:
    """In compiled code: arguments as constants, from which `made_up` makes similar ones."""
    if isinstance(value, Tensor):
        return Outline(tuple([static_or(x, 2) for x in value.shape]), value.dtype, value.device)
    if isinstance(value, (list, tuple)):
        return tuple([outline(x) for x in value])
    if isinstance(value, Mapping):
        return {key: outline(x) for key, x in value.items()}
    if type(value) in (int, float):
        return static_or(value, 2) if type(value) is int else 0.5
    return value if type(value) in (bool, str) else None


def made_up(value: Any) -> Any:
    if isinstance(value, Outline):
        numbers = torch.rand(value.shape, device=value.device)
        return (numbers / 8 if value.dtype.is_floating_point else numbers.round()).to(value.dtype)
    if isinstance(value, dict):
        return {key: made_up(x) for key, x in value.items()}
    return tuple(map(made_up, value)) if isinstance(value, tuple) else value
