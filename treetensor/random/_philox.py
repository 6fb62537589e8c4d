"""Turn keys into numbers, on the CPU.

The generator is Philox 4x64-10 (Salmon, Moraes, Dror and Shaw, 2011), in NumPy's implementation. It
maps a 128-bit key and a 256-bit counter to four words. The counter holds the position in a run of
words, the number of that run, and its purpose, so no two uses of a key ever meet the same words.
Any change to what this file computes changes users' results.
"""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

DIRECT, FOLD_IN, SEEDED = range(3)  # the purposes
Keys = Sequence[Sequence[int]]  # two words for each key
_WORD = 2**64 - 1
_FRACTION_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}
_LONG_MASK = 2**14
_per_thread = threading.local()


def signed(word: int) -> int:
    """The int64 that has the low 64 bits of `word`."""
    return (word + 2**63) % 2**64 - 2**63


def _start(key: Sequence[int], run: int, purpose: int) -> Any:
    """This thread's generator, at the start of a run. A new one would cost ten times as much."""
    try:
        generator = _per_thread.generator
    except AttributeError:
        generator = _per_thread.generator = np.random.Philox(0)
    generator.state = {
        "bit_generator": "Philox",
        "state": {"counter": (0, run & _WORD, 0, purpose), "key": (key[0] & _WORD, key[1] & _WORD)},
        "buffer": (0, 0, 0, 0),
        "buffer_pos": 4,
        "has_uint32": 0,
        "uinteger": 0,
    }
    return generator


def _words(keys: Keys, run: int, purpose: int, count: int) -> np.ndarray:
    if len(keys) == 1:
        return _start(keys[0], run, purpose).random_raw(count)[None]
    words = np.empty((len(keys), count), np.uint64)
    for i, key in enumerate(keys):
        words[i] = _start(key, run, purpose).random_raw(count)
    return words


def _half_words(keys: Keys, run: int, purpose: int, count: int) -> np.ndarray:
    halves = _words(keys, run, purpose, (count + 1) // 2).view(np.uint32)
    return halves[:, :count] if count % 2 else halves


def _fractions(keys: Keys, run: int, purpose: int, count: int, bits: int) -> np.ndarray:
    """Whole numbers below `2**bits`, as floats. Up to 24 bits take half a word each."""
    if bits > 24:
        return (_words(keys, run, purpose, count) >> (64 - bits)).view(np.int64).astype(np.float64)
    return (_half_words(keys, run, purpose, count) >> (32 - bits)).view(np.int32).astype(np.float32)


def _mask(keys: Keys, run: int, purpose: int, count: int, p: float) -> np.ndarray:
    """True with probability `p`.

    An entry of a short mask takes half a word. In a long one, where that would cost more than the
    further steps do, one byte decides all entries but 1 in 256, and those take a word more.
    """
    if count < _LONG_MASK and p < 1:
        return _half_words(keys, run, purpose, count) < int(p * 2**32)
    byte = min(int(p * 256), 255)
    rest = min(int((p * 256 - byte) * 2**64), _WORD)
    mask = np.empty((len(keys), count), np.bool_)
    for key, row in zip(keys, mask):
        generator = _start(key, run, purpose)
        drawn = generator.random_raw((count + 7) // 8).view(np.uint8)[:count]
        np.less(drawn, byte, row)
        ties = (drawn == byte).nonzero()[0]
        if ties.size:
            row[ties] = generator.random_raw(ties.size) < rest
    return mask


def _integers(keys: Keys, run: int, purpose: int, count: int, span: int) -> np.ndarray:
    """Whole numbers below `span`. Words past its last whole multiple are drawn again."""
    words = np.empty((len(keys), count), np.uint64)
    last = np.uint64(_WORD - 2**64 % span)
    for key, row in zip(keys, words):
        generator = _start(key, run, purpose)
        row[:] = generator.random_raw(count)
        while (again := (row > last).nonzero()[0]).size:
            row[again] = generator.random_raw(again.size)
    return (words if span > _WORD else words % np.uint64(span)).view(np.int64)


def fill(
    purpose: int,
    keys: Keys,
    run: int,
    law: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    option: Any = None,
) -> Tensor:
    """A tensor of numbers, whose leading axes have an entry for each key.

    The laws are "uniform", "normal", "integers" (int64, below `option`) and "mask", which for
    `option = (p, value)` is `value` with probability `p`, and else 0.
    """
    count = math.prod(shape) // max(len(keys), 1)
    if law == "integers":
        return torch.from_numpy(_integers(keys, run, purpose, count, option).reshape(shape))
    if law == "mask":
        mask = _mask(keys, run, purpose, count, option[0])
        values: Any = mask.astype(np.float64 if dtype is torch.float64 else np.float32)
        values *= option[1]
    elif dtype.is_complex:
        parts = fill(purpose, keys, run, law, [*shape, 2], dtype.to_real())
        return torch.complex(*(parts * math.sqrt(0.5) if law == "normal" else parts).unbind(-1))
    elif dtype not in _FRACTION_BITS:
        raise TypeError(f"A {law} draw needs a floating or complex dtype, not {dtype}.")
    elif law == "uniform":
        bits = _FRACTION_BITS[dtype]  # with more, rounding could give 1
        values = _fractions(keys, run, purpose, count, bits)
        values *= 2.0**-bits
    else:  # the midpoints of equal cells from -1 to 1, so that the law is symmetric and finite
        bits = 53 if dtype is torch.float64 else 24
        values = _fractions(keys, run, purpose, count, bits)
        values -= 2.0 ** (bits - 1)
        values += 0.5
        values *= 2.0 ** (1 - bits)
    result = torch.from_numpy(values.reshape(shape))
    if law == "normal":
        result.erfinv_().mul_(math.sqrt(2))
    return result if result.dtype is dtype else result.to(dtype)


def fold_in(keys: Keys, data: np.ndarray) -> np.ndarray:
    """A new key for each entry of `data`, which has a row for each key."""
    children = np.empty((*data.shape, 2), np.uint64)
    for i, (key, row) in enumerate(zip(keys, data.tolist())):
        for j, number in enumerate(row):
            children[i, j] = _start(key, number, FOLD_IN).random_raw(2)
    return children.view(np.int64)


def sample(keys: Keys, law: str, parameters: Sequence[np.ndarray]) -> np.ndarray:
    """Draws from a law whose parameters are float64 arrays, with a row for each key.

    All but "bernoulli" need a varying amount of noise, and use NumPy's sampler of that name.
    """
    first = parameters[0]
    if law == "bernoulli":
        if not ((first >= 0) & (first <= 1)).all():
            raise ValueError("bernoulli needs p from 0 to 1. If these are logits, use p.sigmoid().")
        return _fractions(keys, 0, DIRECT, first.shape[1], 53) < first * 2.0**53
    if law == "binomial":
        parameters = [first.astype(np.int64), parameters[1]]
    draws = np.empty(first.shape)
    for i, key in enumerate(keys):
        sampler = getattr(np.random.Generator(_start(key, 0, DIRECT)), law)
        draws[i] = sampler(*[x[i] for x in parameters])
    return draws
