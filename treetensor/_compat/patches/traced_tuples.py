"""Let torch.compile find a `Plated` inside a tuple, as in `table[row, column]`.

Eager torch looks into tuples for arguments with a `__torch_function__`, but the compiler looks only
into lists and dicts. If it has no such step to extend, those calls raise its own error.
"""

import sys
from typing import Any

_DISPATCH = "torch._dynamo.variables.torch_function"
_extended = False


def find_in_tuples(cls: type) -> None:
    """Extend the search to instances of `cls` alone. It waits until the compiler is imported."""
    global _extended
    if _extended or _DISPATCH not in sys.modules:
        return
    module: Any = sys.modules[_DISPATCH]
    original = getattr(module, "_get_all_args", None)
    if original is None:
        return
    variables = sys.modules["torch._dynamo.variables"]

    def is_wanted(item: Any) -> bool:
        if not item.is_realized():  # looking at its value would add a guard
            return issubclass(item.peek_type(), cls)
        return isinstance(item, variables.UserDefinedObjectVariable) and isinstance(item.value, cls)

    def all_arguments(*args: Any, **kwargs: Any) -> list[Any]:
        found = list(original(*args, **kwargs))
        tuples = [x for x in found if x.is_realized() and isinstance(x, variables.TupleVariable)]
        return found + [item.realize() for x in tuples for item in x.items if is_wanted(item)]

    module._get_all_args, _extended = all_arguments, True
