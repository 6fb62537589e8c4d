"""Arrays as blocks of bytes. `unpacking.py` has the way back.

Each array is stored as a record that names a block and says how to view it. The block is the range
of memory that the array spans, shared with any arrays that overlap it. So broadcasts and
overlapping views need no copy. Arrays are copied if that range is larger than they are, as for one
column of a matrix. So is a lone transposed tensor, as other readers know only row-major order.
"""

import ctypes
import re
import sys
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
NUMPY_DTYPE = re.compile(r"[<>|]([biufcSU][1-9]\d*|[mM]8(\[\w+\])?)")
_ALL_MEMORY: Any = ctypes.c_char * sys.maxsize


class Block(NamedTuple):
    """Flat bytes. The dtype and shape only tell other readers of safetensors what they hold."""

    memory: Tensor  # contiguous, and on the CPU
    dtype: str
    shape: Sequence[int]

    @property
    def data(self) -> memoryview:
        """The bytes, for as long as the block lives.

        `Tensor.numpy` is slower, and would forbid the caller's tensor to be resized ever after.
        """
        size = self.memory.nbytes
        return memoryview(_ALL_MEMORY.from_address(self.memory.data_ptr()) if size else b"")[:size]


def as_tensor(data: Any, dtype: torch.dtype = torch.uint8) -> Tensor:
    """A vector that shares the memory of a writable buffer, or of a vector of bytes."""
    is_tensor = type(data) is Tensor
    if not len(data):
        return torch.empty(0, dtype=dtype, device=data.device if is_tensor else "cpu")
    return data.view(dtype) if is_tensor else torch.frombuffer(data, dtype=dtype)


def bytes_of(array: Any) -> Tensor:
    """The elements of a tensor or NumPy array in row-major order, as a vector of bytes."""
    if isinstance(array, np.ndarray):
        return as_tensor(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))
    plain = array.detach().resolve_conj().resolve_neg()
    # torch cannot copy some of its narrowest dtypes, but can copy their bytes.
    dense = (plain.view(torch.uint8) if plain.itemsize == 1 else plain).contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _order_of(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda i: (-tensor.stride()[i], -tensor.shape[i]))


def _follows_from_order(tensor: Tensor) -> bool:
    """Whether the order of its axes gives all strides of `tensor`, those of size 1 too."""
    ordered = tensor.permute(_order_of(tensor))
    return ordered.stride() == torch.empty(ordered.shape, device="meta").stride()


def check_array(array: Any, path: Path, error: type[Exception] = FormatError) -> None:
    """Raise `error` for an array that cannot be rebuilt from its bytes, dtype and shape."""
    if isinstance(array, np.ndarray):
        if NUMPY_DTYPE.fullmatch(array.dtype.str) and np.dtype(array.dtype.str) == array.dtype:
            return
        kind, fix = f"NumPy array of dtype {array.dtype}", "Use array.tolist()"
    elif array.is_nested:
        kind, fix = "nested tensor", "Use list(tensor.unbind())"
    elif type(array) not in (Tensor, torch.nn.Parameter):
        kind = type(array).__name__
        fix = "Pass a plain tensor: its clone(), or a DTensor's full_tensor()"
    elif array.layout is not torch.strided:
        kind, fix = f"{array.layout} tensor", "Use tensor.to_dense()"
    elif array.is_quantized:
        kind, fix = "quantized tensor", "Use tensor.dequantize(), or its int_repr() and scale"
    elif array.is_meta:
        kind, fix = "meta tensor", "It holds no data, so give it a real device"
    elif _compat.is_wrapped(array) or (array.requires_grad and _compat.in_plain_gradient()):
        kind, fix = "tensor of a torch.func transform", "Return it from the transform first"
    elif array.numel() and not _has_memory(array):
        kind, fix = "tensor without memory", "Its storage was freed, as FSDP does: gather it first"
    else:
        return
    raise error(f"Cannot take the bytes of the {kind} at {show_path(path)}. {fix}.")


def _has_memory(tensor: Tensor) -> bool:
    """Whether the storage of a tensor holds all its elements, which are read by their address."""
    end = (tensor.storage_offset() + _extent(tensor)) * tensor.itemsize
    return tensor.data_ptr() != 0 and end <= tensor.untyped_storage().nbytes()


def _extent(tensor: Tensor) -> int:
    return tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())


def record_of(array: Any) -> Record:
    """An array's dtype, shape and flags: all of its record but where its bytes are."""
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
        ready = isinstance(array, Tensor) and array.is_cpu and array.is_contiguous()
        blocks[name] = Block(array if ready else bytes_of(array).cpu(), dtype, array.shape)
        return name

    for i, (path, array) in enumerate(arrays):
        check_array(array, path)
        records.append(record_of(array))
        if isinstance(array, np.ndarray):
            records[i]["block"] = add(i, array, array.dtype.name if array.dtype.isnative else "")
        else:
            lazy = array.requires_grad or array.is_conj() or array.is_neg()
            tensors[i] = array.detach().resolve_conj().resolve_neg() if lazy else array

    for owner, memory, views in _plan_blocks(tensors):
        name = records[owner]["block"] = add(owner, memory, records[owner]["dtype"])
        if not views and not memory.is_contiguous():
            records[owner]["order"] = _order_of(memory)
        for i, (strides, offset) in views.items():
            records[i]["block"] = name
            if not (tensors[i].is_contiguous() and tensors[i].numel() == memory.numel()):
                records[i].update(strides=list(strides), offset=offset)
    return records, blocks


def _block_name(path: Path, taken: Mapping[str, Block]) -> str:
    """The keys of a path joined by dots, as in a state_dict."""
    keys = [str(key) if is_plain(key) else "?" for key in path]
    name = ".".join(keys)[:200] or "tensor"
    while name in taken or name == "__metadata__":
        name += f"#{len(taken)}"
    return name


Views = dict[int, tuple[Sequence[int], int]]


def _plan_blocks(tensors: Mapping[int, Tensor]) -> Iterator[tuple[int, Tensor, Views]]:
    """Yield the blocks that hold `tensors`.

    Each is the index of the tensor that it is named after, a tensor of its contents, and the
    strides and offset of every tensor that views it. Those are left out for a tensor that fills a
    block of its own.
    """
    for group, start, end in _overlapping(tensors):
        first = tensors[group[0]]
        if len(group) == 1 and (first.is_contiguous() or _follows_from_order(first)):
            yield group[0], first, {}
            continue
        if start < end <= start + sum(_unexpanded(tensors[i]).numel() for i in group):
            contiguous = [i for i in group if tensors[i].is_contiguous()]
            whole = [i for i in contiguous if tensors[i].numel() == end - start]
            memory = first.as_strided((end - start,), (1,), start)
            views: Views = {
                i: (tensors[i].stride(), int(tensors[i].storage_offset()) - start) for i in group
            }
            yield (whole or group)[0], tensors[whole[0]] if whole else memory, views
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
        end = start + _extent(tensor)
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


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a view spans, from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
