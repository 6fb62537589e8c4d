"""Keep torch.compile from skipping an `autograd.Function` that is given a `Plated`.

If the compiler sees no argument that requires grad, it traces `forward` as ordinary code, and the
function's own derivative is lost. So such a call breaks the graph, and eager code refuses it.
"""

import functools
import sys
from typing import Any

import torch

_VARIABLES = "torch._dynamo.variables"
_watching = False


def watch_traced_functions(cls: type, attribute: str) -> None:
    """Watch for instances of `cls`, whose tensor is `attribute`, once the compiler is imported."""
    global _watching
    if _watching or _VARIABLES not in sys.modules:
        return
    variables: Any = sys.modules[_VARIABLES]
    owner = getattr(variables, "AutogradFunctionVariable", None)
    if owner is None:  # the compiler is still being imported
        return
    original = owner.call_apply

    def hides_gradient(tx: Any, argument: Any) -> bool:
        argument = argument.realize()
        if not isinstance(getattr(argument, "value", None), cls):
            return False
        read, name = [variables.VariableTracker.build(tx, x) for x in (getattr, attribute)]
        return bool(read.call_function(tx, [argument, name], {}).realize().requires_grad)

    @functools.wraps(original)
    def call_apply(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(
            hides_gradient(tx, x) for x in [*args, *kwargs.values()]
        ):
            sys.modules["torch._dynamo.exc"].unimplemented(
                gb_type="An autograd.Function was given a Plated",
                context=str(self),
                explanation="autograd does not see a Plated, and would skip the function.",
                hints=["Call it through tt.deterministic or tt.vmap."],
            )
        return original(self, tx, args, kwargs)

    owner.call_apply, _watching = call_apply, True
