"""A tree as one safetensors file, with its structure in the metadata.

Files are read, not memory-mapped: a mapped tensor changes when its file is overwritten, and crashes
the process when the file is truncated.
"""

import contextlib
import errno
import os
import re
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file
from torch import Tensor

from treetensor._errors import FormatError
from treetensor._io import schema
from treetensor._io.arrays import Block, bytes_of, pack, unpack
from treetensor._io.decode import decode
from treetensor._io.encode import encode

_VERSION = "treetensor.version"
_STRUCTURE = "treetensor.structure"
_CHECKSUMS = "treetensor.checksums"
_PAGE = 4096
# The dtypes that safetensors supports. Any other is written as bytes.
_SAFETENSORS_DTYPE = re.compile(
    r"bool|u?int(8|16|32|64)|bfloat16|float(16|32|64)|float8_e(4m3fn|5m2)|complex64"
)


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    """Write a tree to one safetensors file. A failed or killed save leaves the old file whole.

    Every node, builtin container, constant, dtype, tie and view is kept. Nothing is pickled.

    Args:
        tree: The tree to write.
        path: The file to create or replace. Its folder must exist.

    Raises:
        TypeError: If `path` is not a path.
        FormatError: If the tree holds a value that cannot be saved, such as one of an unregistered
            class, or is too deep or too large.
        OSError: If the file cannot be written.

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
    with _replacing(Path(path)) as draft, ThreadPoolExecutor(1) as pool:
        # Compute the checksums while the file is written, and put them in its header afterwards.
        checksums = pool.submit(lambda: " ".join(map(checksum, parts)))
        blank = " ".join(["0" * 8] * len(parts))
        try:
            serialize_file(specs, draft, metadata | {_CHECKSUMS: blank})
        except SafetensorError as error:
            raise _write_error(error, path) from None
        _write_checksums(draft, checksums.result())


def load(path: str | os.PathLike[str], device: torch.device | str | int | None = None) -> Any:
    """Read the tree that `save` wrote.

    Classes are looked up among those that the program has defined, and never imported.

    Args:
        path: The file to read.
        device: Where to put the tensors. The default is the CPU.

    Returns:
        The tree. A plain safetensors file gives a dict of its tensors.

    Raises:
        FormatError: If the file is truncated, damaged or of a newer format, or names a class that
            the program has not defined or registered.
        OSError: If the file cannot be opened.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "ids.safetensors")
    ...     tt.save((torch.arange(2), ["a", "b"]), path)
    ...     tt.load(path, device="cpu")
    (tensor([0, 1]), ['a', 'b'])
    """
    # Try the device first, so that a missing one is not reported as a damaged file.
    target = torch.empty(0, device="cpu" if device is None else device).device
    with schema.reading(repr(os.fspath(path))), _open(Path(path)) as file:
        metadata = file.metadata() or {}
        if not metadata.keys() & {_VERSION, _STRUCTURE, _CHECKSUMS}:
            return {name: _read_tensor(file, name).to(target) for name in file.keys()}  # noqa: SIM118
        schema.check_version(int(metadata[_VERSION]))
        expected, *checksums = metadata[_CHECKSUMS].split(" ")
        if checksum(_utf8(metadata[_STRUCTURE])) != expected:
            raise _damaged("its structure")
        document = schema.loads(metadata[_STRUCTURE])
        blocks = _read_blocks(file, checksums)
        return decode(document["tree"], unpack(document["arrays"], blocks, target))


def _open(path: Path) -> Any:
    """Open a safetensors file. A zip archive or JSON gets an error that names the right reader."""
    _check_regular(path)
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{":
        if start.startswith(b"PK\x03\x04"):
            raise FormatError("It is a zip archive. If torch.save wrote it, use torch.load.")
        if start.startswith(b'{"'):
            raise FormatError("It is JSON. If tt.to_json wrote it, use tt.from_json.")
    return safe_open(path, "pt", backend="pread")


def _check_regular(path: Path) -> None:
    """Refuse a path that is a folder, a pipe or a device."""
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
        raise OSError(code, "Not a regular file", str(path))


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


def _read_tensor(file: Any, name: str) -> Tensor:
    with torch.device("cpu"):  # safetensors follows torch's default device
        return file.get_tensor(name)


def _read_blocks(file: Any, checksums: list[str]) -> dict[str, Tensor]:
    """The bytes of each block by name, verified against `checksums`, which are in name order."""
    blocks, found = {}, {}
    with ThreadPoolExecutor(1) as pool:  # checks one block while the next is read
        for name in file.offset_keys():
            blocks[name] = bytes_of(_read_tensor(file, name))
            found[name] = pool.submit(checksum, blocks[name].numpy())
    if len(found) != len(checksums):
        raise ValueError(f"it has {len(found)} tensors and {len(checksums)} checksums")
    for name, expected in zip(sorted(found), checksums):
        if found[name].result() != expected:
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
    code = re.search(r"os error (\d+)", str(error))
    if code is not None:
        return OSError(int(code[1]), os.strerror(int(code[1])), os.fspath(path))
    return FormatError(
        f"Cannot save this tree ({error}). The limit on a header is {schema.MAX_TEXT:,} bytes: "
        "hold bulk data in a few tensors, or split the tree."
    )


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which then replaces `path` in one step."""
    target = Path(os.path.realpath(path))  # write through a symbolic link
    exists = target.exists()
    if exists:
        _check_regular(path)
        path.open("rb+").close()  # fail on a read-only file, which a rename would replace
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(path.parent))
    with tempfile.TemporaryDirectory(prefix=".treetensor-", dir=target.parent) as folder:
        draft, fresh = Path(folder, "draft"), Path(folder, "fresh")
        yield draft
        fresh.touch()  # a new file gets the umask's mode; safetensors writes owner-only files
        shutil.copymode(target if exists else fresh, draft)
        draft.replace(target)
