"""Pytrees, named plates and gradients through random draws for PyTorch."""

# ruff: noqa: F401, F403
from treetensor import _display, distributed, estimators, func
from treetensor._containers.pad import *
from treetensor._containers.roles import *
from treetensor._containers.struct import *
from treetensor._containers.wrapper import *
from treetensor._distributions import *
from treetensor._errors import FormatError, PlateError, StructureError
from treetensor._inference import *
from treetensor._io import *
from treetensor._packing import *
from treetensor._plates import *
from treetensor._tree.arithmetic import (
    apply_updates,
    tree_allclose,
    tree_detach,
    tree_dot,
    tree_norm,
    tree_sum,
    tree_to,
    tree_zeros_like,
)
from treetensor._tree.cut import tree_index, unstack
from treetensor._tree.join import cat, stack, tree_where
from treetensor._tree.registry import NAMESPACE, register_dataclass, register_node
from treetensor._tree.select import combine, partition, tree_at
from treetensor._tree.walk import (
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_with_path,
    tree_paths,
    tree_structure,
    tree_unflatten,
)
