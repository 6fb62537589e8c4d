"""Two operators that torch.compile hands to `__torch_function__` as something else.

It turns `node @ tensor` into `tensor.matmul(node)`, because `@` is missing from its table of
reflected operators. And it turns `tensor += node`, which rebinds, into `tensor.add_(node)`.
"""

import operator
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from treetensor._compat.dynamo.compiler import run_while_tracing, tracer
from treetensor._compat.patches import patch

_BUILTINS = "torch._dynamo.variables.builtin"


class _Probe:
    """An operand that reports whether it was handed over as the right side of a product."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> bool:
        return func is Tensor.matmul and isinstance(args[0], Tensor)

    def __matmul__(self, other: Any) -> bool:
        return False


def in_written_order(fn: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The function and arguments of a `__torch_function__` call, as the user wrote them."""
    if not is_dynamo_compiling():
        return fn, args
    if fn is Tensor.matmul and isinstance(args[0], Tensor) and _Probe() @ args[0]:
        _reflect_matmul_and_retrace()
    return (operator.matmul, (args[1], args[0])) if fn is Tensor.__rmatmul__ else (fn, args)


@patch("reflected matmul")
def _reflect_matmul_and_retrace() -> None:
    """Add the missing entry. The order of the call in hand is lost, so the trace starts again."""
    reflected = getattr(sys.modules[_BUILTINS], "BUILTIN_TO_TENSOR_RFN_MAP", None)
    if reflected is None or operator.matmul in reflected:
        raise RuntimeError("This torch.compile swaps the operands of @. Write torch.matmul(a, b).")
    reflected[operator.matmul] = reflected[operator.imatmul] = Tensor.__rmatmul__
    tracer().speculation_log.clear()  # the new trace takes another path
    raise sys.modules["torch._dynamo.exc"].RestartAnalysis(restart_reason="reflect matmul")


@run_while_tracing
def traced_assignment() -> str:
    """The operation of the assignment being traced, such as "add" for `+=`, or else "".

    Only the compiler's stack shows this. If it changes, the write is refused with an error.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "BuiltinVariable._handle_insert_op_in_graph":
            name = getattr(getattr(frame.f_locals.get("self"), "fn", None), "__name__", "")
            return name[1:] if name.startswith("i") else ""
    return ""
