"""Distributions whose parameters are `Plated`.

torch would size its noise by the shape of one element, and all elements would share it. So such
an object gets its own versions of the methods below, which map the class's over the plates. They
call a twin that has no such overrides: a reference to the object itself would be a cycle, and
keep its tensors and their graphs alive until the garbage collector ran.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.distributions import Distribution, Transform

from treetensor._distributions.families import FAMILIES
from treetensor._torch import InverseTransform
from treetensor._tree.leaves import Lifted, unregistered
from treetensor._tree.walk import tree_leaves

TWIN = "_tt_twin"
_DRAWS = ("sample", "rsample")
_METHODS = (*_DRAWS, "log_prob", "entropy", "cdf", "icdf")


class PerElement:
    """A method of a distribution, called once for each element of its plates."""

    def __init__(self, twin: Any, name: str) -> None:
        self.twin, self.name = twin, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if type(self.twin) not in FAMILIES:
            raise unregistered(self.twin, ())
        method = getattr(type(self.twin), self.name)
        leaves = tree_leaves(self.twin, lambda leaf: isinstance(leaf, Lifted))
        lifted = [leaf for leaf in leaves if isinstance(leaf, Lifted)]
        hidden = [leaf for leaf in leaves if isinstance(leaf, (Distribution, Transform))]
        if holds_lifted(hidden):
            raise unregistered(hidden[0], ())
        if not lifted:  # the plated parameter has been replaced since
            return method(self.twin, *args, **kwargs)
        return lifted[0]._call_per_element(method, self.twin, *args, **kwargs)


def holds_lifted(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, Tensor):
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
    return [value for name, value in transform.__dict__.items() if inverse or name != "_inv"]


def override_methods(obj: Any) -> None:
    state = obj.__dict__
    twin = object.__new__(type(obj))
    twin.__dict__.update(state)
    state[TWIN] = twin
    # An unregistered class cannot be mapped, but only its draws would be wrong without that.
    for name in _METHODS if type(obj) in FAMILIES else _DRAWS:
        state[name] = PerElement(twin, name)
