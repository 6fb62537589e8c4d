"""Jacobians: the output's tree, with a tree like the argument's at each leaf.

A block has the output's axes and then the argument's. That is right as it stands for a plated
argument, whose plates are its last axes. A plated output has to label its blocks itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treetensor._compat import differentiating
from treetensor._compat.function_mode import batchable
from treetensor._tree.leaves import is_inexact, is_lifted
from treetensor._tree.walk import tree_flatten
from treetensor.func._flat_calls import (
    Argnums,
    FlatCall,
    FlatResult,
    dense,
    mark_derivative,
    named_after,
    raw_of,
    with_raw,
)


def jacrev(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """The Jacobian of any tree by any tree, by reverse mode: quick where there are few outputs.

    >>> func.jacrev(lambda p: {"y": p["x"] * p["n"]})({"x": torch.ones(1), "n": 3})
    {'y': {'x': tensor([[3.]]), 'n': None}}
    """

    def transform(flat: Callable[..., Any], call: FlatCall) -> Any:
        mapped = differentiating(torch.func.jacrev(flat, has_aux=True, chunk_size=chunk_size))
        return mapped(call.primals, call.fixed)

    return _jacobian(func, argnums, has_aux, transform)


def jacfwd(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: str = "error",
) -> Callable[..., Any]:
    """The Jacobian of any tree by any tree, by forward mode: quick where there are few inputs.

    >>> func.jacfwd(lambda x: (2 * x, "label"))(torch.ones(1))
    (tensor([[2.]]), None)
    """

    def transform(flat: Callable[..., Any], call: FlatCall) -> Any:
        def draws(primals: list[Tensor], fixed: list[Tensor]) -> Any:
            with batchable():
                return flat(primals, fixed)

        inner = flat if randomness == "error" else draws
        mapped = differentiating(torch.func.jacfwd(inner, has_aux=True, randomness=randomness))
        return mapped(dense(call.primals), call.fixed)

    return _jacobian(func, argnums, has_aux, transform)


def hessian(func: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The second derivatives of a function of any tree: `jacfwd` of `jacrev`.

    >>> func.hessian(lambda p: p["x"] ** p["n"])({"x": torch.tensor(2.0), "n": 3})
    {'x': {'x': tensor(12.), 'n': None}, 'n': None}
    """
    return jacfwd(jacrev(func, argnums), argnums)


def _jacobian(
    func: Callable[..., Any], argnums: Argnums, has_aux: bool, transform: Callable[..., Any]
) -> Callable[..., Any]:
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(func, args, kwargs, argnums)
        result = FlatResult(call, has_aux)

        def flat(primals: list[Tensor], fixed: list[Tensor]) -> Any:
            outputs, kept = result.flat(primals, fixed)
            return outputs, (outputs, kept)

        rows, (outputs, kept) = transform(flat, call)
        output, aux = result.restore(outputs, kept)
        leaves, treedef = tree_flatten(output, is_lifted)
        remaining = iter(rows)
        blocks = [
            _row(leaf, next(remaining), call) if is_inexact(raw_of(leaf)) else None
            for leaf in leaves
        ]
        derivative = mark_derivative(treedef.unflatten(blocks))
        return (derivative, aux) if has_aux else derivative

    return named_after(func, jacobian)


def _row(output: Any, blocks: Sequence[Tensor], call: FlatCall) -> Any:
    """The derivative of one output leaf, as a tree like the arguments."""
    trees = []
    for split, part in zip(call.variables, call.per_argument(blocks)):
        arguments, treedef = tree_flatten(split.fill(split.tensors), is_lifted)
        raw = split.leaves(part, [None] * len(split.others))
        trees.append(treedef.unflatten([_label(output, x, a) for x, a in zip(raw, arguments)]))
    return call.as_argnums(trees)


def _label(output: Any, block: Tensor | None, argument: Any) -> Any:
    if block is None:
        return None
    return output._jacobian(block, argument) if is_lifted(output) else with_raw(argument, block)
