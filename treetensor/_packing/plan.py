"""Turn a graph into a flat list of steps that rebuild it around new tensors.

A plan holds only lists, tuples and plain functions, so torch.compile can trace its replay. An
optree treespec that was made outside the compiled function cannot be used inside.
"""

import contextlib
import copy
import dis
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from treetensor._errors import StructureError
from treetensor._packing.object_graph import ObjectGraph, Vertex
from treetensor._packing.object_parts import ATOMS
from treetensor._tree.leaves import show_path
from treetensor._tree.registry import NODES
from treetensor._tree.walk import too_deep_error

Step = tuple[Callable[[Any, list[Any]], Any], Any, tuple[int, ...]]
_WRITES = {"STORE_ATTR", "STORE_SUBSCR", "append", "extend", "setattr", "setdefault", "update"}


class Plan:
    """How to rebuild a graph so that `graph.places[i]` holds the new tensor `numbers[i]`.

    `build` fills one list: the constants, the `count` new tensors, the empty objects, and then the
    result of each step. A place whose number is None keeps its tensor, and an object that leads to
    no new tensor is a constant. A module is always copied, or `eval()` on the copy would reach the
    original, and so are the objects in `also`.

    Attributes:
        constants: The values that each copy takes over unchanged.
        buffers: For each buffer of a module, its positions among the constants.
        shells: How to make each empty object, as (function, argument).
        steps: How to build each container or fill each object, as (function, static data, the
            positions of its children in the list).
        root: The position of the result in the list.
        optional: The positions of the objects that are copied only because of `also`.
        with_rows: The steps that build a wrapper, whose static data holds its lists.
    """

    def __init__(
        self,
        graph: ObjectGraph,
        numbers: Sequence[int | None],
        count: int,
        also: Sequence[Vertex] = (),
    ) -> None:
        replaced = _replaced_numbers(graph, numbers)
        holders = _ancestors(graph, replaced)
        needed = _ancestors(graph, [*holders, *graph.modules])
        copied = _ancestors(graph, [*needed, *also]) if also else needed
        constants, objects, containers = _build_order(graph.root, copied, replaced)
        _check_closures(graph, holders, objects + containers)
        position = {vertex: i for i, vertex in enumerate(constants)}
        position |= {vertex: len(constants) + number for vertex, number in replaced.items()}
        start = len(constants) + count
        position |= {vertex: start + i for i, vertex in enumerate(objects + containers)}
        self.constants = [vertex.value for vertex in constants]
        buffers = {id(x) for module in graph.modules for x in module.value.buffers(recurse=False)}
        places: dict[int, list[int]] = {}
        for i, value in enumerate(self.constants):
            if isinstance(value, Tensor) and id(value) in buffers and not value.is_sparse:
                places.setdefault(id(value), []).append(i)
        self.buffers = list(places.values())
        self.shells: list[tuple[Callable[[Any], Any], Any]] = []
        self.steps: list[Step] = []
        for vertex in containers + objects:
            parts, children = vertex.parts, [position[child] for child in vertex.children]
            assert parts is not None
            if parts.shell is not None:
                self.shells.append((parts.shell, parts.aux))
                children.append(position[vertex])
            self.steps.append((parts.build, parts.aux, tuple(children)))
        self.root = position[graph.root]
        self.optional = [position[vertex] for vertex in objects if vertex not in needed]
        nodes = [NODES.get(type(vertex.value)) for vertex in containers]
        self.with_rows = [i for i, node in enumerate(nodes) if node and node.rows]

    def build(self, tensors: Sequence[Any]) -> Any:
        """Build a copy of the graph around `tensors`, with buffers of its own."""
        values = [*self.constants, *tensors]
        for positions in self.buffers:
            own = values[positions[0]].clone()
            for i in positions:
                values[i] = own
        for shell, aux in self.shells:
            values.append(shell(aux))
        for build, aux, children in self.steps:
            values.append(build(aux, [values[i] for i in children]))
        return values[self.root]

    def isolated(self) -> "Plan":
        """Return this plan with deep copies of its Python data. Compiled code makes no copies."""
        if is_compiling():
            return self
        plan = copy.copy(self)
        memo = {id(x): x for x in self.constants if isinstance(x, (Tensor, *ATOMS))}
        plan.constants, plan.steps = copy.deepcopy(self.constants, memo), list(self.steps)
        for i in self.with_rows:
            build, aux, children = self.steps[i]
            plan.steps[i] = build, copy.deepcopy(aux, memo), children
        return plan


