"""The private torch names that treetensor relies on, apart from the pytree registry.

They all stand here so that a new torch release breaks one file, and one test says which name.
"""

from __future__ import annotations

import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import predispatch
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.distributions import dirichlet, transforms
from torch.utils.data._utils.collate import default_collate_fn_map

F = TypeVar("F", bound=Callable[..., Any])

COLLATE_FUNCTIONS: dict[Any, Any] = default_collate_fn_map
DirichletFunction: Any = dirichlet._Dirichlet
InverseTransform: Any = transforms._InverseTransform

in_transform = torch._C._are_functorch_transforms_active
is_batched = _functorch.is_batchedtensor
current_function_mode = torch.overrides._get_current_function_mode
# Unlike Tensor.all, this reduces over mapped axes too, so its result can be read under vmap.
all_true = torch._is_all_true
assert_async = torch._assert_async
standard_gamma = torch._standard_gamma
sample_dirichlet = torch._sample_dirichlet
split_like = torch._C._nn.unflatten_dense_tensors  # type: ignore[attr-defined]


def is_eager() -> bool:
    """Whether plain tensors are in play: no torch.func transform and no compiler."""
    return not (is_compiling() or in_transform())


def foreach(name: str) -> Callable[..., Any] | None:
    """The fused list form of an operation. These have no vmap rule: see `is_eager`."""
    return getattr(torch, f"_foreach_{name}", None)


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


def physical(tensor: Tensor) -> Tensor:
    """The plain tensor beneath all torch.func wrappers, mapped axes included."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative, forward or reverse, is being taken through `tensor`."""
    if is_compiling():
        return tensor.requires_grad
    while not tensor.requires_grad:
        if not is_batched(tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            return True
        if not _functorch.is_functorch_wrapped_tensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return True


# A tensor with a label for each axis: the name of a level, or None.
Labelled = tuple[Tensor, list[Any]]


def vmap_levels(
    fn: Callable[[list[Tensor]], list[Labelled]],
    inputs: Sequence[Labelled],
    levels: Sequence[tuple[str, int]],
    randomness: str,
) -> list[Labelled]:
    """Nested vmaps, one for each (name, size). A result has the axes along which it varies.

    torch.func.vmap costs about 30 µs a level in tree handling and checks that our callers
    have done already, so outside the compiler the levels are opened directly.
    """
    if is_compiling():
        return _public_levels(fn, inputs, levels, randomness)
    if not predispatch.DECOMPOSITIONS_LOADED:
        predispatch.lazy_load_decompositions()
    opened: list[tuple[str, int]] = []
    try:
        for name, size in levels:
            opened.append((name, _functorch._vmap_increment_nesting(size, randomness)))
        tensors = []
        for tensor, labels in inputs:
            for name, level in opened:
                if name in labels:
                    tensor = _functorch._add_batch_dim(tensor, labels.index(name), level)
                    labels.remove(name)
            tensors.append(tensor)
        results = []
        for tensor, labels in fn(tensors):
            for name, level in reversed(opened):
                tensor, dim = _functorch._unwrap_batched(tensor, level)
                if dim is not None:
                    labels.insert(dim, name)
            results.append((tensor, labels))
        return results
    finally:
        for _ in opened:
            _functorch._vmap_decrement_nesting()


def _public_levels(
    fn: Callable[[list[Tensor]], list[Labelled]],
    inputs: Sequence[Labelled],
    levels: Sequence[tuple[str, int]],
    randomness: str,
) -> list[Labelled]:
    if not levels:
        return fn([tensor for tensor, _ in inputs])
    name, size = levels[0]
    dims = [labels.index(name) if name in labels else None for _, labels in inputs]
    inner = [[label for label in labels if label != name] for _, labels in inputs]
    found: list[list[Any]] = []

    def level(anchor: Tensor, *tensors: Tensor) -> list[Tensor]:
        results = _public_levels(fn, list(zip(tensors, inner)), levels[1:], randomness)
        found.extend([labels for _, labels in results])
        return [anchor, *[tensor for tensor, _ in results]]

    # The anchor is there because vmap insists on a mapped input and on an output.
    mapped = torch.func.vmap(level, (0, *dims), randomness=randomness)
    outputs = mapped(torch.empty(size, 0), *[tensor for tensor, _ in inputs])
    return [(tensor, [name, *labels]) for tensor, labels in zip(outputs[1:], found)]
