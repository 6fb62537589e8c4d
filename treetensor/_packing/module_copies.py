"""Copy a module around other tensors, quickly enough to do so at each call.

A copy for each call keeps the module unchanged and lets threads share it, which swapping its
tensors would not. A `Plan` knows how to copy any module, but spends most of its steps on constants
and on the empty dicts of hooks. Here those are gathered beforehand, for each submodule.
"""

import collections
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from treetensor._packing.object_graph import ObjectGraph, Place
from treetensor._packing.plan import Plan

_MUTABLE = (dict, collections.OrderedDict, list, set)


class ModuleCopier:
    """Builds copies of a module in which new tensors stand for `tensors`, wherever they are held.

    Attributes:
        plan: The general way to make a copy. Positions below refer to its list of values.
        spare: Placeholders in that list, one for each container that a step builds.
        steps: The plan's steps that `modules` does not replace, each with its result's position.
        modules: For each submodule its position, the attributes that copies share, those that each
            copies, and the positions of those that are built.
    """

    def __init__(self, module: nn.Module, tensors: Sequence[Tensor]) -> None:
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        graph = ObjectGraph(module)
        graph.places = [Place((), x.value, x) for x in graph.vertices if id(x.value) in numbers]
        self.plan = plan = Plan(graph, [numbers[id(x.tensor)] for x in graph.places], len(tensors))
        self.steps: list[Any] = []
        self.modules: list[Any] = []
        ready = dict(enumerate(plan.constants))
        first = len(plan.constants) + len(tensors) + len(plan.shells)
        self.spare = [None] * (len(plan.steps) - len(plan.shells))
        uses = collections.Counter(child for _, _, children in plan.steps for child in children)
        empty: dict[int, Any] = {}
        for at, (build, aux, children) in enumerate(plan.steps, first):
            if at - first >= len(self.spare):  # the step fills an object, its last child
                if issubclass(aux.cls, nn.Module) and not (aux.items or aux.slots):
                    self._add_module(
                        dict(zip(aux.attributes, children)), children[-1], ready, empty
                    )
                    continue
                at = children[-1]
            elif not children and uses[at] == 1 and type(built := build(aux, [])) in _MUTABLE:
                empty[at] = built
            self.steps.append((at, build, aux, children))
        needed = {child for step in self.steps for child in step[3]}
        self.steps = [step for step in self.steps if step[0] not in empty or step[0] in needed]

    def _add_module(self, children: dict[str, int], at: int, ready: Any, empty: Any) -> None:
        """Sort a module's attributes. `ready` has the constants, `empty` the empty containers."""
        shared = {name: ready.get(i, empty.get(i)) for name, i in children.items()}
        copied = [(name, value) for name, value in shared.items() if type(value) in _MUTABLE]
        built = [(name, i) for name, i in children.items() if i not in ready and i not in empty]
        self.modules.append((at, shared, copied, built))

    def build(self, tensors: Sequence[Tensor]) -> list[Any]:
        """All values of a new copy. `plan.root` and `modules` give the positions of its modules."""
        shells = [shell(aux) for shell, aux in self.plan.shells]
        values = [*self.plan.constants, *tensors, *shells, *self.spare]
        for at, build, aux, children in self.steps:
            values[at] = build(aux, [values[i] for i in children])
        traced = is_compiling()
        for at, shared, copied, built in self.modules:
            attributes = values[at].__dict__
            if traced:  # the compiler cannot trace `update`, and would guard each dict it copies
                for name in shared:
                    attributes[name] = shared[name]
            else:
                attributes.update(shared)
                for name, container in copied:
                    attributes[name] = container.copy()
            for name, i in built:
                attributes[name] = values[i]
        return values
