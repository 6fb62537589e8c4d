"""The state of one call of a seeded function: its keys, and how many draws it has made.

While a stream runs, its thread carries one more dispatch key, on which `keyed_operators` puts a
kernel for each random operator. That key comes before torch.func's, so the kernels see mapped
tensors as the user's code does, and before vmap can refuse to draw. All other operators skip it at
no cost. A function mode would miss the noise inside composite calls, and slow every other call.
"""

import copy
import functools
import hashlib
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.compiler import is_dynamo_compiling

from treetensor._compat import levels

# torch sets this key aside for modes that live outside it, and has no kernels on it.
DISPATCH_KEY_NAME = "TESTING_ONLY_GenericMode"
DISPATCH_KEY: Any = torch._C._parse_dispatch_key(DISPATCH_KEY_NAME)
_DISPATCH_KEYS = torch._C.DispatchKeySet(DISPATCH_KEY)
_TRACING_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
_dispatch_mode = torch._C._get_dispatch_mode
_CPU = torch.device("cpu")
_STOCK_CHECKPOINT = "torch.utils.checkpoint"
# These give every chunk of a vmap the same numbers by rewinding the global stream.
_CHUNKED_MAPS = {
    ("torch._functorch.vmap", "_chunked_vmap"),
    ("treetensor._plates.transforms.vmap", "_map_chunks"),
}


class _Running(threading.local):
    stream: "Stream | None" = None


_running = _Running()


def current_stream() -> "Stream | None":
    """The stream of the innermost seeded function that this thread is running."""
    return None if is_dynamo_compiling() else _running.stream


def on_side_stream(*functions: Callable[..., Any]) -> Sequence[Callable[..., Any]]:
    """The functions, made to draw from the start of one new stream inside a seeded function.

    This is for branches and loops, of which a mapped predicate runs more than an element needs.
    Their numbers, and those drawn after them, then do not depend on how much was run.
    """
    stream = current_stream()
    if stream is None:
        return functions
    start = int.from_bytes(hashlib.blake2b(b"%d" % stream.count, digest_size=8).digest())
    stream.count += 1

    def run(fn: Callable[..., Any], *args: Any) -> Any:
        side = stream.copy()
        side.count = start
        return stream.run_on(side, fn, *args)

    return [functools.partial(run, fn) for fn in functions]


def kernels_off() -> Any:
    """A context in which random operators are torch's own."""
    return torch._C._ExcludeDispatchKeyGuard(_DISPATCH_KEYS)


