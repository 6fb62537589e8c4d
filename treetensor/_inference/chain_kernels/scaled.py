"""The forward and backward passes in rescaled probabilities, where a step is one matrix product.

Underflow can lose a state that matters later, so a result counts only if a check proves that it
did not. Underflow changes a number by less than 1e-307, and no rescaling multiplies by more than
1 / `SMALLEST_SCALE`. If after each move every state that can be reached holds `SMALLEST_MASS`, the
loss is far below its rounding error. By induction over the steps, all masses are then right.

The borders of blocks count as guesses, which must agree with what the neighbouring block finds.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor._inference.chain_kernels.algebras import MASS
from treetensor._inference.chain_kernels.arrays import (
    Array,
    as_tensor,
    empty,
    exponentiate,
    filled,
    overwrite,
)
from treetensor._inference.chain_kernels.blocks import RESCALE_EVERY, borders
from treetensor._inference.chain_kernels.layout import ChainLayout, suits_numpy

SMALLEST_SCALE = 1e-100
SMALLEST_MASS = 1e-170
NEGLIGIBLE_MASS = 1e-205
BORDER_TOLERANCE = 1e-13


def _movers(moves: Array, length: int) -> list[Callable[..., Array]]:
    """For each step, `MASS.move` as a function `move(mass, out=...)` with the least overhead."""
    if moves.shape[3] > 1:
        found: list[Any] = [functools.partial(_move_columns, table) for table in moves]
    else:
        product: Any = np.dot if isinstance(moves, np.ndarray) else torch.mm
        tables = empty(moves, *moves.shape[:3])
        tables[...] = moves[..., 0].swapaxes(1, 2)
        found = [functools.partial(product, table) for table in tables]
    return found * (length // len(found))


def _move_columns(table: Array, mass: Array, out: Array) -> None:
    out[...] = MASS.move(mass, table)


def _summed_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Turn two tensors of shape (T, B, K) into one of shape (B, K, K)."""
    steps, _, size = left.shape
    if suits_numpy(steps, size, left.is_cpu):  # it is quicker at small products too
        return torch.from_numpy(left.numpy().transpose(1, 2, 0) @ right.numpy().swapaxes(0, 1))
    return left.transpose(0, 1).contiguous().mT @ right.transpose(0, 1).contiguous()


