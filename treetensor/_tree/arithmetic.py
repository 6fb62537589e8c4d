"""Casts, updates and reductions over all the tensors of a tree."""

import numbers
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor._compat.pytree import match_exactly
from treetensor._errors import StructureError
from treetensor._tree.leaves import (
    NUMBERS,
    hides_tensors,
    is_inexact,
    is_lifted,
    show_path,
    unregistered_error,
)
from treetensor._tree.pairing import (
    children_by_key,
    flatten_like,
    matching_children,
    pair_subtrees,
    tree_map,
)
from treetensor._tree.registry import NODES
from treetensor._tree.ties import map_tied, same_values, tie_key
from treetensor._tree.walk import (
    Path,
    flatten_checked,
    is_node,
    paths_of,
    tree_flatten,
    tree_leaves,
)


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    """`flatten_checked` for work on values, which must not pass a module's tensors by."""
    leaves, treedef = flatten_checked(tree)
    for i, leaf in enumerate(leaves):
        if _has_state(leaf):
            raise _module_error(leaf, paths_of(treedef)[i])
    return leaves, treedef


def _has_state(leaf: Any) -> bool:
    return isinstance(leaf, torch.nn.Module) and len([*leaf.parameters(), *leaf.buffers()]) > 0


def _module_error(module: Any, path: Path) -> StructureError:
    return StructureError(
        f"The {type(module).__name__} at {show_path(path)} is a module, which is no node, so its "
        "tensors would be left out. Pass tt.TensorStruct.from_module(module) or "
        "list(module.parameters()). To move or cast it, call module.to(...)."
    )


