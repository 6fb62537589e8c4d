"""Functions of the step count that are nodes, so that they can be swept and saved."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from treetensor._compat.widest_float import widest_float
from treetensor._tree.describe import describe
from treetensor._tree.lifted_values import TENSORS
from treetensor.optim._settings import Configured, Scalar, as_node, checked_scalar, holds, is_zero

Schedule = Callable[[Any], Any]


def _as_float(count: Any) -> Any:
    count = count if isinstance(count, TENSORS) else torch.tensor(count)
    return count.to(widest_float(count.device))


@as_node
class LinearSchedule(Configured):
    def __call__(self, count: Any) -> Any:
        start, end, steps = [self._settings[name] for name in ("start", "end", "steps")]
        done = (_as_float(count) / steps).clamp(0, 1)
        return start * (1 - done) + end * done


@as_node
class CosineSchedule(Configured):
    def __call__(self, count: Any) -> Any:
        peak, steps, warmup, end = [self._settings[x] for x in ("peak", "steps", "warmup", "end")]
        count = _as_float(count)
        done = ((count - warmup) / (steps - warmup)).clamp(0, 1)
        fall = end + (peak - end) * (done * (math.pi / 2)).cos().square()
        if is_zero(warmup):
            return fall
        return torch.where(count < warmup, peak * count / (warmup + (warmup == 0)), fall)


@as_node
class JoinedSchedules(Configured):
    """Each boundary is a setting of its own, so that a number is static and a tensor a leaf."""

    def __call__(self, count: Any) -> Any:
        count = count if isinstance(count, TENSORS) else torch.tensor(count)
        first, *later = self._settings["schedules"]
        zero = _as_float(count) * 0  # a schedule may give a number, which `where` would round
        value = first(count) + zero
        for i, schedule in enumerate(later):
            start = self._settings[f"boundary{i}"]
            value = torch.where(count < start, value, schedule((count - start).clamp(min=0)) + zero)
        return value


def _checked_steps(value: Any, name: str, least: Any, rule: str) -> Any:
    steps, fix = checked_scalar(value, name), f"Give a whole number of steps, {rule}."
    if not holds((steps >= least) & (steps % 1 == 0), f"a schedule has a bad {name}. {fix}"):
        raise ValueError(f"{name} is {describe(value)}. {fix}")
    return steps


def linear_schedule(start: Scalar, end: Scalar, steps: Scalar) -> Schedule:
    """Make a schedule that goes from `start` to `end` in a straight line, and stays there.

    Args:
        start, end: Its first and last value. Each argument may be a tensor or a `Plated` too.
        steps: The count at which it reaches `end`.

    Returns:
        A node that is a function of the step count.

    Raises:
        ValueError: If a value is negative, or there are no steps.

    >>> tt.optim.linear_schedule(1.0, 0.0, 2)(torch.arange(4)).float()
    tensor([1.0000, 0.5000, 0.0000, 0.0000])
    """
    start, end = checked_scalar(start, "start"), checked_scalar(end, "end")
    return LinearSchedule(
        start=start, end=end, steps=_checked_steps(steps, "steps", 1, "1 or more")
    )


def cosine_schedule(peak: Scalar, steps: Scalar, warmup: Scalar = 0, end: Scalar = 0.0) -> Schedule:
    """Make a schedule that rises from 0 in a straight line, and then falls along half a cosine.

    Args:
        peak, end: Its highest and last value. Each argument may be a tensor or a `Plated` too.
        steps: The count at which it reaches `end`, which includes the warm-up.
        warmup: The count at which it reaches `peak`.

    Returns:
        A node that is a function of the step count.

    Raises:
        ValueError: If a value is negative, or no steps follow the warm-up.

    >>> tt.optim.cosine_schedule(1.0, 5, warmup=2)(torch.arange(5)).float()
    tensor([0.0000, 0.5000, 1.0000, 0.7500, 0.2500])
    """
    peak, end = checked_scalar(peak, "peak"), checked_scalar(end, "end")
    warmup = _checked_steps(warmup, "warmup", 0, "not a fraction of them")
    steps = _checked_steps(steps, "steps", warmup + 1, "more than the warm-up, which they include")
    return CosineSchedule(peak=peak, steps=steps, warmup=warmup, end=end)


def join_schedules(schedules: Sequence[Any], boundaries: Sequence[Scalar]) -> Schedule:
    """Make a schedule that runs several in turn. Each counts its steps from 0.

    Args:
        schedules: Schedules, or constant values.
        boundaries: The counts at which the second and the later ones start. Each may be a tensor
            or a `Plated` too.

    Returns:
        A node that is a function of the step count.

    Raises:
        ValueError: If the boundaries do not rise, or are not one fewer than the schedules.

    >>> falling = tt.optim.linear_schedule(0.5, 0.0, 2)
    >>> tt.optim.join_schedules([1.0, falling], [1])(torch.arange(3)).float()
    tensor([1.0000, 0.5000, 0.2500])
    """
    if not isinstance(boundaries, Sequence) or len(boundaries) != len(schedules) - 1:
        raise ValueError(
            f"boundaries is {describe(boundaries)}, for {len(schedules)} schedules. Give a list "
            "with the count at which each one after the first starts."
        )
    starts = {}
    last: Any = 0
    for i, boundary in enumerate(boundaries):
        last = _checked_steps(boundary, f"boundaries[{i}]", last, f"{describe(last)} or more")
        last = starts[f"boundary{i}"] = int(last) if isinstance(last, float) else last.long()
    parts = [x if callable(x) else linear_schedule(x, x, 1) for x in schedules]
    return JoinedSchedules(schedules=tuple(parts), **starts)
