"""Map a function over an empty plate, where torch's batching rules raise or give wrong shapes.

Running the whole function on a made-up element could trip its checks, or send NaN into the
gradients of what it closes over. So each single torch call runs on detached stand-ins, only to
learn the shapes of its results. The real results are empty tensors of those shapes, which stay
connected to the call's operands with a gradient of zero.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treetensor import _compat
from treetensor._compat import is_write
from treetensor._plates.core.plated import Plated
from treetensor._tree.split import split_tree

# These calls concern the tensor itself, or all elements at once, so they get the real operands.
_NO_STAND_INS = "__get__ __set__ backward detach grad register_hook".split()
_NO_STAND_INS.append(_compat.all_true.__name__)


class StandIns(TorchFunctionMode):
    """While this mode is active, a torch call with an operand of no elements runs on stand-ins."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Plated in types:
            return NotImplemented  # Plated unwraps itself first, and calls this mode again
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in _NO_STAND_INS and not is_write(name) and kwargs.get("out") is None:
            result = _call_on_stand_ins(func, args, kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)


def _call_on_stand_ins(func: Any, args: Any, kwargs: Any) -> Any:
    """Make the empty results of one torch call.

    The result is None if the call should run as usual: it has no empty operand, returns no tensor,
    or fails on the stand-ins.
    """
    operands = split_tree((args, kwargs))
    tensors = operands.tensors
    empty = next((tensor for tensor in tensors if _has_no_element(tensor)), None)
    if empty is None:
        return None
    args, kwargs = operands.fill([_stand_in(x) for x in tensors])
    try:
        outputs = split_tree(func(*args, **kwargs))
    except (RuntimeError, IndexError, ValueError):
        return None
    if not outputs.tensors:
        return None
    device = next((x.device for x in tensors if not x.is_cpu), empty.device)
    zero = functools.reduce(torch.add, [_connected_zero(x).to(device) for x in tensors])
    return outputs.fill([_empty_result(x, zero) for x in outputs.tensors])


def _empty_result(output: Tensor, zero: Tensor) -> Tensor:
    """A tensor with the shape, dtype and device of `output`, and the mapped axes of `zero`."""
    return zero.to(output.device, output.dtype)[0].expand(output.shape).clone()


def _has_no_element(tensor: Tensor) -> bool:
    """Whether `tensor` is mapped over an axis of size 0."""
    return _compat.physical(tensor).shape.count(0) > tensor.shape.count(0)


def _stand_in(tensor: Tensor) -> Tensor:
    """A detached tensor of the same shape, with values that most functions accept.

    An empty operand becomes zeros if it may be an index, identity matrices if it has two axes or
    more, and ones otherwise. Any other is copied, so that running statistics stay unchanged.
    """
    if not _has_no_element(tensor):
        return tensor.detach().clone()
    inexact = tensor.is_floating_point() or tensor.is_complex()
    value = torch.eye(*tensor.shape[-2:]) if inexact and tensor.ndim > 1 else torch.tensor(inexact)
    return value.to(tensor.device, tensor.dtype).expand(tensor.shape).clone()


def _connected_zero(tensor: Tensor) -> Tensor:
    """A zero of shape (1,) that has the mapped axes of `tensor`, and is part of its graph."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    nothing = (tensor.real if tensor.is_complex() else tensor)[None][:0]
    return nothing.sum()[None].float()