def map_tensors(fn: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `fn` to each tensor, keep ties, and pass the other leaves through."""
    leaves, treedef = _flatten(tree)
    return treedef.unflatten(map_tied(fn, leaves))


def tree_to(tree: Any, *args: Any, **kwargs: Any) -> Any:
    """Move or cast each tensor, with the arguments of `Tensor.to`. Ties are kept.

    A floating or complex dtype leaves integer and bool tensors as they are, and a floating one
    gives complex tensors the matching precision.

    >>> tt.tree_to({"ids": torch.tensor([1001]), "x": torch.ones(1)}, torch.bfloat16)
    {'ids': tensor([1001]), 'x': tensor([1.], dtype=torch.bfloat16)}
    """
    dtype = kwargs.pop("dtype", None)
    flags = iter(("non_blocking", "copy"))
    for arg in args:
        if isinstance(arg, Tensor):
            dtype, kwargs["device"] = arg.dtype, arg.device
        elif isinstance(arg, torch.dtype):
            dtype = arg
        else:
            kwargs[next(flags) if isinstance(arg, bool) else "device"] = arg
    return map_tensors(lambda x: x.to(dtype=_cast_to(x, dtype), **kwargs), tree)


def _cast_to(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is None:
        return tensor.dtype
    if tensor.is_complex() and dtype.is_floating_point:
        return torch.complex128 if dtype == torch.float64 else torch.complex64
    exact = not (tensor.is_floating_point() or tensor.is_complex())
    return tensor.dtype if exact and (dtype.is_floating_point or dtype.is_complex) else dtype


def to_torch(tree: Any) -> Any:
    """A copy of `tree` with tensors in place of its numeric NumPy arrays."""
    done: dict[int, Tensor] = {}

    def tensor(leaf: Any) -> Any:
        if not (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"):
            return leaf
        if id(leaf) not in done:
            # torch cannot share memory that is read-only or runs backwards.
            shared = leaf.flags.writeable and min(leaf.strides, default=0) >= 0
            done[id(leaf)] = torch.from_numpy(leaf if shared else leaf.copy())
        return done[id(leaf)]

    return tree_map(tensor, tree)


def tree_detach(tree: Any) -> Any:
    """Detach each tensor from the autograd graph. Ties are kept.

    >>> tt.tree_detach([torch.ones(1, requires_grad=True), "text"])
    [tensor([1.]), 'text']
    """
    return map_tensors(lambda x: x.detach(), tree)


def tree_zeros_like(tree: Any) -> Any:
    """Zeros in place of each tensor and numeric NumPy array. Ties are kept.

    >>> tt.tree_zeros_like({"w": torch.ones(2), "name": "w"})
    {'w': tensor([0., 0.]), 'name': 'w'}
    """
    leaves, treedef = _flatten(tree)
    arrays = {
        id(x): np.zeros_like(x) if isinstance(x, np.ndarray) else x.dtype.type()
        for x in leaves
        if _is_numeric(x)
    }
    leaves = [arrays[id(x)] if _is_numeric(x) else x for x in leaves]
    return treedef.unflatten(map_tied(lambda x: torch.zeros_like(x), leaves))


def apply_updates(tree: Any, updates: Any, scale: float | Tensor = 1.0) -> Any:
    """`tree + scale * updates`, in the dtypes of `tree`. A `None` update changes nothing.

    Tied tensors stay tied, so their updates must be equal, as `treetensor.func.grad` gives them.
    A dict may stand for a struct, and a struct for a dict.

    >>> tt.apply_updates({"w": torch.ones(1), "n": 3}, {"w": torch.ones(1), "n": None}, -0.5)
    {'w': tensor([0.5000]), 'n': 3}
    """
    leaves, treedef = _flatten(tree)
    steps = match_exactly(treedef, updates)
    if steps is None:
        pairs = pair_subtrees(tree, updates, _is_single_update, _update_children)[0]
        steps = [step for _, part, step in pairs for _ in tree_leaves(part)]
    done: dict[Hashable, tuple[int, Any, Any]] = {}
    results = []
    for i, (leaf, step) in enumerate(zip(leaves, steps)):
        if not isinstance(leaf, Tensor):
            results.append(leaf if step is None or isinstance(leaf, str) else leaf + scale * step)
            continue
        key = tie_key(leaf)
        if key not in done:
            problem = None if step is None else _misfit(leaf, step)
            if problem:
                raise StructureError(f"The update at {show_path(paths_of(treedef)[i])} {problem}.")
            new = leaf if step is None else leaf + (step if _is_one(scale) else scale * step)
            if new.dtype != leaf.dtype and not (leaf.is_floating_point() or leaf.is_complex()):
                raise StructureError(
                    f"The update at {show_path(paths_of(treedef)[i])} would turn {leaf.dtype} into "
                    f"{new.dtype}. Give None as the update of an integer or bool tensor."
                )
            done[key] = i, step, new.to(leaf.dtype)
        first, first_step, new = done[key]
        if not same_values(first_step, step):
            paths = paths_of(treedef)
            raise StructureError(
                f"The tensors at {show_path(paths[first])} and {show_path(paths[i])} are tied, but their "
                "updates differ. Use treetensor.func.grad, which gives both the total derivative."
            )
        results.append(new)
    return treedef.unflatten(results)


def _is_single_update(part: Any, update: Any) -> bool:
    return update is None or not is_node(part)  # one None may stand for a whole subtree


def _update_children(part: Any, update: Any, path: Path) -> Any:
    loose = _has_keys(part) and _has_keys(update)
    return (children_by_key if loose else matching_children)(part, update, path)


def _has_keys(value: Any) -> bool:
    """Whether `value` is a dict or a struct."""
    node = NODES.get(type(value))
    return isinstance(value, dict) and is_node(value) if node is None else node.level is not None


def _is_one(scale: float | Tensor) -> bool:
    return not isinstance(scale, Tensor) and scale == 1


def _misfit(leaf: Tensor, other: Any) -> str | None:
    if not isinstance(other, (Tensor, numbers.Number)):
        return f"is a {type(other).__name__}, where a tensor was expected"
    if isinstance(other, Tensor) and other.shape != leaf.shape:
        return f"has shape {tuple(other.shape)}, where {tuple(leaf.shape)} was expected"
    return None


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return False
    return isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc"


def _tensor(leaf: Any) -> Any:
    return torch.from_numpy(np.array(leaf)) if _is_numeric(leaf) else leaf


def _terms(tree: Any) -> list[Any]:
    """The tensors and numbers of a tree."""
    leaves = [_tensor(leaf) for leaf in _flatten(tree)[0]]
    return [x for x in leaves if isinstance(x, (Tensor, *NUMBERS))]


def _widened(x: Any, integers: torch.dtype) -> Any:
    """Products overflow narrow dtypes at modest sizes."""
    if not isinstance(x, Tensor) or x.dtype in (torch.float32, torch.float64):
        return x
    return x.to(torch.promote_types(x.dtype, torch.float32) if is_inexact(x) else integers)


def _total(terms: list[Any]) -> Tensor:
    total = sum(terms[1:], terms[0]) if terms else 0.0
    return total if isinstance(total, Tensor) else torch.tensor(total)


def tree_sum(tree: Any) -> Tensor:
    """The sum of all entries of all tensors, and of the Python numbers.

    >>> tt.tree_sum({"a": torch.ones(3), "b": 2})
    tensor(5.)
    """
    return _total([x.sum() if isinstance(x, Tensor) else x for x in _terms(tree)])


def tree_dot(a: Any, b: Any) -> Tensor:
    """The inner product of two trees, over all tensors and Python numbers.

    `a` is conjugated, and `None` counts as 0. Narrow dtypes are widened to float32 or int64.

    >>> tt.tree_dot([torch.tensor([1.0, 2.0])], [torch.tensor([3.0, 4.0])])
    tensor(11.)
    """
    tree_flatten(a)  # refuses a cycle
    terms = []
    for path, x, y in pair_subtrees(a, b, lambda x, y: x is None or y is None or not is_node(x))[0]:
        if x is None or y is None:
            continue
        if hides_tensors(x) or _has_state(x):
            raise (_module_error if _has_state(x) else unregistered_error)(x, path)
        x, y = _widened(_tensor(x), torch.int64), _widened(_tensor(y), torch.int64)
        if isinstance(x, NUMBERS) and isinstance(y, NUMBERS):
            terms.append((x.conjugate() if isinstance(x, complex) else x) * y)
        elif isinstance(x, (Tensor, *NUMBERS)):
            if not isinstance(x, Tensor):
                x = x + torch.zeros((), dtype=getattr(y, "dtype", None))
            problem = _misfit(x, y)
            if problem:
                raise StructureError(f"The second tree at {show_path(path)} {problem}.")
            terms.append((x.conj() * y).sum())
    return _total(terms)


def tree_norm(tree: Any) -> Tensor:
    """The Euclidean norm of all tensors and Python numbers. A tied tensor counts at each place.

    >>> tt.tree_norm([torch.tensor([3.0]), torch.tensor([4.0])])
    tensor(5.)
    """
    # A norm of the leaves' norms would lose the second derivative of a leaf that is all zero.
    total = _total([_square(_widened(x, torch.float32)) for x in _terms(tree)])
    zero = total == 0  # where the root has no slope, the gradient is 0
    return torch.where(zero, 1.0, total).sqrt().masked_fill(zero, 0.0)


def _square(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return float(abs(x)) ** 2
    return (x.conj() * x).real.sum() if x.is_complex() else (x * x).sum()


def tree_allclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether all leaves are close. Integers must be equal, and shapes are never broadcast.

    Trees of different structure raise `StructureError`.

    >>> tt.tree_allclose({"a": torch.ones(2)}, {"a": torch.ones(2) + 1e-7})
    True
    """
    leaves, treedef = _flatten(a)
    others = flatten_like(a, treedef, b)
    return all(is_close(x, y, rtol, atol, equal_nan) for x, y in zip(leaves, others))


def is_close(a: Any, b: Any, rtol: float, atol: float, equal_nan: bool) -> bool:
    a, b = _tensor(a), _tensor(b)
    if all(isinstance(x, (int, float, complex)) for x in (a, b)) and not (
        isinstance(a, int) and isinstance(b, int)
    ):
        return bool(np.isclose(a, b, rtol, atol, equal_nan))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return not any(isinstance(x, Tensor) or is_lifted(x) for x in (a, b)) and bool(a == b)
    if a.shape != b.shape:
        return False
    dtype = torch.promote_types(a.dtype, b.dtype)
    a, b = a.to(dtype), b.to(a.device, dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.allclose(a, b, rtol, atol, equal_nan)
    return torch.equal(a, b)
