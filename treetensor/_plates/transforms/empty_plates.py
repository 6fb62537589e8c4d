"""Map a function over an empty plate, where torch's batching rules raise or give wrong shapes.

Running the whole function on a made-up element could trip its checks, or send NaN into the
gradients of what it closes over. So each torch call runs on detached stand-ins, only to learn its
shapes, and its results are empty tensors that are tied to its operands with a gradient of zero.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treetensor import _compat
from treetensor._compat import is_write
from treetensor._plates.core.plated import Plated
from treetensor._tree.walk import tree_flatten

# These are about the tensor itself, or about all elements at once.
_AS_THEY_ARE = (
    "__get__",
    "__set__",
    _compat.all_true.__name__,
    "backward",
    "detach",
    "grad",
    "register_hook",
)


class StandIns(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Plated in types:
            return NotImplemented  # Plated goes first, and its calls come back here
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in _AS_THEY_ARE and not is_write(name) and kwargs.get("out") is None:
            result = _by_stand_ins(func, args, kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)


def _by_stand_ins(func: Any, args: Any, kwargs: Any) -> Any:
    """None leaves the call to torch: it has no empty operand, gives no tensor, or fails."""
    leaves, treedef = tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    empty = next((tensor for tensor in tensors if _has_no_element(tensor)), None)
    if empty is None:
        return None
    args, kwargs = treedef.unflatten([_stand_in(x) if isinstance(x, Tensor) else x for x in leaves])
    try:
        outputs, treedef = tree_flatten(func(*args, **kwargs))
    except (RuntimeError, IndexError, ValueError):
        return None
    if not any([isinstance(output, Tensor) for output in outputs]):
        return None
    zero = functools.reduce(torch.add, [_zero_of(x).to(empty.device) for x in tensors])
    return treedef.unflatten([_like(x, zero) if isinstance(x, Tensor) else x for x in outputs])


def _like(output: Tensor, zero: Tensor) -> Tensor:
    return zero.to(output.device, output.dtype)[0].expand(output.shape).clone()


def _has_no_element(tensor: Tensor) -> bool:
    return _compat.physical(tensor).shape.count(0) > tensor.shape.count(0)


def _stand_in(tensor: Tensor) -> Tensor:
    """Zero is a valid index, and the identity a valid matrix. A copy keeps statistics unchanged."""
    if not _has_no_element(tensor):
        return tensor.detach().clone()
    inexact = tensor.is_floating_point() or tensor.is_complex()
    value = torch.eye(*tensor.shape[-2:]) if inexact and tensor.ndim > 1 else torch.tensor(inexact)
    return value.to(tensor.device, tensor.dtype).expand(tensor.shape).clone()


def _zero_of(tensor: Tensor) -> Tensor:
    """A zero of shape (1,) that has the mapped axes of `tensor`, and is part of its graph."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    nothing = (tensor.real if tensor.is_complex() else tensor)[None][:0]
    return nothing.sum()[None].float()
