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

from treetensor._compat import levels
from treetensor._compat.keyed.stream import current_stream, run_without_stream, vmap_sizes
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
        self._modes = [x for x in _function_modes() if not isinstance(x, Substitution)]
        accelerator = torch.accelerator.current_accelerator()
        devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
        self._casts = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in devices
        ]
        sizes = vmap_sizes()
        self._randomness = _vmap_randomness()
        with _plainly():
            self._rewinds = [] if stream else _global_streams(accelerator)
            flags = [torch.zeros(size, dtype=torch.bool, device="cpu") for size in sizes.values()]
        self.markers = [_functorch._add_batch_dim(x, 0, level) for x, level in zip(flags, sizes)]

    def first_run(self, fn: Callable[[], Any]) -> Any:
        """Call `fn`. It draws what it would draw without us."""
        stream = current_stream()
        if stream is None:
            result = fn()
            with _plainly():
                self._rewinds = [x for x in self._rewinds if not torch.equal(x[0](), x[2])]
            return result
        own = stream.copy()
        result = stream.run_on(own, fn)
        stream.count = own.count
        return result

    def rewind_too(self, states: dict[torch.Generator, Tensor]) -> None:
        """Add generators that the first run used, with their states from before."""
        self._rewinds += [(x.get_state, x.set_state, state) for x, state in states.items()]

    def replay(self, fn: Callable[[], Any], markers: Sequence[Tensor]) -> Any:
        """Call `fn` under the conditions of the first run, and restore the present ones."""
        new_levels = dict(zip(self._randomness, map(_vmap_level_of, markers)))
        with contextlib.ExitStack() as stack:
            stack.enter_context(_with_function_modes(self._modes))
            for device, dtype, enabled in self._casts:
                if enabled or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
            if self._rewinds:
                stack.enter_context(_rewound(self._rewinds))
                kinds = {new: self._randomness[old] for old, new in new_levels.items()}
                stack.enter_context(_with_randomness(kinds))
            if self._stream is None:
                return run_without_stream(fn)
            return self._stream.renumbered(new_levels).run(fn)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    with levels.without_transforms(), torch._C.DisableTorchFunction():
        yield


def _global_streams(accelerator: torch.device | None) -> list[Rewind]:
    """torch's global streams. Asking for that of an unused accelerator would start it."""
    pairs: list[Any] = [(torch.get_rng_state, torch.set_rng_state)]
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
            for _, put, state in reversed(rewinds):  # of two for one generator, the first is older
                put(state)
        yield
    finally:
        with _plainly():
            for (_, put, _), state in zip(rewinds, present):
                put(state)


def _vmap_level_of(marker: Tensor) -> int:
    while not levels.is_batched(marker):
        marker = _functorch.get_unwrapped(marker)
    return _functorch.maybe_get_level(marker)


def _vmap_randomness() -> dict[int, str]:
    """The `randomness` of each running vmap, by level, outermost first."""
    stack = _functorch.get_interpreter_stack() or ()
    maps = [_functorch.CVmapInterpreterPtr(x) for x in stack if x.key() == levels.VMAP]
    return {vmap.level(): vmap.randomness().name.lower() for vmap in maps}


@contextlib.contextmanager
def _with_randomness(kinds: dict[int, str]) -> Iterator[None]:
    """Set the `randomness` of the vmaps at these levels. Any other is new, and shares its draws."""
    vmaps = [level for level, now in _vmap_randomness().items() if now != kinds.get(level, "same")]
    if not vmaps:
        yield
        return
    sizes, depth = vmap_sizes(), min(vmaps) - 1
    layers = _pop_layers(depth)
    try:
        for level, layer in enumerate(layers, depth + 1):
            if level in vmaps:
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


_function_modes = torch.overrides._get_current_function_mode_stack


@contextlib.contextmanager
def _with_function_modes(modes: list[Any]) -> Iterator[None]:
    present = _function_modes()
    try:
        _set_function_modes(modes)
        yield
    finally:
        _set_function_modes(present)


def _set_function_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def without_function_modes() -> contextlib.AbstractContextManager[None]:
    """A context in which no function mode sees torch calls, unless it is entered there."""
    return _with_function_modes([])
