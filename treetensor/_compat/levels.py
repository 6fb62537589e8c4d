"""What torch.func's transforms are doing to a tensor.

Each running transform is a level on a stack, and wraps the tensors that it acts on. So a tensor
inside `vmap(grad(f))` has up to two wrappers around its plain, or physical, tensor.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import eager_transforms
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from treetensor._compat.dynamo.compiler import TORCH_2_11, in_export, run_while_tracing
from treetensor._compat.patches.traced_dropout import allow_dynamic_dropout

in_transform = torch._C._are_functorch_transforms_active
without_transforms = torch._C._DisableFuncTorch
is_batched = _functorch.is_batchedtensor
is_wrapped = _functorch.is_functorch_wrapped_tensor
current_level = _functorch.maybe_current_level
VMAP, _GRAD = _functorch.TransformType.Vmap, _functorch.TransformType.Grad
_JVP = _functorch.TransformType.Jvp
_RANDOMNESS = {x: name.lower() for name, x in _functorch.RandomnessType.__members__.items()}
_PLAIN_GRADIENT = contextvars.ContextVar("plain_gradient", default=False)


def values_hidden() -> bool:
    """Whether this run stands for later ones, so Python must not read a tensor's values.

    Ask this before a check or a shortcut that depends on values. Ask torch's `is_compiling` only
    where the compiler cannot trace the Python that would run otherwise.
    """
    return is_compiling()


def is_eager() -> bool:
    """Whether plain tensors are in play: no torch.func transform, and values can be read."""
    return not (values_hidden() or in_transform())


@contextlib.contextmanager
def plain_gradient() -> Iterator[None]:
    """Mark the time in which `func.grad` runs by plain autograd, and so has no level."""
    token = _PLAIN_GRADIENT.set(True)
    try:
        yield
    finally:
        _PLAIN_GRADIENT.reset(token)


def in_plain_gradient() -> bool:
    return not is_compiling() and _PLAIN_GRADIENT.get()


def in_any_transform() -> bool:
    """`in_transform` for code whose result must not depend on how `func.grad` is carried out."""
    return in_transform() or in_plain_gradient()


def outside_inference(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with inference mode off, in which torch 2.11 gives zeros as derivatives."""
    if not TORCH_2_11 or is_compiling() or not torch.is_inference_mode_enabled():
        return fn
    return torch.inference_mode(False)(torch.no_grad()(fn))


