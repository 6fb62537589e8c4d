"""Take in the classes that torch and other libraries register with torch's pytree.

optree mirrors most of them by itself. This file adds those that it misses, mends those that lose
something on the way back, and records which have rules of their own for a cut. It acts at the first
walk after a class appears, so a program that never calls us is left as it is.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import optree
import torch
from torch.nn.utils.rnn import PackedSequence

from treetensor import _compat
from treetensor._compat import pytree
from treetensor._compat.neighbours import tensordicts, transformers_objects
from treetensor._compat.patches import patch
from treetensor._tree.registry import NAMESPACE, NODES, dataclass_node, register_with_optree

COLLECTION, OUTPUT, PACKED, UNKNOWN = "tensordict", "transformers", "packed", "unknown"

# The kind of each foreign class that is more than a container of its children.
KINDS: dict[type, str] = {PackedSequence: PACKED}
_CONTAINERS = (dict, list, tuple, collections.deque)
_registry_size = [0]


@_compat.run_while_tracing
def adopt_new_classes() -> None:
    """Look at the classes that were registered with torch since the last call."""
    if len(pytree.REGISTERED) == _registry_size[0]:
        return
    with pytree.REGISTRY_LOCK:
        classes = list(pytree.REGISTERED)
        for cls in classes:
            if cls not in NODES and isinstance(cls, type):
                _adopt(cls)
        _registry_size[0] = len(classes)


@patch("foreign nodes")
def _adopt(cls: type) -> None:
    entry = optree.register_pytree_node.get(cls, namespace=NAMESPACE)
    if entry is None:
        _mirror(cls)
    elif entry.namespace != NAMESPACE:
        return
    elif cls is torch.Size:
        _replace(cls, entry.flatten_func, _unflatten_size)
    elif tensordicts.is_collection_class(cls):
        KINDS[cls] = KINDS[tensordicts.library().NonTensorStack] = COLLECTION
        _replace(cls, *tensordicts.mended(entry.flatten_func, entry.unflatten_func))
    elif transformers_objects.is_output_class(cls):
        KINDS[cls] = OUTPUT
        _replace(cls, entry.flatten_func, transformers_objects.mended(cls, entry.unflatten_func))
    elif not issubclass(cls, _CONTAINERS):
        KINDS[cls] = UNKNOWN


def _mirror(cls: type) -> None:
    """Tell optree about a class that only torch's Python registry knows."""
    if pytree.is_export_dataclass(cls):
        register_with_optree(dataclass_node(cls, with_static=False))
    elif pytree.is_container(cls):
        node = pytree.REGISTERED[cls]
        optree.register_pytree_node(
            cls, node.flatten_fn, lambda aux, xs: node.unflatten_fn(xs, aux), namespace=NAMESPACE
        )
        KINDS[cls] = UNKNOWN


def _replace(cls: type, flatten: Any, unflatten: Any) -> None:
    optree.unregister_pytree_node(cls, namespace=NAMESPACE)
    optree.register_pytree_node(cls, flatten, unflatten, namespace=NAMESPACE)


def _unflatten_size(_: Any, entries: Sequence[Any]) -> tuple[Any, ...]:
    """A `Size` if the entries allow it. torch always gives a tuple."""
    fits = all(type(entry) in (int, torch.SymInt) for entry in entries)
    return torch.Size(entries) if fits else tuple(entries)


def entry_names(node: Any, count: int) -> list[Any] | None:
    """The keys of another library's dict, whose `count` children optree knows by position."""
    if isinstance(node, Mapping) and len(node) == count:
        return list(node.keys())
    return None