def run_without_stream(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` with torch's global stream, even inside a seeded function."""
    if not torch._C._dispatch_tls_is_dispatch_key_included(DISPATCH_KEY):
        return fn(*args)
    outer = _running.stream  # None on a device's autograd thread, which inherits only the key
    try:
        _running.stream = None
        torch._C._dispatch_tls_set_dispatch_key_included(DISPATCH_KEY, False)
        return fn(*args)
    finally:
        torch._C._dispatch_tls_set_dispatch_key_included(DISPATCH_KEY, True)
        _running.stream = outer


def refuse_compiled() -> None:
    """Raise in code that is being compiled or traced, or runs between two compiled graphs."""
    if (
        is_dynamo_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback() not in (None, False)
        or torch._C._get_tracing_state()
        or (torch._C._len_torch_dispatch_stack() and any(map(_dispatch_mode, _TRACING_MODES)))
    ):
        raise RuntimeError(
            "random.seeded cannot serve compiled or traced code, whose random calls would not "
            "depend on the key. There, draw with random.uniform, random.normal or "
            "random.bernoulli, or leave seeded out and use torch.manual_seed."
        )


def vmap_sizes() -> dict[int, int]:
    """The size of each running vmap, by level, outermost first."""
    stack = _functorch.get_interpreter_stack() or ()
    maps = [x for x in stack if x.key() == levels.VMAP]
    return {x.level(): _functorch.CVmapInterpreterPtr(x).batchSize() for x in maps}


def _saved_tensor_hook() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


class Stream:
    """Serves the random calls of one seeded function, in the order in which they come.

    Args:
        key: One key, which may be mapped.
        fill: `fill(keys, run, law, shape, dtype, option)` gives the numbers of all keys.
        draw_given: `draw_given(key, law, *parameters)` draws from a law that has parameters.

    Attributes:
        count: The number of draws so far.
        outer_levels: The levels of the vmaps around the seeded function.
        key_sizes: The size of each of those that maps the key, by level, outermost first.
    """

    def __init__(
        self, key: Tensor, fill: Callable[..., Tensor], draw_given: Callable[..., Tensor]
    ) -> None:
        self._fill, self._draw_given, self.count = fill, draw_given, 0
        self.outer_levels = set(vmap_sizes())
        self._hook: Any = None
        key = key.detach()  # a checkpoint notices that the key is used only by a torch call
        labels = [sys.maxsize]  # for each axis, its level. The key's own axis sorts last.
        while levels.is_wrapped(key):
            if levels.is_batched(key):
                labels.insert(_functorch.maybe_get_bdim(key), _functorch.maybe_get_level(key))
            key = _functorch.get_unwrapped(key)
        with levels.without_transforms(), torch._C.DisableTorchFunction():
            if len(labels) > 1:
                key = key.permute([labels.index(level) for level in sorted(labels)])
            self.key_sizes = dict(zip(sorted(labels), key.shape[:-1]))
            self._keys = key.reshape(-1, 2).tolist()

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn`, and serve its random calls."""
        outer, self._hook = _running.stream, _saved_tensor_hook()
        try:
            _running.stream = self
            with torch._C._IncludeDispatchKeyGuard(DISPATCH_KEY):
                return fn(*args, **kwargs)
        finally:
            _running.stream = outer

    def run_on(self, other: "Stream", fn: Callable[..., Any], *args: Any) -> Any:
        """Call `fn` with `other`, which was derived from this stream and shares its fate."""
        start = other.count
        result = other.run(fn, *args)
        if other.count != start:
            self._refuse_rewinding()
        return result

    def copy(self) -> "Stream":
        """A stream that goes on to draw what this one would."""
        return copy.copy(self)

    def renumbered(self, new_levels: dict[int, int]) -> "Stream":
        """A copy for a replay, in which the vmaps have `new_levels`. Any other shares its draws."""
        stream = self.copy()
        inner = [new for old, new in new_levels.items() if old not in self.outer_levels]
        stream.outer_levels = set(vmap_sizes()).difference(inner)
        stream.key_sizes = {new_levels[old]: size for old, size in self.key_sizes.items()}
        return stream

    def draw(
        self, law: str, shape: Sequence[int], dtype: torch.dtype, device: Any, option: Any = None
    ) -> Tensor:
        """The next numbers, mapped wherever the key is, or an inner vmap asks for its own."""
        refuse_compiled()
        stack = _functorch.get_interpreter_stack()
        if not stack and not self.key_sizes:
            self._refuse_rewinding()
            return self._next(law, shape, dtype, device, option)
        sizes, inner = self._mapped_sizes(stack or ())
        self._check_maps(sizes, inner)
        self._refuse_rewinding(_functorch.RandomnessType.Same in inner)
        with levels.without_transforms():
            data = self._next(law, [*sizes.values(), *shape], dtype, device, option)
        for layer in stack:
            if layer.level() in sizes:
                data = _functorch._add_batch_dim(data, 0, layer.level())
            elif layer.key() == _functorch.TransformType.Functionalize:
                data = _functorch._wrap_functional_tensor(data, layer.level())
            elif layer.key() != levels.VMAP:
                data = _functorch._wrap_for_grad(data, layer.level())
        return data

    def _next(
        self, law: str, shape: Sequence[int], dtype: torch.dtype, device: Any, option: Any
    ) -> Tensor:
        run = self.count
        # Modes draw empty tensors to learn the mapped axes, which must not shift later numbers.
        self.count += 0 not in shape
        if device == _CPU:
            return self._fill(self._keys, run, law, shape, dtype, option)
        if device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=device)
        return self._fill(self._keys, run, law, shape, dtype, option).to(device)

    def draw_given(self, law: str, *parameters: Tensor) -> Tensor:
        """The next draw from a law of NumPy's, for each entry of its parameters."""
        key = self.draw("integers", (2,), torch.int64, _CPU, 2**64)
        drawn = self._draw_given(key, law, *torch.broadcast_tensors(*parameters))
        return drawn.to(parameters[0].device)

    def mapped_zero(self, like: Tensor) -> Tensor:
        """A 0-D zero with the dtype and device of `like`, mapped wherever a draw would be."""
        sizes, _ = self._mapped_sizes(_functorch.get_interpreter_stack() or ())
        with levels.without_transforms():
            zero = torch.zeros([*sizes.values()], dtype=like.dtype, device=like.device)
        for level in sizes:
            zero = _functorch._add_batch_dim(zero, 0, level)
        return zero

    def _mapped_sizes(self, stack: Any) -> tuple[dict[int, int], list[Any]]:
        """The size of each vmap along which a draw differs, and the inner vmaps' `randomness`."""
        sizes, inner = {}, []
        for layer in stack:
            if layer.key() == levels.VMAP:
                level, vmap = layer.level(), _functorch.CVmapInterpreterPtr(layer)
                if level in self.outer_levels:
                    differs = level in self.key_sizes
                else:
                    inner.append(vmap.randomness())
                    differs = inner[-1] == _functorch.RandomnessType.Different
                if differs:
                    sizes[level] = vmap.batchSize()
        return sizes, inner

    def _check_maps(self, sizes: dict[int, int], inner: list[Any]) -> None:
        if _functorch.RandomnessType.Error in inner:
            raise RuntimeError(
                "A vmap inside a seeded function met a random call while in randomness error "
                "mode. Give it randomness='different' or 'same', or map over keys instead."
            )
        if not self.key_sizes.items() <= sizes.items():
            raise RuntimeError(
                "The key of this seeded function is mapped, but a random call was made beneath "
                "that vmap, as in a custom operator or vmap rule. Draw outside it, and pass the "
                "noise in."
            )

    def _refuse_rewinding(self, in_shared_map: bool = False) -> None:
        """Raise inside code that repeats its draws by rewinding torch's global stream."""
        hook = _saved_tensor_hook()
        found = hook is not self._hook and getattr(hook, "__module__", "") == _STOCK_CHECKPOINT
        frame: Any = sys._getframe(1)
        while not found and frame is not None and frame.f_code is not _RUN:
            module = frame.f_globals.get("__name__")
            found = module == _STOCK_CHECKPOINT
            if in_shared_map and (module, frame.f_code.co_name) in _CHUNKED_MAPS:
                raise RuntimeError(
                    "Inside a seeded function, a vmap cannot give its chunks the same numbers. "
                    "Leave chunk_size out, or draw before the vmap."
                )
            frame = frame.f_back
        if found:
            raise RuntimeError(
                "torch.utils.checkpoint would recompute this random call without its key, and so "
                "give a wrong gradient. Use func.checkpoint, or put the seeded call inside it."
            )


_RUN = Stream.run.__code__
