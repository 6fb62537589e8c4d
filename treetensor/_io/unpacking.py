"""Arrays from their records and blocks. Neither is trusted."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treetensor._errors import FormatError
from treetensor._io import schema
from treetensor._io.arrays import NUMPY_DTYPE, Record, as_tensor, bytes_of, span

# A record that has been read: its block, whether it is NumPy's, its dtype, its shape, its offset
# and strides or None, its order of axes or None, requires_grad, and whether it is a parameter. The
# garbage collector skips plain tuples, and would spend longer on dicts than it takes to load them.
Sizes = tuple[int, ...]
Parsed = tuple[str, bool, str, Sizes, Sizes | None, Sizes | None, bool, bool]


def parse_record(record: Record) -> Parsed:
    is_numpy = "numpy" in record
    steps = _checked_sizes([record["offset"], *record["strides"]]) if "strides" in record else None
    return (
        record["block"],
        is_numpy,
        record["numpy" if is_numpy else "dtype"],
        _checked_sizes(record["shape"]),
        steps,
        _checked_sizes(record["order"]) if "order" in record and steps is None else None,
        record.get("requires_grad", False),
        record.get("parameter", False),
    )


def _checked_sizes(values: Any) -> tuple[int, ...]:
    if type(values) is not list:
        raise ValueError("a shape is not made of sizes")
    for size in values:
        if type(size) is not int or not 0 <= size < 2**63:
            raise ValueError("a shape, stride or offset is not made of sizes")
    return tuple(values)


def alignment_of(record: Parsed) -> int:
    """The number that the address of a record's block must be a multiple of."""
    _, is_numpy, dtype, *_ = record
    return _numpy_dtype(dtype).alignment if is_numpy else _torch_dtype(dtype).itemsize


def unpack(records: Sequence[Parsed], blocks: Mapping[str, Any], reorder: bool = True) -> list[Any]:
    """The array of each record, as a view of its block: a writable buffer or a vector of bytes.

    With `reorder`, a tensor whose axes lay in another order than row-major is copied into that.
    """
    uses = Counter([record[0] for record in records])
    # The views of one block get one storage, by which torch and `pack` know that they overlap.
    vectors = {name: as_tensor(blocks[name]) for name, count in uses.items() if count > 1}
    arrays: list[Any] = []
    for name, is_numpy, dtype, shape, steps, order, requires_grad, parameter in records:
        block = vectors[name] if name in vectors else blocks[name]
        if is_numpy:
            arrays.append(as_tensor(block).numpy().view(_numpy_dtype(dtype)).reshape(shape))
            continue
        tensor = _view(block, _torch_dtype(dtype), shape, steps)
        if order and name in vectors:  # many copies of one block would take unbounded memory
            raise ValueError("a tensor with an order of axes shares its block")
        if order and reorder:
            flat = bytes_of(tensor.permute(order)).view(tensor.dtype)
            tensor = flat.view([shape[i] for i in order]).permute(*np.argsort(order)).detach()
        if parameter:
            tensor = torch.nn.Parameter(tensor, requires_grad)
        elif requires_grad is not False:
            tensor.requires_grad_(requires_grad)
        arrays.append(tensor)
    return arrays


@functools.cache
def _torch_dtype(name: str) -> torch.dtype:
    dtype = schema.dtype_named(name)
    if name.startswith(("qint", "quint")):
        raise ValueError("a tensor has a quantized dtype")
    return dtype


def _numpy_dtype(name: str) -> np.dtype:
    if not NUMPY_DTYPE.fullmatch(name):
        raise ValueError(f"{name!r} is not a NumPy dtype that can be saved")
    try:
        return np.dtype(name)
    except TypeError:  # such as the long double of another system
        raise FormatError(
            f"NumPy has no dtype {name[:40]!r} on this system. Cast the array where it was saved."
        ) from None


def _view(block: Any, dtype: torch.dtype, shape: tuple[int, ...], steps: Any) -> Tensor:
    """The tensor that a record describes, which is checked to lie within `block`."""
    flat = as_tensor(block, dtype)
    is_own_buffer = type(block) is not Tensor and steps is None
    if is_own_buffer and 0 < len(shape) <= 8 and math.prod(shape) * dtype.itemsize == len(block):
        return flat.resize_(*shape)  # quicker than a view, and nothing else has this tensor
    if steps is None:
        return flat.view(shape).detach()
    offset, *strides = steps
    if offset + span(shape, strides) > len(flat) or not all(shape):
        raise ValueError("a view reaches outside the block that holds it")
    return flat.as_strided(shape, strides, offset).detach()
