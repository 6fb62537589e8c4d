"""The levels of torch.func's transforms, and the tensors that they wrap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import predispatch, vmap
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from treetensor._torch.compiler import TORCH_2_11, in_export, run_while_tracing

in_transform = torch._C._are_functorch_transforms_active
without_transforms = torch._C._DisableFuncTorch
is_batched = _functorch.is_batchedtensor
is_wrapped = _functorch.is_functorch_wrapped_tensor
_VMAP, _GRAD = _functorch.TransformType.Vmap, _functorch.TransformType.Grad

# A tensor with a label for each axis: the name of a level, or None.
Labelled = tuple[Tensor, list[Any]]


def is_eager() -> bool:
    """Whether plain tensors are in play: no torch.func transform and no compiler."""
    return not (is_compiling() or in_transform())


def outside_inference(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For a call that differentiates: in inference mode, torch 2.11 would give zeros."""
    if not TORCH_2_11 or is_compiling() or not torch.is_inference_mode_enabled():
        return fn
    return torch.inference_mode(False)(torch.no_grad()(fn))


def differentiating(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For a gradient or a Jacobian, of which an exported program would return fake tensors."""
    if in_export():
        raise RuntimeError(
            "torch.export cannot record a gradient or a Jacobian, and tt.marginals takes one too. "
            "Export the forward pass alone, or use torch.compile."
        )
    return outside_inference(fn)


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def physical(tensor: Tensor) -> Tensor:
    """The plain tensor beneath all torch.func wrappers, mapped axes included."""
    while is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative, forward or reverse, is being taken through `tensor`."""
    if is_compiling():
        return tensor.requires_grad
    while not tensor.requires_grad:
        if not is_batched(tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            return True
        if not is_wrapped(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return True


def beneath_constant(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Unwrap as far as no transform tracks a derivative. Also gives each vmap's level and axis."""
    axes: tuple[int, ...] = ()
    while is_wrapped(tensor):
        if is_batched(tensor):
            axes += (_functorch.maybe_get_level(tensor), _functorch.maybe_get_bdim(tensor))
        elif _functorch.is_functionaltensor(tensor) or tensor.requires_grad or has_tangent(tensor):
            break
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, axes


def has_tangent(tensor: Tensor) -> bool:
    """Whether this very layer of an unmapped tensor is a dual. Higher levels would hide that."""
    if not in_dual_level():
        return False
    level, layers = _functorch.maybe_get_level(tensor), []
    try:
        while (top := _functorch.peek_interpreter_stack()) is not None and top.level() > level:
            layers.append(_functorch.pop_dynamic_layer_stack())
        return forward_ad.unpack_dual(tensor).tangent is not None
    finally:
        for layer in reversed(layers):
            _functorch.push_dynamic_layer_stack(layer)


def is_at_top_level(tensor: Tensor) -> bool:
    return _functorch.maybe_get_level(tensor) == _functorch.maybe_current_level()


def beneath_grad(tensor: Tensor) -> Tensor:
    """torch.func.grad flattens inside its own level, and fails on a leaf that was made there."""
    top = _functorch.peek_interpreter_stack()
    return _functorch._unwrap_for_grad(tensor, top.level()) if top.key() == _GRAD else tensor


def _running_vmaps() -> list[tuple[int, int, Any]]:
    """The level, size and randomness of each, outermost first."""
    stack = _functorch.get_interpreter_stack() or ()  # it must outlive the pointers into it
    vmaps = [_functorch.CVmapInterpreterPtr(entry) for entry in stack if entry.key() == _VMAP]
    return [(vmap.level(), vmap.batchSize(), vmap.randomness()) for vmap in vmaps]


@run_while_tracing
def draws_differ() -> bool:
    """Whether some vmap draws anew for each element, and none forbids drawing."""
    kinds, kind = [randomness for _, _, randomness in _running_vmaps()], _functorch.RandomnessType
    return kind.Different in kinds and kind.Error not in kinds


def mapped_zero(like: Tensor) -> Tensor:
    """A zero that has the axis of every vmap that is running."""
    levels = _running_vmaps()
    with without_transforms():
        zero = torch.zeros((), dtype=like.dtype, device=like.device)
        zero = zero.expand([size for _, size, _ in levels])
    for level, _, _ in levels:
        zero = _functorch._add_batch_dim(zero, 0, level)
    return zero


def beneath_vmaps(fn: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Call an elementwise `fn` with the innermost mapped axes as ordinary ones."""
    top = _functorch.peek_interpreter_stack()
    if top is None or top.key() != _VMAP:
        return fn(*torch.broadcast_tensors(*tensors))
    pairs = [_functorch._unwrap_batched(tensor, top.level()) for tensor in tensors]
    mapped = any([dim is not None for _, dim in pairs])
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        if mapped:
            tensors = tuple([_mapped_axis_first(tensor, dim) for tensor, dim in pairs])
        result = beneath_vmaps(fn, *tensors)
    finally:
        _functorch.push_dynamic_layer_stack(layer)
    return _functorch._add_batch_dim(result, 0, top.level()) if mapped else result


def _mapped_axis_first(tensor: Tensor, dim: int | None) -> Tensor:
    return tensor[None] if dim is None else tensor.movedim(dim, 0) if dim else tensor


def vmap_levels(
    fn: Callable[[list[Tensor]], list[Labelled]],
    inputs: Sequence[Labelled],
    levels: Sequence[tuple[str, int]],
    randomness: str,
) -> list[Labelled]:
    """Nested vmaps, one for each (name, size). A result has the axes along which it varies.

    torch.func.vmap costs about 30 µs a level in tree handling and checks that our callers
    have done already, so the levels are opened directly.
    """
    if is_compiling():
        return _traced_levels(fn, inputs, levels, randomness)
    if not predispatch.DECOMPOSITIONS_LOADED:
        predispatch.lazy_load_decompositions()
    opened: list[tuple[str, int]] = []
    try:
        for name, size in levels:
            opened.append((name, _functorch._vmap_increment_nesting(size, randomness)))
        tensors = []
        for tensor, labels in inputs:
            for name, level in opened:
                if name in labels:
                    tensor = _functorch._add_batch_dim(tensor, labels.index(name), level)
                    labels.remove(name)
            tensors.append(tensor)
        results = []
        for tensor, labels in fn(tensors):
            for name, level in reversed(opened):
                tensor, dim = _functorch._unwrap_batched(tensor, level)
                if dim is not None:
                    labels.insert(dim, name)
            results.append((tensor, labels))
        return results
    finally:
        for _ in opened:
            _functorch._vmap_decrement_nesting()


def _traced_levels(
    fn: Callable[[list[Tensor]], list[Labelled]],
    inputs: Sequence[Labelled],
    levels: Sequence[tuple[str, int]],
    randomness: str,
) -> list[Labelled]:
    if not levels:
        return fn([tensor for tensor, _ in inputs])
    name, size = levels[0]
    predispatch.lazy_load_decompositions()
    with vmap.vmap_increment_nesting(size, randomness) as level:
        inner = [
            (
                predispatch._add_batch_dim(x, labels.index(name), level) if name in labels else x,
                [label for label in labels if label != name],
            )
            for x, labels in inputs
        ]
        return [
            (predispatch._remove_batch_dim(x, level, size, 0), [name, *labels])
            for x, labels in _traced_levels(fn, inner, levels[1:], randomness)
        ]
