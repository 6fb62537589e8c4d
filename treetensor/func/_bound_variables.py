"""Keep the values that a function's free variables have now, for a call that comes later."""

import types
from collections.abc import Callable
from typing import Any

from treetensor._compat.replay.python_state import names_in


def with_present_variables(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that acts as `fn` does now, even after a loop variable that it reads has moved on.

    It has copies of them, as `fn` may name the variable that will hold its own result.
    """
    if type(fn) is not types.FunctionType:
        return fn
    cells = [_copy_of(cell) for cell in fn.__closure__ or ()]
    names = ["__builtins__", "__name__", "__package__", *names_in(fn.__code__)]
    scope = {name: fn.__globals__[name] for name in names if name in fn.__globals__}

    def call(*args: Any, **kwargs: Any) -> Any:
        # Each call gets copies again, since it may assign to its variables.
        closure = tuple([_copy_of(cell) for cell in cells])
        copy = types.FunctionType(fn.__code__, dict(scope), None, fn.__defaults__, closure)
        copy.__kwdefaults__ = fn.__kwdefaults__
        return copy(*args, **kwargs)

    return call


def _copy_of(cell: types.CellType) -> types.CellType:
    try:
        return types.CellType(cell.cell_contents)
    except ValueError:  # the variable has no value yet
        return types.CellType()
