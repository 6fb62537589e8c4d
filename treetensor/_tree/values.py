"""Reach every tensor of a tree, and bring its leaves into a form that arithmetic can take."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor._compat.neighbours.transformers_objects import cache_parts
from treetensor._errors import StructureError
from treetensor._tree.leaves import hides_tensors, unregistered_error
from treetensor._tree.packed import packing_positions
from treetensor._tree.ties import map_tied
from treetensor._tree.walk import paths_of, show_leaf_path, tree_flatten


def flatten_values(tree: Any, caches: bool = False) -> tuple[list[Any], Any]:
    """Like `flatten_checked`, but also refuse a module, whose tensors would be missed.

    With `caches`, a transformers cache that `cache_parts` can open is let through as one leaf.
    """
    leaves, treedef = tree_flatten(tree)
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) or (caches and cache_parts(leaf) is not None):
            continue
        if hides_tensors(leaf):
            raise unregistered_error(leaf, paths_of(treedef)[i])
        if is_stateful_module(leaf):
            raise module_error(leaf, show_leaf_path(treedef, i))
    return leaves, treedef


def is_stateful_module(leaf: Any) -> bool:
    return isinstance(leaf, torch.nn.Module) and len([*leaf.parameters(), *leaf.buffers()]) > 0


def module_error(module: Any, where: str) -> StructureError:
    return StructureError(
        f"The {type(module).__name__} at {where} is a module, which is no node, so its "
        "tensors would be left out. Pass tt.TensorStruct.from_module(module) or "
        "list(module.parameters()). To move or cast it, call module.to(...)."
    )


def map_leaves(fn: Callable[[Tensor], Any], tree: Any, leaves: list[Any]) -> list[Any]:
    """`map_tied` for the `leaves` of `tree`, which opens caches and keeps sequences packed."""
    packing = packing_positions(tree, leaves)
    content = [None if i in packing else x for i, x in enumerate(leaves)] if packing else leaves
    results = map_tied(fn, content)
    for i, data in packing.items():
        results[i] = leaves[i] if data is None else leaves[i].to(results[data].device)
    for i, leaf in enumerate(leaves):
        parts = None if isinstance(leaf, Tensor) else cache_parts(leaf)
        if parts is not None:
            results[i] = parts[2](map_tied(fn, parts[0]))
    return results


def is_numpy_data(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return False
    return isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc"


def from_numpy(leaf: Any) -> Any:
    return torch.from_numpy(np.array(leaf)) if is_numpy_data(leaf) else leaf
