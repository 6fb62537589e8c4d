"""The private torch names that treetensor relies on, apart from the pytree registry.

They all stand in this package so that a new torch release breaks one place, and a test says
which name.
"""

# ruff: noqa: F401
from collections.abc import Callable
from typing import Any

import torch
from torch.distributions import kl, transforms
from torch.utils.data._utils.collate import default_collate_fn_map

from treetensor._torch.compiler import (
    TORCH_2_11,
    export_resumed,
    in_written_order,
    name_of,
    run_while_tracing,
    traced_assignment,
)
from treetensor._torch.instances import attributes, discard
from treetensor._torch.levels import (
    Labelled,
    beneath_constant,
    beneath_grad,
    beneath_vmaps,
    differentiating,
    draws_differ,
    has_tangent,
    in_dual_level,
    in_transform,
    is_at_top_level,
    is_batched,
    is_differentiated,
    is_eager,
    is_wrapped,
    mapped_zero,
    outside_inference,
    physical,
    vmap_levels,
    without_transforms,
)

COLLATE_FUNCTIONS: dict[Any, Any] = default_collate_fn_map
KL_FUNCTIONS = kl._KL_REGISTRY
InverseTransform: Any = transforms._InverseTransform

current_function_mode = torch.overrides._get_current_function_mode
# Unlike Tensor.all, this reduces over mapped axes too, so its result can be read under vmap.
all_true = torch._is_all_true
assert_async = torch._assert_async
standard_gamma = torch._standard_gamma
standard_gamma_grad = torch._standard_gamma_grad
join_flat = torch._C._nn.flatten_dense_tensors  # type: ignore[attr-defined]
split_like = torch._C._nn.unflatten_dense_tensors  # type: ignore[attr-defined]
any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # type: ignore[attr-defined]


def foreach(name: str) -> Callable[..., Any] | None:
    """The fused list form of an operation. These have no vmap rule: see `is_eager`."""
    return getattr(torch, f"_foreach_{name}", None)
