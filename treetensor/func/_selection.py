"""Choose between two trees by a predicate that Python cannot read."""

import math
from typing import Any

import numpy as np
import torch

from treetensor._axes.joining import tree_where
from treetensor._compat.widest_float import widest_float
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import NUMBERS, has_roles, same_values, show_path
from treetensor._tree.lifted_values import TENSORS
from treetensor._tree.pairing import flatten_like
from treetensor._tree.walk import flatten_checked, is_node, paths_of
from treetensor.func._carries import as_tensor, is_plated_or_wrapper, keeps_shape_and_dtype


def where(pred: Any, a: Any, b: Any) -> Any:
    """`torch.where`, for a predicate on any device."""
    if pred.device != a.device and pred.device.type != "meta":
        pred = pred.to(a.device if a.ndim or a.device.type != "cpu" else b.device)
    return torch.where(pred, a, b)


def can_be_selected(a: Any, b: Any) -> bool:
    """Whether two leaves have one form. A Python number may stand for a 0-D tensor."""
    return keeps_shape_and_dtype(a, b) or (isinstance(b, NUMBERS) and keeps_shape_and_dtype(b, a))


def select(pred: Any, first: Any, second: Any, floats: torch.dtype | None, problem: str) -> Any:
    """`first` where `pred` holds, and `second` elsewhere. `floats` is the `number_dtype`."""
    leaves, treedef = flatten_checked(first, is_plated_or_wrapper)
    others = flatten_like(first, treedef, second, is_plated_or_wrapper)
    results: list[Any] = []
    for i, (a, b) in enumerate(zip(leaves, others)):
        if isinstance(a, TENSORS) or isinstance(b, TENSORS):
            results.append(where(pred, _like(a, b, floats), _like(b, a, floats)))
        elif has_roles(a):
            results.append(_select_wrapper(pred, a, b, problem, treedef, i))
        elif not is_node(b) and same_values(a, b):
            results.append(a)
        elif isinstance(a, NUMBERS) and isinstance(b, NUMBERS):
            results.append(torch.where(pred, _like(a, pred, floats), _like(b, pred, floats)))
        elif isinstance(a, _NUMERIC) and isinstance(b, _NUMERIC):
            a, b = (torch.as_tensor(x, device=pred.device) for x in (a, b))
            results.append(torch.where(pred, a, b))
        else:
            raise StructureError(
                f"{problem}: {describe(a)} and {describe(b)} stand at "
                f"{show_path(paths_of(treedef)[i])}, and only tensors and numbers can depend on a "
                "mapped, plated or compiled predicate. Make them equal, or use a tensor."
            )
    return treedef.unflatten(results)


_NUMERIC = (*NUMBERS, np.ndarray, np.number, np.bool_)


def _like(value: Any, other: Any, floats: torch.dtype | None) -> Any:
    """`value` as a tensor. With no floats to go by, it gets the dtype that does not round it."""
    if isinstance(value, TENSORS):
        return value
    if floats is None and isinstance(value, float) and math.frexp(value)[0] * 2**24 % 1 > 0:
        floats = widest_float(other.device)  # it has more than the 24 bits of a float32
    return as_tensor(value, other, floats)


def _select_wrapper(pred: Any, a: Any, b: Any, problem: str, treedef: Any, position: int) -> Any:
    try:
        return tree_where(pred, a, b)
    except StructureError as error:
        path = show_path(paths_of(treedef)[position])
        raise StructureError(f"{problem}, in the {type(a).__name__} at {path}. {error}") from None
