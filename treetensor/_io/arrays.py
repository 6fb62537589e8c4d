"""Arrays as blocks of bytes, and back.

Each array is stored as a record that names a block and says how to view it. The block is the range
of memory that the array spans, shared with any arrays that overlap it. So transposes, broadcasts
and overlapping views need no copy. Arrays are copied only if that range is larger than they are, as
for one column of a matrix.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treetensor import _compat
from treetensor._errors import FormatError
from treetensor._io import schema
from treetensor._io.encode import is_plain
from treetensor._tree.leaves import show_path
from treetensor._tree.walk import Path

Record = dict[str, Any]

# Numbers, strings of a fixed width and times. Any other NumPy dtype may hold pointers.
_NUMPY_DTYPE = re.compile(r"[<>|]([biufcSU][1-9]\d*|[mM]8(\[\w+\])?)")


class Block(NamedTuple):
    """Flat bytes. The dtype and shape only tell other readers of safetensors what they hold."""

    data: np.ndarray
    dtype: str
    shape: Sequence[int]


def bytes_of(array: Any) -> Tensor:
    """The elements of a tensor or NumPy array in row-major order, as a vector of bytes."""
    if isinstance(array, np.ndarray):
        flat = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        return (
            torch.from_numpy(flat) if flat.size else torch.empty(0, dtype=torch.uint8, device="cpu")
        )
    dense = array.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def check_array(array: Any, path: Path, error: type[Exception] = FormatError) -> None:
    """Raise `error` for an array that cannot be rebuilt from its bytes, dtype and shape."""
    if isinstance(array, np.ndarray):
        if _NUMPY_DTYPE.fullmatch(array.dtype.str) and np.dtype(array.dtype.str) == array.dtype:
            return
        kind, fix = f"NumPy array of dtype {array.dtype}", "Use array.tolist()"
    elif array.is_nested:
        kind, fix = "nested tensor", "Use list(tensor.unbind())"
    elif type(array) not in (Tensor, torch.nn.Parameter):
        kind, fix = type(array).__name__, "Pass a plain tensor, such as a DTensor's full_tensor()"
    elif array.layout is not torch.strided:
        kind, fix = f"{array.layout} tensor", "Use tensor.to_dense()"
    elif array.is_quantized:
        kind, fix = "quantized tensor", "Use tensor.dequantize(), or its int_repr() and scale"
    elif array.is_meta:
        kind, fix = "meta tensor", "It holds no data, so give it a real device"
    elif _compat.is_wrapped(array) or (array.requires_grad and _compat.in_plain_gradient()):
        kind, fix = "tensor of a torch.func transform", "Return it from the transform first"
    else:
        return
    raise error(f"Cannot take the bytes of the {kind} at {show_path(path)}. {fix}.")


def record_of(array: Any) -> Record:
    """An array's dtype, shape and flags: its record, but for the place of its bytes."""
    if isinstance(array, np.ndarray):
        return {"numpy": array.dtype.str, "shape": list(array.shape)}
    record: Record = {"dtype": schema.dtype_name(array.dtype), "shape": list(array.shape)}
    if array.requires_grad:
        record["requires_grad"] = True
    if type(array) is torch.nn.Parameter:
        record["parameter"] = True
    return record


def pack(arrays: Sequence[tuple[Path, Any]]) -> tuple[list[Record], dict[str, Block]]:
    """A record for each array, and the blocks that they name."""
    records: list[Record] = []
    blocks: dict[str, Block] = {}
    tensors: dict[int, Tensor] = {}

    def add(position: int, array: Any, dtype: str) -> str:
        name = _block_name(arrays[position][0], blocks)
        blocks[name] = Block(bytes_of(array).cpu().numpy(), dtype, array.shape)
        return name

    for i, (path, array) in enumerate(arrays):
        check_array(array, path)
        records.append(record_of(array))
        if isinstance(array, np.ndarray):
            records[i]["block"] = add(i, array, array.dtype.name if array.dtype.isnative else "")
        else:
            tensors[i] = array.detach().resolve_conj().resolve_neg()

    for owner, memory, views in _plan_blocks(tensors):
        name = add(owner, memory, records[owner]["dtype"])
        for i, (strides, offset) in views.items():
            records[i]["block"] = name
            if not (tensors[i].is_contiguous() and tensors[i].numel() == memory.numel()):
                records[i].update(strides=list(strides), offset=offset)
    return records, blocks


