"""What each class of distribution is made of: its constructor's arguments, and their event axes.

Copying `__dict__` would repeat derived values as leaves, and change with each property read. So
a family is read off the constructor's signature, and the few classes that keep an argument under
another name or shape are corrected here.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributions as D
from torch.compiler import is_compiling
from torch.distributions import Distribution, constraints
from torch.distributions.relaxed_bernoulli import LogitRelaxedBernoulli
from torch.distributions.relaxed_categorical import ExpRelaxedCategorical
from torch.distributions.utils import lazy_property

from treetensor import _compat
from treetensor._compat.fast_paths import KNOWS_CATEGORICAL, categorical_state
from treetensor._compat.function_mode import batchable
from treetensor._compat.names import GIVEN, LIMITS, VALIDATE
from treetensor._distributions.batch_expansion import TransformExpander
from treetensor._errors import StructureError
from treetensor._tree.leaves import Lifted
from treetensor._tree.ties import same_values

Arguments = dict[str, Any]


def _construct(obj: Any, arguments: Arguments) -> None:
    obj.__init__(**arguments, validate_args=False)


@dataclasses.dataclass(frozen=True)
class Family:
    """How to read a constructor's arguments off an object, and pass them in again.

    Attributes:
        names: The attributes that hold the arguments, in the constructor's order.
        options: Those of them of which exactly one is given, as probs and logits.
        events: How many trailing axes of each tensor argument lie beyond the batch.
        construct: Runs the constructor, with the arguments by attribute name.
        checked: Whether each flatten must prove that the class can be rebuilt.
    """

    names: tuple[str, ...]
    options: tuple[str, ...]
    events: dict[str, int]
    construct: Callable[[Any, Arguments], None] = _construct
    checked: bool = False

    def given(self, obj: Any) -> Sequence[str]:
        """The names of the arguments that `obj` was made from."""
        if not self.options:
            return self.names
        chosen = _chosen(obj, self.options)
        return [name for name in self.names if name == chosen or name not in self.options]


FAMILIES: dict[type, Family] = {}
# Constructors that store an argument under another name.
ATTRIBUTES = {"base_distribution": "base_dist"}


def _chosen(obj: Any, options: tuple[str, ...]) -> str | None:
    """The option that was given. The others are derived, and are cached later if at all."""
    state = _compat.attributes(obj)
    present = [name for name in state if name in options]
    if len(present) > 1 and GIVEN in state:
        present = [name for name in present if state[name] is state[GIVEN]] or present
    if present:
        return present[0]
    for inner in state.values():
        if isinstance(inner, Distribution):
            return _chosen(inner, options)
    return options[0]


def parameters_of(cls: type) -> list[inspect.Parameter]:
    return list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]


def from_signature(cls: type) -> Family:
    """The family of a class whose attributes are named after its constructor's arguments."""
    parameters = [
        p for p in parameters_of(cls) if p.name != "validate_args" and p.kind != p.VAR_KEYWORD
    ]
    options = tuple(
        p.name
        for p in parameters
        if p.default is None and isinstance(getattr(cls, p.name, None), (property, lazy_property))
    )
    declared = getattr(cls, "arg_constraints", None)
    events = {
        name: constraint.event_dim
        for name, constraint in (declared.items() if isinstance(declared, dict) else ())
        if not constraints.is_dependent(constraint)
    }
    names = tuple(ATTRIBUTES.get(p.name, p.name) for p in parameters)
    return Family(names, options if len(options) > 1 else (), events)


def _independent(obj: Any, arguments: Arguments) -> None:
    obj.__init__(arguments["base_dist"], arguments["reinterpreted_batch_ndims"], False)


def _transformed(obj: Any, arguments: Arguments) -> None:
    base = arguments["base_dist"]
    obj.__init__(base, TransformExpander(None).after(base, arguments["transforms"]), False)


def _categorical(obj: Any, arguments: Arguments) -> None:
    logits = arguments.get("logits")
    usual = isinstance(logits, torch.Tensor) and logits.ndim and logits.is_floating_point()
    if not (usual and KNOWS_CATEGORICAL):
        return _construct(obj, arguments)
    for name, value in categorical_state(arguments["logits"]).items():
        obj.__dict__[name] = value


def _continuous_bernoulli(obj: Any, arguments: Arguments) -> None:
    # Its constructor checks probs unless validate_args is None.
    setattr(obj, VALIDATE, False)
    lims = arguments.pop(LIMITS)
    obj.__init__(**arguments, lims=lims)


def _relaxed_categorical(obj: Any, arguments: Arguments) -> None:
    """torch's log_prob is wrong for any temperature but a scalar, so the leaf is folded to one."""
    temperature = arguments["temperature"]
    if isinstance(temperature, (torch.Tensor, Lifted)) and temperature.ndim:
        flat: Any = temperature.flatten()  # type: ignore[union-attr]
        if not (flat.device.type == "meta" or same_values(flat, flat[:1].expand(flat.shape))):
            raise StructureError(
                f"The rows of this {type(obj).__name__} differ in temperature, but torch supports "
                "one for the whole batch. Index one row, or map over the rows with func.vmap."
            )
        arguments["temperature"] = flat.mean()
    _construct(obj, arguments)


def _wishart(obj: Any, arguments: Arguments) -> None:
    """Its constructor branches on df even when it does not validate."""
    if is_compiling() or not _compat.in_transform():
        return _construct(obj, arguments)
    with batchable():
        return _construct(obj, arguments)


_MATRICES = {"covariance_matrix": 2, "precision_matrix": 2, "scale_tril": 2}
_RELAXED = {"temperature": 0, "probs": 0, "logits": 0}
_RELAXED_CATEGORICAL = {
    "events": {"temperature": 0, "probs": 1, "logits": 1},
    "construct": _relaxed_categorical,
}
_CORRECTIONS: dict[type, dict[str, Any]] = {
    D.Categorical: {"construct": _categorical},
    D.ContinuousBernoulli: {
        "names": ("probs", "logits", LIMITS),
        "construct": _continuous_bernoulli,
    },
    D.Independent: {"construct": _independent},
    D.LogisticNormal: {"events": {"loc": 1, "scale": 1}},
    D.RelaxedBernoulli: {"events": _RELAXED},
    D.RelaxedOneHotCategorical: _RELAXED_CATEGORICAL,
    D.TransformedDistribution: {"construct": _transformed},
    D.Uniform: {"events": {"low": 0, "high": 0}},
    D.Wishart: {"events": {"df": 0, **_MATRICES}, "construct": _wishart},
    ExpRelaxedCategorical: _RELAXED_CATEGORICAL,
    LogitRelaxedBernoulli: {"events": _RELAXED},
}


def torch_classes(base: type) -> list[type]:
    """The subclasses of `base` that torch.distributions defines."""
    found: dict[type, None] = {}
    subclasses: list[type] = base.__subclasses__()
    for cls in subclasses:
        if cls.__module__.startswith("torch.distributions."):
            found |= dict.fromkeys([cls, *torch_classes(cls)])
    return list(found)


def torch_families() -> dict[type, Family]:
    return {
        cls: dataclasses.replace(from_signature(cls), **_CORRECTIONS.get(cls, {}))
        for cls in torch_classes(Distribution)
        if cls is not D.ExponentialFamily
    }
