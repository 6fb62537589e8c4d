"""Let a stock DataLoader collate every node of ours, with no collate_fn.

torch looks up the type of a sample with isinstance, so one entry covers classes that are
registered later too. It claims only what the loader would otherwise refuse.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import default_collate

from treetensor import _compat
from treetensor._axes.joining import stack
from treetensor._axes.slots import leaf_columns
from treetensor._tree.arithmetic import to_torch
from treetensor._tree.leaves import ARRAYS, has_own_axes
from treetensor._tree.registry import NODES
from treetensor._tree.walk import tree_leaves


class _Claim(type):
    def __instancecheck__(cls, sample: Any) -> bool:
        if type(sample) not in NODES or isinstance(sample, (Mapping, Sequence)):
            return False
        return not any(
            key is not cls and isinstance(sample, key) for key in _compat.COLLATE_FUNCTIONS
        )


class _AnyNode(metaclass=_Claim):
    pass


def _collate(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    leaves = tree_leaves(samples[0], has_own_axes)
    if all(isinstance(leaf, ARRAYS) or has_own_axes(leaf) for leaf in leaves):
        return to_torch(stack(samples))
    # Numbers and strings in a registered class are collated as they are in a dict.
    found, _, treedef = leaf_columns(samples, has_own_axes, ())
    return treedef.unflatten([default_collate(list(column)) for column in found])


_compat.COLLATE_FUNCTIONS[_AnyNode] = _collate
