"""A gradient by plain autograd, where no other transform is running.

`torch.func.grad` wraps every tensor and always builds the graph of the gradient, which doubles the
peak memory and adds half to the time. It also refuses `torch.utils.checkpoint` and autograd
functions of the old style. The results here are the same, also in which of them require grad.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treetensor._compat import levels

Flat = Callable[[list[Tensor], list[Tensor]], tuple[Tensor, list[Tensor]]]


def can_use_plain_autograd(primals: Sequence[Tensor]) -> bool:
    """Whether nothing outside the call differentiates, maps or traces it through its primals."""
    if not levels.is_eager() or levels.in_plain_gradient() or levels.in_dual_level():
        return False
    if torch.is_inference_mode_enabled() or any(map(Tensor.is_inference, primals)):
        return False
    return not (torch.is_grad_enabled() and any([x.requires_grad for x in primals]))


def plain_grad_and_value(fn: Flat, primals: list[Tensor], fixed: list[Tensor]) -> Any:
    """What `torch.func.grad_and_value(fn, has_aux=True)(primals, fixed)` returns."""
    variables = [primal.detach().requires_grad_() for primal in primals]
    outside = _Outside(variables, recording=torch.is_grad_enabled())
    with torch.enable_grad(), levels.plain_gradient():
        value, aux = fn(variables, fixed)
        # A closure may have brought in a tensor by which the caller goes on to differentiate.
        nested = outside.reaches(value)
        if value.requires_grad:
            gradients = torch.autograd.grad(
                value, variables, create_graph=nested, materialize_grads=True
            )
        else:
            gradients = tuple([torch.zeros_like(primal) for primal in primals])
    value, *aux = [outside.release(tensor) for tensor in (value, *aux)]
    return [outside.release(gradient) for gradient in gradients], (value, aux)


class _Outside:
    """Finds out whether a result depends on a tensor, other than `variables`, that needs grad."""

    def __init__(self, variables: list[Tensor], recording: bool) -> None:
        self.variables, self.recording = {id(x) for x in variables}, recording
        self.inside: set[Any] = {None}  # graph nodes known to depend on `variables` alone

    def reaches(self, tensor: Tensor) -> bool:
        if not (self.recording and tensor.requires_grad):
            return False
        if tensor.grad_fn is None:
            return id(tensor) not in self.variables
        pending: list[Any] = [tensor.grad_fn]
        seen = set(pending)
        for node in pending:  # grows as it is read
            children = node.next_functions
            if not children and id(getattr(node, "variable", None)) not in self.variables:
                return True
            for child, _ in children:
                if child not in seen and child not in self.inside:
                    seen.add(child)
                    pending.append(child)
        self.inside |= seen
        return False

    def release(self, tensor: Tensor) -> Tensor:
        """`tensor`, cut from the graph unless the caller may differentiate it."""
        return tensor.detach() if tensor.requires_grad and not self.reaches(tensor) else tensor
