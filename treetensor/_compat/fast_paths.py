"""Private names of torch that only serve speed. Public code stands in for any that is missing."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

OPTIONAL_NAMES: list[str] = []  # a test removes each of these from torch in turn


def optional(path: str, fallback: Any = None) -> Any:
    """The attribute of torch at a dotted path, or `fallback` if this torch has none."""
    OPTIONAL_NAMES.append(path)
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback


def foreach(name: str) -> Callable[..., Any]:
    """A binary tensor method for whole lists, as one call. It has no vmap rule: see `is_eager`."""

    def loop(tensors: list[Tensor], other: Any) -> list[Tensor]:
        others = other if isinstance(other, list) else [other] * len(tensors)
        return list(map(getattr(Tensor, name), tensors, others))

    return optional(f"_foreach_{name}", loop)


def _join_flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _split_like(flat: Tensor, models: list[Tensor]) -> list[Tensor]:
    return [x.view(m.shape) for x, m in zip(flat.split([m.numel() for m in models]), models)]


join_flat = optional("_C._nn.flatten_dense_tensors", _join_flat)
split_like = optional("_C._nn.unflatten_dense_tensors", _split_like)
any_requires_grad = optional("_C._any_requires_grad", lambda xs: any(x.requires_grad for x in xs))
below_autograd = optional("_C._AutoDispatchBelowADInplaceOrView", contextlib.nullcontext)
current_function_mode = optional("overrides._get_current_function_mode", lambda: None)
