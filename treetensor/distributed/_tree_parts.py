"""A tree in a form that ranks can compare: its arrays, its Python data and an outline, by path.

A treedef will not do. It cannot be sent without pickle, it depends on the order of keys, and it
holds the token lists of a wrapper, which may rightly differ between ranks.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from treetensor._axes.rows import Rows
from treetensor._errors import FormatError, StructureError
from treetensor._io import schema
from treetensor._io.arrays import check_array
from treetensor._io.encode import encode
from treetensor._tree.leaves import hides_tensors, show_path, unregistered_error
from treetensor._tree.registry import NAMESPACE, NODES, qualified_name
from treetensor._tree.walk import Path, is_node, one_level, too_deep_error
from treetensor._wrapper import fields
from treetensor._wrapper.dataclass_setup import schema_of

Build = Callable[[Mapping[str, Any]], Any]


class TreeParts:
    """One tree taken apart by place: a path as `show_path` writes it.

    Attributes:
        arrays: The tensors and NumPy arrays, sorted by place.
        data: The other leaves, and the lists and constants of wrappers.
        static: The places of the wrappers' fields that are declared static.
        outline: A line of text for each node.
        build: Makes a tree of this structure from values for `arrays` and `data`.
    """

    def __init__(self, tree: Any) -> None:
        self.arrays: dict[str, Any] = {}
        self.data: dict[str, Any] = {}
        self.static: set[str] = set()
        self.outline: dict[str, str] = {}
        try:
            self.build = self._visit(tree, ())
        except RecursionError:
            raise too_deep_error() from None
        self.arrays = dict(sorted(self.arrays.items()))

    def _visit(self, value: Any, path: Path) -> Build:
        """Record the parts of `value`, and return a function that rebuilds it from new ones."""
        place = show_path(path)
        if isinstance(value, (Tensor, np.ndarray)):
            check_array(value, path, StructureError)
            self.arrays[place] = value
            return lambda values: values[place]
        if type(value) is Rows:
            self.data[place] = value.value
            return lambda values: Rows(values[place], True)
        if value is None or not is_node(value):
            if hides_tensors(value):
                raise unregistered_error(value, path)
            if isinstance(value, torch.nn.Module):
                raise StructureError(f"There is a module at {place}. Pass its state_dict().")
            self.data[place] = value
            return lambda values: values[place]
        self.outline[place] = _describe_node(value)
        if isinstance(value, fields.WrapperBase):  # its Python data counts among its children
            self.static.update(show_path((*path, name)) for name in schema_of(type(value)).static)
            boxed = fields.boxed_fields(value)
            parts = {name: self._visit(child, (*path, name)) for name, child in boxed.items()}
            return lambda values: fields.with_fields(value, {k: parts[k](values) for k in parts})
        children, rebuild = one_level(value)
        builds = [self._visit(child, (*path, key)) for key, child in children.items()]
        return lambda values: rebuild([build(values) for build in builds])


def _describe_node(node: Any) -> str:
    """A node's line in the outline: its class, and any static data that must agree."""
    if isinstance(node, dict) and type(node).__module__ in ("builtins", "collections"):
        return "a dict"
    name, known = f"a {type(node).__qualname__}", NODES.get(type(node))
    if known is not None and (known.level is not None or isinstance(node, fields.WrapperBase)):
        return name  # its keys and Python data are compared as children
    if known is not None:
        return f"{name} with {fingerprint(known.dump(known.flatten(node)[1]))}"
    if isinstance(node, (list, tuple)):
        return name
    aux = optree.tree_flatten_one_level(node, namespace=NAMESPACE)[1]
    return f"{name} with {fingerprint(aux)}"


def fingerprint(value: Any) -> str:
    """Text that is the same in each process for equal Python data."""
    try:
        encoded, arrays = encode(value)
    except FormatError:
        name = qualified_name(value) if hasattr(value, "__qualname__") else repr(value)
        return re.sub(r" at 0x[0-9a-fA-F]+", "", name)
    return schema.dumps(encoded) + "".join(f" {array.tolist()}" for _, array in arrays)
