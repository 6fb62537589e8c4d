"""Copy a module around other tensors, quickly enough to do so at each call.

A copy for each call keeps the module unchanged and lets threads share it, which swapping its
tensors would not. A `Plan` knows how to copy any module, but spends most of its steps on constants
and on the empty dicts of hooks. Here those are gathered beforehand, for each submodule.
"""

import collections
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from treetensor._packing.object_graph import ObjectGraph, Place, Vertex
from treetensor._packing.object_parts import open_value
from treetensor._packing.plan import Plan

_MUTABLE = (dict, collections.OrderedDict, list, set)
_TORCHS = frozenset(vars(nn.Module()))
_COPY_METHODS = ("__reduce__", "__reduce_ex__", "__deepcopy__")
_MAX_PARTS = 1000  # a plain object with more parts, such as a data set, is shared and not copied

Spot = tuple[int, Any]  # the position of an object and an attribute, or of a container and a key


class ModuleCopier:
    """Builds copies of a module in which new tensors stand for `tensors`, wherever they are held.

    Attributes:
        plan: The general way to make a copy. Positions below refer to its list of values.
        spare: Placeholders in that list, one for each container that a step builds.
        steps: The plan's steps that `objects` does not replace, each with its result's position.
        objects: For each submodule and plain object its position, the attributes that copies
            share, the containers that each copies, and the positions of those that are built.
        names: For the position of a container, the attribute that holds it.
        empty: The positions of torch's own empty containers, such as those for hooks.
        others: The positions of all else that can change, `objects` aside.
        is_cyclic: Whether a copy refers to itself, as through a bound method.
    """

    def __init__(self, graph: ObjectGraph, tensors: Sequence[Tensor]) -> None:
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        graph.places = [Place((), x.value, x) for x in graph.vertices if id(x.value) in numbers]
        placed = [numbers[id(x.tensor)] for x in graph.places]
        self.plan = plan = Plan(graph, placed, len(tensors), _plain_objects(graph))
        self.steps: list[Any] = []
        self.objects: list[Any] = []
        self.names: dict[int, str] = {}
        ready = dict(enumerate(plan.constants))
        first = len(plan.constants) + len(tensors) + len(plan.shells)
        self.spare = [None] * (len(plan.steps) - len(plan.shells))
        uses = collections.Counter(child for _, _, children in plan.steps for child in children)
        for at, (build, aux, children) in enumerate(plan.steps, first):
            if at - first >= len(self.spare):  # the step fills an object, its last child
                at = children[-1]
                if not (aux.items or aux.slots) and aux.base is object:
                    self._add_object(aux.cls, dict(zip(aux.attributes, children)), at, ready)
                    continue
            elif uses[at] == 1 and all(i < len(plan.constants) for i in children):
                built = build(aux, [ready[i] for i in children])
                if type(built) in (*_MUTABLE, tuple):
                    ready[at] = built
            self.steps.append((at, build, aux, children))
        needed = {child for step in self.steps for child in step[3]}
        self.steps = [step for step in self.steps if step[0] not in ready or step[0] in needed]
        copied = [x for _, _, containers, _ in self.objects for x in containers]
        self.empty = [i for name, i, container in copied if name in _TORCHS and not container]
        self.others = sorted({x[1] for x in copied}.union(x[0] for x in self.steps) - {*self.empty})
        values = self.build(tensors)
        self.others = [i for i in self.others if _can_change(values[i])]
        modules = [
            weakref.ref(values[at]) for at, *_ in self.objects if isinstance(values[at], nn.Module)
        ]
        del values
        self.is_cyclic = any(module() is not None for module in modules)

    def _add_object(self, cls: type, children: dict[str, int], at: int, ready: Any) -> None:
        """Sort an object's attributes. `ready` has the constants, and containers of constants."""
        shared = {name: ready.get(i) for name, i in children.items()}
        copied = [(name, children[name], x) for name, x in shared.items() if type(x) in _MUTABLE]
        built = [(name, i) for name, i in children.items() if i not in ready]
        self.objects.append((at, shared, copied, built))
        self.names |= {i: f"{cls.__name__}.{name}" for name, i in children.items()}

    def build(self, tensors: Sequence[Tensor]) -> list[Any]:
        """All values of a new copy. `plan.root` and `objects` give the positions of its modules."""
        shells = [shell(aux) for shell, aux in self.plan.shells]
        values = [*self.plan.constants, *tensors, *shells, *self.spare]
        for at, build, aux, children in self.steps:
            values[at] = build(aux, [values[i] for i in children])
        traced = is_dynamo_compiling()
        for at, shared, copied, built in self.objects:
            attributes = values[at].__dict__
            if traced:  # the compiler cannot trace `update`, and would guard each dict it copies
                for name in shared:
                    own = name not in _TORCHS and type(shared[name]) in _MUTABLE
                    attributes[name] = shared[name].copy() if own else shared[name]
            else:
                attributes.update(shared)
                for name, i, container in copied:
                    attributes[name] = values[i] = container.copy()
            for name, i in built:
                attributes[name] = values[i]
        return values

    def contents(self, values: list[Any]) -> dict[int, dict[Any, Any]]:
        """What the objects and containers of a copy hold now, by their positions."""
        found = {at: values[at].__dict__.copy() for at, _, _, _ in self.objects}
        for at in self.others:
            found[at] = values[at].copy() if type(values[at]) is dict else _contents(values[at])
        return found

    def changes(self, values: list[Any], before: dict[int, dict[Any, Any]]) -> list[Spot]:
        """Where a copy holds something else than it did when `contents` gave `before`."""
        spots: list[Spot] = [(at, key) for at in self.empty if values[at] for key in values[at]]
        for (at, new), old in zip(self.contents(values).items(), before.values()):
            if len(new) != len(old) or not all(map(operator.is_, new.values(), old.values())):
                spots += [(at, k) for k in old | new if old.get(k, old) is not new.get(k, new)]
        return spots

    def reference_counts(self, values: list[Any]) -> list[int]:
        """For each object and container of a copy, how many refer to it."""
        start = len(values) - len(self.spare) - len(self.plan.shells)
        return [sys.getrefcount(x) for x in values[start:] if x is not None]

    def release(self, values: list[Any], counts: list[int]) -> None:
        """Break a copy's cycles, unless a checkpoint or a result has come to refer to it."""
        if all(map(operator.le, self.reference_counts(values), counts)):
            for at, *_ in self.objects:
                values[at].__dict__.clear()