def _block_name(path: Path, taken: Mapping[str, Block]) -> str:
    """The keys of a path joined by dots, as in a state_dict."""
    keys = (str(key) if is_plain(key) else "?" for key in path)
    name = ".".join(keys)[:200] or "tensor"
    while name in taken or name == "__metadata__":
        name += f"#{len(taken)}"
    return name


Views = dict[int, tuple[Sequence[int], int]]


def _plan_blocks(tensors: Mapping[int, Tensor]) -> Iterator[tuple[int, Tensor, Views]]:
    """Yield the blocks that hold `tensors`.

    Each is the index of the tensor that it is named after, a tensor of its contents, and the
    strides and offset of every tensor that views it.
    """
    for group, start, end in _overlapping(tensors):
        if start < end <= start + sum(_unexpanded(tensors[i]).numel() for i in group):
            contiguous = [i for i in group if tensors[i].is_contiguous()]
            whole = [i for i in contiguous if tensors[i].numel() == end - start]
            span = tensors[group[0]].as_strided((end - start,), (1,), start)
            views: Views = {
                i: (tensors[i].stride(), int(tensors[i].storage_offset()) - start) for i in group
            }
            yield (whole or group)[0], tensors[whole[0]] if whole else span, views
            continue
        for i in group:
            copy = _unexpanded(tensors[i]).contiguous()
            yield i, copy, {i: (copy.expand(tensors[i].shape).stride(), 0)}


def _unexpanded(tensor: Tensor) -> Tensor:
    """`tensor` with each broadcast axis (of stride 0) cut down to size 1."""
    if not tensor.numel() or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _overlapping(tensors: Mapping[int, Tensor]) -> Iterator[tuple[list[int], int, int]]:
    """Groups of tensors whose ranges in one storage overlap, each with its whole range."""
    storages: dict[Any, list[tuple[int, int, int]]] = {}
    for i, tensor in tensors.items():
        if not tensor.numel():
            yield [i], 0, 0
            continue
        start = int(tensor.storage_offset())
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes(), tensor.device, tensor.dtype
        end = start + _span(tensor.shape, tensor.stride())
        storages.setdefault(key, []).append((start, end, i))
    for ranges in storages.values():
        ranges.sort()
        group: list[int] = []
        first, last, _ = ranges[0]
        for start, end, i in ranges:
            if start >= last:
                yield group, first, last
                group, first = [], start
            group.append(i)
            last = max(last, end)
        yield group, first, last


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a view spans, from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def unpack(records: Sequence[Record], blocks: Mapping[str, Tensor]) -> list[Any]:
    """The array of each record, as a view of its block."""
    arrays: list[Any] = []
    for record in records:
        name, shape = record["block"], _checked_sizes(record["shape"])
        if "numpy" in record:
            arrays.append(blocks[name].numpy().view(_numpy_dtype(record["numpy"])).reshape(shape))
            continue
        tensor = _view(record, shape, blocks[name])
        requires_grad = record.get("requires_grad", False)
        if record.get("parameter"):
            arrays.append(torch.nn.Parameter(tensor, requires_grad))
        else:
            arrays.append(tensor.requires_grad_(requires_grad))
    return arrays


def _numpy_dtype(name: str) -> np.dtype:
    if not _NUMPY_DTYPE.fullmatch(name):
        raise ValueError(f"{name!r} is not a NumPy dtype that can be saved")
    try:
        return np.dtype(name)
    except TypeError:  # such as the long double of another system
        raise FormatError(
            f"NumPy has no dtype {name[:40]!r} on this system. Cast the array where it was saved."
        ) from None


def _checked_sizes(values: Any) -> list[int]:
    """`values`, which come from a file, if they are a list of valid sizes."""
    if type(values) is not list or not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise ValueError("a shape, stride or offset is not made of sizes")
    return values


def _view(record: Record, shape: list[int], block: Tensor) -> Tensor:
    """The tensor that `record` describes, as a view that is checked to lie within `block`."""
    dtype = schema.dtype_named(record["dtype"])
    if record["dtype"].startswith(("qint", "quint")):
        raise ValueError("a tensor has a quantized dtype")
    flat = block.view(dtype) if len(block) else torch.empty(0, dtype=dtype, device=block.device)
    if "strides" not in record:
        return flat.view(shape).detach()
    offset, *strides = _checked_sizes([record["offset"], *record["strides"]])
    if offset + _span(shape, strides) > len(flat) or not all(shape):
        raise ValueError(f"a view reaches outside the block {record['block']!r}")
    return flat.as_strided(shape, strides, offset).detach()