def _replaced_numbers(graph: ObjectGraph, numbers: Sequence[int | None]) -> dict[Vertex, int]:
    """The number of each tensor that is replaced: at its places, and wherever else it is held."""
    first: dict[int, int] = {}
    at_places = {}
    for place, number in zip(graph.places, numbers):
        at_places[place.vertex] = number
        if number is not None:
            first.setdefault(id(place.tensor), number)
    found = {v: at_places.get(v, first.get(id(v.value))) for v in graph.vertices}
    return {vertex: number for vertex, number in found.items() if number is not None}


def _ancestors(graph: ObjectGraph, vertices: Iterable[Vertex]) -> set[Vertex]:
    """`vertices`, and all that leads to them."""
    found = set(vertices)
    parents: dict[Vertex, list[Vertex]] = {}
    pending = []
    for vertex in graph.vertices:
        for child in vertex.children:
            if child in found:
                pending.append(vertex)
            elif child.children:
                parents.setdefault(child, []).append(vertex)
    while pending:
        vertex = pending.pop()
        if vertex not in found:
            found.add(vertex)
            pending += parents.get(vertex, ())
    return found


def _check_closures(graph: ObjectGraph, holders: set[Vertex], built: list[Vertex]) -> None:
    """Refuse a function on a module that has captured something which the copy replaces.

    What holds no tensor of the module, such as a config, may be captured to be read.
    """
    originals = {id(vertex.value) for vertex in holders}
    copied = {id(vertex.value) for vertex in built if not isinstance(vertex.value, tuple)}
    for function, path in {function: path for path, function in graph.functions}.items():
        steps = list(dis.get_instructions(function))
        values = [function.__globals__.get(x.argval) for x in steps if x.opname == "LOAD_GLOBAL"]
        values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that was never set
                values.append(cell.cell_contents)
        captured = {id(getattr(x, "__self__", x) if inspect.isroutine(x) else x) for x in values}
        writes = _WRITES.intersection([*function.__code__.co_names, *[x.opname for x in steps]])
        if captured & originals or (writes and captured & copied):
            raise StructureError(
                f"The function at {show_path(path)} has captured the original module or a part "
                "of it, so a copy would go on using the old values. Make it a method, or pass it "
                "the module by functools.partial. If it comes from torch.compile, pack the module "
                "first and compile the function that uses it."
            )


def _build_order(
    root: Vertex, copied: set[Vertex], replaced: dict[Vertex, int]
) -> tuple[list[Vertex], list[Vertex], list[Vertex]]:
    """The constants, the objects to copy, and the containers to build, children first."""
    constants: list[Vertex] = []
    objects: list[Vertex] = []
    containers: list[Vertex] = []
    done = set(replaced)
    order = constants, objects, containers
    try:
        _sort(root, copied, done, order)
        for vertex in objects:  # grows as it is read
            for child in vertex.children:
                _sort(child, copied, done, order)
    except RecursionError:  # a container inside itself, which no order can build
        raise too_deep_error() from None
    return order


def _sort(vertex: Vertex, copied: set[Vertex], done: set[Vertex], order: Any) -> None:
    if vertex in done:
        return
    (constants, objects, containers), parts = order, vertex.parts
    if parts is None or (vertex not in copied and (parts.shell or callable(vertex.value))):
        constants.append(vertex)
    elif parts.shell is not None:
        objects.append(vertex)
    else:
        for child in vertex.children:
            _sort(child, copied, done, order)
        containers.append(vertex)
    done.add(vertex)
