"""Three ways to pass a message on: in probabilities, in logarithms, or by the best move."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from treetensor._inference.chain_kernels.arrays import Array, exponentiate, library


class Algebra(NamedTuple):
    """How to weigh and add up paths.

    Attributes:
        zero: The weight of what is impossible.
        one: The weight that changes nothing.
        weigh: Multiplies its first argument by its second, in place.
        move: Takes messages (..., K, C) through a table (K, K, C or 1).
        product: Multiplies matrices in the last two axes.
        rescale: Keeps an array in range, in place, by a factor that is constant along some axes.
    """

    zero: float
    one: float
    weigh: Callable[[Array, Array], Array]
    move: Callable[[Array, Array], Array]
    product: Callable[[Array, Array], Array]
    rescale: Callable[[Array, tuple[int, ...]], None]


def largest(data: Array, axis: int) -> Array:
    return library(data).amax(data, axis)


def finite_below(data: Array) -> Array:
    """`data` without -inf, so that subtracting it from -inf gives -inf rather than NaN."""
    return library(data).where(data == -math.inf, 0.0, data)


def log_sum(data: Array, axis: int) -> Array:
    xp = library(data)
    peak = finite_below(xp.amax(data, axis, keepdims=True))
    return xp.log(exponentiate(data - peak).sum(axis)) + peak.squeeze(axis)


def _move_mass(messages: Array, table: Array) -> Array:
    if table.shape[2] == 1:
        return table[:, :, 0].T @ messages
    return library(table).einsum("ijc,...ic->...jc", table, messages)


def _rescale_mass(data: Array, axes: tuple[int, ...]) -> None:
    data /= data.sum(axes, keepdims=True)


def _in_logs(reduce: Callable[[Array, int], Array]) -> Algebra:
    return Algebra(
        zero=-math.inf,
        one=0.0,
        weigh=operator.iadd,
        move=lambda messages, table: reduce(messages[..., None, :] + table, -3),
        product=lambda left, right: reduce(left[..., None] + right[..., None, :, :], -2),
        rescale=lambda data, axes: None,
    )


MASS = Algebra(0.0, 1.0, operator.imul, _move_mass, operator.matmul, _rescale_mass)
LOG_MASS = _in_logs(log_sum)
BEST = _in_logs(largest)
