"""Hooks at the places where torch asks `isinstance(x, Tensor)` and calls no `__torch_function__`.

There an `autograd.Function` or a module's backward hook skips a `Plated` in silence, and attention
refuses it as a mask. No hook changes a call on plain tensors outside our own transforms, and none
goes in before a program makes its first plate.
"""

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
from treetensor._compat.patches import wrap
from treetensor._compat.rules.function_mode import is_batchable

# From torch 2.14 `Function.apply` is C++, so an `f = MyFunction.apply` made earlier skips our hook.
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
    """Note a call that skipped our hook. Each `apply` makes a `ctx` just before `forward` runs."""
    escaped = vars(_thread).pop("checked", None) is None and torch.is_grad_enabled()
    _thread.unchecked = ctx._forward_cls if escaped else None


def unchecked_function() -> type | None:
    """The `autograd.Function` whose `forward` is running, if its call escaped `watch_functions`.

    Unlike `no_grad`, `apply` turns forward-mode gradients off too.
    """
    if is_compiling() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    return getattr(_thread, "unchecked", None)


def watch_backward_hooks(is_skipped: Callable[[Any], bool], refuse: Callable[[Any], None]) -> None:
    """Call `refuse(module)` where its backward hook would miss a value, or a vmap would hide it."""

    def apply_on_tensors(original: Any, self: BackwardHook, fn: Any, args: Any) -> Any:
        if torch.is_grad_enabled() and any([is_skipped(x) or _hides_gradient(x) for x in args]):
            refuse(self.module)
        return original(self, fn, args)

    def get_backward_hooks(original: Any, self: torch.nn.Module) -> Any:
        full, old = original(self)  # the old kind is that of `register_backward_hook`
        if old and torch.is_grad_enabled() and not is_compiling() and is_batchable():
            refuse(self)
        return full, old

    wrap(BackwardHook, "_apply_on_tensors", apply_on_tensors)
    wrap(torch.nn.Module, "_get_backward_hooks", get_backward_hooks)


def _hides_gradient(value: Any) -> bool:
    """Whether one of our vmaps makes `requires_grad` false on a tensor that has a gradient."""
    if is_compiling() or not isinstance(value, Tensor) or not levels.is_batched(value):
        return False
    return is_batchable() and levels.is_differentiated(value)


def accept_as_masks(cls: Any) -> None:
    """Let attention read the dtype of a mask that is an instance of `cls`."""
    wrap(F, "_none_or_dtype", lambda original, x: x.dtype if isinstance(x, cls) else original(x))
