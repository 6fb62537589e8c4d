"""A tree as one safetensors file, with its structure in the metadata.

Files are read, not memory-mapped: a mapped tensor changes when its file is overwritten, and crashes
the process when the file is truncated.
"""

import functools
import os
import re
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, TensorSpec, serialize_file
from torch import Tensor

from treetensor._errors import FormatError
from treetensor._io import schema
from treetensor._io.arrays import Block, bytes_of, pack, unpack
from treetensor._io.decode import decode
from treetensor._io.encode import encode
from treetensor._io.entries import open_entries, os_error_in, read_entry, read_plain
from treetensor._io.replacing import replacing

_VERSION = "treetensor.version"
_STRUCTURE = "treetensor.structure"
_CHECKSUMS = "treetensor.checksums"
_PAGE = 4096
# The dtypes that safetensors supports. Any other is written as bytes.
_SAFETENSORS_DTYPE = re.compile(
    r"bool|u?int(8|16|32|64)|bfloat16|float(16|32|64)|float8_e(4m3fn|5m2)|complex64"
)


def save(tree: Any, path: str | os.PathLike[str], *, sync: bool = True) -> None:
    """Write a tree to one safetensors file. A failed or killed save leaves the old file whole.

    Every node, builtin container, constant, dtype, tie and view is kept. Nothing is pickled.

    Args:
        tree: The tree to write.
        path: The file to create or replace. Its folder must exist.
        sync: Whether to wait for the disk, so that a power cut too leaves the old file or the new
            one whole. False is quicker, for a file that can be written again.

    Raises:
        TypeError: If `path` is not a path.
        FormatError: If the tree holds a value that cannot be saved, such as one of an unregistered
            class, or is too deep or too large.
        OSError: If the file cannot be written. If only the last step fails, which is the flush of
            the folder, the new file is in place.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "state.safetensors")
    ...     tt.save({"w": torch.ones(2), "step": 3}, path)
    ...     tt.load(path)
    {'w': tensor([1., 1.]), 'step': 3}
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"Call save(tree, path) with a file's path, not a {type(path).__name__}.")
    encoded, arrays = encode(tree)
    records, blocks = pack(arrays)
    text = schema.dumps({"tree": encoded, "arrays": records})
    specs = {name: _tensor_spec(block) for name, block in blocks.items()}
    metadata = {"format": "pt", _VERSION: str(schema.VERSION), _STRUCTURE: text}
    parts = [_utf8(text), *(blocks[name].data for name in sorted(blocks))]
    with replacing(Path(path), sync) as draft, ThreadPoolExecutor(1) as pool:
        # Compute the checksums while the file is written, and put them in its header afterwards.
        checksums = _start(pool, lambda: " ".join(map(checksum, parts)))
        blank = " ".join(["0" * 8] * len(parts))
        try:
            serialize_file(specs, draft, metadata | {_CHECKSUMS: blank})
        except SafetensorError as error:
            raise _write_error(error, path) from None
        _write_checksums(draft, checksums())


def load(path: str | os.PathLike[str], device: torch.device | str | int | None = None) -> Any:
    """Read the tree that `save` wrote.

    Classes are looked up among those that the program has defined, and never imported. A field
    that a class has gained since the file was saved gets its default.

    Args:
        path: The file to read.
        device: Where to put the tensors. The default is the CPU.

    Returns:
        The tree. A plain safetensors file gives a dict of its tensors.

    Raises:
        FormatError: If the file is truncated, damaged or of a newer format, or holds a class or
            a dtype that this program cannot rebuild.
        OSError: If the file cannot be opened.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "ids.safetensors")
    ...     tt.save((torch.arange(2), ["a", "b"]), path)
    ...     tt.load(path, device="cpu")
    (tensor([0, 1]), ['a', 'b'])
    """
    # The device is used outside `schema.reading`, so that its errors are not blamed on the file.
    target = torch.empty(0, device="cpu" if device is None else device).device
    source = repr(os.fspath(path))
    with schema.reading(source), open_entries(Path(path)) as file:
        metadata = file.metadata() or {}
        plain = not metadata.keys() & {_VERSION, _STRUCTURE, _CHECKSUMS}
        if plain:
            blocks = read_plain(file, Path(path))
            to_move = set(blocks)
        else:
            document, blocks = _read_document(file, metadata)
            to_move = {record["block"] for record in document["arrays"] if "numpy" not in record}
    for name in to_move & blocks.keys():
        blocks[name] = blocks[name].to(target)
    if plain:
        return blocks
    with schema.reading(source):
        arrays = unpack(document["arrays"], blocks)
        return decode(document["tree"], arrays, None if device is None else target)


def _read_document(file: Any, metadata: dict[str, str]) -> tuple[Any, dict[str, Tensor]]:
    """The structure and the blocks of a file that `save` wrote, verified by their checksums."""
    schema.check_version(int(metadata[_VERSION]))
    expected, *checksums = metadata[_CHECKSUMS].split(" ")
    if checksum(_utf8(metadata[_STRUCTURE])) != expected:
        raise _damaged("its structure")
    return schema.loads(metadata[_STRUCTURE]), _read_blocks(file, checksums)


def _start(pool: ThreadPoolExecutor, job: Callable[[], str]) -> Callable[[], str]:
    """Start a job in the background, and return a function that gives its result."""
    try:
        return pool.submit(job).result
    except RuntimeError:  # no thread can start, as in an atexit handler
        return job


def checksum(data: np.ndarray) -> str:
    """A checksum of bytes, as 8 hex digits.

    A CRC-32 of all the bytes would be slower than the I/O. So each page is first summed as 64-bit
    words, and the CRC-32 covers those sums and then the bytes after the last whole page.
    """
    whole = len(data) - len(data) % _PAGE
    sums = data[:whole].view("<u8").reshape(-1, _PAGE // 8).sum(axis=1)
    return f"{zlib.crc32(data[whole:].data, zlib.crc32(sums.data)):08x}"


def _utf8(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def _write_checksums(draft: Path, checksums: str) -> None:
    """Overwrite the placeholder in the header of the written file with the real checksums."""
    key = f'"{_CHECKSUMS}":"'.encode()  # unique: inside a JSON string, quotes are escaped
    with draft.open("rb+") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        file.seek(8 + header.index(key) + len(key))
        file.write(checksums.encode())


def _damaged(part: str) -> FormatError:
    return FormatError(f"It is damaged: the checksum of {part} is wrong. Get a whole copy.")


def _read_blocks(file: Any, checksums: list[str]) -> dict[str, Tensor]:
    """The bytes of each block by name, verified against `checksums`, which are in name order."""
    blocks, found = {}, {}
    with ThreadPoolExecutor(1) as pool:  # checks one block while the next is read
        for name in file.offset_keys():
            blocks[name] = bytes_of(read_entry(file, name))
            found[name] = _start(pool, functools.partial(checksum, blocks[name].numpy()))
    if len(found) != len(checksums):
        raise ValueError(f"it has {len(found)} tensors and {len(checksums)} checksums")
    for name, expected in zip(sorted(found), checksums):
        if found[name]() != expected:
            raise _damaged(f"the tensor {name!r}")
    return blocks


def _tensor_spec(block: Block) -> TensorSpec:
    """What safetensors needs to write a block without copying it."""
    data = block.data
    native = _SAFETENSORS_DTYPE.fullmatch(block.dtype)
    dtype, shape = (block.dtype, block.shape) if native else ("uint8", data.shape)
    return TensorSpec(dtype=dtype, shape=shape, data_ptr=data.ctypes.data, data_len=data.nbytes)


def _write_error(error: SafetensorError, path: Any) -> Exception:
    """The OSError that safetensors reports as text, or else a FormatError for the header."""
    return os_error_in(error, path) or FormatError(
        f"Cannot save this tree ({error}). The limit on a header is {schema.MAX_TEXT:,} bytes: "
        "hold bulk data in a few tensors, or split the tree."
    )
