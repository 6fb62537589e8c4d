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
from treetensor._tree.sharing import map_shared
from treetensor._tree.walk import IsLeaf, paths_of, show_leaf_path, tree_flatten


def flatten_values(
    tree: Any, caches: bool = False, is_leaf: IsLeaf = None
) -> tuple[list[Any], Any]:
    """Like `flatten_checked`, but also refuse a module, whose tensors would be missed.

    With `caches`, a transformers cache that `cache_parts` can open is let through as one leaf.
    """
    leaves, treedef = tree_flatten(tree, is_leaf)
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


def map_leaves(
    fn: Callable[[Tensor], Any], tree: Any, leaves: list[Any], keep_sharing: bool = True
) -> list[Any]:
    """Apply `fn` to the tensors among the `leaves` of `tree`, and to those in its caches.

    Sequences stay packed.
    """

    def each(values: list[Any]) -> list[Any]:
        if keep_sharing:
            return map_shared(fn, values)
        return [fn(x) if isinstance(x, Tensor) else x for x in values]

    packing = packing_positions(tree, leaves)
    content = [None if i in packing else x for i, x in enumerate(leaves)] if packing else leaves
    results = each(content)
    for i, data in packing.items():
        results[i] = leaves[i] if data is None else leaves[i].to(results[data].device)
    for i, leaf in enumerate(leaves):
        parts = None if isinstance(leaf, Tensor) else cache_parts(leaf)
        if parts is not None:
            results[i] = parts[2](each(parts[0]))
    return results


def is_numpy_data(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return False
    return isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc"


def from_numpy(leaf: Any) -> Any:
    return torch.from_numpy(np.array(leaf)) if is_numpy_data(leaf) else leaf
