"""Distributions whose parameters are `Plated`.

torch would draw noise in the shape of one element, and all elements would share it. So such an
object gets its own `sample`, `log_prob` and so on, which map the class's methods over the plates.

They act on the object's *twin*, a shallow copy without these overrides. Referring to the object
itself would make a cycle, which keeps its tensors and their graphs alive until the garbage
collector runs.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch import distributions as D
from torch.distributions import Distribution, Transform

from treetensor import _compat
from treetensor._compat.names import INVERSE, InverseTransform
from treetensor._distributions.families import FAMILIES
from treetensor._tree.leaves import Lifted, is_lifted, unregistered_error
from treetensor._tree.walk import tree_leaves

TWIN = "_tt_twin"
_SAMPLING_METHODS = ("sample", "rsample")
_MAPPED_METHODS = (*_SAMPLING_METHODS, "log_prob", "entropy", "cdf", "icdf")
# Apart from sampling, these use pointwise formulas, which are quicker on `Plated` than mapped.
POINTWISE = (D.Bernoulli, D.Cauchy, D.Exponential, D.Laplace, D.Normal, D.Poisson)


class PerElement:
    """A method of a distribution, called once for each element of its plates."""

    def __init__(self, twin: Any, name: str) -> None:
        self.twin, self.name = twin, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return map_over_plates(getattr(type(self.twin), self.name), [self.twin], *args, **kwargs)


def map_over_plates(fn: Callable[..., Any], owners: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn(*owners, *args, **kwargs)` for each element of the distributions `owners`."""
    found = None
    for leaf in tree_leaves(owners, is_lifted):
        if isinstance(leaf, Lifted):
            found = leaf
        elif isinstance(leaf, (Distribution, Transform)):
            raise unregistered_error(leaf, ())
    if found is None:  # the plated parameter was replaced after construction
        return fn(*owners, *args, **kwargs)
    return found._call_per_element(fn, *owners, *args, **kwargs)


def holds_lifted(values: Iterable[Any]) -> bool:
    """Whether any of `values` is plated, or is a list, distribution or transform with plates."""
    for value in values:
        if isinstance(value, (Tensor, tuple, int)):  # a shortcut, as every constructor calls this
            continue
        if isinstance(value, Lifted) or (isinstance(value, list) and holds_lifted(value)):
            return True
        if isinstance(value, Distribution) and TWIN in value.__dict__:
            return True
        if isinstance(value, Transform) and holds_lifted(_transform_attributes(value)):
            return True
    return False


def _transform_attributes(transform: Any) -> list[Any]:
    """The attributes of a transform, without its cached inverse, which would lead back to it.

    An inverse transform keeps that attribute, because it holds nothing else.
    """
    inverse = isinstance(transform, InverseTransform)
    state = _compat.attributes(transform)
    return [value for name, value in state.items() if inverse or name != INVERSE]


def override_methods(obj: Any) -> None:
    """Give a distribution with plated parameters its twin and its per-element methods.

    An unregistered class cannot be mapped. Only its sampling methods are overridden, so that they
    raise: the others are right as they are.
    """
    state = obj.__dict__
    twin = object.__new__(type(obj))
    for name, value in _compat.attributes(obj).items():
        twin.__dict__[name] = value
    state[TWIN] = twin
    map_all = type(obj) in FAMILIES and type(obj) not in POINTWISE
    for name in _MAPPED_METHODS if map_all else _SAMPLING_METHODS:
        state[name] = PerElement(twin, name)
