"""Help the samplers that torch writes in Python to give each mapped key its own numbers.

Most of them fill a new buffer in place, which must then be mapped as the key is. Three draw again
until all entries are accepted, so that one element's numbers would depend on the others. Those get
a hook, which acts only inside a seeded function.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Wishart, von_mises
from torch.nn import functional as F

from treetensor._compat import levels
from treetensor._compat.keyed.stream import Stream, current_stream
from treetensor._compat.names import RANDOM_CALLS
from treetensor._compat.patches import wrap
from treetensor._compat.rules.widening import WideningMode, mapped_like
from treetensor._compat.widest_float import float64_device

_NOTHING = contextlib.nullcontext()
_ALLOCATORS = {torch.empty, torch.empty_like, Tensor.new_empty, Tensor.new}
_CONSTANTS = {torch.zeros, torch.ones, torch.full, torch.zeros_like, torch.ones_like}
_CONSTANTS |= {torch.full_like, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full}
_FILLS = {getattr(Tensor, name) for name in RANDOM_CALLS if name.endswith("_")}
_SPECIAL = {*_ALLOCATORS, *_CONSTANTS, *_FILLS, F.gumbel_softmax}


def mapped_buffers(stream: Stream) -> contextlib.AbstractContextManager[Any]:
    """A context in which new, unfilled tensors are mapped as the draws of `stream` are."""
    return _MappedBuffers() if stream.outer_levels else _NOTHING


class _MappedBuffers(WideningMode):
    """An empty tensor is mapped at once. A constant, such as zeros, only when noise fills it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stream = current_stream() if func in _SPECIAL else None
        if stream is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if func in _ALLOCATORS:
            return _allocate(stream, func, args, kwargs)
        if func is F.gumbel_softmax:  # no mode sees its buffer, which is mapped as the logits are
            return func(args[0] + stream.mapped_zero(args[0]), *args[1:], **kwargs)
        if func in _FILLS and type(args[0]) is Tensor and not args[0].requires_grad:
            self.widen(args[0], stream.mapped_zero(args[0]))
        result = func(*args, **kwargs)
        if func in _CONSTANTS and isinstance(result, Tensor) and kwargs.get("out") is None:
            self.note(result)
        return result


def _allocate(stream: Stream, func: Any, args: Any, kwargs: Any) -> Any:
    if func is Tensor.new:
        if len(args) < 2 or not all([isinstance(x, (int, torch.Size)) for x in args[1:]]):
            return func(*args, **kwargs)  # it was given values
        size = args[1] if isinstance(args[1], torch.Size) else args[1:]
        func, args = Tensor.new_empty, (args[0], size)
    buffer = func(*args, **kwargs)
    if type(buffer) is not Tensor or buffer.requires_grad or kwargs.get("out") is not None:
        return buffer
    zero = stream.mapped_zero(buffer)
    return mapped_like(zero, buffer).new_empty(buffer.shape) if levels.is_mapped(zero) else buffer


def _von_mises(stream: Stream, loc: Tensor, concentration: Tensor, _: Tensor, x: Tensor) -> Tensor:
    angle = stream.draw_given("vonmises", x.new_zeros(x.shape), concentration)
    return (angle + math.pi + loc) % (2 * math.pi) - math.pi


def _wishart(
    stream: Stream, self: Wishart, sample_shape: Any = (), max_try_correction: Any = None
) -> Tensor:
    """As under vmap, a sample that rounding has made singular is not drawn again."""
    return self._bartlett_sampling(torch.Size(sample_shape))


@torch.no_grad()
def _truncated_normal(
    stream: Stream,
    tensor: Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    generator: Any = None,
) -> Tensor:
    """Invert the CDF, on the side of the mean where it is small and so keeps its digits."""
    sign = -1 if a + b > 2 * mean else 1
    low, high = sorted([math.erfc(sign * (mean - x) / (std * math.sqrt(2))) / 2 for x in (a, b)])
    if a > b or high == 0:
        raise ValueError(
            f"trunc_normal_ finds no mass from {a} to {b}, for mean {mean} and std {std}. Give "
            "a <= b, within 37 standard deviations of the mean."
        )
    device = float64_device(tensor.device)
    noise = torch.rand(tensor.shape, dtype=torch.float64, device=device, generator=generator)
    values = torch.special.ndtri(high - noise * (high - low)) * (sign * std) + mean
    return tensor.copy_(values.clamp(a, b).to(tensor.dtype).to(tensor.device))


def _hook(owner: Any, name: str, keyed: Callable[..., Tensor]) -> None:
    def sample(original: Any, *args: Any, **kwargs: Any) -> Any:
        stream = current_stream()
        return original(*args, **kwargs) if stream is None else keyed(stream, *args, **kwargs)

    wrap(owner, name, sample)


def install_hooks() -> None:
    """Hook the samplers that loop. This runs once, at the first seeded call."""
    _hook(von_mises, "_rejection_sample", _von_mises)
    _hook(Wishart, "rsample", _wishart)
    _hook(torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal)
