"""A rebuilt distribution: it stores its leaves, and runs its constructor when first used.

Unflatten may only store, since torch.func passes placeholders and marks leaves for gradients
afterwards. So the object starts as a recipe in its `__dict__`, of builtin values so that it can
be pickled, and the hooks in `hooks.py` finish it at the first attribute that is missing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution, Transform

from treetensor import _compat
from treetensor._compat.names import VALIDATE
from treetensor._distributions.families import FAMILIES
from treetensor._distributions.plated import TWIN
from treetensor._errors import StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import Lifted

# The attribute names of the children, the other arguments as (name, value) pairs, and how many
# axes the first child has beyond the batch.
Form = tuple[tuple[str, ...], tuple[tuple[str, Any], ...], int]
UNCUT = -1  # in place of that number, where the leaves cannot share their leading axes

RECIPE = "_tt_recipe"  # (form, children), for as long as they describe the object
STAGE = "_tt_stage"  # present until the constructor has run
UNBUILT, RAW = "unbuilt", "raw"


def stored_arguments(obj: Any) -> dict[str, Any]:
    """The constructor's arguments in a recipe, by attribute name."""
    (names, constants, _), children = obj.__dict__[RECIPE]
    arguments = dict(zip(names, children))
    if constants:
        arguments.update(constants)
    return arguments


def _can_build(obj: Any) -> bool:
    """False for a derivative, and where placeholders, holes or trees stand for the tensors."""
    state = obj.__dict__
    stage = state.get(STAGE)
    if stage != UNBUILT:
        return stage is None
    form, children = state[RECIPE]
    for name, child in zip(form[0], children):
        if isinstance(child, (Tensor, Lifted)):
            continue
        if name in FAMILIES[type(obj)].events:
            return False
        if not (isinstance(child, (list, Transform)) or _is_usable(child)):
            return False
    return True


def _is_usable(child: Any) -> bool:
    return isinstance(child, Distribution) and _can_build(child)


def construct(cls: type, arguments: dict[str, Any]) -> Any:
    fresh: Any = object.__new__(cls)
    # What is derived now serves all later calls, whatever the mode of the first.
    if torch.is_grad_enabled():
        FAMILIES[cls].construct(fresh, arguments)
    else:
        with torch.enable_grad() if is_compiling() else torch.inference_mode(False):
            FAMILIES[cls].construct(fresh, arguments)
    return fresh


def build(obj: Any) -> bool:
    """Run the constructor of an object that has a `STAGE`. False if it holds no parameters."""
    if not _can_build(obj):
        return False
    # Built aside and copied in, so that another thread sees each attribute finished or missing.
    fresh, state = construct(type(obj), stored_arguments(obj)), obj.__dict__
    if FAMILIES[type(obj)].checked:
        _check_batch(fresh, *state[RECIPE])
    traced = is_compiling()  # torch 2.11 cannot trace setdefault, which threads need
    for name, value in _compat.attributes(fresh).items():
        if name == VALIDATE:
            continue
        if not traced:
            state.setdefault(name, value)
        elif name not in state:
            state[name] = value
    _compat.discard(obj, STAGE)
    return True


def _check_batch(fresh: Any, form: Form, children: Sequence[Any]) -> None:
    """A class from outside torch may take its batch shape from a constant, or have none."""
    if form[2] == UNCUT:
        return
    shape = tuple(axes_of(children[0]))
    expected = shape[: len(shape) - form[2]]
    if tuple(fresh.batch_shape) != expected:
        raise StructureError(
            f"The parameters of this {type(fresh).__name__} have the batch shape {expected}, but "
            f"its constructor gives {tuple(fresh.batch_shape)}. Only a class that takes its batch "
            "shape from its parameters can be cut, joined or mapped."
        )


def axes_of(child: Any) -> Sequence[int]:
    return child.batch_shape if isinstance(child, Distribution) else getattr(child, "shape", ())


def not_built_error(obj: Any, name: str) -> AttributeError:
    held, fix = "something other than tensors", "or use tt.tree_leaves"
    if obj.__dict__[STAGE] == RAW:
        held, fix = "derivatives", "or make the parameters the first tree of tree_map"
    return AttributeError(
        f"This {type(obj).__name__} holds {held} in place of its parameters, so it has no "
        f"{name!r}. Read {' or '.join(f'.{key}' for key in stored_arguments(obj))}, {fix}."
    )


def mark_raw(obj: Any) -> None:
    """Keep the constructor from running: it would normalise a derivative, or reject it."""
    if STAGE in obj.__dict__:
        obj.__dict__[STAGE] = RAW
        for name, value in stored_arguments(obj).items():
            obj.__dict__[name] = value
        if TWIN in obj.__dict__:
            mark_raw(obj.__dict__[TWIN])


def show_rebuilt(obj: Any) -> str:
    arguments = ", ".join(
        f"{name}: {_brief(value)}" for name, value in stored_arguments(obj).items()
    )
    return f"{type(obj).__name__}({arguments})"


def _brief(value: Any) -> str:
    return repr(value) if isinstance(value, (Distribution, Transform)) else describe(value)
