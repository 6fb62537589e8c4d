"""Take the raw tensor out of a `Plated`, and put a new one in. torch.func sees only those."""

from typing import Any

from torch import Tensor

from treetensor._tree.leaves import is_lifted
from treetensor._tree.walk import tree_flatten, tree_leaves


def raw_of(leaf: Any) -> Any:
    """The tensor inside a plated value. Any other leaf is returned as it is."""
    return tree_leaves(leaf)[0] if is_lifted(leaf) else leaf


def with_raw(leaf: Any, tensor: Tensor) -> Any:
    """`tensor`, with the plates of `leaf` if it has any."""
    return tree_flatten(leaf)[1].unflatten([tensor]) if is_lifted(leaf) else tensor
