"""Read or map the entries of a safetensors file, and say why if it is none.

The safetensors library writes our files. It does not tell where an entry lies, and its own mapping
fails for a file that is larger than memory. So the header is read here, and is held to that
library's rules: the entries fill the rest of the file exactly, and their sizes fit their shapes.
"""

import functools
import json
import mmap
import os
import platform
import re
import sys
from io import BufferedReader
from typing import Any

import torch

from treetensor._errors import FormatError
from treetensor._io import schema

Entry = tuple[int, int, str, tuple[int, ...]]  # first byte, end, dtype and shape

# The bits of each dtype of safetensors, and torch's name for it.
DTYPES: dict[str, tuple[int, str | None]] = {
    **{f"I{bits}": (bits, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (bits, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (bits, f"float{bits}") for bits in (16, 32, 64)},
    "BOOL": (8, "bool"),
    "BF16": (16, "bfloat16"),
    "C64": (64, "complex64"),
    "F4": (4, "float4_e2m1fn_x2"),
    "F6_E2M3": (6, None),
    "F6_E3M2": (6, None),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
}
_SMALL = 4096  # a larger buffer is not worth filling with zeros first


class EntryFile:
    """An open safetensors file with a valid header.

    Attributes:
        metadata: The strings of the header.
        entries: Where each tensor lies, counted from the end of the header, by name.
    """

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        start = file.read(9)
        if not starts_as_safetensors(start):
            raise _other_format_error(start)
        self._data_start = 8 + int.from_bytes(start[:8], "little")
        if self._data_start > self._size:
            raise _cut_short("it ends within its header")
        file.seek(8)
        self.metadata, self.entries = _parse_header(file.read(self._data_start - 8))
        _check_filled(self.entries, self._size - self._data_start)

    def read(self, name: str) -> Any:
        """A copy of the bytes of an entry, as a writable buffer."""
        start, end, _, _ = self.entries[name]
        data = _buffer(end - start)
        self._file.seek(self._data_start + start)
        if self._file.readinto(data) != end - start:
            raise _cut_short("it shrank while it was read")
        return data

    def view(self, name: str, alignment: int) -> Any:
        """The bytes of an entry as a copy-on-write view, or a copy if torch could not use one."""
        start, end, _, _ = self.entries[name]
        if start == end or (self._data_start + start) % alignment:
            return self.read(name)
        return self._mapping[self._data_start + start : self._data_start + end]

    @functools.cached_property
    def _mapping(self) -> memoryview:
        """The whole file. The mapping lasts as long as any view of it."""
        descriptor = self._file.fileno()
        if sys.platform == "win32":
            return memoryview(mmap.mmap(descriptor, self._size, access=mmap.ACCESS_COPY))
        return memoryview(mmap.mmap(descriptor, self._size, mmap.MAP_PRIVATE | _no_reserve()))


def _buffer(size: int) -> Any:
    """Room for `size` bytes. NumPy would ask for huge pages, which can take long to come."""
    if size < _SMALL:
        return bytearray(size)
    return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()


def _no_reserve() -> int:
    """The flag without which Linux refuses a copy-on-write mapping that is larger than memory."""
    if sys.platform != "linux":
        return 0
    # Python has a name for it from 3.13 on.
    return getattr(mmap, "MAP_NORESERVE", 0x40 if platform.machine().startswith("ppc") else 0x4000)


def starts_as_safetensors(data: bytes | bytearray) -> bool:
    """Whether `data` starts with the length of a header, and then as a JSON object does."""
    return (
        bool(re.match(rb"[{\s]", data[8:9]))
        and int.from_bytes(data[:8], "little") <= schema.MAX_TEXT
    )


def _other_format_error(start: bytes) -> FormatError:
    """Why a file is refused, from its first 9 bytes."""
    if start.startswith(b"PK\x03\x04"):
        return FormatError("It is a zip archive. If torch.save wrote it, use torch.load.")
    if re.match(rb'(\xef\xbb\xbf)?\s*{\s*("|$)', start):
        return FormatError("It is JSON. If tt.to_json wrote it, use tt.from_json.")
    if len(start) < 9:
        return _cut_short("it ends before its header")
    return FormatError(
        "It does not start as a safetensors file does. Use the reader of its format."
    )


def _cut_short(reason: str) -> FormatError:
    return FormatError(
        f"It is cut short, or its header is invalid ({reason[:300]}). Get a whole copy."
    )


def _parse_header(text: bytes) -> tuple[dict[str, str], dict[str, Entry]]:
    try:
        entries = json.loads(text.decode(), object_hook=_as_entry)
        metadata = entries.pop("__metadata__", None) or {}
        texts, tensors = {*map(type, metadata.values())}, {*map(type, entries.values())}
    except FormatError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _cut_short(schema.show_error(error)) from None
    if texts - {str} or tensors - {tuple}:
        raise _cut_short("a part of it is neither a tensor nor a string")
    return metadata, entries


def _as_entry(found: dict[str, Any]) -> Any:
    """Make a JSON object an `Entry` if it is one. Tuples spare the garbage collector work."""
    offsets = found.get("data_offsets")
    if type(offsets) is not list:
        return found
    (start, end), dtype, shape = offsets, found["dtype"], tuple(found["shape"])
    if type(start) is not int or type(end) is not int or 8 * (end - start) != _bits(dtype, shape):
        raise ValueError("the size of a tensor does not fit its shape")
    return start, end, dtype, shape


def _bits(dtype: str, shape: tuple[int, ...]) -> int:
    if dtype not in DTYPES:
        raise FormatError(f"This treetensor reads no dtype {dtype[:40]!r}. Upgrade treetensor.")
    bits = DTYPES[dtype][0]
    for size in shape:
        if type(size) is not int or size < 0 or bits >> 128:
            raise ValueError("a shape is not made of sizes")
        bits *= size
    return bits


def _check_filled(entries: dict[str, Entry], size: int) -> None:
    """Refuse entries that overlap, leave a gap, or do not end where the file does."""
    position = 0
    for start, end, _, _ in sorted(entries.values()):
        if start != position:
            raise _cut_short("its tensors overlap or leave a gap")
        position = end
    if position != size:
        raise _cut_short(f"its tensors take {position:,} bytes, but it has {size:,} for them")
