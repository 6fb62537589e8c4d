"""torch.utils.checkpoint, which runs a function once more in the backward pass.

The reentrant kind runs it inside an autograd function, and the other under saved-tensor hooks.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

_AUTOGRAD: Any = torch._C._autograd


def saved_tensor_hooks() -> Any:
    """The innermost pair of saved-tensor hooks, or None."""
    return _AUTOGRAD._top_saved_tensors_default_hooks(True)


def may_be_recomputed() -> bool:
    """Whether the running code may be the first pass of a checkpoint."""
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function or saved_tensor_hooks() is not None


def is_recomputing() -> bool:
    """Whether a backward pass is running forward code, as the second pass of a checkpoint does."""
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    if node is None:
        return False
    return torch.is_grad_enabled() or "Checkpoint" in node.name() or bool(saved_tensor_hooks())


def without_saved_tensor_hooks(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn(*args)` with those hooks set aside, because `torch.func.grad` refuses them.

    What `fn` saves for the backward pass is then kept rather than recomputed.
    """
    if is_compiling():
        return fn(*args)
    with contextlib.ExitStack() as restore:
        while (hooks := saved_tensor_hooks()) is not None:
            _AUTOGRAD._pop_saved_tensors_default_hooks()
            restore.callback(_AUTOGRAD._push_saved_tensors_default_hooks, *hooks)
        return fn(*args)
