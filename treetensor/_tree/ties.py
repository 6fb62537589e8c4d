"""Find tied tensors: those that are one object, or identical views of one storage.

Inside torch.func, tensors are compared by the plain tensor beneath the transform's wrapper. A
wrapper that carries a derivative is not opened, because two separate variables may share a value.
Compiled code cannot see storage, so there tensors are tied only if they are one object.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor import _compat
from treetensor._tree.split import Merged, keep_apart, merge_by_key


def tie_key(tensor: Tensor) -> Hashable:
    """A key that is equal for tied tensors, for as long as they are alive.

    The key is one flat tuple, because nested ones would make more work for the garbage collector.
    """
    if is_compiling():
        return tensor  # with id(), each new tensor would cause a recompilation
    if tensor.requires_grad and type(tensor) is Tensor and _compat.in_plain_gradient():
        return (id(tensor),)  # a variable of func.grad, which may share its value with another
    base, axes = _compat.beneath_constant(tensor)
    plain = type(base) in (Tensor, torch.nn.Parameter) and base.layout is torch.strided
    if not plain or _compat.is_wrapped(base) or _compat.has_tangent(base):
        return id(base), *axes
    address = base.data_ptr()
    if not address or not base.numel():  # meta and empty tensors have no storage to share
        return id(base), *axes
    kind = base.dtype, base.device, base.is_conj(), base.is_neg(), base.ndim
    return address, *kind, *base.shape, *base.stride(), *axes


def _start_apart(tensors: Sequence[Tensor]) -> bool:
    """A quick proof that no two of these are tied, as is usual: each has an address of its own."""
    if not _compat.is_eager() or set(map(type, tensors)) != {Tensor}:
        return False
    try:
        return len(set(map(Tensor.data_ptr, tensors))) == len(tensors)
    except RuntimeError:  # a sparse tensor has no address
        return False


def find_ties(tensors: Sequence[Tensor]) -> Merged:
    """The distinct tensors, and for each given one its number among them."""
    if _start_apart(tensors):
        return keep_apart(tensors)
    return merge_by_key(tensors, [tie_key(x) for x in tensors], [0] * len(tensors))


def map_tied(fn: Callable[[Tensor], Any], leaves: Sequence[Any]) -> list[Any]:
    """Apply `fn` to the tensors among `leaves`, once for each set of tied ones.

    A tensor and its detached copy share storage, but only the first passes gradients on. So tensors
    that autograd tracks never share a result with those that it does not.
    """
    results_by_key: tuple[dict[Hashable, Any], ...] = ({}, {})
    results, eager = [], _compat.is_eager()
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            tracked = leaf.requires_grad if eager else _compat.is_differentiated(leaf)
            key, seen = tie_key(leaf), results_by_key[1 if tracked else 0]
            if key not in seen:
                seen[key] = fn(leaf)
            leaf = seen[key]
        results.append(leaf)
    return results


def untie(derivatives: Sequence[Tensor], owners: Sequence[Tensor] | None = None) -> list[Tensor]:
    """Copy the derivatives that share memory, except where their `owners` are tied.

    Autograd gives both terms of a sum one gradient tensor, which would count as a tie.
    """
    if is_compiling():  # the compiler hides what is shared, and removes needless copies
        if owners is None:
            return [x.clone() if i else x for i, x in enumerate(derivatives)]
        copies: dict[Tensor, Tensor] = {}
        for owner, x in zip(owners, derivatives):
            if owner not in copies:
                copies[owner] = x.clone() if copies else x
        return [copies[owner] for owner in owners]
    results = list(derivatives)
    if _start_apart(results):
        return results
    addresses = [memory_key(x) for x in results]
    if len(set(addresses)) == len(addresses):
        return results
    made: dict[Hashable, Tensor] = {}
    used: set[Hashable] = set()
    for i, (x, address) in enumerate(zip(derivatives, addresses)):
        key = i if owners is None else (_stored_key(owners[i]), _stored_key(x))
        if key not in made:
            made[key] = x.clone() if address in used else x
        used.add(address)
        results[i] = made[key]
    return results


def _stored_key(tensor: Tensor) -> Hashable:
    return tie_key(_compat.physical(tensor))


def memory_key(tensor: Tensor) -> Hashable:
    """A key that is equal for tensors that are tied, or will be once all transforms have ended."""
    base = _compat.physical(tensor)
    plain = type(base) is Tensor and base.layout is torch.strided
    return (plain and base.data_ptr()) or id(base)


def same_values(a: Any, b: Any) -> bool:
    """Whether two leaves are equal. NaN counts as equal to NaN.

    Where values are hidden, as in compiled code, the answer for tensors of one shape is True, and
    the program raises an error if they turn out to differ. On the meta device it is True as well.
    """
    if a is b:
        return True
    if not (hasattr(a, "shape") or hasattr(b, "shape")):
        return bool(a == b or (a != a and b != b))
    if getattr(a, "shape", None) != getattr(b, "shape", None):
        return False
    equal = (a == b) | ((a != a) & (b != b))
    if not hasattr(equal, "__torch_function__"):
        return bool(equal.all())
    if equal.device.type == "meta":
        return True
    if _compat.values_hidden():
        _compat.assert_async(equal.all(), "treetensor: tensors that must be equal differ")
        return True
    return bool(_compat.all_true(equal))
