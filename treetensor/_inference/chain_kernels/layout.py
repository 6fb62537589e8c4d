"""Choose a layout from the sizes, and arrange a batch of chains in it.

The T steps are cut into N blocks of L steps, so that a loop of L turns serves C = N * B short
chains, the columns. Columns come last, since arithmetic along a short last axis is slow. Padding
goes in front, as steps that weigh nothing and do not move.
"""

import math

import torch
from torch import Tensor

from treetensor._compat.widest_float import widest_float
from treetensor._inference.chain_kernels.arrays import (
    Array,
    as_tensor,
    empty,
    filled,
    library,
    permuted,
)


def block_length(steps: int, chains: int, size: int, on_cpu: bool) -> int:
    """The steps in a block. Blocks cost K times the arithmetic, so they pay only for tiny steps."""
    if steps < 48 or chains * size**3 > (2**12 if on_cpu else 2**18):
        return steps
    shortest = max(size, 4, math.isqrt(steps) // 3)
    return min(range(shortest, shortest * 3 // 2), key=lambda length: -steps % length)


def suits_numpy(rows: int, size: int, on_cpu: bool) -> bool:
    """Whether a product with a (K, K) matrix is so small that a call's overhead is most of it."""
    return on_cpu and rows * size**2 <= 2**16


def without_unused(moves: Tensor, moving: Tensor | None) -> Tensor:
    """Zero the tables that no move uses, so that NaN there does not force the slower method."""
    if moves.shape[:2] == (1, 1) or (moving is None and len(moves) == 1):
        return moves
    used = moves.new_ones((len(moves), 1), dtype=torch.bool) if moving is None else moving.clone()
    used[0] = False
    for axis in (0, 1):
        used = used if moves.shape[axis] > 1 else used.any(axis, keepdim=True)
    return torch.where(used[..., None, None], moves, 0.0)


class ChainLayout:
    """A batch of chains in blocks, in the widest float of their device.

    Attributes:
        states: Log-weights, of shape (L, K, C).
        moves: Log-weights, of shape (L or 1, K, K, C or 1).
        moving: Bools, of shape (L, 1, C).
        stays: For each step of a block, the columns that do not move, or None if all do.
    """

    def __init__(self, states: Tensor, moves: Tensor, moving: Tensor | None) -> None:
        self.steps, self.chains, self.size = states.shape
        self.length = block_length(self.steps, self.chains, self.size, states.is_cpu)
        self.blocks = -(-self.steps // self.length)
        self.columns = self.blocks * self.chains
        self.padding = self.blocks * self.length - self.steps
        self.on_cpu = states.is_cpu
        self.dtype = widest_float(states.device)
        self.in_numpy = suits_numpy(self.chains, self.size, states.is_cpu)

        self.states = self._fold(self.array(states), 0.0)
        self.library = xp = library(self.states)
        if moving is None:
            self.moving = xp.ones_like(self.states[:, :1], dtype=bool)
        else:
            self.moving = self._fold(self.array(moving)[..., None], False, self.chains)
        self.moving[: self.padding + 1, :, : self.chains] = False
        staying = ~self.moving
        if self.on_cpu:
            some_stay = staying.any(2)[:, 0].tolist()
        else:  # without a wait for the host
            some_stay = [moving is not None or t <= self.padding for t in range(self.length)]
        self.stays = [staying[t] if some else None for t, some in enumerate(some_stay)]
        self.moves = self._fold_moves(self.array(without_unused(moves, moving)))

    def array(self, tensor: Tensor) -> Array:
        """`tensor` in the library and the dtype that the methods use. It may share its memory."""
        tensor = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        return tensor.numpy(force=True) if self.in_numpy else tensor.detach()

    def _fold(self, data: Array, fill: float, chains: int | None = None) -> Array:
        """Copy (T, B, ...) into (L, ..., C)."""
        chains, rest = chains or data.shape[1], data.shape[2:]
        if self.padding:
            data = library(data).concatenate(
                [filled(data, fill, self.padding, *data.shape[1:]), data]
            )
        data = data.reshape(self.blocks, self.length, *data.shape[1:])
        result = empty(data, self.length, *rest, self.blocks, chains)
        result[...] = permuted(data, 1, *range(3, data.ndim), 0, 2)
        return result.reshape(self.length, *rest, -1)

    def _fold_moves(self, moves: Array) -> Array:
        if len(moves) > 1:
            return self._fold(moves, 0.0, self.chains if self.blocks > 1 else None)
        if moves.shape[1] == 1:
            return moves[0, :, :, :, None]
        tiled = empty(moves, 1, self.size, self.size, self.blocks, self.chains)
        tiled[...] = permuted(moves, 0, 2, 3, 1)[:, :, :, None]
        return tiled.reshape(1, self.size, self.size, -1)

    def unfold(self, data: Array) -> Tensor:
        """Turn (L, ..., C) into a tensor of shape (T, B, ...)."""
        rest = data.shape[1:-1]
        data = data.reshape(self.length, *rest, self.blocks, -1)
        data = permuted(data, data.ndim - 2, 0, data.ndim - 1, *range(1, data.ndim - 2))
        return as_tensor(data.reshape(self.blocks * self.length, -1, *rest)[self.padding :])

    def for_each_column(self, values: Tensor) -> Array:
        """Repeat a value for each chain, (B,), for all its blocks."""
        return self.array(values.repeat(self.blocks))

    def sum_blocks(self, data: Array) -> Array:
        """Turn (..., C) into (..., B)."""
        return data.reshape(*data.shape[:-1], self.blocks, self.chains).sum(-2)
