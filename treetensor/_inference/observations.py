"""The log-probability of data that has gaps."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Binomial, Distribution, constraints

from treetensor._compat.names import VALIDATE, VALIDATE_SAMPLE
from treetensor._compat.rules.samplers import safe_log
from treetensor._errors import PlateError
from treetensor._plates.core.plated import Plated
from treetensor._tree.describe import describe
from treetensor.estimators._support import coordinate_constraint, stated_support
from treetensor.estimators._variables import coordinates, given_probs, log_prob_of, sum_last

_NO_BOUNDS = (("lower_bound", -math.inf), ("upper_bound", math.inf))


def observe(dist: Distribution, value: Any, mask: Tensor | Plated | None = None) -> Any:
    """Compute `dist.log_prob(value)`, and 0 where `mask` is false.

    What stands at masked places, such as NaN or a value outside the support, raises no error and
    reaches no gradient. A value whose entry in `probs` is 0 gets -inf, where torch clamps it.

    Args:
        dist: The distribution. Its parameters may be plated.
        value: The data, plated or not.
        mask: Bools that say which values were observed. It broadcasts to the shape of the
            log-probability, so it has no event axes.

    Returns:
        The log-probability, with the plates of all three arguments.

    Raises:
        TypeError: If `dist` is not a distribution.
        PlateError: If the mask does not hold bools, or does not fit the log-probability's shape.

    >>> x = tt.tag(torch.tensor([0.0, float("nan")]), "data")
    >>> tt.untag(tt.observe(torch.distributions.Normal(0.0, 1.0), x, mask=~x.isnan()))
    tensor([-0.9189,  0.0000])
    """
    if not isinstance(dist, Distribution):
        raise TypeError(f"observe takes a distribution and then a value, not {describe(dist)}.")
    if mask is None:
        return _log_prob(dist, value)
    observed = checked_mask(mask)
    value = value if isinstance(value, (Tensor, Plated)) else torch.as_tensor(value)
    events = len(dist.event_shape)
    _check_shape(observed, dist.batch_shape, value.shape[: value.ndim - events])
    spread = observed.reshape([*observed.shape, *[1] * events]) if events else observed
    log_prob = _log_prob(dist, torch.where(spread, value, _stand_in(dist, value)))
    return torch.where(observed, log_prob, 0.0)


def _log_prob(dist: Distribution, value: Any) -> Any:
    """`dist.log_prob(value)`, without the clamp that torch's finite families put on `probs`."""
    base, joint = coordinates(dist)
    probs = given_probs(base)
    if probs is None:
        return dist.log_prob(value)
    validate = getattr(base, VALIDATE)
    if type(base) not in (Bernoulli, Binomial):
        exact = type(base)(logits=safe_log(probs), validate_args=validate)
        return sum_last(exact.log_prob(value), joint)
    if validate:
        getattr(base, VALIDATE_SAMPLE[1])(value)
    if type(base) is Binomial:
        return log_prob_of(dist, value)
    hit = torch.where((value == 0) & (probs == 0), 0, safe_log(probs))
    miss = torch.where((value == 1) & (probs == 1), 0, safe_log(1 - probs))
    return sum_last(value * hit + (1 - value) * miss, joint)


def checked_mask(mask: Any) -> Any:
    """`mask` as a tensor or a `Plated` of bools."""
    mask = mask if isinstance(mask, (Tensor, Plated)) else torch.as_tensor(mask)
    if mask.dtype != torch.bool:
        raise PlateError(
            f"A mask holds bools, not {mask.dtype}. Pass mask.bool(); to weight the terms instead, "
            "multiply them."
        )
    return mask


def _check_shape(mask: Any, *shapes: torch.Size) -> None:
    """Refuse a mask that would add entries, as an untagged one does beside tagged data."""
    sizes = [[shape[-i] for shape in shapes if len(shape) >= i] for i in range(1, mask.ndim + 1)]
    if not all([found and size in (1, *found) for size, found in zip(mask.shape[::-1], sizes)]):
        raise PlateError(
            f"The mask has shape {tuple(mask.shape)} for each element, but the log-probability has "
            f"{tuple(torch.broadcast_shapes(*shapes))}. Tag the mask as the data is tagged, and "
            "give it no event axes."
        )


def _stand_in(dist: Distribution, value: Any) -> Any:
    """A value inside the support, away from its edges, in the dtype of `value`."""
    dtype = value.dtype if value.dtype.is_floating_point else torch.get_default_dtype()
    zeros = torch.zeros(dist.event_shape, dtype=dtype, device=value.device)
    support = coordinate_constraint(stated_support(dist))
    is_unknown = support is None or isinstance(support, type(constraints.dependent))
    if is_unknown or support is constraints.real:
        inside = zeros
    elif support is constraints.one_hot or isinstance(support, constraints.multinomial):
        inside = zeros + (torch.arange(zeros.shape[-1], device=zeros.device) == 0)
        inside = inside * getattr(support, "upper_bound", 1)
    elif support.is_discrete:
        inside = zeros + getattr(support, "lower_bound", 0)
    elif support.event_dim == 2:  # the identity is positive definite, and its own Cholesky factor
        inside = zeros + torch.eye(zeros.shape[-1], dtype=dtype, device=zeros.device)
    elif support is constraints.simplex:
        inside = zeros + 1 / zeros.shape[-1]
    else:
        low, high = [zeros + getattr(support, name, edge) for name, edge in _NO_BOUNDS]
        middle = torch.where(high < math.inf, (low + high) / 2, low + 1)
        inside = torch.where(low > -math.inf, middle, high.clamp(max=1) - 1)
    return inside.detach().to(value.dtype)
