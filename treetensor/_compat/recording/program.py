"""Run a record again, and leave no trace if that fails."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from treetensor._compat import levels
from treetensor._compat.recording.memory import storage_id
from treetensor._compat.recording.record import Record, View
from treetensor._compat.recording.simplify import simplify
from treetensor._compat.recording.source import Differs, write_function

form_of = operator.attrgetter("__class__", "shape", "dtype", "device", "requires_grad")
_GLOBAL_HOOKS = [
    x
    for name, x in vars(torch.nn.modules.module).items()
    if name.startswith("_global_") and name.endswith("_hooks")
]
# The attribute in which a tensor keeps the hooks on its gradient.
GRADIENT_HOOKS = "_backward_hooks"


def _places(tensors: Sequence[Tensor]) -> list[Any]:
    """All that `tensor.data = other` or an in-place change of shape could change."""
    storages, offsets = map(storage_id, tensors), map(Tensor.storage_offset, tensors)
    return [*map(form_of, tensors), *map(Tensor.stride, tensors), *storages, *offsets]


def first_equal(values: Sequence[Any]) -> tuple[int, ...]:
    """For each value, the position of the first that equals it."""
    firsts: dict[Any, int] = {}
    return tuple([firsts.setdefault(x, i) for i, x in enumerate(values)])


def can_record() -> bool:
    """Whether no transform, tracer or mode needs to see the function's calls."""
    if not levels.is_eager() or levels.in_plain_gradient() or levels.in_dual_level():
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return not modes or all([type(x).__name__ == "DeviceContext" for x in modes])


def settings() -> tuple[Any, ...]:
    """The settings of torch that decide which operators a function runs."""
    is_casting = torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch._C._len_torch_function_stack() and torch.get_default_device(),
        is_casting
        and tuple([_autocast(x) for x in ("cpu", "cuda", "mps", "xpu", "privateuseone")]),
        torch.distributions.Distribution._validate_args,
        tuple(itertools.chain(*_GLOBAL_HOOKS)),
        torch._C._get_deterministic_algorithms(),
        torch._C._get_mkldnn_enabled(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
    )


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


class Program:
    """A record that is ready to run.

    Args:
        inputs: The tensors that the function was called with.
        closed_over: The other tensors from outside that it used.
    """

    def __init__(
        self,
        record: Record,
        inputs: Sequence[Tensor],
        closed_over: list[tuple[Tensor, View]],
        backend: str | None,
    ) -> None:
        self._closed_over = [tensor for tensor, _ in closed_over]
        self._places = _places(self._closed_over)
        outer = [*record.inputs, *[view for _, view in closed_over]]
        self._written = [i for i, view in enumerate(outer) if view.buffer.is_written]
        # Code that writes may have looked at what overlaps, to decide on a copy.
        self._sharing = self._written and _sharing([*inputs, *self._closed_over])
        self._generators = record.generators
        with torch._C._DisableAutocast(), torch.inference_mode(False), torch.no_grad():
            simplify(record)
            if backend is not None:
                from treetensor._compat.recording.fusion import fuse  # noqa: PLC0415 (slow import)

                fuse(record)
            self._function = write_function(record)

    def run(self, inputs: list[Tensor]) -> list[Tensor] | str:
        """The outputs. If the record does not hold for this call, what has changed instead."""
        if self._closed_over and _places(self._closed_over) != self._places:
            return "a tensor that it closes over has another shape, dtype or memory"
        outer = [*inputs, *self._closed_over] if self._written else []
        if outer and _sharing(outer) != self._sharing:
            return "other tensors share their memory"
        states = [get() for get, _ in self._generators]
        undo: list[Any] = []
        try:
            with torch._C._DisableAutocast():  # the record has the casts already
                return self._function(inputs, undo)
        except Exception as error:  # the function may catch it, or word it better
            if None in undo:
                raise
            for target, before in reversed(undo):
                target.detach().copy_(before)
            undo.clear()
            for (_, put), state in zip(self._generators, states):
                put(state)
            if isinstance(error, Differs):
                return f"it reads a tensor's value into Python at {error}, and that changes"
            return f"its operators raise {error!r}"
        finally:
            if undo:
                increment_version([outer[i] for i in self._written])


def _sharing(tensors: list[Tensor]) -> tuple[int, ...]:
    return first_equal(list(map(storage_id, tensors)))
