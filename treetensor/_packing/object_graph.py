"""Find the tensors in an object graph.

optree sees neither plain objects nor what is shared or cyclic, so this walk is in Python. It runs
once; `plan` turns its result into steps that are quick to replay.
"""

import functools
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treetensor._compat.names import BUFFERS, PARAMETERS, SUBMODULES
from treetensor._errors import StructureError
from treetensor._packing.object_parts import ATOMS, ObjectParts, open_value
from treetensor._tree.leaves import (
    expand_keys,
    is_iterator_or_view,
    refers_to_tensors,
    show_path,
    unregistered_error,
)
from treetensor._tree.walk import Path, too_deep_error


class Vertex:
    """One value in the graph. `parts` is None for a tensor or a constant."""

    __slots__ = ("children", "parts", "value")

    def __init__(self, value: Any, parts: ObjectParts | None = None) -> None:
        self.value, self.parts = value, parts
        self.children: Any = () if parts is None else []  # no list for each leaf to collect


class Place(NamedTuple):
    """Where a tensor stands that may be packed."""

    path: Path
    tensor: Tensor
    vertex: Vertex


class ObjectGraph:
    """The values that can be reached from `root`, and the `places` of its tensors, in order.

    Args:
        buffers: Whether every tensor of a module is a place, or only its parameters.
        like: An earlier graph of `root`, which asks for a place for each path to a tensor. Without
            it, a container or object that is reached twice is entered once.

    Attributes:
        shared: Whether some path was left out for that reason.
        holes: The paths that lead to None.
        buffers: The paths of the buffers that are no places.
        functions: The functions that are attributes of modules, with their paths.
    """

    def __init__(self, root: Any, buffers: bool = False, like: "ObjectGraph | None" = None) -> None:
        self.places: list[Place] = []
        self.holes: list[Path] = []
        self.buffers: list[Path] = []
        self.functions: list[tuple[Path, Any]] = []
        self.modules: list[Vertex] = []
        self.vertices: list[Vertex] = []
        self.shared = False
        self.first: dict[int, Vertex] = {}
        self._all_tensors, self._like, self._repeats = buffers, like, 0
        self._open: dict[int, Vertex] = {}
        self._holders: set[int] = set()
        self._later: list[tuple[Vertex, int]] = []
        try:
            self.root = self._visit(root, ())
        except RecursionError:
            raise too_deep_error() from None
        self._visit_references()

    def by_path(self) -> "ObjectGraph":
        """This graph with a place for each path."""
        return ObjectGraph(self.root.value, self._all_tensors, self) if self.shared else self

    def _add(self, value: Any) -> Vertex:
        if isinstance(value, (Tensor, *ATOMS)):
            vertex = Vertex(value)
        else:
            # A node may make new tensors each time it is opened, and ties must outlast that.
            known = self._like.first.get(id(value)) if self._like else None
            vertex = Vertex(value, open_value(value) if known is None else known.parts)
            self.first.setdefault(id(value), vertex)
        self.vertices.append(vertex)
        return vertex

    def _visit(self, value: Any, path: Path) -> Vertex:
        key = id(value)
        if key in self._open:
            return self._open[key]
        if key in self._holders and self._like is not None:
            self._count_repeat(self._like, path)
        elif key in self.first:
            if key in self._holders:
                self.shared = True
                self._holders.update(self._open)
            return self.first[key]
        vertex = self._add(value)
        if isinstance(value, Tensor):
            self.places.append(Place(path, value, vertex))
        elif value is None:
            self.holes.append(path)
        elif vertex.parts is not None:
            count, self._open[key] = len(self.places), vertex
            self._enter(vertex, vertex.parts, path)
            del self._open[key]
            if len(self.places) > count:
                self._holders.add(key)
        elif refers_to_tensors(value) or (is_iterator_or_view(value) and not self._in_object()):
            raise unregistered_error(value, path)
        return vertex

    def _in_object(self) -> bool:
        """An object may keep an iterator for ends of its own, such as a counter."""
        return any(x.parts is not None and x.parts.shell is not None for x in self._open.values())

    def _enter(self, vertex: Vertex, parts: ObjectParts, path: Path) -> None:
        module = isinstance(vertex.value, nn.Module)
        if module:
            self._note_module(vertex, parts, path)
        # A function is a constant, though one that is bound to a copied object follows the copy.
        bound = type(vertex.value) in (types.MethodType, functools.partial)
        registries = (PARAMETERS, SUBMODULES, *[BUFFERS] * self._all_tensors)
        for i, (key, child) in enumerate(zip(parts.keys, parts.children)):
            if module and key in registries:
                vertex.children.append(self._visit(child, path))
            elif bound or (module and not self._all_tensors):
                vertex.children.append(vertex)
                self._later.append((vertex, i))
            else:
                vertex.children.append(self._visit(child, path + expand_keys([key])))

    def _note_module(self, vertex: Vertex, parts: ObjectParts, path: Path) -> None:
        module = vertex.value
        if isinstance(module, torch.jit.ScriptModule):
            raise StructureError(
                f"The module at {show_path(path)} is TorchScript, which cannot be copied with other "
                "parameters. Pack the eager module."
            )
        self.modules.append(vertex)
        self.buffers += [(*path, name) for name in getattr(module, BUFFERS)]
        for name, value in zip(parts.keys, parts.children):
            if isinstance(value, types.FunctionType):
                self.functions.append(((*path, name), value))

    def _visit_references(self) -> None:
        """Walk what has no places of its own, but may refer to tensors and objects that do."""
        while self._later:
            parent, i = self._later.pop()
            assert parent.parts is not None
            value = parent.parts.children[i]
            vertex = self.first.get(id(value))
            if vertex is None:
                vertex = self._add(value)
                if vertex.parts is not None:
                    vertex.children = [vertex] * len(vertex.parts.children)
                    self._later += [(vertex, j) for j in range(len(vertex.children))]
            parent.children[i] = vertex

    def _count_repeat(self, like: "ObjectGraph", path: Path) -> None:
        """Sharing within sharing makes exponentially many paths."""
        self._repeats += 1
        limit = 10_000 + 20 * len(like.vertices)
        if self._repeats > limit:
            raise StructureError(
                f"Shared containers are reached by over {limit} paths, such as "
                f"{show_path(path[:8])}. Pack with unique=True, and without where= and like=."
            )
