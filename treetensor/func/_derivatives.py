"""Gradients, and the products of a Jacobian with a vector on either side."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor._compat import differentiating, outside_inference
from treetensor._compat.pytree import match_exactly
from treetensor._errors import PlateError, StructureError
from treetensor._tree.describe import describe
from treetensor._tree.leaves import NUMBERS, Lifted, is_inexact, show_path
from treetensor._tree.pairing import pair_with_prefix
from treetensor._tree.ties import same_values
from treetensor._tree.walk import Path, paths_of, tree_leaves
from treetensor.func._flat_calls import (
    Argnums,
    FlatCall,
    FlatResult,
    SplitTree,
    dense,
    named_after,
    or_dummy,
)


def grad(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of a scalar function by any tree. What has no derivative gets `None`.

    Tensors that are tied within an argument get their total derivative, tied.

    >>> func.grad(lambda p: p["w"] ** p["n"])({"w": torch.tensor(3.0), "n": 2})
    {'w': tensor(6.), 'n': None}
    """
    both = grad_and_value(func, argnums, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        derivative, value = both(*args, **kwargs)
        return (derivative, value[1]) if has_aux else derivative

    return named_after(func, gradient)


def grad_and_value(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but gives `(gradient, value)`, or `(gradient, (value, aux))` with `has_aux`.

    >>> func.grad_and_value(lambda x: (x * x, "train"), has_aux=True)(torch.tensor(3.0))
    (tensor(6.), (tensor(9.), 'train'))
    """

    def gradient_and_value(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(func, args, kwargs, argnums)
        result = FlatResult(call, has_aux)

        def flat(primals: list[Tensor], fixed: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            value, aux = result.run(primals, fixed)
            _check_scalar(value, call)
            return value, result.keep(aux)

        transformed = differentiating(torch.func.grad_and_value(flat, has_aux=True))
        gradients, (value, kept) = transformed(call.primals, call.fixed)
        return call.derivative(gradients), (value, result.aux.fill(kept)) if has_aux else value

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
    """`func(*primals)` and its derivative along `tangents`, by forward mode.

    The tangents pair with the primals by key. `None` stands for zeros, and tied primals take equal
    tangents.

    >>> func.jvp(lambda x, n: (x**n, "ok"), (torch.tensor(3.0), 2), (torch.tensor(1.0), None))
    ((tensor(9.), 'ok'), (tensor(6.), None))
    """
    both = isinstance(primals, (tuple, list)) and isinstance(tangents, (tuple, list))
    if not both or len(primals) != len(tangents):
        raise StructureError(
            "jvp takes two tuples of one length, with an entry for each argument: "
            f"jvp(f, (x,), (tangent,)). Found {describe(primals)} and {describe(tangents)}."
        )
    call = FlatCall(func, primals, {}, tuple(range(len(primals))))
    result = FlatResult(call, has_aux)
    vectors = []
    for i, split in enumerate(call.variables):
        entries = _entries(split, tangents[i], "tangents", (i,))
        _check_unused(split, entries, (i,))
        vectors += _vectors(split, split.tensors, entries, "tangents", (i,))
    outputs, pushed, kept = outside_inference(torch.func.jvp)(
        lambda xs: result.flat(xs, call.fixed),
        (dense(call.primals),),
        (or_dummy(vectors),),
        strict=strict,
        has_aux=True,
    )
    output, aux = result.restore(outputs, kept)
    pair = output, result.output.derivative(pushed)
    return (*pair, aux) if has_aux else pair


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)` and a function that pulls a cotangent back to a tuple of derivatives.

    The cotangent pairs with the output by key, and `None` stands for zeros.

    >>> out, pull = func.vjp(lambda x, n: {"y": x**n, "n": n}, torch.tensor(3.0), 2)
    >>> pull({"n": None, "y": torch.tensor(1.0)})
    (tensor(6.), None)
    """
    call = FlatCall(func, primals, {}, tuple(range(len(primals))))
    result = FlatResult(call, has_aux)
    outputs, pull, kept = differentiating(torch.func.vjp)(
        lambda xs: result.flat(xs, call.fixed), call.primals, has_aux=True
    )

    def pull_back(
        cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> Any:
        entries = _entries(result.output, cotangents, "cotangents", ())
        vectors = _vectors(result.output, outputs, entries, "cotangents", ())
        return call.derivative(pull(or_dummy(vectors), retain_graph, create_graph)[0])

    output, aux = result.restore(outputs, kept)
    return (output, pull_back, aux) if has_aux else (output, pull_back)


def _check_unused(split: SplitTree, tangents: Sequence[Any], root: Path) -> None:
    """Refuse to drop a tangent. An integer for an integer is none: it only fills the place."""
    for i, (primal, tangent) in enumerate(zip(split.others, tangents)):
        if primal is None or not isinstance(tangent, (Tensor, np.ndarray, np.number, *NUMBERS)):
            continue
        if (_is_continuous(primal) or _is_continuous(tangent)) and not _is_zero(tangent):
            raise StructureError(
                f"At {show_path(root + paths_of(split.treedef)[i])} the tangent is not zero, but the "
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


def _vectors(
    split: SplitTree, tensors: Sequence[Tensor], entries: Sequence[Any], name: str, root: Path
) -> list[Tensor]:
    """Those of the `entries` that belong to the `tensors` of `split`."""
    found: dict[int, Tensor] = {}
    for position, slot in zip(split.positions, split.slots):
        tensor, entry = tensors[slot], entries[position]
        vector = torch.zeros_like(tensor) if entry is None else entry
        if not isinstance(vector, Tensor) or vector.shape != tensor.shape:
            problem = f"{describe(entry)} for {describe(tensor)}. Give a tensor of that shape"
        elif not same_values(found.setdefault(slot, vector), vector):
            problem = "a second value for a tied tensor. Give all its places the same one"
        else:
            continue
        path = root + paths_of(split.treedef)[position]
        raise StructureError(f"At {show_path(path)} the {name} hold {problem}.")
    return list(found.values())


def _entries(split: SplitTree, given: Any, name: str, root: Path) -> Any:
    entries = match_exactly(split.treedef, given)
    if entries is not None:
        return entries
    # Positions as leaves, as a struct may list them in another order than its keys.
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
