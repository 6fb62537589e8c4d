"""Operators that torch treats like its own: one node in a graph, with rules for every transform.

`torch.library.custom_op` imports the compiler, and its derivatives fail under `torch.func`. An
`autograd.Function` has wrong nested forward derivatives, and the compiler traces into it. So the
derivatives are registered as torch registers its own, for one level of differentiation at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from treetensor._compat.patches import patch

_LIBRARY = torch.library.Library("treetensor", "FRAGMENT")


def define_operator(schema: str, kernel: Any, fake: Any, mapped: Any, waits: bool = False) -> Any:
    """Define an operator whose `kernel` sees plain tensors and may branch on their values.

    `fake` gives empty results of the right shapes, and `mapped` is the rule for vmap. `waits` says
    that the kernel may read values from a device, so that a CUDA graph must leave it out.
    """
    _register(schema, kernel, fake, mapped, waits)
    return getattr(torch.ops.treetensor, schema.partition("(")[0]).default


@patch("our operators")
def _register(schema: str, kernel: Any, fake: Any, mapped: Any, waits: bool) -> None:
    tags = (torch.Tag.cudagraph_unsafe,) if waits else ()
    name = f"treetensor::{_LIBRARY.define(schema, tags=tags)}"
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(name, fake, lib=_LIBRARY)
    torch.library.register_vmap(name, mapped, lib=_LIBRARY)


def define_derivatives(
    operator: Any, backward: Callable[..., Any], tangents: Callable[..., Any], differentiable: int
) -> None:
    """Give derivatives to the first `differentiable` results of `operator`.

    Its last argument is a list of tensors, which the rules see spliced into the other arguments.
    `backward(args, other_results, cotangents)` returns a gradient or None for each argument, and
    `tangents(args, tangents_of_args)` a tangent for each differentiable result.
    """
    fixed = len(operator._schema.arguments) - 1

    def call(args: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(operator(*args[:fixed], list(args[fixed:])))

    def forward(ctx: Any, modes: tuple[bool, bool], *args: Any) -> Any:
        # `apply` has turned both modes off, but the transforms further out still need them.
        with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
            results = call(args)
        tensors = [x if isinstance(x, Tensor) else None for x in args]
        ctx.constants = [None if isinstance(x, Tensor) else x for x in args]
        ctx.mark_non_differentiable(*results[differentiable:])
        ctx.save_for_backward(*tensors, *results[differentiable:])
        ctx.save_for_forward(*tensors)
        ctx.result_count = len(results)
        return results

    def arguments(ctx: Any, saved: Sequence[Any]) -> list[Any]:
        return [constant if x is None else x for x, constant in zip(saved, ctx.constants)]

    def vjp(ctx: Any, *cotangents: Tensor) -> Any:
        saved = ctx.saved_tensors
        others = saved[len(ctx.constants) :]
        return None, *backward(arguments(ctx, saved), others, cotangents[:differentiable])

    def jvp(ctx: Any, _: None, *given: Any) -> Any:
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [_primal(x) for x in ctx.saved_tensors]
            found = tangents(arguments(ctx, primals), given)
        return *found, *[None] * (ctx.result_count - differentiable)

    methods: dict[str, Any] = {"forward": forward, "backward": vjp, "jvp": jvp}
    function: Any = type(
        operator._opname, (_SingleLevelFunction,), {k: staticmethod(f) for k, f in methods.items()}
    )

    def with_autograd(*args: Any) -> Any:
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        with enable_single_level_autograd_function():
            return function.apply(modes, *args[:fixed], *args[fixed])

    _LIBRARY.impl(operator, with_autograd, "Autograd")


def _primal(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return forward_ad.unpack_dual(tensor, level=0).primal
