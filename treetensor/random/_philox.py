"""Philox 4x64-10 (Salmon, Moraes, Dror and Shaw, 2011) as operations on arrays.

It maps a 128-bit key and a 256-bit counter to four words. The counter holds the position in a run
of words, the number of that run, and its purpose, so no two uses of a key ever meet the same words.
A tensor holds a word in an int64, as torch has little arithmetic for uint64.
"""

from typing import Any

from torch import Tensor

DIRECT, FOLD_IN, SEEDED = range(3)  # the purposes
HALF = 2**32 - 1


def signed(word: int) -> int:
    """The int64 that has the low 64 bits of `word`."""
    return (word + 2**63) % 2**64 - 2**63


# The multipliers of the counter's words 2 and 0, and the steps of the key's two words.
CONSTANTS = [0xCA5A826395121157, 0xD2E7470EE14C6C93, 0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B]


def _high_half(words: Any) -> Any:
    """A shift of a tensor's int64 repeats its sign bit. NumPy's words are unsigned."""
    return (words >> 32) & HALF if isinstance(words, Tensor) else words >> 32


def halves(words: Any) -> tuple[Any, Any]:
    """The low and the high 32 bits."""
    return words & HALF, _high_half(words)


def high_word(x: tuple[Any, Any], y: tuple[Any, Any]) -> Any:
    """The upper 64 bits of the product of two words, which are given as their `halves`."""
    middle, other, high = x[1] * y[0], x[0] * y[1], x[1] * y[1]
    middle += _high_half(x[0] * y[0])
    other += middle & HALF
    high += _high_half(middle)
    high += _high_half(other)
    return high


def blocks(xp: Any, multipliers: Any, steps: Any, key: Any, even: Any, odd: Any) -> Any:
    """The four words of each counter, along a last axis. `xp` is numpy or torch.

    The other arguments are pairs along their first axis, which halves the number of operations:
    `CONSTANTS`, the key, the counter's words 0 and 2, and its words 1 and 3.
    """
    multiplier_halves = halves(multipliers)
    for _ in range(10):
        crossed = xp.concatenate([even[1:], even[:1]])
        even = high_word(halves(crossed), multiplier_halves) ^ odd ^ key
        odd, key = crossed * multipliers, key + steps
    return xp.stack([even[0], odd[0], even[1], odd[1]], -1)
