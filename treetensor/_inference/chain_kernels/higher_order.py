"""Derivatives of any order, by autograd through a plain recursion in log space.

A direction is a pair of tensors with the shapes of `states` and `moves`. `directions` lists such
pairs one after another, and the total is differentiated along each in turn.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from treetensor._compat.widest_float import widest_float


def logsumexp(data: Tensor, dim: int) -> Tensor:
    """`torch.logsumexp` without its NaN gradient where all entries are -inf.

    That happens for an unreachable state. Only there is the total 0; elsewhere it is at least 1. So
    replacing a total below 0.5 by 1 avoids log(0), and adding the largest entry still gives -inf.
    `threshold` does that with a cheaper derivative than `clamp`.
    """
    largest = data.detach().amax(dim, keepdim=True)
    total = (data - largest.nan_to_num()).exp_().sum(dim)
    return torch.threshold(total, 0.5, 1.0).log() + largest.squeeze(dim)


def suits_pairs(chains: int, size: int) -> bool:
    """Whether multiplying steps in pairs, with K**3 numbers for each, costs less than a loop."""
    return size <= 8 and chains * size**3 <= 2**11


def derivatives(
    states: Tensor,
    moves: Tensor,
    moving: Tensor | None,
    weights: Tensor,
    directions: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """Differentiate the weighted sum of the totals along `directions`.

    Returns the gradient of that number by `states`, `moves` and `weights`.
    """
    dtype = widest_float(states.device)
    # Autograd is off inside an operator, and leaving inference mode turns it back on.
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [
            x.detach().to(dtype, copy=True).requires_grad_() for x in (states, moves, weights)
        ]
        totals = _totals(inputs[0], inputs[1], None if moving is None else moving.clone())
        outputs, cotangents = [totals], [inputs[2]]
        for pair in zip(directions[::2], directions[1::2]):
            outputs = _gradients(outputs, inputs[:2], cotangents, again=True)
            # What is impossible stays so, and its tangent is often NaN, as that of log(0).
            cotangents = [
                v.detach().to(dtype).masked_fill(x == -math.inf, 0) for v, x in zip(pair, inputs)
            ]
        return tuple(_gradients(outputs, inputs, cotangents, again=False))


def _gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor], again: bool
) -> list[Tensor]:
    # As one number, since checking the shapes of cotangents makes torch import its compiler.
    value = torch.stack([(x * v).sum() for x, v in zip(outputs, cotangents)]).sum()
    return list(torch.autograd.grad(value, inputs, create_graph=again, materialize_grads=True))


def _totals(states: Tensor, moves: Tensor, moving: Tensor | None) -> Tensor:
    steps, chains, size = states.shape
    stay = torch.eye(size, dtype=moves.dtype, device=moves.device).log()
    if steps > 1 and suits_pairs(chains, size):
        tables = moves[1:] if len(moves) > 1 else moves
        if moving is not None:
            tables = torch.where(moving[1:, :, None, None], tables, stay)
        return logsumexp(
            logsumexp(states[0, ..., None] + _product(tables + states[1:, :, None]), 1), 1
        )
    message, *rows = states.unbind()
    for t, (row, table) in enumerate(zip(rows, moves.unbind()[1:] or [moves[0]] * len(rows)), 1):
        if moving is not None:
            table = torch.where(moving[t, :, None, None], table, stay)
        message = logsumexp(message[..., None] + table, 1) + row
    return logsumexp(message, 1)


def _product(tables: Tensor) -> Tensor:
    while len(tables) > 1:
        paired, rest = tables.split([len(tables) // 2 * 2, len(tables) % 2])
        left, right = paired.unflatten(0, (-1, 2)).unbind(1)
        tables = torch.cat([logsumexp(left[..., None] + right[:, :, None], 3), rest])
    return tables[0]
