"""Let a plated distribution score its own last draw through the caches of its transforms.

A transform with `cache_size=1` knows its last output by identity, and so need not invert it: a
saturated tanh and many flows cannot be inverted. But a draw and its `log_prob` are mapped over the
plates in two calls, which share no tensor. So the draw also hands out the value that entered the
caching transforms, and `log_prob` sends that through them again.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.distributions import Distribution, Transform

from treetensor import _compat
from treetensor._compat.names import CACHE, CACHE_SIZE, INVERSE, InverseTransform

# For each transform that a value passed: its position in `caching_transforms`, and the direction.
Route = list[tuple[int, bool]]


def parts_of(obj: Any) -> list[Any]:
    """The attributes of a distribution or transform, without those that lead back to it."""
    is_inverse = isinstance(obj, InverseTransform)  # its `INVERSE` is all that it holds
    state = _compat.attributes(obj)
    kept = [name for name in state if (is_inverse or name != INVERSE) and name[:4] != "_tt_"]
    return [state[name] for name in kept]


def caching_transforms(values: Iterable[Any]) -> list[Any]:
    """The transforms with a cache within `values`, in a fixed order."""
    found = []
    for value in values:
        if isinstance(value, Distribution):
            _ = value.batch_shape  # a rebuilt one has no parts until it is used
        if isinstance(value, Transform) and value.__dict__.get(CACHE_SIZE):
            found.append(value)
        if isinstance(value, (Distribution, Transform)):
            found += caching_transforms(parts_of(value))
        elif isinstance(value, (list, tuple)):
            found += caching_transforms(value)
    return found


def trace_back(transforms: list[Any], value: Any) -> tuple[Any, Route]:
    """The earliest cached value that `value` was computed from, and the route from there."""
    route: Route = []
    for _ in transforms:
        for i, transform in enumerate(transforms):
            x, y = getattr(transform, CACHE)
            if (value is x or value is y) and not any([i == step[0] for step in route]):
                route.insert(0, (i, value is y))
                value = x if value is y else y
                break
    return value, route


def replay(transforms: list[Any], start: Any, route: Route, with_gradients: bool) -> Any:
    """Compute a draw again from what `trace_back` gave, which fills the caches."""
    with torch.set_grad_enabled(with_gradients and torch.is_grad_enabled()):
        for i, forward in route:
            start = transforms[i](start) if forward else transforms[i].inv(start)
    return start


def clear_caches(transforms: list[Any]) -> None:
    """Empty the caches, so that no mapped tensor outlives its vmap in a shared flow."""
    for transform in transforms:
        setattr(transform, CACHE, (None, None))
