"""The private torch names that treetensor relies on, apart from the pytree registry.

They all stand here so that a new torch release breaks one file, and one test says which name.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import predispatch
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.distributions import dirichlet, transforms
from torch.utils.data._utils.collate import default_collate_fn_map

F = TypeVar("F", bound=Callable[..., Any])

COLLATE_FUNCTIONS: dict[Any, Any] = default_collate_fn_map
DirichletFunction: Any = dirichlet._Dirichlet
InverseTransform: Any = transforms._InverseTransform

in_transform = torch._C._are_functorch_transforms_active
is_batched = _functorch.is_batchedtensor
current_function_mode = torch.overrides._get_current_function_mode
# Unlike Tensor.all, this reduces over mapped axes too, so its result can be read under vmap.
all_true = torch._is_all_true
assert_async = torch._assert_async
standard_gamma = torch._standard_gamma
sample_dirichlet = torch._sample_dirichlet
split_like = torch._C._nn.unflatten_dense_tensors  # type: ignore[attr-defined]


def is_eager() -> bool:
    """Whether plain tensors are in play: no torch.func transform and no compiler."""
    return not (is_compiling() or in_transform())


def foreach(name: str) -> Callable[..., Any] | None:
    """The fused list form of an operation. These have no vmap rule: see `is_eager`."""
    return getattr(torch, f"_foreach_{name}", None)


def run_while_tracing(fn: F) -> F:
    """torch.compiler.assume_constant_result, without its slow import of the compiler."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def physical(tensor: Tensor) -> Tensor:
    """The plain tensor beneath all torch.func wrappers, mapped axes included."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative, forward or reverse, is being taken through `tensor`."""
    if is_compiling():
        return tensor.requires_grad
    while not tensor.requires_grad:
        if not is_batched(tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            return True
        if not _functorch.is_functorch_wrapped_tensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return True


def vmap_level(
    fn: Callable[[list[Tensor]], list[Tensor]],
    tensors: Sequence[Tensor],
    dims: Sequence[int | None],
    size: int,
    randomness: str,
) -> list[Tensor]:
    """Map `fn` over one axis, which leads each result. It has size 1 where nothing varies.

    torch.func.vmap costs about 30 µs a call in tree handling and checks that our callers
    have done already, so outside the compiler the level is opened directly.
    """
    if is_compiling():
        anchor = torch.empty(size, 0)  # vmap insists on a mapped input
        mapped = torch.func.vmap(lambda _, *xs: fn(list(xs)), (0, *dims), randomness=randomness)
        return list(mapped(anchor, *tensors))
    if not predispatch.DECOMPOSITIONS_LOADED:
        predispatch.lazy_load_decompositions()
    level = _functorch._vmap_increment_nesting(size, randomness)
    try:
        add = _functorch._add_batch_dim
        results = fn([x if dim is None else add(x, dim, level) for x, dim in zip(tensors, dims)])
        unwrapped = [_functorch._unwrap_batched(x, level) for x in results]
    finally:
        _functorch._vmap_decrement_nesting()
    return [
        x.unsqueeze(0) if dim is None else x.movedim(dim, 0) if dim else x for x, dim in unwrapped
    ]
