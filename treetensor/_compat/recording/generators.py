"""Follow torch's generators through a run.

No operator shows that a generator was rewound, as a checkpoint does before it draws again. So each
state is noted. If an earlier one comes back, the record gets steps that save it and restore it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from treetensor._compat import levels
from treetensor._compat.recording.record import Buffer, Step, Unrecordable, View


class _Generator:
    """`states` has the view that holds each state that it was in, and `last` is the latest."""

    def __init__(self, get: Callable[[], Tensor], put: Callable[[Tensor], Any]) -> None:
        self.get, self.put, self.start = get, put, get()
        self.states: dict[int, View] = {}
        self.last, self.has_drawn = 0, False

    def read(self) -> tuple[Tensor, int]:
        """The state, and a hash of it."""
        with _disable_current_modes(), levels.without_transforms():
            state = self.get()
            return state, hash(state.numpy().tobytes())


class Generators:
    """The default generators and the `given` ones, whose steps go to `recorder`."""

    def __init__(self, given: Sequence[torch.Generator], recorder: Any) -> None:
        self._recorder = recorder
        self._known: dict[Any, _Generator] = {}
        for x in [torch.default_generator, *given]:
            self._known[x._cdata] = _Generator(x.get_state, x.set_state)  # type: ignore[attr-defined]
        self._known[torch.device("cpu")] = next(iter(self._known.values()))
        accelerator = torch.accelerator.current_accelerator()
        module = accelerator and torch.get_device_module(accelerator)
        # Asking for the state of an unused accelerator would start it.
        if accelerator and module and getattr(module, "is_initialized", module.is_available)():
            for i in range(module.device_count()):
                self._known[torch.device(accelerator.type, i)] = _Generator(
                    functools.partial(module.get_rng_state, device=i),
                    functools.partial(module.set_rng_state, device=i),
                )
        for generator in self._all():
            self._note_state(generator)

    def _all(self) -> list[_Generator]:
        return list(dict.fromkeys(self._known.values()))

    def before_draw(self, given: Any, device: torch.device) -> _Generator:
        if device.type != "cpu" and device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        generator = self._known.get(device if given is None else given._cdata)
        if generator is None:
            raise Unrecordable(
                "draws from a generator that it makes itself. Draw inside random.seeded"
            )
        self._follow_rewind(generator)
        return generator

    def after_draw(self, generator: _Generator) -> None:
        generator.has_drawn = True
        self._note_state(generator)

    def _used(self) -> list[_Generator]:
        """Those that the run drew from. Any other may have been moved by another thread."""
        return [x for x in self._all() if x.has_drawn]

    def follow_rewinds(self) -> None:
        for generator in self._used():
            self._follow_rewind(generator)

    def note_states(self) -> None:
        for generator in self._used():
            self._note_state(generator)

    def finish(self) -> list[tuple[Callable[[], Tensor], Callable[[Tensor], Any]]]:
        self.follow_rewinds()
        return [(x.get, x.put) for x in self._used()]

    def rewind_to_start(self) -> None:
        for generator in self._used():
            generator.put(generator.start)

    def _note_state(self, generator: _Generator) -> None:
        state, generator.last = generator.read()
        if generator.last not in generator.states:
            view = generator.states[generator.last] = Buffer(state, 0).root
            self._recorder.add(Step(generator.get, (), results={(): view}))

    def _follow_rewind(self, generator: _Generator) -> None:
        now = generator.read()[1]
        if now == generator.last:
            return
        if now not in generator.states:
            raise Unrecordable(
                "seeds torch's generator, or shares it with another thread. Draw inside "
                "random.seeded"
            )
        self._recorder.add(Step(generator.put, (generator.states[now],), has_effect=True))
        generator.last = now
