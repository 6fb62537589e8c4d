"""Detached samples that can still be scored through the caches of their transforms.

A transform with `cache_size=1` knows its last output by identity, and so need not invert it, which
a saturated tanh cannot do. A plain `detach` would lose that identity.
"""

from typing import Any

from torch import Tensor
from torch.distributions import TransformedDistribution

from treetensor import _compat
from treetensor._compat.names import CACHE
from treetensor.estimators._support import single_transforms
from treetensor.estimators._variables import coordinates


def detach_through_caches(dist: Any, value: Any) -> Tensor:
    """The latest sample of `dist`, with no derivative in it or in what the transforms cache."""
    transforms: list[Any] = []
    while isinstance(base := coordinates(dist)[0], TransformedDistribution):
        dist, transforms = base.base_dist, single_transforms(base.transforms) + transforms
    passed: list[Any] = []
    for transform in reversed(transforms):
        before, after = getattr(transform, CACHE, (None, None))
        if after is not value:
            break
        value, passed = before, [transform, *passed]
    value = value.detach()
    for transform in passed:
        value = transform(value)
        # If the transform has parameters, the score needs its real inverse. A new tensor is not in
        # the cache, so it gets that.
        if _compat.is_differentiated(value):
            value = value.detach()
    return value