def _can_change(value: Any) -> bool:
    parts = open_value(value)
    return isinstance(value, (*_MUTABLE, collections.deque)) or bool(parts and parts.shell)


def _contents(value: Any) -> dict[Any, Any]:
    parts = open_value(value)
    return {x: x for x in value} if parts is None else dict(zip(parts.keys, parts.children))


def _plain_objects(graph: ObjectGraph) -> list[Vertex]:
    """The plain objects among the modules' attributes, such as a config or a module in a list.

    Hooks stay shared, as they report to their owners. So does an object whose class has its own
    way to be copied, such as an enum or a logger.
    """
    found: list[Vertex] = []
    modules = set(graph.modules)
    for module in graph.modules:
        for name, child in zip(module.parts.keys, module.children):  # type: ignore[union-attr]
            parts, seen, pending = [], set(), [] if name in _TORCHS else [child]
            while pending and len(parts) <= _MAX_PARTS:
                part = pending.pop()
                if part not in seen and part not in modules and _is_plain(part):
                    parts.append(part)
                    pending += part.children
                seen.add(part)
            found += () if pending else parts
    return found


def _is_plain(vertex: Vertex) -> bool:
    if vertex.parts is None:
        return False
    if vertex.parts.shell is None:
        return not callable(vertex.value)
    cls, base = type(vertex.value), vertex.parts.aux.base
    is_usual = all(getattr(cls, x, None) is getattr(base, x, None) for x in _COPY_METHODS)
    return is_usual and bool(vertex.children or base is not object)  # not a mere marker
