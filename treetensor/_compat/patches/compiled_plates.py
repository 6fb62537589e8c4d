"""Show torch.compile a `Plated` in two places where it would overlook one.

If a later compiler lacks the step that we extend, it is left as it is.
"""

import sys
from typing import Any

import torch

from treetensor._compat.patches import patch, when_imported, wrap

_VARIABLES = "torch._dynamo.variables"


@patch("compiled plates")
def show_to_compiler(cls: type, attribute: str) -> None:
    """Have the compiler notice the instances of `cls`, whose tensor is `attribute`."""
    when_imported(f"{_VARIABLES}.torch_function", lambda module: _find_in_tuples(module, cls))
    when_imported(_VARIABLES, lambda module: _watch_functions(module, cls, attribute))


def _find_in_tuples(dispatch: Any, cls: type) -> None:
    """Eager torch looks for a `__torch_function__` inside tuples, as in `table[row, column]`."""
    variables = sys.modules[_VARIABLES]

    def is_wanted(item: Any) -> bool:
        if not item.is_realized():  # looking at its value would add a guard
            return issubclass(item.peek_type(), cls)
        return isinstance(item, variables.UserDefinedObjectVariable) and isinstance(item.value, cls)

    def all_arguments(original: Any, *args: Any, **kwargs: Any) -> list[Any]:
        found = list(original(*args, **kwargs))
        tuples = [x for x in found if x.is_realized() and isinstance(x, variables.TupleVariable)]
        return found + [item.realize() for x in tuples for item in x.items if is_wanted(item)]

    if hasattr(dispatch, "_get_all_args"):
        wrap(dispatch, "_get_all_args", all_arguments)


def _watch_functions(variables: Any, cls: type, attribute: str) -> None:
    """Break the graph at an `autograd.Function` that is given a `Plated`, so eager code refuses it.

    Seeing no argument that requires grad, the compiler would trace `forward` as ordinary code, and
    lose the function's own derivative.
    """

    def hides_gradient(tx: Any, argument: Any) -> bool:
        argument = argument.realize()
        if not isinstance(getattr(argument, "value", None), cls):
            return False
        read, name = [variables.VariableTracker.build(tx, x) for x in (getattr, attribute)]
        return bool(read.call_function(tx, [argument, name], {}).realize().requires_grad)

    def call_apply(original: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if torch.is_grad_enabled() and any(hides_gradient(tx, x) for x in given):
            sys.modules["torch._dynamo.exc"].unimplemented(
                gb_type="An autograd.Function was given a Plated",
                context=str(self),
                explanation="autograd does not see a Plated, and would skip the function.",
                hints=["Call it through tt.deterministic or tt.vmap."],
            )
        return original(self, tx, args, kwargs)

    if hasattr(variables, "AutogradFunctionVariable"):
        wrap(variables.AutogradFunctionVariable, "call_apply", call_apply)
