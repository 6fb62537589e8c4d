"""torch's private registry of pytree nodes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch.utils._cxx_pytree
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree

from treetensor._compat.dynamo.compiler import TORCH_2_11

# torch's public call would also register the class with optree, but without the keys.
register_with_torch = _pytree._private_register_pytree_node
tree_leaves = _pytree.tree_leaves
REGISTERED = _pytree.SUPPORTED_NODES
REGISTRY_LOCK = _pytree._NODE_REGISTRY_LOCK
AttributeKey, SubscriptKey = _pytree.GetAttrKey, _pytree.MappingKey


@dataclasses.dataclass(frozen=True)
class ChildKey(_pytree.SequenceKey):  # type: ignore[type-arg]
    """The position of a child in a node that has no subscripts."""

    flatten: Callable[[Any], Any] = dataclasses.field(compare=False, repr=False)

    def get(self, sequence: Any) -> Any:
        return list(self.flatten(sequence)[0])[self.idx]


def replace_functions(cls: type, flatten: Any, unflatten: Any, flatten_with_keys: Any) -> None:
    """Change the functions of a class that torch knows. optree keeps the old ones."""
    REGISTERED[cls] = REGISTERED[cls]._replace(
        flatten_fn=flatten, unflatten_fn=unflatten, flatten_with_keys_fn=flatten_with_keys
    )


def is_registered(cls: type) -> bool:
    """Whether torch knows `cls` as a node, from us or from any other library."""
    return cls in _pytree.SUPPORTED_NODES


def is_container(cls: type) -> bool:
    """Whether a registered class is meant as a node, rather than as a constant.

    torch also registers modules and `slice` for the length of one call.
    """
    return cls not in _pytree.CONSTANT_NODES and not issubclass(cls, (torch.nn.Module, slice))


def is_export_dataclass(cls: type) -> bool:
    """Whether torch flattens `cls` by its fields, as after `torch.export.register_dataclass`."""
    if not (is_registered(cls) and dataclasses.is_dataclass(cls) and is_container(cls)):
        return False
    module = getattr(REGISTERED[cls].flatten_fn, "__module__", None)
    return module in ("torch.utils._pytree", "torch._export.utils")


def match_exactly(treedef: Any, other: Any) -> list[Any] | None:
    """The parts of `other` at the leaves of `treedef`, or None if it takes a walk in Python."""
    if TORCH_2_11 and is_dynamo_compiling():  # it compares classes by their instances' `__eq__`
        return None
    try:
        return treedef.flatten_up_to(other)
    except ValueError:
        return None


def same_structure(a: Any, b: Any) -> bool:
    """`a == b` for two treedefs. See `match_exactly` for the fault of torch 2.11."""
    if not (TORCH_2_11 and is_dynamo_compiling()):
        return bool(a == b)
    if a.type is not b.type or a.num_children != b.num_children:
        return False
    if not (isinstance(a._metadata, type) or a._metadata == b._metadata):
        return False
    return all([same_structure(x, y) for x, y in zip(a.children(), b.children())])
