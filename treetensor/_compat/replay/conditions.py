"""Run a function again as it first ran: with the same random numbers, autocast and modes.

The backward pass may run after a vmap has ended. torch then opens it again, perhaps at another
level, and a Jacobian adds a vmap of its own. A marker tensor for each vmap tells them apart.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils._python_dispatch import _disable_current_modes

from treetensor._compat import levels
from treetensor._compat.interrupts import function_modes, set_function_modes
from treetensor._compat.keyed.stream import current_stream, run_without_stream
from treetensor._compat.replay.autocast import current_autocasts, with_autocasts
from treetensor._compat.replay.closures import Substitution

# How to get the state of a generator, how to set it, and its state before the first run.
Rewind = tuple[Callable[[], Tensor], Callable[[Tensor], Any], Tensor]


class Conditions:
    """What the result of a function depends on beside its tensors, noted before its first run.

    Attributes:
        markers: For each running vmap, a tensor that it alone maps. `replay` needs them back.
    """

    def __init__(self) -> None:
        stream = current_stream()
        self._stream = stream and stream.copy()
        self._modes = [x for x in _replayed_modes() if not isinstance(x, Substitution)]
        self._autocasts, self._vmaps = current_autocasts(), levels.running_vmaps()
        with _plainly():
            self._rewinds = [] if stream else _global_streams()
        self.markers = [levels.mapped_zero([vmap], torch.bool, "cpu") for vmap in self._vmaps]

    def first_run(self, fn: Callable[[], Any]) -> Any:
        """Call `fn`, and forget the generators that it did not use."""
        with _with_function_modes(_replayed_modes()):
            result = fn()
        with _plainly():
            self._rewinds = [x for x in self._rewinds if not torch.equal(x[0](), x[2])]
        return result

    def rewind_too(self, states: dict[torch.Generator, Tensor]) -> None:
        """Add generators that the first run used, with their states from before."""
        self._rewinds += [(x.get_state, x.set_state, state) for x, state in states.items()]

    def replay(self, fn: Callable[[], Any], markers: Sequence[Tensor]) -> Any:
        """Call `fn` under the conditions of the first run, and restore the present ones."""
        new_levels = {vmap.level: _vmap_level_of(x) for vmap, x in zip(self._vmaps, markers)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(_with_function_modes(self._modes))
            stack.enter_context(with_autocasts(self._autocasts))
            if self._rewinds:
                stack.enter_context(_rewound(self._rewinds))
                kinds = {new_levels[vmap.level]: vmap.randomness for vmap in self._vmaps}
                stack.enter_context(_with_randomness(kinds))
            if self._stream is None:
                return run_without_stream(fn)
            return self._stream.renumbered(new_levels).run(fn)


def _replayed_modes() -> list[Any]:
    return [x for x in function_modes() if getattr(x, "is_replayed", True)]


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """A generator's state must be a plain tensor, which no transform or mode has touched."""
    with levels.without_transforms(), torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _global_streams() -> list[Rewind]:
    """torch's global streams. Asking for that of an unused accelerator would start it."""
    pairs: list[Any] = [(torch.get_rng_state, torch.set_rng_state)]
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and torch.get_device_module(accelerator)
    if module and getattr(module, "is_initialized", module.is_available)():
        for i in range(module.device_count()):
            get, put = module.get_rng_state, module.set_rng_state
            pairs.append((functools.partial(get, device=i), functools.partial(put, device=i)))
    return [(get, put, get()) for get, put in pairs]


@contextlib.contextmanager
def _rewound(rewinds: list[Rewind]) -> Iterator[None]:
    with _plainly():
        present = [get() for get, _, _ in rewinds]
    try:
        with _plainly():
            for _, put, state in reversed(rewinds):  # a generator listed twice gets its first
                put(state)
        yield
    finally:
        with _plainly():
            for (_, put, _), state in zip(rewinds, present):
                put(state)


def _vmap_level_of(marker: Tensor) -> int:
    return _functorch.maybe_get_level(next(filter(levels.is_batched, levels.unwrapping(marker))))


@contextlib.contextmanager
def _with_randomness(kinds: dict[int, str]) -> Iterator[None]:
    """Set the `randomness` of the vmaps at these levels. Any other is new, and shares its draws."""
    running = levels.running_vmaps()
    sizes = {x.level: x.size for x in running if x.randomness != kinds.get(x.level, "same")}
    if not sizes:
        yield
        return
    depth = min(sizes) - 1
    layers = _pop_layers(depth)
    try:
        for level, layer in enumerate(layers, depth + 1):
            if level in sizes:  # a vmap cannot be changed, so another takes its place
                _functorch._vmap_increment_nesting(sizes[level], kinds.get(level, "same"))
            else:
                _functorch.push_dynamic_layer_stack(layer)
        yield
    finally:
        _pop_layers(depth)
        for layer in layers:
            _functorch.push_dynamic_layer_stack(layer)


def _pop_layers(depth: int) -> list[Any]:
    count = _functorch.get_dynamic_layer_stack_depth() - depth
    return [_functorch.pop_dynamic_layer_stack() for _ in range(count)][::-1]


@contextlib.contextmanager
def _with_function_modes(modes: list[Any]) -> Iterator[None]:
    present = function_modes()
    try:
        set_function_modes(modes)
        yield
    finally:
        set_function_modes(present)


def without_function_modes() -> contextlib.AbstractContextManager[None]:
    """A context in which no function mode sees torch calls, unless it is entered there."""
    return _with_function_modes([])
