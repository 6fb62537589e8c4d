"""Detect a support that moves with a differentiated parameter, as that of `Uniform(0, b)` does.

The score function estimator misses that part of the gradient, so it refuses such a distribution.
"""

from typing import Any

from torch import Tensor, distributions
from torch.distributions import TransformedDistribution, constraints
from torch.nn import Module

from treetensor import _compat
from treetensor._tree.walk import is_node, tree_leaves
from treetensor.estimators._variables import coordinates


def support_moves(dist: Any) -> bool:
    """Whether a bound of the support may depend on a tensor that is being differentiated."""
    dist = coordinates(dist)[0]
    if isinstance(dist, distributions.MixtureSameFamily):
        return support_moves(dist.component_distribution)
    if _has_default_support(dist):
        unbounded = _is_unbounded(dist.base_dist)
        for transform in single_transforms(dist.transforms):
            unbounded = unbounded and _is_real(transform.codomain)
            if not unbounded and _any_differentiated(_parameters(transform)):
                return True
        return support_moves(dist.base_dist)
    return _any_differentiated(_bounds(stated_support(dist)))


def _has_default_support(dist: Any) -> bool:
    """Whether `dist` inherits the `support` of `TransformedDistribution`.

    That property looks only at the last transform, so it may miss a bound.
    """
    if not isinstance(dist, TransformedDistribution):
        return False
    return next(c for c in type(dist).__mro__ if "support" in c.__dict__) is TransformedDistribution


def _is_unbounded(dist: Any) -> bool:
    """Whether the support is known to be all real numbers."""
    dist = coordinates(dist)[0]
    if _has_default_support(dist):
        onto_reals = all([_is_real(step.codomain) for step in single_transforms(dist.transforms)])
        return onto_reals and _is_unbounded(dist.base_dist)
    return _is_real(stated_support(dist))


def single_transforms(transforms: list[Any]) -> list[Any]:
    """The single transforms, in order. A composition states only its last part's codomain."""
    steps = []
    for transform in transforms:
        if isinstance(transform, distributions.ComposeTransform):
            steps += single_transforms(transform.parts)
        elif isinstance(transform, distributions.IndependentTransform):
            steps += single_transforms([transform.base_transform])
        else:
            steps.append(transform)
    return steps


def _parameters(transform: Any) -> list[Any]:
    """The values that a transform holds, among which are its parameters."""
    if isinstance(transform, Module):
        return list(transform.parameters())
    return tree_leaves(transform) if is_node(transform) else list(vars(transform).values())


def stated_support(dist: Any) -> Any:
    """The support of `dist`, or None if its class does not state one."""
    try:
        return dist.support
    except NotImplementedError:
        return None


def coordinate_constraint(constraint: Any) -> Any:
    """The constraint inside any wrappers, such as that of an `Independent`."""
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraint


def _is_real(constraint: Any) -> bool:
    return coordinate_constraint(constraint) is constraints.real


def _bounds(constraint: Any) -> list[Any]:
    """The lower and upper bounds of a constraint and of its parts, with None for a missing one."""
    inner = [constraint.base_constraint] if hasattr(constraint, "base_constraint") else []
    parts = [*inner, *getattr(constraint, "cseq", [])]
    own = [getattr(constraint, name, None) for name in ("lower_bound", "upper_bound")]
    return own + [bound for part in parts for bound in _bounds(part)]


def _any_differentiated(values: list[Any]) -> bool:
    return any([isinstance(x, Tensor) and _compat.is_differentiated(x) for x in values])
