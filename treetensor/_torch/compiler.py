"""What the compiler's tracer knows, and ways around its faults."""

import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_compiling

F = TypeVar("F", bound=Callable[..., Any])


def run_while_tracing(fn: F) -> F:
    """torch.compiler.assume_constant_result, without its slow import of the compiler."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def in_written_order(fn: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """Undo a fault of the compiler, which hands `node @ tensor` over as `tensor.matmul(node)`."""
    if is_compiling() and fn is Tensor.matmul and _operands_were_swapped():
        return operator.matmul, (args[1], args[0])
    return fn, args


@run_while_tracing
def _operands_were_swapped() -> bool:
    # The call looks just like `tensor @ node`. Only the tracer's own frame knows which it was.
    builtin = sys.modules["torch._dynamo.variables.builtin"]
    code = builtin.BuiltinVariable._handle_insert_op_in_graph.__code__
    if "tmp" not in code.co_varnames:
        raise RuntimeError(
            "This torch.compile may lose the order of `@`. Write torch.matmul(a, b)."
        )
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is code:
            local = frame.f_locals
            return local["self"].fn in (operator.matmul, operator.imatmul) and "tmp" in local
    return False
