"""Gradients, and the products of a Jacobian with a vector on either side."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor._compat import differentiating, forward_mode, outside_inference
from treetensor._compat.pytree import match_exactly
from treetensor._compat.rules.derivative_mode import mended_derivatives, mended_if_nested
from treetensor._errors import PlateError, StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import NUMBERS, Lifted, is_inexact, same_values, show_path
from treetensor._tree.packed import packing_error
from treetensor._tree.pairing import pair_with_prefix
from treetensor._tree.sharing import unshared
from treetensor._tree.walk import Path, Tree, paths_of, show_leaf_path, tree_leaves
from treetensor.func._flat_calls import Argnums, Differentiable, FlatCall, P, named_after, or_dummy
from treetensor.func._plain_gradient import can_use_plain_autograd, plain_grad_and_value


def grad(func: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """Make a function that computes the gradient of `func` by any tree.

    Args:
        func: A function that returns a 0-D tensor.
        argnums: The position of the argument to differentiate by, or a tuple of positions.
        has_aux: Whether `func` returns `(output, aux)`, where `aux` is any tree to pass on.

    Returns:
        A function with the parameters of `func`. It returns the gradient, or `(gradient, aux)` with
        `has_aux`. The gradient has the structure of the argument, with `None` for each leaf that
        has no derivative. A tuple of `argnums` gives a tuple of gradients.

    Raises:
        StructureError: At the call, if the output is not a 0-D tensor, `argnums` is out of
            range, or one floating tensor stands at two places of an argument.
        PlateError: At the call, if the output still has plates.

    >>> func.grad(lambda p: p["w"] ** p["n"])({"w": torch.tensor(3.0), "n": 2})
    {'w': tensor(6.), 'n': None}
    """
    with_value = grad_and_value(func, argnums, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        derivative, value = with_value(*args, **kwargs)
        return (derivative, value[1]) if has_aux else derivative

    return named_after(func, gradient)


def grad_and_value(
    func: Callable[P, Tree], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[P, tuple[Any, Tree]]:
    """Make a function that computes both the gradient and the value of `func`.

    Args:
        func: A function that returns a 0-D tensor.
        argnums: The position of the argument to differentiate by, or a tuple of positions.
        has_aux: Whether `func` returns `(output, aux)`, where `aux` is any tree to pass on.

    Returns:
        A function with the parameters of `func`. It returns `(gradient, value)`, or `(gradient,
        (value, aux))` with `has_aux`. The gradient is that of `grad`.

    Raises:
        StructureError: At the call, if the output is not a 0-D tensor, `argnums` is out of
            range, or one floating tensor stands at two places of an argument.
        PlateError: At the call, if the output still has plates.

    >>> func.grad_and_value(lambda x: (x * x, "train"), has_aux=True)(torch.tensor(3.0))
    (tensor(6.), (tensor(9.), 'train'))
    """

    def gradient_and_value(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(func, args, kwargs, argnums, has_aux)
        mended = mended_if_nested(call.primals)

        def flat(primals: list[Tensor], fixed: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            value, aux = call.run(primals, fixed, mended)
            _check_scalar(value, call)
            return value, call.split_aux(aux)

        if can_use_plain_autograd(call.primals):
            gradients, (value, kept) = plain_grad_and_value(flat, call)
        else:
            transformed = differentiating(torch.func.grad_and_value(flat, has_aux=True))
            gradients, (value, kept) = transformed(call.primals, call.fixed)
            call.refuse_stored_gradients()
        return call.derivative(gradients), (value, call.aux.fill(kept)) if has_aux else value

    return named_after(func, gradient_and_value)


def _check_scalar(value: Any, call: FlatCall) -> None:
    if not isinstance(value, Tensor) and not any(split.tensors for split in call.variables):
        raise StructureError(
            f"The argument to differentiate by holds no floating tensor, and the function returned "
            f"{describe(value)}. Pass one, as in torch.tensor(3.0)."
        )
    if isinstance(value, Lifted):
        raise PlateError(
            f"A gradient needs one scalar, but the function returned {value!r}. Sum over its "
            "plates, or take the gradient inside tt.vmap to get one for each element."
        )
    if not isinstance(value, Tensor) or value.ndim:
        raise StructureError(
            f"A gradient needs a 0-D tensor, but the function returned {describe(value)}. Sum it, "
            "use func.jacrev, or pass has_aux=True and return (scalar, the rest)."
        )


def jvp(
    func: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Compute `func(*primals)` and its derivative along `tangents`, by forward mode.

    Args:
        func: A function from trees to a tree.
        primals: A tuple of the arguments.
        tangents: A tuple with one tree for each argument, paired with it by key. `None` stands for
            zeros.
        strict: Whether to raise an error if an output does not depend on the primals.
        has_aux: Whether `func` returns `(output, aux)`, where `aux` is any tree to pass on.

    Returns:
        `(output, derivative)`, or `(output, derivative, aux)` with `has_aux`. The derivative has
        the structure of the output, with `None` for each leaf that has none.

    Raises:
        StructureError: If the tangents do not match the primals, or a leaf that has no derivative
            gets a floating tangent other than zero.

    >>> func.jvp(lambda x, n: (x**n, "ok"), (torch.tensor(3.0), 2), (torch.tensor(1.0), None))
    ((tensor(9.), 'ok'), (tensor(6.), None))
    """
    sequences = isinstance(primals, (tuple, list)) and isinstance(tangents, (tuple, list))
    if not sequences or len(primals) != len(tangents):
        raise StructureError(
            "jvp takes two tuples of one length, with an entry for each argument: "
            f"jvp(f, (x,), (tangent,)). Found {describe(primals)} and {describe(tangents)}."
        )
    call = FlatCall(func, primals, {}, tuple(range(len(primals))), has_aux)
    vectors = []
    for i, split in enumerate(call.variables):
        entries = _entry_per_leaf(split, tangents[i], "tangents", (i,))
        _check_unused_tangents(split, entries, (i,))
        vectors += _vector_per_tensor(split, split.tensors, entries, "tangents", (i,))
    outputs, output_tangents, kept = forward_mode(outside_inference(torch.func.jvp))(
        lambda xs: call.run_flat(xs, call.fixed, mended_derivatives()),
        (call.dense_primals(),),
        (or_dummy(vectors),),
        strict=strict,
        has_aux=True,
    )
    output, aux = call.restore_result(outputs, kept)
    pair = output, call.output.derivative(unshared(output_tangents[: len(call.output.tensors)]))
    return (*pair, aux) if has_aux else pair


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Compute `func(*primals)`, and a function that multiplies a cotangent by its Jacobian.

    Args:
        func: A function from trees to a tree.
        *primals: The arguments.
        has_aux: Whether `func` returns `(output, aux)`, where `aux` is any tree to pass on.

    Returns:
        `(output, pull_back)`, or `(output, pull_back, aux)` with `has_aux`. `pull_back` takes a
        cotangent, which is paired with the output by key and in which `None` stands for zeros. It
        returns a tuple with one derivative for each argument.

    Raises:
        StructureError: From `pull_back`, if the cotangent does not match the output.

    >>> out, pull = func.vjp(lambda x, n: {"y": x**n, "n": n}, torch.tensor(3.0), 2)
    >>> pull({"n": None, "y": torch.tensor(1.0)})
    (tensor(6.), None)
    """
    call = FlatCall(func, primals, {}, tuple(range(len(primals))), has_aux)
    mended = mended_if_nested(call.primals)
    outputs, pull, kept = differentiating(torch.func.vjp)(
        lambda xs: call.run_flat(xs, call.fixed, mended), call.primals, has_aux=True
    )

    def pull_back(
        cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> Any:
        entries = _entry_per_leaf(call.output, cotangents, "cotangents", ())
        vectors = _vector_per_tensor(call.output, outputs, entries, "cotangents", ())
        (gradients,) = pull(or_dummy(vectors), retain_graph, create_graph)
        call.refuse_stored_gradients()
        return call.derivative(gradients)

    output, aux = call.restore_result(outputs, kept)
    return (output, pull_back, aux) if has_aux else (output, pull_back)


def _check_unused_tangents(split: Differentiable, tangents: Sequence[Any], root: Path) -> None:
    """Refuse a nonzero tangent for a leaf that has no derivative, since it would be ignored.

    An integer tangent for an integer primal is allowed, because it is only a placeholder.
    """
    for i, (primal, tangent) in enumerate(zip(split.others, tangents)):
        if primal is None or not isinstance(tangent, (Tensor, np.ndarray, np.number, *NUMBERS)):
            continue
        if (_is_continuous(primal) or _is_continuous(tangent)) and not _is_zero(tangent):
            raise StructureError(
                f"At {show_leaf_path(split.treedef, i, root)} the tangent is not zero, but the "
                f"primal, {describe(primal)}, has no derivative. Make the primal a floating "
                "tensor, or give None as its tangent."
            )


def _is_continuous(value: Any) -> bool:
    if isinstance(value, (Tensor, *NUMBERS)):
        return is_inexact(value) or isinstance(value, (float, complex))
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "fc"


def _is_zero(value: Any) -> bool:
    if isinstance(value, Tensor):
        return same_values(value, torch.zeros_like(value))
    return value == 0 if isinstance(value, NUMBERS) else not value.any()


def _vector_per_tensor(
    split: Differentiable, tensors: Sequence[Tensor], entries: Sequence[Any], name: str, root: Path
) -> list[Tensor]:
    """Pick the tangent or cotangent of each tensor from `entries`, and check it."""
    for i in split.packing:  # a `PackedSequence` must have its rows in the same places
        if entries[i] is not None and not same_values(split.others[i], entries[i]):
            raise packing_error((*root, *paths_of(split.treedef)[i][:-1]))
    vectors = []
    for position, tensor in zip(split.positions, tensors):
        vector = torch.zeros_like(tensor) if entries[position] is None else entries[position]
        if not isinstance(vector, Tensor) or vector.shape != tensor.shape:
            raise StructureError(
                f"At {show_leaf_path(split.treedef, position, root)} the {name} hold "
                f"{describe(vector)} for {describe(tensor)}. Give a tensor of that shape."
            )
        vectors.append(vector)
    return vectors


def _entry_per_leaf(split: Differentiable, given: Any, name: str, root: Path) -> Any:
    """The entry of the tangent or cotangent tree `given` for each leaf of `split`.

    If the structures are not identical, they are paired by key. The leaves are numbered first,
    because a struct may flatten them in another order than that of its keys.
    """
    entries = match_exactly(split.treedef, given)
    if entries is not None:
        return entries
    numbered = split.treedef.unflatten(list(range(len(split.others))))
    entries = [None] * len(split.others)
    for path, subtree, entry in pair_with_prefix(numbered, given, name, root)[0]:
        if isinstance(subtree, int):
            entries[subtree] = entry
        elif entry is not None and tree_leaves(subtree):
            raise StructureError(
                f"At {show_path(path)} the {name} hold {describe(entry)}, where a "
                f"{type(subtree).__name__} is expected. Give them the same structure, or None."
            )
    return entries
