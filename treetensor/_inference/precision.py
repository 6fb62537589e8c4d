"""Give an estimator its distribution in float32 at least, and the model its own dtype back.

bfloat16 has 8 bits: the probability at a logit of 5 is off by a sixth of its distance from 1, and
the log-probabilities of a Binomial(200) by whole nats.
"""

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Binomial, Distribution, MixtureSameFamily, Transform

from treetensor import _compat
from treetensor._compat.names import GIVEN
from treetensor._compat.rules.vmap_autocast import any_autocast, without_autocast
from treetensor._distributions.last_draw import parts_of
from treetensor._distributions.transforms import is_broadcast
from treetensor._plates.core.plated import Plated, is_narrow, widened
from treetensor.estimators._support import coordinate_constraint, stated_support
from treetensor.estimators._variables import coordinates, is_discrete

_NO_CONTEXT = contextlib.nullcontext()
_PLAIN_ATTRIBUTES = (Tensor, int, float, str, torch.Size, type(None))


def wide_leaves(leaves: list[Any]) -> list[Any] | None:
    """The leaves of a distribution in float32 at least, or None if they are to stay as they are.

    They stay beside a flow, whose weights need inputs of their own dtype unless autocast is on.
    """
    if not any([is_narrow(x) for leaf in leaves for x in _tensors_in(leaf)]):
        return None
    if any([_is_opaque(leaf) for leaf in leaves]) and not any_autocast():
        return None
    return [leaf if _is_opaque(leaf) else _widen(leaf) for leaf in leaves]


def outside_autocast(leaves: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """A context with autocast off for a distribution's leaves, unless a flow may rely on it."""
    if not any_autocast() or any([_is_opaque(leaf) for leaf in leaves]):
        return _NO_CONTEXT
    devices = [x.device.type for leaf in leaves for x in _tensors_in(leaf) if not x.is_cpu]
    return without_autocast(devices[0] if devices else "cpu")


def _is_opaque(leaf: Any) -> bool:
    """Whether a leaf may compute with tensors that we cannot reach, such as a module's weights."""
    if isinstance(leaf, Distribution):
        others = [x for x in _compat.attributes(leaf).values() if not isinstance(x, Distribution)]
        inner = [x for x in parts_of(leaf) if isinstance(x, Distribution)]
        is_plain = all([isinstance(x, _PLAIN_ATTRIBUTES) for x in others])
        return not is_plain or any([_is_opaque(x) for x in inner])
    return isinstance(leaf, (Transform, torch.nn.Module))


def _tensors_in(part: Any) -> list[Any]:
    """The tensors and plated values in a part of a distribution."""
    if isinstance(part, (Tensor, Plated)):
        return [part]
    if isinstance(part, (Distribution, Transform)):
        part = parts_of(part)
    return [x for item in part for x in _tensors_in(item)] if isinstance(part, list) else []


def _widen(leaf: Any) -> Any:
    if isinstance(leaf, Distribution):
        return _wide_copy(leaf)
    if not is_narrow(leaf):
        return leaf
    is_plain = _compat.is_eager() and type(leaf) is Tensor
    if is_plain and is_broadcast(leaf) and not _compat.is_differentiated(leaf):
        shared = leaf[tuple([slice(None if step else 1) for step in leaf.stride()])]
        return widened(shared).expand(leaf.shape)  # a matrix that the batch shares stays shared
    return widened(leaf)


def _wide_copy(dist: Any) -> Any:
    """A copy of a distribution that is no node, such as one of Pyro's, with wide attributes."""
    copy, state = object.__new__(type(dist)), _compat.attributes(dist)
    has_both = "probs" in state and "logits" in state and GIVEN in state
    for name, value in state.items():
        is_derived = has_both and name in ("probs", "logits") and value is not state[GIVEN]
        if not is_derived:  # it was rounded, and the copy derives it again
            copy.__dict__[name] = _widen(value)
    return copy


def in_model_dtype(value: Tensor, dist: Any, wide: Any, is_listed: bool) -> Tensor:
    """Round the outcomes of `wide` to the dtype of the outcomes of `dist`, which it stands for.

    `is_listed` says that the outcomes are distinct, and so must not be rounded to one another.
    """
    if not value.is_floating_point():
        return value
    dtype, base = _outcome_dtype(dist), coordinates(wide)[0]
    if dtype.itemsize >= 4:
        return value
    exact_up_to = 2 / torch.finfo(dtype).eps
    if is_listed and isinstance(base, Binomial) and int(base.total_count.max()) > exact_up_to:
        return value
    rounded = value.to(dtype)
    return rounded if is_discrete(base) else _inside_support(rounded, stated_support(base))


def _outcome_dtype(dist: Any) -> torch.dtype:
    """The dtype that torch promotes the parameters to. 0-D ones yield to those with axes."""
    dist = coordinates(dist)[0]
    if isinstance(dist, MixtureSameFamily):
        return _outcome_dtype(dist.component_distribution)
    floats = [x for x in _built_tensors(dist) if x.dtype.is_floating_point]
    deciding = [x for x in floats if x.ndim or isinstance(x, Plated)] or floats
    return functools.reduce(torch.promote_types, [x.dtype for x in deciding] or [torch.float32])


def _built_tensors(dist: Any) -> list[Any]:
    """`_tensors_in`, after the constructor of each rebuilt distribution has run."""
    _ = dist.batch_shape
    inner = [x for x in parts_of(dist) if isinstance(x, Distribution)]
    return [x for part in inner for x in _built_tensors(part)] + _tensors_in(dist)


def _inside_support(value: Tensor, support: Any) -> Tensor:
    """Move each value that rounded to a bound one step inside, where the density is finite."""
    for name, inwards in (("lower_bound", math.inf), ("upper_bound", -math.inf)):
        bound = getattr(coordinate_constraint(support), name, None)
        if bound is not None:
            fixed = value.detach()
            step = fixed.nextafter(torch.full_like(fixed, inwards)) - fixed
            value = value + torch.where(fixed == bound, step, 0)
    return value