class ScaledPass:
    """The forward pass. Its results mean nothing unless `is_exact()`.

    Attributes:
        predicted: The mass of each state after the move of each step, (L, K, C).
        filtered: The mass before each step, and after the last one, (L + 1, K, C).
        scales: What `filtered` was divided by after each step, (L, C).
    """

    def __init__(self, layout: ChainLayout) -> None:
        self.layout, xp, length = layout, layout.library, layout.length
        self.state_peaks = xp.amax(layout.states, 1, keepdims=True)
        self.move_peaks = xp.amax(layout.moves, (1, 2), keepdims=True)
        self.states = exponentiate(layout.states - self.state_peaks)
        self.moves = exponentiate(layout.moves - self.move_peaks)
        self.predicted = empty(self.states, *self.states.shape)
        self.filtered = empty(self.states, length + 1, *self.states.shape[1:])
        self.scales = filled(self.states, 1.0, length, layout.columns)
        self.filtered[0], self.after = borders(layout, MASS, self.states, self.moves)

        mass, ones = self.filtered[0], filled(self.states, 1.0, layout.size)
        rows = zip(_movers(self.moves, length), layout.stays, self.predicted, self.states)
        for t, (move, stays, moved, states) in enumerate(rows):
            move(mass, out=moved)
            if stays is not None:
                overwrite(moved, stays, mass)
            mass = xp.multiply(moved, states, out=self.filtered[t + 1])
            if t % RESCALE_EVERY == RESCALE_EVERY - 1 or t == length - 1:
                self.scales[t] = scale = ones @ mass
                mass /= scale
        self.is_dense = bool(self.predicted.min() >= SMALLEST_MASS)

    def is_exact(self) -> bool:
        """Whether nothing was lost. NaN and infinities fail too."""
        if not (self.scales.min() >= SMALLEST_SCALE and abs(self.move_peaks).max() < math.inf):
            return False
        chains = self.layout.chains
        found, guess = self.filtered[-1, :, :-chains], self.filtered[0, :, chains:]
        if not (abs(found - guess) <= BORDER_TOLERANCE * found + NEGLIGIBLE_MASS).all():
            return False
        return self.is_dense or not self._may_have_lost_a_state()

    def _may_have_lost_a_state(self) -> bool:
        layout = self.layout
        doubtful = (self._reachable() & (self.predicted < SMALLEST_MASS)).any(1)
        if not doubtful.any():
            return False
        # Padding at the end neither moves nor favours a state, so a small mass stays negligible.
        is_real = layout.unfold(layout.moving[:, 0] | (self.states < 1).any(1))
        before_end = is_real.flip(0).cumsum(0).flip(0) > 0
        return bool((layout.unfold(doubtful) & before_end).any())

    def _reachable(self) -> Array:
        """The states into which a possible move leads, from one reached a step earlier."""
        layout, chains = self.layout, self.layout.chains
        reached = filled(self.filtered, 1.0, *self.filtered.shape)
        reached[1:] = (self.predicted > 0) & (layout.states > -math.inf)
        reached[0, :, chains:] = reached[-1, :, :-chains]
        possible = empty(self.moves, *self.moves.shape)
        possible[...] = layout.moves > -math.inf
        ways = empty(self.predicted, *self.predicted.shape)
        for t, move in enumerate(_movers(possible, layout.length)):
            move(reached[t], out=ways[t])
        return layout.library.where(layout.moving, ways, reached[:-1]) > 0

    def total(self) -> Tensor:
        layout = self.layout
        peaks = self.state_peaks + self.move_peaks[:, 0] * layout.moving
        return as_tensor(layout.sum_blocks((layout.library.log(self.scales) + peaks[:, 0]).sum(0)))

    def messages(self) -> Tensor:
        """The log-weight of each state given the steps so far, (T, B, K), up to a constant."""
        return self.layout.unfold(self.filtered[1:]).log()

    def gradients(
        self, weights: Tensor | None, shape: tuple[int, int]
    ) -> tuple[Tensor, Tensor] | None:
        """As `LogPass.gradients`, or None if the blocks disagree about their borders.

        It works in place, so nothing can be asked of the pass afterwards.
        """
        layout = self.layout
        # Each becomes a state's posterior probability divided by its predicted mass.
        ratios = self.states
        rescaled = slice(RESCALE_EVERY - 1, -1, RESCALE_EVERY)
        ratios[rescaled] /= self.scales[rescaled, None]
        ratios[-1] /= self.scales[-1]
        if not self.is_dense:  # the future of a state that cannot be reached might overflow
            ratios *= self.predicted > 0
        future = self.after / (self.after * self.filtered[-1]).sum(0)
        guess = (future * self.filtered[-1])[:, : -layout.chains]
        rows = zip(_movers(self.moves.swapaxes(1, 2), layout.length), layout.stays, ratios)
        for move, stays, ratio in reversed(list(rows)):
            ratio *= future
            move(ratio, out=future)
            if stays is not None:
                overwrite(future, stays, ratio)
        found = (future * self.filtered[0])[:, layout.chains :]
        if not (abs(found - guess) <= BORDER_TOLERANCE).all():
            return None

        self.predicted *= ratios
        by_state = layout.unfold(self.predicted)
        for t, stays in enumerate(layout.stays):
            if stays is not None:
                overwrite(ratios[t], stays, 0.0)
        by_move = self._move_gradients(layout.unfold(ratios), weights, shape)
        return by_state if weights is None else by_state * weights[:, None], by_move

    def _move_gradients(
        self, into: Tensor, weights: Tensor | None, shape: tuple[int, int]
    ) -> Tensor:
        layout, size = self.layout, self.layout.size
        out_of = layout.unfold(self.filtered[:-1])
        into = into if weights is None else into * weights[:, None]
        if shape[0] > 1:
            tables = layout.unfold(self.moves)[:, : shape[1]]
            pairs = out_of.mT @ into if shape[1] == 1 else out_of[..., None] * into[:, :, None]
        else:
            tables = as_tensor(self.moves)[..., : shape[1]].movedim(3, 1)
            if shape[1] == 1:
                out_of, into = out_of.reshape(-1, 1, size), into.reshape(-1, 1, size)
            pairs = _summed_outer_products(out_of, into)
        return pairs.reshape(*shape, size, size) * tables
