"""The messages at the borders of blocks, from which all blocks can run side by side.

Each block is multiplied out into one matrix, and those are scanned in pairs, as in Blelloch's
"Prefix sums and their applications" (1990).
"""

from treetensor._inference.chain_kernels.algebras import Algebra
from treetensor._inference.chain_kernels.arrays import (
    Array,
    empty,
    filled,
    for_each_step,
    overwrite,
    permuted,
    reversed_rows,
)
from treetensor._inference.chain_kernels.layout import ChainLayout

RESCALE_EVERY = 4  # steps


def borders(
    layout: ChainLayout, algebra: Algebra, states: Array, moves: Array
) -> tuple[Array, Array]:
    """The weights of all that comes before each block, and of all that comes after it, as (K, C).

    `states` and `moves` are those of `layout` in the terms of `algebra`, which may rescale results.
    """
    size, chains = layout.size, layout.chains
    if layout.blocks == 1:
        return filled(states, algebra.one, size, chains), filled(states, algebra.one, size, chains)
    matrices = _block_matrices(layout, algebra, states, moves)
    matrices = permuted(matrices.reshape(size, size, layout.blocks, chains), 2, 3, 0, 1)
    # The scan from the end is a scan of transposes, so both directions share their calls.
    both = empty(states, layout.blocks - 1, 2, chains, size, size)
    both[:, 0], both[:, 1] = matrices[:-1], reversed_rows(matrices[1:]).swapaxes(2, 3)
    found = _scan(algebra, filled(states, algebra.one, 1, 2, chains, 1, size), both)
    before, after = empty(states, 2, size, layout.blocks, chains)
    before[...] = permuted(found[:, 0, :, 0], 2, 0, 1)
    after[...] = permuted(reversed_rows(found[:, 1, :, 0]), 2, 0, 1)
    algebra.rescale(before[:, 1:], (0,))
    return before.reshape(size, -1), after.reshape(size, -1)


def _block_matrices(layout: ChainLayout, algebra: Algebra, states: Array, moves: Array) -> Array:
    """The weight of all ways through each block from state i to state j, of shape (K, K, C)."""
    size = layout.size
    matrices = filled(states, algebra.zero, size, size, layout.columns)
    matrices.reshape(size * size, -1)[:: size + 1] = algebra.one
    for t, (table, stays) in enumerate(zip(for_each_step(moves, layout.length), layout.stays)):
        moved = algebra.move(matrices, table)
        overwrite(moved, stays, matrices)
        matrices = algebra.weigh(moved, states[t])
        if t % RESCALE_EVERY == RESCALE_EVERY - 1:
            algebra.rescale(matrices, (0, 1))
    return matrices


def _scan(algebra: Algebra, first: Array, matrices: Array) -> Array:
    """The row `first`, and its product with each leading run of `matrices`."""
    count = len(matrices)
    if count > 1:
        pairs = algebra.product(matrices[: count - 1 : 2], matrices[1::2])
        algebra.rescale(pairs, (-2, -1))
        first = _scan(algebra, first, pairs)
    result = empty(first, count + 1, *first.shape[1:])
    result[::2] = first
    result[1::2] = algebra.product(first[: (count + 1) // 2], matrices[::2])
    return result
