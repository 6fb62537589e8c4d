"""Find the tensors in an object graph.

optree sees neither plain objects nor what is shared or cyclic, so this walk is in Python. It runs
once, and `Plan` turns its result into steps that are quick to repeat.
"""

import functools
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treetensor._compat.names import BUFFERS, PARAMETERS, SUBMODULES
from treetensor._errors import StructureError
from treetensor._packing.object_parts import ATOMS, ObjectParts, open_value
from treetensor._tree import leaves
from treetensor._tree.leaves import expand_keys, is_iterator_or_view, refers_to_tensors, show_path
from treetensor._tree.walk import Path, too_deep_error


class Vertex:
    """One value in the graph. `parts` is None for a tensor or a constant."""

    __slots__ = ("children", "parts", "value")

    def __init__(self, value: Any, parts: ObjectParts | None = None) -> None:
        self.value, self.parts = value, parts
        self.children: Any = () if parts is None else []  # leaves share (), to save memory


class Place(NamedTuple):
    """One place in the graph that holds a tensor which may be packed."""

    path: Path
    tensor: Tensor
    vertex: Vertex


class ObjectGraph:
    """The values that can be reached from `root`, and the `places` of its tensors, in order.

    Args:
        root: The value to walk.
        buffers: Whether every tensor of a module is a place, or only its parameters.
        like: An earlier graph of `root`. With it, each path to a tensor gets a place. Without it, a
            container or object that is reached twice is entered once.

    Attributes:
        shared: Whether a path to a tensor was left out because its container was entered before.
        none_paths: The paths that lead to None.
        buffers: The paths of the buffers of modules.
        functions: The functions that modules hold, hooks among them, with their paths.
        first: The first vertex of each container or object, by its id.
        _entered: The vertices that the walk is inside of, by the id of their value.
        _holders: The ids of the values that are known to hold a place.
        _deferred: The children that `_visit_references` has yet to walk, as (parent, position).
    """

    def __init__(self, root: Any, buffers: bool = False, like: "ObjectGraph | None" = None) -> None:
        self.places: list[Place] = []
        self.none_paths: list[Path] = []
        self.buffers: list[Path] = []
        self.functions: list[tuple[Path, Any]] = []
        self.modules: list[Vertex] = []
        self.vertices: list[Vertex] = []
        self.shared = False
        self.first: dict[int, Vertex] = {}
        self._all_tensors, self._like, self._repeats = buffers, like, 0
        self._entered: dict[int, Vertex] = {}
        self._holders: set[int] = set()
        self._deferred: list[tuple[Vertex, int]] = []
        try:
            self.root = self._visit(root, ())
        except RecursionError:
            raise too_deep_error() from None
        self._visit_references()

    def by_path(self) -> "ObjectGraph":
        """This graph with a place for each path."""
        return ObjectGraph(self.root.value, self._all_tensors, self) if self.shared else self

    def _add(self, value: Any) -> Vertex:
        """Make the vertex of `value`.

        The parts come from the earlier graph if there is one. A node may make new tensors each time
        it is opened, and those would not be tied to the earlier ones.
        """
        if isinstance(value, (Tensor, *ATOMS)):
            vertex = Vertex(value)
        else:
            known = self._like.first.get(id(value)) if self._like else None
            vertex = Vertex(value, open_value(value) if known is None else known.parts)
            self.first.setdefault(id(value), vertex)
        self.vertices.append(vertex)
        return vertex

    def _visit(self, value: Any, path: Path) -> Vertex:
        key = id(value)
        if key in self._entered:  # a cycle
            return self._entered[key]
        if key in self._holders and self._like is not None:
            self._count_repeat(self._like, path)
        elif key in self.first:
            if key in self._holders:
                self.shared = True
                self._holders.update(self._entered)  # they hold its tensors too
            return self.first[key]
        vertex = self._add(value)
        if isinstance(value, Tensor):
            self.places.append(Place(path, value, vertex))
        elif value is None:
            self.none_paths.append(path)
        elif vertex.parts is not None:
            count, self._entered[key] = len(self.places), vertex
            self._enter(vertex, vertex.parts, path)
            del self._entered[key]
            if len(self.places) > count:
                self._holders.add(key)
        elif refers_to_tensors(value) or (is_iterator_or_view(value) and not self._in_object()):
            raise leaves.unregistered_error(value, path)
        return vertex

    def _in_object(self) -> bool:
        """Whether the walk is inside a plain object, which may keep an iterator as a counter."""
        entered = self._entered.values()
        return any(x.parts is not None and x.parts.shell is not None for x in entered)

    def _enter(self, vertex: Vertex, parts: ObjectParts, path: Path) -> None:
        """Visit the children of a vertex, or defer those whose tensors are not packed.

        We defer what a method or partial is bound to, and, unless `buffers` is set, all of a module
        but its parameters and submodules. They may refer to packed tensors, so are walked last.
        """
        module = isinstance(vertex.value, nn.Module)
        if module:
            self._record_module(vertex, parts, path)
        bound = type(vertex.value) in (types.MethodType, functools.partial)
        registries = (PARAMETERS, SUBMODULES, *[BUFFERS] * self._all_tensors)
        for i, (key, child) in enumerate(zip(parts.keys, parts.children)):
            if module and key in registries:
                vertex.children.append(self._visit(child, path))
            elif bound or (module and not self._all_tensors):
                vertex.children.append(vertex)
                self._deferred.append((vertex, i))
            else:
                vertex.children.append(self._visit(child, path + expand_keys([key])))

    def _record_module(self, vertex: Vertex, parts: ObjectParts, path: Path) -> None:
        module = vertex.value
        if isinstance(module, torch.jit.ScriptModule):
            raise StructureError(
                f"The module at {show_path(path)} is TorchScript, which cannot be copied with "
                "other parameters. Pack the eager module."
            )
        self.modules.append(vertex)
        self.buffers += [(*path, name) for name in getattr(module, BUFFERS)]
        for name, value in zip(parts.keys, parts.children):
            held = value.values() if isinstance(value, dict) else [value]
            for x in value if isinstance(value, (list, tuple)) else held:
                function = x.func if type(x) is functools.partial else x
                if type(function) is types.FunctionType and "state_dict" not in str(name):
                    self.functions.append(((*path, name), function))

    def _visit_references(self) -> None:
        """Walk the deferred children, which may refer to tensors and objects that have places."""
        while self._deferred:
            parent, i = self._deferred.pop()
            assert parent.parts is not None
            value = parent.parts.children[i]
            vertex = self.first.get(id(value))
            if vertex is None:
                vertex = self._add(value)
                if vertex.parts is not None:
                    vertex.children = [vertex] * len(vertex.parts.children)
                    self._deferred += [(vertex, j) for j in range(len(vertex.children))]
            parent.children[i] = vertex

    def _count_repeat(self, like: "ObjectGraph", path: Path) -> None:
        """Limit how often containers are entered again: nested sharing multiplies the paths."""
        self._repeats += 1
        limit = 10_000 + 20 * len(like.vertices)
        if self._repeats > limit:
            raise StructureError(
                f"Shared containers are reached by over {limit} paths, such as "
                f"{show_path(path[:8])}. Pack with unique=True, and without where= and like=."
            )
