"""The few calls that NumPy and torch spell differently.

A step of a small chain costs less than torch's overhead for one call, which is several times
NumPy's. So the methods are written once, for arrays of either library.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = Any  # a NumPy array or a tensor


def library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def as_tensor(array: Array) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def empty(like: Array, *shape: int) -> Array:
    return np.empty(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_empty(shape)


def filled(like: Array, value: float, *shape: int) -> Array:
    result = empty(like, *shape)
    result[...] = value
    return result


def permuted(array: Array, *order: int) -> Array:
    return array.transpose(order) if isinstance(array, np.ndarray) else array.permute(order)


def reversed_rows(array: Array) -> Array:
    return array[::-1] if isinstance(array, np.ndarray) else array.flip(0)


def exponentiate(array: Array) -> Array:
    """`exp` in place. torch's `exp2` is several times quicker, most of all where it underflows."""
    array *= math.log2(math.e)
    as_tensor(array).exp2_()
    return array


def overwrite(target: Array, mask: Array | None, source: Array) -> None:
    """Copy `source` into `target` where `mask` is true. None is false everywhere."""
    if mask is None:
        return
    if isinstance(target, np.ndarray):
        np.copyto(target, source, where=mask)
    else:
        target.copy_(torch.where(mask, source, target))


def for_each_step(tables: Array, steps: int) -> Sequence[Array]:
    """The rows of `tables`, which may hold one row for all steps."""
    return list(tables) if len(tables) == steps else [tables[0]] * steps
