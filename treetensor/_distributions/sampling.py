"""Run torch's distribution code under vmap, by rewriting the few calls that cannot be batched.

torch's samplers fill an unmapped buffer in place, its densities write through boolean masks, and
its checks branch on values. A TorchFunctionMode sees those calls without replacing anything in
torch, and lasts only as long as the transform that opened it. A rewrite that would change what
other code means applies only where the caller is torch.distributions. The mode also applies
`rules`, as nothing else sees the calls inside a mapped function.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from treetensor import _torch
from treetensor._distributions import detours
from treetensor._distributions.rules import RULES, mend

_NOTHING = contextlib.nullcontext()
_TORCH = "torch.distributions."
_UNFLATTEN = Tensor.unflatten
_DISPATCHERS = ("__torch_function__", "handle_torch_function")


def batchable() -> contextlib.AbstractContextManager[Any]:
    """A context in which the code of torch.distributions can be mapped by vmap."""
    if not is_compiling() and type(_torch.current_function_mode()) is _Batchable:
        return _NOTHING
    return _Batchable()


class _Batchable(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _REWRITES:
            result = _REWRITES[func](func, args, kwargs or {})
            if result is not NotImplemented:
                return result
        elif func is _UNFLATTEN:  # under a mode, the compiler cannot trace its call to super()
            func = torch.unflatten
        return func(*args, **kwargs) if kwargs else func(*args)


def _caller() -> FrameType:
    """The frame that made the call which the calling rewrite has been handed."""
    frame = sys._getframe(2)
    while frame.f_code.co_name in _DISPATCHERS and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_mapped(value: Any) -> bool:
    """Whether `value` is a tensor with a mapped axis, under however many derivatives."""
    if not isinstance(value, Tensor):
        return False
    return is_compiling() or _torch.physical(value).ndim > value.ndim


def _buffer(func: Any, args: Any, kwargs: Any) -> Any:
    """Give an empty tensor the mapped axes, so that a random fill can differ along them."""
    if not is_compiling():  # compiled code has no frames, but any values may fill an empty tensor
        frame = _caller()
        name = frame.f_code.co_varnames[:1]
        method = name == ("self",) and isinstance(frame.f_locals.get("self"), Distribution)
        if not (method or _module(frame).startswith(_TORCH)):
            return NotImplemented
    if func is Tensor.new:
        if len(args) != 2 or not isinstance(args[1], torch.Size):
            return NotImplemented
        func = Tensor.new_empty  # Tensor.new itself has no batching rule
    empty = func(*args, **kwargs)
    if not _torch.draws_differ():
        return empty
    # A draw of no numbers has just the axes along which draws differ, and uses no randomness.
    return torch.rand(0, device=empty.device).new_empty(empty.shape, dtype=empty.dtype)


def _clone(func: Any, args: Any, kwargs: Any) -> Any:
    """Give a copy every mapped axis, as it is about to be written through a mapped mask."""
    if is_compiling() or not _module(_caller()).startswith(_TORCH):
        return NotImplemented
    return args[0] + _torch.mapped_zero(args[0])


def _is_mapped_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and _is_mapped(index)


def _read_masked(func: Any, args: Any, kwargs: Any) -> Any:
    """Keep all entries: torch reads through a mask only to write back, or to report an error."""
    if is_compiling() or not _is_mapped_mask(args[1]):
        return NotImplemented
    return args[0] if _module(_caller()) in _READ_MASKED else NotImplemented


def _write_masked(func: Any, args: Any, kwargs: Any) -> Any:
    target, mask, value = args
    if not _is_mapped_mask(mask) or mask.shape != target.shape[: mask.ndim]:
        return NotImplemented
    mask = mask.reshape(mask.shape + (1,) * (target.ndim - mask.ndim))
    if isinstance(value, (int, float)):
        target.masked_fill_(mask, value)
    elif not is_compiling() and _module(_caller()) in _READ_MASKED:
        target.copy_(torch.where(mask, value, target))
    else:
        return NotImplemented
    return None


def _reduce(func: Any, args: Any, kwargs: Any) -> Any:
    """Reduce over the mapped axes too, as torch goes on to branch on the result."""
    if len(args) > 1 or kwargs:
        return mend(func, args, kwargs) if func in RULES else NotImplemented
    if is_compiling():
        return NotImplemented
    frame = _caller()
    if not _module(frame).startswith(_TORCH):
        return NotImplemented
    if frame.f_code.co_qualname == "Wishart.rsample":
        return False  # drawing again for just the singular samples would take dynamic shapes
    return func(_torch.physical(args[0])) if _is_mapped(args[0]) else NotImplemented


def _clamp(func: Any, args: Any, kwargs: Any) -> Any:
    """clamp_ would fall back to a loop, with a warning."""
    if len(args) > 1 or list(kwargs) != ["min"]:
        return NotImplemented
    return args[0].clamp_min_(kwargs["min"])


def _isclose(func: Any, args: Any, kwargs: Any) -> Any:
    """So would isclose."""
    if is_compiling() or not _module(_caller()).startswith(_TORCH) or set(kwargs) - {"atol"}:
        return NotImplemented
    a, b = args
    return (a == b) | ((a - b).abs() - 1e-5 * b.abs() <= kwargs.get("atol", 1e-8))


def _one_hot(func: Any, args: Any, kwargs: Any) -> Any:
    """Under vmap of grad, one_hot reads its indices to check their range."""
    if is_compiling() or not _module(_caller()).startswith(_TORCH):
        return NotImplemented
    indices, count = args[0], kwargs["num_classes"] if kwargs else args[1]
    return (indices[..., None] == torch.arange(count, device=indices.device)).long()


def _binomial(func: Any, args: Any, kwargs: Any) -> Any:
    """Its batching rule sizes the result by the count alone."""
    if len(args) != 2 or kwargs:
        return NotImplemented
    return func(args[0] + torch.zeros_like(args[1]), args[1])


def _gamma(func: Any, args: Any, kwargs: Any) -> Any:
    """Its derivative has no batching rule, and would loop."""
    if is_compiling() or len(args) != 1 or not args[0].requires_grad:
        return NotImplemented
    return detours.gamma(args[0], **kwargs)


def _cross_entropy(func: Any, args: Any, kwargs: Any) -> Any:
    """vmap would spell this kernel of Bernoulli.log_prob out as a dozen, at four times the cost."""
    others = [value for key, value in kwargs.items() if key != "reduction"]
    if kwargs.get("reduction") != "none" or any([x is not None for x in others]):
        return NotImplemented
    if [type(arg) for arg in args] != [Tensor, Tensor] or args[0].shape != args[1].shape:
        return NotImplemented
    if is_compiling():
        return (1 - args[1]) * args[0] + F.softplus(-args[0], threshold=40)
    return _torch.beneath_vmaps(functools.partial(func, reduction="none"), *args)


def _data(func: Any, args: Any, kwargs: Any) -> Any:
    if is_compiling() or not _module(_caller()).startswith(_TORCH):
        return NotImplemented
    return args[0].detach()


def _format(func: Any, args: Any, kwargs: Any) -> Any:
    """Show the values of all elements, so that a failed validation can finish its message."""
    if is_compiling() or args[1] or not _is_mapped(args[0]):
        return NotImplemented
    with _torch.without_transforms():
        return str(_torch.physical(args[0]).detach())


_READ_MASKED = [_TORCH + name for name in ("dirichlet", "geometric", "kl", "studentT")]
_REWRITES: dict[Any, Callable[[Any, Any, Any], Any]] = {
    **dict.fromkeys(RULES, mend),
    torch.empty: _buffer,
    Tensor.new: _buffer,
    Tensor.new_empty: _buffer,
    Tensor.clone: _clone,
    Tensor.__getitem__: _read_masked,
    Tensor.__setitem__: _write_masked,
    Tensor.all: _reduce,
    Tensor.any: _reduce,
    Tensor.max: _reduce,
    Tensor.min: _reduce,
    Tensor.clamp_: _clamp,
    F.one_hot: _one_hot,
    torch.binomial: _binomial,
    _torch.standard_gamma: _gamma,
    torch.isclose: _isclose,
    F.binary_cross_entropy_with_logits: _cross_entropy,
    Tensor.data.__get__: _data,  # type: ignore[attr-defined]
    Tensor.__format__: _format,
}
