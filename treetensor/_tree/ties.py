"""Tied tensors: one object or, outside transforms, identical views of one storage."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor import _torch


def tie_key(tensor: Tensor) -> Hashable:
    """A key that is equal for tied tensors, for as long as they are alive."""
    if is_compiling():
        return tensor  # id() would recompile for each new tensor
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not plain or _torch.in_transform() or _torch.physical(tensor) is not tensor:
        return id(tensor)
    address = tensor.data_ptr()
    if not address or not tensor.numel():  # meta and empty tensors have no storage to share
        return id(tensor)
    view = tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return address, tensor.dtype, tensor.device, view


def find_ties(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    """The distinct tensors, and for each given one its position among them."""
    positions: dict[Hashable, int] = {}
    distinct: list[Tensor] = []
    slots = []
    for tensor in tensors:
        key = tie_key(tensor)
        if key not in positions:
            positions[key] = len(distinct)
            distinct.append(tensor)
        slots.append(positions[key])
    return distinct, slots


def map_tied(fn: Callable[[Tensor], Any], leaves: Sequence[Any]) -> list[Any]:
    """Apply `fn` to the tensors among `leaves`, once for each set of tied ones."""
    # A tensor and its detached twin share storage, but only one may pass gradients on.
    done: tuple[dict[Hashable, Any], ...] = ({}, {})
    results = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            key, seen = tie_key(leaf), done[1 if leaf.requires_grad else 0]
            if key not in seen:
                seen[key] = fn(leaf)
            leaf = seen[key]
        results.append(leaf)
    return results


def same_values(a: Any, b: Any) -> bool:
    """Whether two leaves are equal, NaN included. Compiled code checks tensors as it runs."""
    if a is b:
        return True
    if not (hasattr(a, "shape") or hasattr(b, "shape")):
        return bool(a == b or (a != a and b != b))
    if getattr(a, "shape", None) != getattr(b, "shape", None):
        return False
    equal = (a == b) | ((a != a) & (b != b))
    if not hasattr(equal, "__torch_function__"):
        return bool(equal.all())
    if is_compiling():
        _torch.assert_async(equal.all(), "treetensor: tensors that must be equal differ")
        return True
    return bool(_torch.all_true(equal))
