"""Find out whether the Python state that a call has changed matters to the next call.

A counter, a cache and an attribute that is only written look alike after one call. So a copy is
called twice, and its second call must equal that of a fresh copy. This runs once for each set of
changed attributes, on plain tensors, and leaves the random streams where they were.
"""

import collections
import contextlib
import copy
import dis
import inspect
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from treetensor._compat.watched_calls import first_element, guarded, noise_rewinder, static_or
from treetensor._packing.object_graph import ObjectGraph

if TYPE_CHECKING:
    from treetensor.func._module_calls import ModuleCaller

_MANY = 10_000  # entries to add to a list that grows, so that a use which would come later shows


def state_matters(caller: "ModuleCaller", method: Any, tensors: list[Tensor], inputs: Any) -> bool:
    """Whether a call after another one differs from a first call, in results or in attributes."""
    copier, rewind = caller.copier, noise_rewinder()
    tensors, copies = [first_element(x) for x in tensors], []

    def call(values: list[Any], own: list[Tensor], inputs: Any) -> dict[Any, Any]:
        copies.append(values)
        for x in own[: caller.trained]:
            x.requires_grad_(x.is_floating_point())
        with guarded([own[i] for i in caller.fixed]) as touched:
            output = caller.invoke(values, method, *inputs)
        if touched:
            raise RuntimeError("The module wrote to a parameter.")
        leaves = [x.value for x in ObjectGraph(output).vertices]
        return {"output": dict(enumerate(leaves)), **copier.contents(values)}

    try:
        for vary in (_varied, torch.clone):  # other values, unless the module rejects those
            own = caller.with_copies(tensors)
            # Training changes the parameters too, so there a cache of them would go stale.
            own[: caller.trained] = map(
                vary if caller.training else Tensor.detach, own[: caller.trained]
            )
            used = caller.build(own)
            before = copier.contents(used)
            with contextlib.suppress(Exception if vary is _varied else ()):  # type: ignore[arg-type]
                call(used, own, _copied(inputs, vary))
                break
        for new, old in zip(own[: caller.trained], tensors):
            new.data = old
        grown = [at for at in {*before, *copier.empty} if _has_grown(used[at], before.get(at, ()))]
        for at in grown:
            used[at].extend([None] * _MANY)
        own, again, fresh = caller.collect(used, own), noise_rewinder(), []
        for _ in range(2):  # twice, to learn what differs anyway, such as the time
            start = caller.with_copies([x.detach() for x in own])
            fresh.append(call(caller.build(start), start, _copied(inputs, torch.clone)))
            again()
        try:
            second = call(used, own, _copied(inputs, torch.clone))
        except Exception:
            return True
        return len(second["output"]) != len(fresh[0]["output"]) or any(
            _differ(value, second[at].get(key)) and not _differ(value, fresh[1][at].get(key))
            for at, held in fresh[0].items()
            for key, value in (() if at in grown else held.items())
        )
    finally:
        rewind()
        for values in copies:
            copier.clear(values)


def _has_grown(value: Any, before: Any) -> bool:
    return isinstance(value, (list, collections.deque)) and len(value) > len(before)


def _varied(x: Tensor) -> Tensor:
    """Other values, which are still positive, or within 0 and 1, if these are."""
    return 0.6 * x + 0.17 if x.is_floating_point() and not x.is_sparse else x.clone()


def _copied(inputs: Any, change: Any) -> Any:
    """A deep copy of the arguments, as a call may fill a cache among them."""
    tensors = [x.value for x in ObjectGraph(inputs).vertices if isinstance(x.value, Tensor)]
    memo = {id(x): change(first_element(x)) for x in tensors}
    for x in [x for x in tensors if x.requires_grad]:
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
