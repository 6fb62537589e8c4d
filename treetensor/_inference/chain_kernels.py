"""Sums, best paths and samples over the paths of a batch of chains, on plain tensors.

Each function takes the same three tensors, in log space, for T >= 1 steps, B chains and K states:

- `states`, of shape (T, B, K): the weight of each state at each step.
- `moves`, of shape (T or 1, B or 1, K, K): the weight of a move from state i into state j at step t.
- `moving`, bools of shape (T, B or 1), or None for all true: where it is false, the state stays and
  `moves` is ignored, whatever it holds. Step 0 never has a move.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def logsumexp(data: Tensor, dim: int) -> Tensor:
    """`torch.logsumexp` without its NaN gradient where all entries are -inf.

    That happens for an unreachable state. Only there is the total 0; elsewhere it is at least 1. So
    replacing a total below 0.5 by 1 avoids log(0), and adding the largest entry still gives -inf.
    `threshold` does that with a cheaper derivative than `clamp`.
    """
    largest = data.detach().amax(dim, keepdim=True)
    total = (data - largest.nan_to_num()).exp_().sum(dim)
    return torch.threshold(total, 0.5, 1.0).log() + largest.squeeze(dim)


def log_total(states: Tensor, moves: Tensor, moving: Tensor | None) -> Tensor:
    """The log of the summed weights of all paths, of shape (B,). It has derivatives of any order."""
    return logsumexp(_forward(logsumexp, states, moves, moving)[-1], -1)


def best_total(states: Tensor, moves: Tensor, moving: Tensor | None) -> Tensor:
    """The log-weight of the best path, of shape (B,). It need not be differentiable."""
    return _forward(torch.amax, states, moves, moving)[-1].amax(-1)


def best_path(states: Tensor, moves: Tensor, moving: Tensor | None) -> tuple[Tensor, Tensor]:
    """The best path, of shape (T, B), and `best_total`."""
    messages = _forward(torch.amax, states, moves, moving)
    path = _backward(messages, moves, moving, lambda logits, t: logits.argmax(-1), 1)
    return path[:, 0], messages[-1].amax(-1)


def sample_paths(
    states: Tensor, moves: Tensor, moving: Tensor | None, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Paths drawn by their weights, and `log_total`.

    `noise` is uniform on [0, 1). It has the shape of the paths, (T, S, B), for S samples of each.
    """

    def choose(logits: Tensor, t: int) -> Tensor:
        mass = logits.softmax(-1).cumsum(-1)
        return (mass[..., :-1] <= noise[t, ..., None] * mass[..., -1:]).sum(-1)

    messages = _forward(logsumexp, states, moves, moving)
    return _backward(messages, moves, moving, choose, noise.shape[1]), logsumexp(messages[-1], -1)


def _table(moves: Tensor, moving: Tensor | None, t: int) -> Tensor:
    table = moves[t if len(moves) > 1 else 0]
    stay = torch.eye(moves.shape[-1], dtype=moves.dtype, device=moves.device).log()
    return table if moving is None else torch.where(moving[t, :, None, None], table, stay)


def _forward(reduce: Callable, states: Tensor, moves: Tensor, moving: Tensor | None) -> list[Tensor]:
    messages = [states[0]]
    for t in range(1, len(states)):
        messages.append(reduce(messages[-1][..., None] + _table(moves, moving, t), -2) + states[t])
    return messages


def _backward(
    messages: list[Tensor], moves: Tensor, moving: Tensor | None, choose: Callable, count: int
) -> Tensor:
    last = len(messages) - 1
    path = [choose(messages[last].expand(count, -1, -1), last)]
    for t in range(last, 0, -1):
        scores = (messages[t - 1][..., None] + _table(moves, moving, t)).expand(count, -1, -1, -1)
        into = path[-1][..., None, None].expand(-1, -1, scores.shape[-1], 1)
        path.append(choose(scores.gather(-1, into)[..., 0], t - 1))
    return torch.stack(path[::-1])
