"""What the compiler's tracer knows, and ways around its faults."""

import contextlib
import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

F = TypeVar("F", bound=Callable[..., Any])

TORCH_2_11 = torch.__version__ < "2.12"


def run_while_tracing(fn: F) -> F:
    """torch.compiler.assume_constant_result, without its slow import of the compiler."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


@run_while_tracing
def name_of(fn: Callable[..., Any]) -> str:
    """The compiler does not take a torch function's name for a constant."""
    return fn.__name__


def in_written_order(fn: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """Undo a fault of the compiler, which hands `node @ tensor` over as `tensor.matmul(node)`."""
    if is_compiling() and fn is Tensor.matmul and _swapped_matmul():
        return operator.matmul, (args[1], args[0])
    return fn, args


@run_while_tracing
def _swapped_matmul() -> bool:
    traced, swapped = _traced_operator()
    return swapped and traced in (operator.matmul, operator.imatmul)


@run_while_tracing
def traced_assignment() -> str:
    """The compiler hands `tensor += node` over as `tensor.add_(node)`. Then this is "add"."""
    traced, swapped = _traced_operator()
    name = "" if traced is None or swapped else traced.__name__
    return name[1:] if name.startswith("i") else ""


def _traced_operator() -> tuple[Any, bool]:
    """The operator being traced, and whether its operands were swapped: only a frame knows."""
    builtin = sys.modules["torch._dynamo.variables.builtin"]
    code = builtin.BuiltinVariable._handle_insert_op_in_graph.__code__
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is code:
            if "tmp" not in code.co_varnames:
                raise RuntimeError(
                    "This torch.compile may swap operands. Write torch.matmul(a, b)."
                )
            return frame.f_locals["self"].fn, "tmp" in frame.f_locals
    return None, False


def in_export() -> bool:
    """Whether torch.export is tracing, in its default mode."""
    return not is_dynamo_compiling() and is_exporting()


def export_resumed() -> contextlib.AbstractContextManager[Any]:
    """torch.export records vmap through a mode, which is off inside `__torch_function__`."""
    if not in_export():
        return contextlib.nullcontext()
    tracing = sys.modules["torch.fx.experimental.proxy_tensor"]
    return tracing.PreDispatchTorchFunctionMode(tracing.get_proxy_mode().tracer)
