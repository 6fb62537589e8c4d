"""Distributions whose parameters are `Plated`.

torch would size its noise by the shape of one element, and all elements would share it. So such
an object gets its own versions of the methods below, which map the class's over the plates. They
call a twin that has no such overrides: a reference to the object itself would be a cycle, and
keep its tensors and their graphs alive until the garbage collector ran.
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
_DRAWS = ("sample", "rsample")
_METHODS = (*_DRAWS, "log_prob", "entropy", "cdf", "icdf")
# All but the draws of these are pointwise formulas, which are quicker on `Plated` than mapped.
POINTWISE = (D.Bernoulli, D.Cauchy, D.Exponential, D.Laplace, D.Normal, D.Poisson)


class PerElement:
    """A method of a distribution, called once for each element of its plates."""

    def __init__(self, twin: Any, name: str) -> None:
        self.twin, self.name = twin, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return map_over_plates(getattr(type(self.twin), self.name), [self.twin], *args, **kwargs)


def map_over_plates(fn: Callable[..., Any], owners: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` on distributions with plated parameters, and on further arguments."""
    found = None
    for leaf in tree_leaves(owners, is_lifted):
        if isinstance(leaf, Lifted):
            found = leaf
        elif isinstance(leaf, (Distribution, Transform)):
            raise unregistered_error(leaf, ())
    if found is None:  # the plated parameter has been replaced since
        return fn(*owners, *args, **kwargs)
    return found._call_per_element(fn, *owners, *args, **kwargs)


def holds_lifted(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, (Tensor, tuple, int)):  # most are, and each constructor asks
            continue
        if isinstance(value, Lifted) or (isinstance(value, list) and holds_lifted(value)):
            return True
        if isinstance(value, Distribution) and TWIN in value.__dict__:
            return True
        if isinstance(value, Transform) and holds_lifted(_parts(value)):
            return True
    return False


def _parts(transform: Any) -> list[Any]:
    # A transform and its inverse refer to each other, and only the inverse has nothing else.
    inverse = isinstance(transform, InverseTransform)
    state = _compat.attributes(transform)
    return [value for name, value in state.items() if inverse or name != INVERSE]


def override_methods(obj: Any) -> None:
    state = obj.__dict__
    twin = object.__new__(type(obj))
    for name, value in _compat.attributes(obj).items():
        twin.__dict__[name] = value
    state[TWIN] = twin
    # An unregistered class cannot be mapped, but only its draws would be wrong without that.
    for name in _METHODS if type(obj) in FAMILIES and type(obj) not in POINTWISE else _DRAWS:
        state[name] = PerElement(twin, name)
