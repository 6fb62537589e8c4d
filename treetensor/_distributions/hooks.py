"""Every change that treetensor makes to torch.distributions. docs/distributions.md lists them.

Each hook acts only on a rebuilt distribution, on `Plated` values, or inside a torch.func transform
where torch's own code would raise. Otherwise it hands over to what was there before.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch import distributions as D
from torch.distributions import Distribution
from torch.distributions.utils import lazy_property

from treetensor import _compat
from treetensor._compat import names, samplers
from treetensor._distributions.plated import (
    POINTWISE,
    TWIN,
    holds_lifted,
    map_over_plates,
    override_methods,
)
from treetensor._distributions.rebuilt import (
    RECIPE,
    STAGE,
    build,
    not_built_error,
    show_rebuilt,
    stored_arguments,
)
from treetensor._tree.arithmetic import map_tensors
from treetensor._tree.leaves import Lifted


def _getattr(self: Any, name: str) -> Any:
    if name == "pin_memory" and RECIPE in self.__dict__:  # a DataLoader asks what it has collated
        return functools.partial(map_tensors, lambda tensor: tensor.pin_memory(), self)
    # pickle and copy look for special methods, which is no reason to build.
    if STAGE in self.__dict__ and not name.startswith("__"):
        if build(self):
            return getattr(self, name)
        if name in stored_arguments(self):
            return stored_arguments(self)[name]
        raise not_built_error(self, name)
    inherited = getattr(super(Distribution, self), "__getattr__", None)  # as from nn.Module
    # Looking again raises the error that brought us here, or finds what another thread built.
    return object.__getattribute__(self, name) if inherited is None else inherited(name)


def _setattr(self: Any, name: str, value: Any) -> None:
    state = self.__dict__
    if RECIPE in state:
        if STAGE in state and not build(self):
            raise not_built_error(self, name)
        if name != names.VALIDATE and _changes_parameters(self, name, value):
            _compat.discard(self, RECIPE)
    super(Distribution, self).__setattr__(name, value)
    if TWIN in state:
        setattr(state[TWIN], name, value)
    # Distribution.__init__ sets the shapes, when the parameters are in place.
    elif name == names.EVENT_SHAPE and holds_lifted(_compat.attributes(self).values()):
        override_methods(self)


def _changes_parameters(obj: Any, name: str, value: Any) -> bool:
    """False for a new attribute, and where two threads cache one lazy property."""
    if obj.__dict__.get(name, value) is value:
        return False
    return name in stored_arguments(obj) or not isinstance(
        getattr(type(obj), name, None), lazy_property
    )


def _repr(original: Callable[..., str], self: Any) -> str:
    return show_rebuilt(self) if RECIPE in self.__dict__ else original(self)


def _checked_instance(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """`expand` calls this first, and then looks into `__dict__`, where no miss is noticed."""
    if STAGE in self.__dict__ and not build(self):
        raise not_built_error(self, "expand")
    return original(self, *args, **kwargs)


def _per_element(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For code that takes real tensors only: it asks for their type, or writes through a view."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Lifted):
            return value._call_per_element(original, *args, **kwargs)
    return original(*args, **kwargs)


def _check_sample(original: Callable[..., Any], self: Any, value: Any) -> None:
    # A valid plated value is passed without a vmap. torch words the error for any other.
    known = isinstance(value, Lifted) and type(self) in POINTWISE
    if known and value.shape == self.batch_shape and _compat.all_true(self.support.check(value)):
        return
    _per_element(original, self, value)


def _lazy(original: Callable[[Any], Any], self: Any) -> Any:
    """probs and logits are computed from each other, so neither would ever be missed."""
    if STAGE in self.__dict__:
        if not build(self):
            raise not_built_error(self, original.__name__)
        if original.__name__ in self.__dict__:
            return self.__dict__[original.__name__]
    return original(self)


def _dirichlet(original: Callable[..., Tensor], self: Any, sample_shape: Any = ()) -> Tensor:
    if _compat.in_transform():
        return samplers.dirichlet(self, sample_shape)
    return original(self, sample_shape)


def _exponential_family_kl(original: Callable[..., Tensor], p: Any, q: Any) -> Any:
    if type(p) is type(q) and (TWIN in p.__dict__ or TWIN in q.__dict__):
        return map_over_plates(samplers.bregman_divergence, [p, q])
    if type(p) is type(q) and _compat.in_transform():
        return samplers.bregman_divergence(p, q)
    return original(p, q)


def _wrap(hook: Callable[..., Any], original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    hooked._tt_hook = hook  # type: ignore[attr-defined]
    return hooked


def hook_lazy_parameters(cls: type, parameters: tuple[str, ...]) -> None:
    for base in cls.__mro__:
        for name in parameters:
            lazy = base.__dict__.get(name)
            if isinstance(lazy, lazy_property) and not hasattr(lazy.wrapped, "_tt_hook"):
                lazy.wrapped = _wrap(_lazy, lazy.wrapped)


_WRAPPED: list[tuple[Any, str, Callable[..., Any]]] = [
    (Distribution, "__repr__", _repr),
    (*names.START_OF_EXPAND, _checked_instance),
    (*names.VALIDATE_SAMPLE, _check_sample),
    (D.Dirichlet, "rsample", _dirichlet),
    (D.Gamma, "log_prob", _per_element),
    (D.HalfCauchy, "log_prob", _per_element),
    (*names.LOW_RANK_CAPACITANCE, _per_element),
]


def install() -> None:
    base: Any = Distribution
    base.__getattr__, base.__setattr__ = _getattr, _setattr
    for owner, name, hook in _WRAPPED:
        setattr(owner, name, _wrap(hook, getattr(owner, name)))
    pair = D.ExponentialFamily, D.ExponentialFamily
    D.register_kl(*pair)(_wrap(_exponential_family_kl, names.KL_FUNCTIONS[pair]))