def differentiating(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Guard a call that takes a gradient. An exported program would return fake tensors for it."""
    if in_export():
        raise RuntimeError(
            "torch.export cannot record a gradient or a Jacobian, and tt.marginals takes one too. "
            "Export the forward pass alone, or use torch.compile."
        )
    if is_compiling():
        allow_dynamic_dropout()
    return outside_inference(fn)


def in_dual_level() -> bool:
    """Whether forward-mode differentiation is running."""
    return forward_ad._current_level >= 0


def in_plain_dual_level() -> bool:
    """Whether `forward_ad` is in use by itself, and not for a transform in any thread."""
    return in_dual_level() and eager_transforms.JVP_NESTING == 0


class _SharedDualLevel:
    """Keeps forward mode's level open until the last thread has left it.

    A process has one such level. torch closes it when the `jvp` that opened it ends, which clears
    the tangents of all other threads.
    """

    def __init__(self) -> None:
        self.lock, self.users, self.is_open = threading.Lock(), set[object](), False

    def call(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        user = object()
        try:
            with self.lock:
                self.users.add(user)
                if not (self.is_open or in_dual_level()):
                    self.is_open = True
                    eager_transforms.JVP_NESTING += 1  # a nested `jvp` leaves the level alone
                    forward_ad.enter_dual_level()
            return fn(*args, **kwargs)
        finally:
            with self.lock:
                self.users.discard(user)
                if self.is_open and not self.users:
                    try:
                        if in_dual_level():  # Ctrl-C may have come before it was opened
                            forward_ad.exit_dual_level()
                    finally:
                        eager_transforms.JVP_NESTING -= 1
                        self.is_open = False


_DUAL_LEVEL = _SharedDualLevel()


def forward_mode(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make a call of `torch.func.jvp` or `jacfwd` safe beside those of other threads."""
    return fn if is_compiling() else functools.partial(_DUAL_LEVEL.call, fn)


def physical(tensor: Tensor) -> Tensor:
    """The plain tensor beneath all torch.func wrappers, mapped axes included."""
    while is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def unwrapping(tensor: Tensor) -> Iterator[Tensor]:
    """`tensor`, and what lies beneath each of its wrappers, down to the plain tensor."""
    yield tensor
    while is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


def write_count(tensor: Tensor) -> int:
    """How often `tensor` or a view of it was written to. Inference tensors do not count."""
    plain = physical(tensor) if is_wrapped(tensor) else tensor
    return 0 if plain.is_inference() else plain._version


def is_mapped(tensor: Tensor) -> bool:
    """Whether some vmap hides an axis of `tensor`. The compiler cannot tell, and assumes so."""
    return is_compiling() or physical(tensor).ndim > tensor.ndim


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
    """Whether an unmapped tensor has a tangent at its own level, which higher ones would hide."""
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


def has_any_tangent(tensor: Tensor) -> bool:
    """Whether `tensor` has a tangent at any level. The compiler assumes so in forward mode."""
    if is_compiling():
        return in_dual_level()
    return any(not is_batched(x) and has_tangent(x) for x in unwrapping(tensor))


def is_tracked(tensor: Tensor) -> bool:
    """Whether plain autograd, beneath all transforms, records what is done with `tensor`."""
    plain = tensor if is_compiling() else physical(tensor)
    return plain.requires_grad and torch.is_grad_enabled()


@run_while_tracing
def derivative_depth() -> int:
    """How many of the running transforms take a derivative."""
    stack = _functorch.get_interpreter_stack() or ()
    return sum([layer.key() in (_GRAD, _JVP) for layer in stack]) + in_plain_gradient()


def is_mapped_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and is_mapped(index)


def is_at_top_level(tensor: Tensor) -> bool:
    """Whether the innermost running transform wraps `tensor`."""
    return _functorch.maybe_get_level(tensor) == current_level()


def beneath_grad(tensor: Tensor) -> Tensor:
    """Unwrap a leaf made while `grad` flattens its arguments. `grad` would fail on the wrapper."""
    top = _functorch.peek_interpreter_stack()
    return _functorch._unwrap_for_grad(tensor, top.level()) if top.key() == _GRAD else tensor


class Vmap(NamedTuple):
    """A running vmap. `randomness` is "error", "different" or "same"."""

    level: int
    size: int
    randomness: str


def running_vmaps() -> list[Vmap]:
    """The vmaps that are running, outermost first."""
    stack = _functorch.get_interpreter_stack() or ()  # it must outlive the pointers into it
    vmaps = [_functorch.CVmapInterpreterPtr(x) for x in stack if x.key() == VMAP]
    return [Vmap(x.level(), x.batchSize(), _RANDOMNESS[x.randomness()]) for x in vmaps]


def mapped_zero(vmaps: Sequence[Vmap], dtype: torch.dtype, device: Any) -> Tensor:
    """A 0-D zero that each of `vmaps` maps."""
    with without_transforms(), torch._C.DisableTorchFunction():
        zero = torch.zeros([vmap.size for vmap in vmaps], dtype=dtype, device=device)
    for vmap in vmaps:
        zero = _functorch._add_batch_dim(zero, 0, vmap.level)
    return zero


@run_while_tracing
def draws_differ() -> bool:
    """Whether some running vmap draws anew for each element, and none forbids drawing."""
    kinds = [vmap.randomness for vmap in running_vmaps()]
    return "different" in kinds and "error" not in kinds


def shares_memory(tensor: Any) -> bool:
    """Whether a view, or a value saved for a backward pass, uses the memory of `tensor`."""
    storage = physical(tensor).untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2 or tensor._use_count() > 1
