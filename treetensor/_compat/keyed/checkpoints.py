"""Give a key's draws to the second run of torch.utils.checkpoint.

torch rewinds only its global stream for that run. So the first draw inside a checkpoint wraps the
function that this one checkpoint will run again. Other code that draws again is refused.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from treetensor._compat import levels
from treetensor._compat.replay.recomputation import saved_tensor_hooks

_AUTOGRAD: Any = torch._C._autograd
_STOCK = "torch.utils.checkpoint"
_DREW = "treetensor: drew from a key"


class _Rerun:
    """`fn`, with the draws that `stream` would make next."""

    def __init__(self, stream: Any, fn: Callable[..., Any]) -> None:
        self.stream, self.fn = stream.copy(), fn

    def __call__(self, *args: Any) -> Any:
        return self.stream.copy().run(self.fn, *args)


def surroundings() -> tuple[Any, int]:
    """The innermost saved-tensor hooks, and the number of the running backward pass."""
    return saved_tensor_hooks(), torch._C._current_graph_task_id()


def prepare_reruns(stream: Any, start: CodeType) -> None:
    """Serve the checkpoints that began inside the seeded function. `start` is what called it."""
    hooks, backward_pass = surroundings()
    if hooks != stream.surroundings[0]:
        _serve_hooks(stream)
    # Forward mode is off inside an autograd function, unless a jvp has turned it on again.
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if in_function or levels.in_dual_level() or backward_pass != stream.surroundings[1]:
        _serve_functions(stream, start)


def _serve_hooks(stream: Any) -> None:
    """A checkpoint that is not reentrant keeps its record in the closure of its hooks."""
    with contextlib.ExitStack() as restore:
        while (hooks := saved_tensor_hooks()) not in (None, stream.surroundings[0]):
            if getattr(hooks[0], "__module__", "") == _STOCK:
                if "_checkpoint_hook" not in hooks[0].__qualname__:
                    raise redrawn(_STOCK)
                cell = hooks[0].__closure__[hooks[0].__code__.co_freevars.index("frame")]
                record = cell.cell_contents
                if isinstance(record.recompute_fn, _Rerun):
                    return  # and so are those around it
                record.recompute_fn = _Rerun(stream, record.recompute_fn)
            _AUTOGRAD._pop_saved_tensors_default_hooks()
            restore.callback(_AUTOGRAD._push_saved_tensors_default_hooks, *hooks)


def _serve_functions(stream: Any, start: CodeType) -> None:
    """A reentrant checkpoint is an autograd function, whose context only its stack frame has."""
    for method, ctx in _running_functions(start):
        function = ctx._forward_cls
        if method == "backward":
            is_running = ctx is torch._C._current_autograd_node()  # type: ignore[attr-defined]
            if is_running and (function.__module__ == _STOCK or _DREW in ctx.metadata):
                raise redrawn(function.__name__)
        elif function.__module__ == _STOCK:
            if not isinstance(ctx.run_function, _Rerun):
                ctx.run_function = _Rerun(stream, ctx.run_function)
        elif _DREW not in ctx.metadata and not function.__module__.startswith("treetensor."):
            ctx.metadata[_DREW] = True
            ctx.register_prehook(stream.watch_node)


def _running_functions(start: CodeType) -> Iterator[tuple[str, Any]]:
    """The name and the context of each running `forward` or `backward` of an autograd function."""
    frame: Any = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not start:
        if code.co_name in ("forward", "backward") and code.co_argcount:
            first = code.co_varnames[0]
            if first != "self" and isinstance(ctx := frame.f_locals.get(first), BackwardCFunction):
                yield code.co_name, ctx
        frame = frame.f_back


def redrawn(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} draws in the backward pass. If that is to repeat the forward pass, it would get "
        "other numbers, as random.seeded serves only one of them or cannot rewind for it. Use "
        "torch.utils.checkpoint or func.checkpoint inside the seeded function, or leave seeded out "
        "and use torch.manual_seed. If the numbers are to be new, draw them in a tensor's hook."
    )
