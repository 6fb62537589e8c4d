"""The settings of optimizers and schedules: how they are held, and how they are checked."""

import math
import numbers
from typing import Any, TypeVar

import torch
from torch import Tensor

from treetensor import _compat
from treetensor._plates.core.plated import Plated
from treetensor._tree.describe import describe
from treetensor._tree.lifted_values import raw_of
from treetensor._tree.registry import Node, register
from treetensor._tree.walk import is_node

Scalar = float | Tensor | Plated
T = TypeVar("T", bound="Configured")


class Configured:
    """An object made of named settings. Tensors and trees are its children, and the rest static."""

    # The second is remembered, because a transform may rebuild the node with ints as children.
    _settings: dict[str, Any]
    _child_names: tuple[str, ...]
    _static_names: tuple[str, ...] = ()  # settings that are static although they are trees

    def __init__(self, **settings: Any) -> None:
        names = [name for name, x in settings.items() if isinstance(x, Tensor) or is_node(x)]
        self._settings = settings
        self._child_names = tuple([name for name in names if name not in self._static_names])

    def __repr__(self) -> str:
        settings = ", ".join([f"{name}={describe(x)}" for name, x in self._settings.items()])
        return f"{type(self).__name__}({settings})"


def as_node(cls: type[T]) -> type[T]:
    """Register a class of optimizers or schedules."""

    def flatten(node: T) -> tuple[list[Any], Any]:
        settings, names = node._settings, node._child_names
        static = tuple([(name, x) for name, x in settings.items() if name not in names])
        return [settings[name] for name in names], (names, static)

    def unflatten(aux: Any, children: Any) -> T:
        node = object.__new__(cls)
        node._settings, node._child_names = dict([*zip(aux[0], children), *aux[1]]), aux[0]
        return node

    register(Node(cls, f"treetensor.optim.{cls.__name__}", flatten, unflatten, lambda aux: aux[0]))
    return cls


def find_problem(value: Any, limit: float | None, wait: bool) -> tuple[type[Exception], str] | None:
    """The class and the end of the error for a setting, or None if it lies in [0, `limit`).

    A tensor on an accelerator is read only if the caller can `wait` for the device.
    """
    tensor = raw_of(value)
    is_tensor = isinstance(tensor, Tensor)
    if isinstance(value, bool) or (is_tensor and tensor.dtype == torch.bool):
        return TypeError, "A bool would count as 1. For a mask, give numbers, with 0.0 for False."
    if tensor.is_complex() if is_tensor else not isinstance(value, numbers.Real):
        return TypeError, "Give a real number, a tensor or a Plated."
    fix = "Give a value of 0 or more" + ("." if limit is None else f", and below {limit}.")
    if is_tensor and not (wait or tensor.is_cpu):
        return None
    valid = tensor >= 0 if limit is None else (tensor >= 0) & (tensor < limit)
    return None if holds(valid, f"an optimizer has a bad setting. {fix}") else (ValueError, fix)


def holds(condition: Any, message: str, wait: bool = True) -> bool:
    """Whether `condition` is true throughout. If it cannot be read, the device asserts it."""
    tensor = raw_of(condition)
    if not isinstance(tensor, Tensor):
        return bool(tensor)
    if not (_compat.values_hidden() or tensor.is_meta) and (wait or tensor.is_cpu):
        return bool(_compat.all_true(tensor))
    if not _compat.in_transform():  # the assertion has no vmap rule
        _compat.assert_async(tensor.all(), f"treetensor: {message}")
    return True


def checked_scalar(value: Any, name: str, limit: float | None = math.inf) -> Any:
    """A setting that is one value for all leaves, with any number as a float."""
    problem = find_problem(value, limit, wait=True)
    if problem is None and isinstance(value, (Tensor, Plated)) and value.ndim:
        problem = ValueError, "Give one value. For a sweep, make the axis a plate with tt.tag."
    if problem is not None:
        raise problem[0](f"{name} is {describe(value)}. {problem[1]}")
    return value if isinstance(value, (Tensor, Plated)) else float(value)


def checked_betas(betas: Any) -> dict[str, Any]:
    if not (isinstance(betas, (tuple, list)) and len(betas) == 2):
        raise ValueError(f"betas is {describe(betas)}. Give a pair, such as (0.9, 0.999).")
    return {f"beta{i + 1}": checked_scalar(x, f"betas[{i}]", 1) for i, x in enumerate(betas)}


def checked_count(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} is {describe(value)}. Give an int of {least} or more.")
    return int(value)


def checked_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(
            f"{name} is {describe(value)}. Give True or False, and pass weight_decay by name."
        )
    return value


def is_zero(setting: Any) -> bool:
    """Whether a setting is the number 0. A tensor that is 0 may still need its derivative."""
    return isinstance(setting, float) and setting == 0


def beside(value: Any, device: torch.device) -> Any:
    """`value` where it can meet tensors on `device`. A copy would make the host wait."""
    if isinstance(value, float) or value.device == device:
        return value
    stays = type(value) is Tensor and value.is_cpu and not (value.ndim or _compat.is_mapped(value))
    return value if stays else value.to(device)
