"""Choose between two trees by a predicate that Python cannot read."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor import _compat
from treetensor._axes.joining import tree_where
from treetensor._compat.dynamo.loop_tracing import traces_transform
from treetensor._compat.pytree import same_structure
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import NUMBERS, has_roles, is_inexact, is_lifted, show_path
from treetensor._tree.lifted_values import TENSORS, raw_of
from treetensor._tree.pairing import flatten_like
from treetensor._tree.ties import map_tied, same_values
from treetensor._tree.walk import flatten_checked, is_node, paths_of, tree_structure
from treetensor.func._carries import is_plated_or_wrapper, keeps_shape_and_dtype


def shield(pred: Any, tree: Any) -> Any:
    """A copy of `tree` that passes derivatives on only where `pred` holds. It keeps ties.

    Selecting a result gives the other branch a cotangent of 0, which an infinite derivative turns
    into NaN. Selecting the operands too drops that NaN. The other tensors are copied, so that a
    write such as `carry["count"] += 1` reaches no element that takes another way.
    """

    def copy(x: Any) -> Any:
        raw = raw_of(x)
        # Inside a transform the compiler cannot tell what has a derivative, so all floats may.
        hidden = is_compiling() and traces_transform()
        needed = is_inexact(raw) and (hidden or _compat.is_differentiated(raw))
        return _where(pred, x, x.detach()) if needed else x.clone()

    leaves, treedef = flatten_checked(tree, is_lifted)
    results = map_tied(copy, leaves)
    plated: dict[Tensor, int] = {}
    for i, leaf in enumerate(leaves):
        if is_lifted(leaf):
            first = plated.setdefault(raw_of(leaf), i)
            tied = first < i and same_structure(tree_structure(leaves[first]), tree_structure(leaf))
            results[i] = results[first] if tied else copy(leaf)
    return treedef.unflatten(results)


def _where(pred: Any, a: Any, b: Any) -> Any:
    if pred.device != a.device and pred.device.type != "meta":
        pred = pred.to(a.device if a.ndim or a.device.type != "cpu" else b.device)
    return torch.where(pred, a, b)


def can_be_selected(a: Any, b: Any) -> bool:
    """Whether two leaves have one form. A Python number may stand for a 0-D tensor."""
    return keeps_shape_and_dtype(a, b) or (isinstance(b, NUMBERS) and keeps_shape_and_dtype(b, a))


def select(pred: Any, first: Any, second: Any, problem: str) -> Any:
    """`first` where `pred` holds, and `second` elsewhere. What is tied in both stays tied."""
    leaves, treedef = flatten_checked(first, is_plated_or_wrapper)
    others = flatten_like(first, treedef, second, is_plated_or_wrapper)
    results: list[Any] = []
    seen: dict[Tensor, list[int]] = {}
    for i, (a, b) in enumerate(zip(leaves, others)):
        if isinstance(a, TENSORS) and isinstance(b, TENSORS):
            earlier = seen.setdefault(raw_of(a), [])
            tied = [j for j in earlier if leaves[j] is a and others[j] is b]
            earlier.append(i)
            results.append(results[tied[0]] if tied else _where(pred, a, b))
        elif isinstance(a, TENSORS) or isinstance(b, TENSORS):
            results.append(_where(pred, _like(a, b), _like(b, a)))
        elif has_roles(a):
            results.append(_select_wrapper(pred, a, b, problem, treedef, i))
        elif not is_node(b) and same_values(a, b):
            results.append(a)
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


def _like(value: Any, other: Any) -> Any:
    """A number as a tensor of the other's dtype, unless it needs a wider kind."""
    if isinstance(value, TENSORS):
        return value
    return torch.zeros((), dtype=other.dtype, device=other.device) + value


def _select_wrapper(pred: Any, a: Any, b: Any, problem: str, treedef: Any, position: int) -> Any:
    try:
        return tree_where(pred, a, b)
    except StructureError as error:
        where = show_path(paths_of(treedef)[position])
        raise StructureError(f"{problem}, in the {type(a).__name__} at {where}. {error}") from None
