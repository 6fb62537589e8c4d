"""The few numbers of an array that a display reads. A large array is sliced before it is copied."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor import _compat
from treetensor._plates.core.plated import Plated, raw_leaf

MAX_LISTED = 4
MAX_SUMMARISED = 65536
MAX_CELLS = 1024
MAX_SIDE = 64
MAX_TILES = 8  # along each axis before the last two
MAX_RANK = 8

_UNCHANGED = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float64 complex64 complex128"
_AS_FLOAT32 = "float32 float16 bfloat16 float8_e4m3fn float8_e5m2"
_READ_AS = {getattr(torch, name): getattr(torch, name) for name in _UNCHANGED.split()}
_READ_AS |= {getattr(torch, name): torch.float32 for name in _AS_FLOAT32.split()}


@dataclasses.dataclass(frozen=True)
class Excerpt:
    """What is shown of an array's numbers.

    Attributes:
        summary: The numbers if they are few, or else their range.
        corner: The first entries along each axis, plates first. None if the summary has them all.
        labels: The name and size of each axis of `corner`.
    """

    summary: str
    corner: np.ndarray | None = None
    labels: tuple[str, ...] = ()


def excerpt(leaf: Any) -> Excerpt | None:
    """What to show of a leaf's numbers, or None if it has none that are cheap and safe to read."""
    # Inside most transforms, even a slice of a plain tensor is unreadable.
    if not _compat.is_eager() or _compat.in_plain_gradient():
        return None
    array, plates = leaf, []
    if isinstance(leaf, Plated):
        array, plates = raw_leaf(leaf), [plate for plate in leaf.plates if plate.size != 1]
    if not _is_readable(array) or 0 in array.shape or array.ndim > MAX_RANK:
        return None
    rank = array.ndim - len(plates)
    if rank < 0 or list(array.shape[rank:]) != [plate.size for plate in plates]:
        return None  # tree_map has put some other array in the place of the plated one
    order = [*range(rank, array.ndim), *range(rank)]
    array = array.detach().permute(order) if isinstance(array, Tensor) else array.transpose(order)
    return _excerpt_of(array, [plate.name for plate in plates] + [f"axis {i}" for i in range(rank)])


def _is_readable(array: Any) -> bool:
    """Whether `array` is a plain, dense array of numbers that NumPy can show."""
    if type(array) is np.ndarray:
        return array.dtype.kind in "biufc"
    # A subclass may be fake, or sharded so that reading it would wait for the other ranks.
    if type(array) not in (Tensor, torch.nn.Parameter) or _compat.physical(array) is not array:
        return False
    dense = array.layout is torch.strided and not (array.is_nested or array.is_meta)
    return dense and array.dtype in _READ_AS


def _excerpt_of(array: Any, names: list[str]) -> Excerpt:
    """The excerpt of a readable array, whose axes are called `names`."""
    count = math.prod(array.shape)
    if count <= MAX_LISTED and array.ndim <= 1:
        listed = ", ".join(_number(value) for value in _to_numpy(array).ravel())
        return Excerpt(f"[{listed}]" if array.ndim else listed)
    corner = _to_numpy(array[tuple(map(slice, _corner_shape(array.shape)))])
    if count <= MAX_SUMMARISED:
        summary = _range_text(_to_numpy(array))
    else:
        summary = f"{_range_text(corner)} in the first {' x '.join(map(str, corner.shape))}"
    labels = [
        f"{name}: {size}" if shown == size else f"{name}: {shown} of {size}"
        for name, shown, size in zip(names, corner.shape, array.shape)
    ]
    return Excerpt(summary, corner, tuple(labels))


def _corner_shape(shape: tuple[int, ...]) -> list[int]:
    """How many entries to show along each axis, with at most `MAX_CELLS` in all.

    The last two axes make a tile, such as an image, and so keep more of their entries.
    """
    limits = [MAX_TILES] * (len(shape) - 2) + [MAX_SIDE] * min(len(shape), 2)
    sizes = [min(size, limit) for size, limit in zip(shape, limits)]
    while math.prod(sizes) > MAX_CELLS:
        fullness = [(size - 1) / limit for size, limit in zip(sizes, limits)]
        sizes[fullness.index(max(fullness))] -= 1
    return sizes


def _to_numpy(array: Any) -> np.ndarray:
    if isinstance(array, Tensor):
        return array.cpu().to(_READ_AS[array.dtype]).numpy(force=True)
    return np.asarray(array)


def _range_text(values: np.ndarray) -> str:
    """The range of the finite values and counts of the others, or how many bools are true."""
    if values.dtype == bool:
        return f"{values.sum():,} true"
    finite, facts = values[np.isfinite(values)], []
    if finite.size:
        prefix, finite = ("abs ", np.abs(finite)) if np.iscomplexobj(finite) else ("", finite)
        facts.append(f"{prefix}{_number(finite.min())} to {_number(finite.max())}")
    counts = {"nan": np.isnan(values).sum(), "inf": np.isinf(values).sum()}
    return ", ".join(facts + [f"{count:,} {name}" for name, count in counts.items() if count])


def _number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, np.inexact) else str(value)
