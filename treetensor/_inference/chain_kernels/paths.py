"""Walk back through the forward messages, choosing each state given the one after it."""

import torch
from torch import Tensor

_CHUNK = 2**18  # entries of the tables that are made at once


def suits_pointers(samples: int, chains: int, size: int, on_cpu: bool) -> bool:
    """Whether choosing for every next state, at all steps at once, costs less than a loop."""
    return samples * chains * size**2 <= (2**9 if on_cpu else 2**16)


def walk_back(
    messages: Tensor, moves: Tensor, moving: Tensor | None, noise: Tensor, best: bool
) -> Tensor:
    """Paths with the shape of `noise`, (T, S, B). With `best`, its values do not matter."""
    steps, samples, chains = noise.shape
    size = messages.shape[2]
    into = moves.mT.expand(steps, chains, size, size)
    last = _choose(messages[-1].expand(samples, -1, -1), noise[-1], best)
    if steps > 1 and suits_pointers(samples, chains, size, messages.is_cpu):
        pointers = _pointers(messages, into, moving, noise, best)
        return _follow(last[None, ..., None], pointers)[..., 0]
    path, chain = [last], torch.arange(chains, device=last.device)
    for t in range(steps - 1, 0, -1):
        before = _choose(messages[t - 1] + into[t][chain, path[-1]], noise[t - 1], best)
        path.append(before if moving is None else torch.where(moving[t], before, path[-1]))
    return torch.stack(path[::-1])


def _choose(logits: Tensor, noise: Tensor, best: bool) -> Tensor:
    if best:
        return logits.argmax(-1)
    shares = logits.softmax(-1)
    # On a GPU, cumsum may round upwards at a state of share 0, which must never be chosen.
    mass = shares.cumsum(-1).masked_fill_(shares == 0, 0)
    return (mass > noise[..., None] * mass.amax(-1, keepdim=True)).max(-1).indices


def _pointers(
    messages: Tensor, into: Tensor, moving: Tensor | None, noise: Tensor, best: bool
) -> Tensor:
    """For each state at each step but the first, the state before it, of shape (T - 1, S, B, K)."""
    size = messages.shape[2]
    length = max(1, _CHUNK // (noise[0].numel() * size**2))
    parts = [x.split(length) for x in (messages[:-1, :, None], into[1:], noise[:-1, ..., None])]
    pointers = torch.cat([_choose((x + table)[:, None], u, best) for x, table, u in zip(*parts)])
    pointers = pointers.expand(-1, noise.shape[1], -1, -1)
    if moving is None:
        return pointers
    return torch.where(moving[1:, None, :, None], pointers, torch.arange(size, device=into.device))


def _follow(last: Tensor, pointers: Tensor) -> Tensor:
    """The states that `pointers` lead through, back from `last`. Pairs of steps halve the job."""
    count = len(pointers)
    odd = count % 2  # the steps pair up from the end
    if count > 1:
        last = _follow(last, pointers[odd::2].gather(-1, pointers[odd + 1 :: 2]))
    path = last.new_empty((count + 1, *last.shape[1:]))
    path[odd::2] = last
    path[1 - odd :: 2] = pointers[1 - odd :: 2].gather(-1, last[1 - odd :])
    return path
