"""Let an ordinary DataLoader collate all our nodes, with no `collate_fn`.

torch finds the collate function for a sample with `isinstance`, so one entry in its table also
covers classes that are registered later. The entry matches only samples that torch would refuse.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from treetensor import _compat
from treetensor._axes.joining import stack
from treetensor._axes.slots import has_own_rules, is_foreign, leaf_columns
from treetensor._compat.patches import patch
from treetensor._tree.arithmetic import to_torch
from treetensor._tree.leaves import ARRAYS
from treetensor._tree.registry import NODES
from treetensor._tree.walk import tree_leaves


class _MatchesNodes(type):
    """A metaclass whose `isinstance` holds for the nodes that torch cannot collate itself."""

    def __instancecheck__(cls, sample: Any) -> bool:
        if type(sample) not in NODES or isinstance(sample, (Mapping, Sequence)):
            return False
        known_to_torch = tuple(key for key in _compat.COLLATE_FUNCTIONS if key is not cls)
        return not isinstance(sample, known_to_torch)


class _AnyNode(metaclass=_MatchesNodes):
    """The key in torch's table of collate functions that stands for all our nodes."""


def _collate(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """Stack samples. Numbers and strings in a node are collated as torch does it in a dict."""
    fast_join = getattr(type(samples[0]), "_join_tensors", None)
    joined = None if fast_join is None else fast_join(list(samples), torch.stack, 0)
    if joined is not None:
        return joined
    leaves = tree_leaves(samples[0], has_own_rules)
    if all(isinstance(leaf, ARRAYS) or has_own_rules(leaf) for leaf in leaves):
        return to_torch(stack(samples))
    columns, _, treedef = leaf_columns(samples, has_own_rules, ())
    return treedef.unflatten(
        [stack(c) if is_foreign(c[0]) else default_collate(list(c)) for c in columns]
    )


@patch("collation")
def _teach_loaders() -> None:
    _compat.COLLATE_FUNCTIONS[_AnyNode] = _collate


_teach_loaders()
