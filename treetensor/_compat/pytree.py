"""torch's private registry of pytree nodes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch.utils._cxx_pytree  # noqa: F401 (it mirrors torch's registry into optree)
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree

from treetensor._compat.compiler import TORCH_2_11

# torch's public call would also register the class with optree, but without the keys.
register_with_torch = _pytree._private_register_pytree_node
AttributeKey, SubscriptKey = _pytree.GetAttrKey, _pytree.MappingKey


@dataclasses.dataclass(frozen=True)
class ChildKey(_pytree.SequenceKey):  # type: ignore[type-arg]
    """The position of a child in a node that has no subscripts."""

    flatten: Callable[[Any], Any] = dataclasses.field(compare=False, repr=False)

    def get(self, sequence: Any) -> Any:
        return list(self.flatten(sequence)[0])[self.idx]


def is_registered(cls: type) -> bool:
    """Whether torch knows `cls` as a node, from us or from any other library."""
    return cls in _pytree.SUPPORTED_NODES


def match_exactly(treedef: Any, other: Any) -> list[Any] | None:
    """The parts of `other` at the leaves of `treedef`, or None if it takes a walk in Python."""
    if TORCH_2_11 and is_dynamo_compiling():  # it compares classes by their instances' `__eq__`
        return None
    try:
        return treedef.flatten_up_to(other)
    except ValueError:
        return None
