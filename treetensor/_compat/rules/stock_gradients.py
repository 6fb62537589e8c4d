"""Tell when stock torch.func is putting derivatives into a tree, which it does not say itself."""

import sys
from typing import Any

from torch.compiler import is_compiling

_UNFLATTENING = ("treetensor._distributions.stock", "torch.utils._pytree")
# The functions of torch._functorch.eager_transforms that call `tree_unflatten` on derivatives.
_CALLERS = (
    "grad_and_value_impl",
    "_vjp_with_argnums.<locals>.wrapper",
    "jacrev.<locals>.wrapper_fn",
    "jacfwd.<locals>.wrapper_fn.<locals>.<genexpr>",
)


def unflattens_derivatives() -> bool:
    """Whether the running `unflatten` serves one of those. Compiled code cannot tell."""
    if is_compiling():
        return False
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and frame.f_back.f_globals.get("__name__") in _UNFLATTENING:
        frame = frame.f_back
    caller = frame.f_back
    return bool(
        frame.f_code.co_name == "tree_unflatten"
        and caller.f_globals.get("__name__") == "torch._functorch.eager_transforms"
        and caller.f_code.co_qualname.startswith(_CALLERS)
    )
