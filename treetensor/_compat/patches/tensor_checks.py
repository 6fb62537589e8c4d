"""Hooks at the places where torch asks `isinstance(x, Tensor)` and calls no `__torch_function__`.

There an `autograd.Function` or a module's backward hook skips a `Plated` in silence, and attention
refuses it as a mask. No hook changes a call on plain tensors outside our own transforms, and none
goes in before a program makes its first plate.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import function
from torch.compiler import is_compiling
from torch.nn import functional as F
from torch.utils.hooks import BackwardHook

from treetensor._compat import levels
from treetensor._compat.rules.function_mode import is_batchable

# From torch 2.14 `Function.apply` is C++, and an alias that is older than our hook escapes it.
ALIASES_ESCAPE = not isinstance(vars(function.Function)["apply"], classmethod)
_thread = threading.local()


def watch_functions(check: Callable[[type, tuple[Any, ...], Any], None]) -> None:
    """Call `check(cls, args, outputs)` around each `apply` of an `autograd.Function`.

    Before the call, `outputs` is empty.

    Up to torch 2.13, `Function.apply` ends in a call to its base class. A hook there also sees
    the calls through an older alias, such as `round_through = RoundThrough.apply`.
    """
    owner = function.Function if ALIASES_ESCAPE else function._SingleLevelFunction
    original = vars(torch._C._FunctionBase)["apply"]

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        check(cls, given, ())
        _thread.checked = cls
        result = original(cls, *args, **kwargs)
        check(cls, given, result if isinstance(result, tuple) else (result,))
        return result

    owner.apply = classmethod(apply)  # type: ignore[attr-defined]
    if ALIASES_ESCAPE:
        function.BackwardCFunction.__init__ = _note_forward  # type: ignore[assignment,method-assign]


def _note_forward(ctx: Any) -> None:
    """Every `apply` makes a context, just before it turns the gradients off and calls `forward`."""
    escaped = vars(_thread).pop("checked", None) is None and torch.is_grad_enabled()
    _thread.unchecked = ctx._forward_cls if escaped else None


def unchecked_function() -> type | None:
    """The `autograd.Function` whose `forward` is running, if its call escaped `watch_functions`.

    Unlike `no_grad`, `apply` turns forward-mode gradients off too.
    """
    if is_compiling() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    return getattr(_thread, "unchecked", None)


def watch_backward_hooks(check: Callable[[Any, tuple[Any, ...]], None]) -> None:
    """Call `check(module, values)` on the inputs and outputs of a module with backward hooks."""
    original = BackwardHook._apply_on_tensors

    @functools.wraps(original)
    def apply_on_tensors(self: BackwardHook, fn: Any, args: Any) -> Any:
        check(self.module, args)
        return original(self, fn, args)

    BackwardHook._apply_on_tensors = apply_on_tensors  # type: ignore[method-assign]


def watch_old_backward_hooks(refuse: Callable[[Any], None]) -> None:
    """Call `refuse(module)` where one of our vmaps would hide a `register_backward_hook`."""
    original = torch.nn.Module._get_backward_hooks

    @functools.wraps(original)
    def get_backward_hooks(self: torch.nn.Module) -> Any:
        full, old = original(self)
        if old and torch.is_grad_enabled() and not is_compiling() and is_batchable():
            refuse(self)
        return full, old

    torch.nn.Module._get_backward_hooks = get_backward_hooks  # type: ignore[method-assign]


def hides_gradient(value: Any) -> bool:
    """Whether one of our vmaps makes `requires_grad` false on a tensor that has a gradient."""
    if is_compiling() or not isinstance(value, Tensor) or not levels.is_batched(value):
        return False
    return is_batchable() and levels.is_differentiated(value)


def accept_as_masks(cls: type) -> None:
    """Let attention read the dtype of a mask that is an instance of `cls`."""
    original = F._none_or_dtype

    def none_or_dtype(input: Any) -> Any:
        return input.dtype if isinstance(input, cls) else original(input)  # type: ignore[attr-defined]

    F._none_or_dtype = none_or_dtype
