"""The forward and backward passes in logarithms, which lose nothing but are slower."""

from torch import Tensor

from treetensor._inference.chain_kernels.algebras import (
    BEST,
    LOG_MASS,
    finite_below,
    largest,
    log_sum,
)
from treetensor._inference.chain_kernels.arrays import (
    Array,
    as_tensor,
    empty,
    exponentiate,
    filled,
    for_each_step,
    library,
    overwrite,
)
from treetensor._inference.chain_kernels.blocks import borders
from treetensor._inference.chain_kernels.layout import ChainLayout


class LogPass:
    """The forward pass, which adds up all paths or, with `best`, keeps the best one.

    Attributes:
        filtered: The log-weight of each state before each step, and after the last, (L + 1, K, C).
    """

    def __init__(self, layout: ChainLayout, best: bool = False) -> None:
        algebra, self.reduce = (BEST, largest) if best else (LOG_MASS, log_sum)
        self.layout, self.tables = layout, for_each_step(layout.moves, layout.length)
        self.filtered = empty(layout.states, layout.length + 1, layout.size, layout.columns)
        self.filtered[0], self.after = borders(layout, algebra, layout.states, layout.moves)
        message = self.filtered[0]
        for t, (table, stays) in enumerate(zip(self.tables, layout.stays)):
            moved = algebra.move(message, table)
            overwrite(moved, stays, message)
            message = layout.library.add(moved, layout.states[t], out=self.filtered[t + 1])

    def total(self) -> Tensor:
        return as_tensor(self.reduce(self.filtered[-1, :, -self.layout.chains :], 0))

    def messages(self) -> Tensor:
        """The log-weight of each state given the steps so far, of shape (T, B, K)."""
        return self.layout.unfold(self.filtered[1:])

    def gradients(self, weights: Tensor | None, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """The gradient of the sum of the totals, times their `weights`, by states and by moves.

        `shape` is that of the first two axes of the latter, which is summed where it has a 1.
        """
        layout, size = self.layout, self.layout.size
        posterior = _shares(self.filtered[-1] + self.after)
        if weights is not None:
            posterior *= layout.for_each_column(weights)
        by_state = empty(posterior, *layout.states.shape)
        columns = layout.columns if shape[1] > 1 else layout.blocks
        by_move = filled(posterior, 0.0, layout.length if shape[0] > 1 else 1, size, size, columns)
        for t in reversed(range(layout.length)):
            by_state[t], stays = posterior, layout.stays[t]
            pairs = _shares(self.filtered[t][:, None] + self.tables[t])
            pairs *= posterior
            posterior = pairs.sum(1)
            overwrite(posterior, stays, by_state[t])
            overwrite(pairs, stays, 0.0)
            if columns < layout.columns:
                pairs = pairs.reshape(size, size, columns, -1).sum(3)
            by_move[t if shape[0] > 1 else 0] += pairs
        if shape[0] > 1:
            return layout.unfold(by_state), layout.unfold(by_move)
        by_move = by_move.reshape(1, size, size, layout.blocks, -1).sum(3)
        return layout.unfold(by_state), as_tensor(by_move).movedim(3, 1)


def _shares(logits: Array) -> Array:
    """Softmax along the first axis, in place. It gives zeros where all entries are -inf."""
    logits -= finite_below(largest(logits, 0))
    total = exponentiate(logits).sum(0)
    logits *= 1 / library(total).where(total == 0, 1.0, total)
    return logits
