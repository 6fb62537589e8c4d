"""Split a step into groups of leaves that are alike, and do arithmetic on a whole group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treetensor import _compat
from treetensor._compat.list_kernels import add_all, can_fuse, multiply_all
from treetensor._plates.core.frame import EMPTY, Frame
from treetensor._plates.core.plated import Plated, data_and_axes, frame_of, merged_frame
from treetensor._tree.lifted_values import raw_of, wide_dtype
from treetensor.optim._leaves import ParamLeaves
from treetensor.optim._rates import LeafRates

# A group ends once it has this many entries, which bounds the temporaries of a large model.
MAX_GROUP_ENTRIES = 2**22


class LeafGroup:
    """Leaves of one dtype, device and setting, with their values in the dtype of the moments.

    Attributes:
        positions: Where they stand among the distinct trained tensors.
        params: Their parameters, in their own dtype.
        grads: Their gradients.
        moments: A list of tensors for each kind of moment.
        settings: The optimizer's settings for these leaves, as floats, tensors or `Plated`.
        fused: Whether the kernels for whole lists can be used.
    """

    def __init__(
        self,
        positions: list[int],
        columns: list[list[Any]],
        settings: dict[str, Any],
        uniform: bool,
    ) -> None:
        if len(positions) < len(columns[0]):
            columns = [[column[i] for i in positions] for column in columns]
        self.positions, self.params = positions, columns[0]
        first = raw_of(self.params[0])
        self.dtype, self.device = wide_dtype(first.dtype), first.device
        self.real_dtype = real_dtype(self.dtype)
        tensors = [x for x in settings.values() if not isinstance(x, (float, bool))]
        self.fused = can_fuse(sum(columns, tensors)) and not any([x.ndim for x in tensors])
        self.settings = {name: self._setting(x) for name, x in settings.items()}
        self._is_wide = uniform and first.dtype == self.dtype
        self.grads, *self.moments = [self.widened(column) for column in columns[1:]]

    def _setting(self, value: Any) -> Any:
        if isinstance(value, (float, bool)):
            return value
        can_read = self.fused and value.is_cpu and not _compat.values_hidden()
        return float(value) if can_read else value

    def widened(self, values: list[Any]) -> list[Any]:
        return values if self._is_wide else cast(values, self.dtype)

    def factor(self, value: Any) -> Any:
        """A setting in the precision and on the device of the moments."""
        if isinstance(value, float):
            return value
        if value.dtype == self.real_dtype and value.device == self.device:
            return value
        return value.to(device=self.device, dtype=self.real_dtype)

    def scale(self, values: list[Any], factor: Any) -> list[Any]:
        """Each value times `factor`."""
        factor = self.factor(factor)
        if not self.fused:
            return [x * factor for x in values]
        return multiply_plain(values, factor)

    def add(self, values: list[Any], others: list[Any], factor: Any = 1.0) -> list[Any]:
        """Each value plus `factor` times its partner. The sums are laid out like `values`."""
        if not isinstance(factor, float):
            others, factor = self.scale(others, factor), 1.0
        if self.fused:
            return list(add_all(values, others, alpha=factor))
        return [torch.add(x, y, alpha=factor) for x, y in zip(values, others)]


def multiply_plain(tensors: list[Tensor], factor: float | Tensor) -> list[Tensor]:
    """Multiply ordinary tensors of one dtype and device, in one call."""
    if isinstance(factor, float) and tensors[0].is_cpu:
        # The CPU kernel would convert a number anew for each tensor.
        factor = torch.scalar_tensor(factor, dtype=tensors[0].dtype, device="cpu")
    return list(multiply_all(tensors, factor))


def real_dtype(wide: torch.dtype) -> torch.dtype:
    return torch.float64 if wide in (torch.float64, torch.complex128) else torch.float32


def cast(values: list[Any], dtype: torch.dtype) -> list[Any]:
    return [x if x.dtype == dtype else x.to(dtype) for x in values]


def is_zero(setting: Any) -> bool:
    """Whether a setting is the number 0. A tensor that is 0 may still need its derivative."""
    return isinstance(setting, float) and setting == 0


def safe_sqrt(value: Any) -> Any:
    """The square root, with a derivative of 0 in place of the infinite one at 0."""
    if not (torch.compiler.is_compiling() or _compat.is_differentiated(raw_of(value))):
        return value.sqrt()
    zero = value == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, value).sqrt())


def sweep_of(settings: dict[str, Any]) -> Frame:
    """The plates of all the settings."""
    plates = EMPTY
    for x in settings.values():
        if not isinstance(x, (float, bool)):
            plates = plates.merge(merged_frame(x.values if isinstance(x, LeafRates) else [x]))
    return plates


def at_step(settings: dict[str, Any], count: Any, params: ParamLeaves) -> dict[str, Any]:
    """The settings with `LeafRates` for the learning rate and the weight decay."""
    rates = {
        name: LeafRates(settings[name], name, count, params) for name in ("lr", "weight_decay")
    }
    return {**settings, **rates}


def _group_positions(
    params: ParamLeaves, grads: list[Any], rates: list[LeafRates]
) -> list[list[int]]:
    """Sort the distinct leaves that have a gradient by dtype, device and rates."""
    if params.uniform and all([x.choices is None for x in rates]):
        groups = [params.numbers]
    else:
        by_kind: dict[Any, list[int]] = {}
        for i, leaf in enumerate(params.tensors):
            if grads[i] is not None:
                tensor = raw_of(leaf)
                kind = tensor.dtype, tensor.device, *[x.choice(i) for x in rates]
                by_kind.setdefault(kind, []).append(i)
        groups = list(by_kind.values())
    if torch.compiler.is_compiling():
        return groups
    if params.uniform and sum(map(Tensor.numel, grads)) <= MAX_GROUP_ENTRIES:
        return groups
    return [part for group in groups for part in _split_by_size(group, grads)]


def _split_by_size(positions: list[int], grads: list[Any]) -> list[list[int]]:
    parts: list[list[int]] = []
    entries = MAX_GROUP_ENTRIES
    for i in positions:
        if entries >= MAX_GROUP_ENTRIES:
            parts.append([])
            entries = 0
        parts[-1].append(i)
        entries += raw_of(grads[i]).numel()
    return parts


def step_groups(
    step: Callable[[LeafGroup], list[list[Any]]],
    params: ParamLeaves,
    grads: list[Any],
    moments: list[list[Any]],
    settings: dict[str, Any],
) -> list[Any]:
    """Run `step`, which gives a group's updates and new moments, and build the tree of each.

    `settings` comes from `at_step`. A leaf with no gradient keeps its moments.
    """
    rates = {name: x for name, x in settings.items() if isinstance(x, LeafRates)}
    moments = [params.per_tensor(column) for column in moments]
    results: list[list[Any]] = [[None] * len(grads), *[list(column) for column in moments]]
    columns = [params.tensors, grads, *moments]
    for positions in _group_positions(params, grads, list(rates.values())):
        chosen = {name: x.values[x.choice(positions[0])] for name, x in rates.items()}
        group = LeafGroup(positions, columns, {**settings, **chosen}, params.uniform)
        new = step(group)
        if group.params[0].dtype != group.dtype:
            new[0] = cast(new[0], group.params[0].dtype)
        if len(positions) == len(grads):
            results = new
            continue
        for result, values in zip(results, new):
            for i, value in zip(positions, values):
                result[i] = value
    sweep = sweep_of(settings)
    # Each element of a sweep is a model of its own, so every update gets all the sweep's plates.
    if not sweep.is_empty:
        results[0] = [None if x is None else _with_plates(x, sweep) for x in results[0]]
    return [params.build_updates(results[0]), *[params.build(x) for x in results[1:]]]


def _with_plates(value: Any, plates: Frame) -> Plated:
    data, axes = data_and_axes(value)
    return Plated(data, frame_of(value).merge(plates), axes)
