"""A tree as one safetensors file, with its structure in the metadata.

A file is mapped only on request: a mapped tensor changes when its file is overwritten in place, and
crashes the process when the file is truncated. `save` does neither, as it renames a new file.
"""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, TensorSpec, serialize_file
from torch import Tensor

from treetensor._compat.levels import without_transforms
from treetensor._errors import FormatError
from treetensor._io import schema, subtrees
from treetensor._io.arrays import Block, as_tensor, pack
from treetensor._io.checksums import checksum, in_background
from treetensor._io.contents import CHECKSUMS, STRUCTURE, VERSION, Contents
from treetensor._io.decode import Decoder
from treetensor._io.encode import encode
from treetensor._io.entries import DTYPES, EntryFile
from treetensor._io.replacing import check_regular, replacing
from treetensor._io.sharded import load_shards
from treetensor._io.unpacking import unpack

_SAFETENSORS_DTYPES = {name for _, name in DTYPES.values()}  # any other is written as bytes


def save(tree: Any, path: str | os.PathLike[str], *, sync: bool = True) -> None:
    """Write a tree to one safetensors file. A failed or killed save leaves the old file whole.

    Every node, builtin container, constant, dtype, shared tensor and view is kept, without pickle.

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
    metadata = {"format": "pt", VERSION: str(schema.VERSION), STRUCTURE: text}
    with replacing(Path(path), sync) as draft, ThreadPoolExecutor(1) as pool:
        # Compute the checksums while the file is written, and put them in its header afterwards.
        checksums = in_background(pool, lambda: _all_checksums(text, blocks))
        blank = " ".join(["0" * 8] * (1 + len(blocks)))
        try:
            serialize_file(specs, draft, metadata | {CHECKSUMS: blank})
        except SafetensorError as error:
            raise _write_error(error, path) from None
        _write_checksums(draft, checksums())


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    *,
    at: Sequence[Any] | str | int = (),
    mmap: bool = False,
) -> Any:
    """Read the tree that `save` wrote, or one part of it.

    Classes are looked up among those that the program has defined, and never imported. A field
    that a class has gained since the file was saved gets its default.

    Args:
        path: The file to read, or the `*.index.json` of a checkpoint that has several files.
        device: Where to put the tensors. The default is the CPU.
        at: The keys that lead to the one subtree to read and check, as for `tree_at`. A single key
            is a path too.
        mmap: Whether the tensors are views of the file, which are read as they are used and have
            no checksum. A write to them never reaches the file. `save` may replace the file
            meanwhile, but nothing may change it in place. Another device than the CPU gets copies.

    Returns:
        The tree, or its part at `at`. A plain safetensors file, or an index, holds a dict.

    Raises:
        FormatError: If the file is truncated, damaged or of a newer format, or holds a class or
            a dtype that this program cannot rebuild.
        StructureError: If the tree has no path `at`. The message lists the keys that it has.
        OSError: If the file cannot be opened.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "ids.safetensors")
    ...     tt.save({"ids": torch.arange(2), "names": ["a", "b"]}, path)
    ...     tt.load(path, device="cpu"), tt.load(path, at=("names", 1))
    ({'ids': tensor([0, 1]), 'names': ['a', 'b']}, 'b')
    """
    keys = tuple(at) if isinstance(at, (tuple, list)) else (at,)
    if any([isinstance(key, (slice, list, Tensor)) for key in keys]):
        raise TypeError(f"at= takes keys, not {at!r}. For some rows, index a load with mmap=True.")
    with without_transforms():  # which would wrap the buffers that are read into
        if Path(path).name.endswith(".index.json"):
            return load_shards(Path(path), keys, lambda file: _load(file, device, keys, mmap))
        return _load(Path(path), device, keys, mmap)


def _load(path: Path, device: Any, keys: tuple[Any, ...], mmap: bool) -> Any:
    # The device is used outside `schema.reading`, so that its errors are not blamed on the file.
    target = None if device is None else torch.empty(0, device=device).device
    source = repr(str(path))
    check_regular(path)
    with schema.reading(source), path.open("rb") as file:
        contents = Contents(EntryFile(file), mmap)
        part = subtrees.find(contents.tree, keys, Decoder(contents, target))
        positions = subtrees.array_positions(part, len(contents)) if keys else range(len(contents))
        records = [contents.records[position] for position in positions]
        blocks = contents.blocks(records)
    if target is not None and target.type != "cpu":
        for name in {name for name, is_numpy, *_ in records if not is_numpy}:
            blocks[name] = as_tensor(blocks[name]).to(target)
    with schema.reading(source):
        arrays: list[Any] = [None] * len(contents)
        for position, array in zip(positions, unpack(records, blocks, reorder=not mmap)):
            arrays[position] = array
        return subtrees.finish(part, Decoder(arrays, target))


def _all_checksums(structure: str, blocks: dict[str, Block]) -> str:
    found = [checksum(blocks[name].data) for name in sorted(blocks)]
    return " ".join([checksum(structure.encode()), *found])


def _write_checksums(draft: Path, checksums: str) -> None:
    """Overwrite the placeholder in the header of the written file with the real checksums."""
    key = f'"{CHECKSUMS}":"'.encode()  # unique: inside a JSON string, quotes are escaped
    with draft.open("rb+") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        file.seek(8 + header.index(key) + len(key))
        file.write(checksums.encode())


def _tensor_spec(block: Block) -> TensorSpec:
    """What safetensors needs to write a block without copying it."""
    address, size = block.memory.data_ptr(), block.memory.nbytes
    lacks_axis = block.dtype == "float4_e2m1fn_x2" and not block.shape  # for its pair of values
    native = block.dtype in _SAFETENSORS_DTYPES and not lacks_axis
    dtype, shape = (block.dtype, block.shape) if native else ("uint8", (size,))
    # An empty tensor has the address 0, at which Rust allows no slice.
    return TensorSpec(dtype=dtype, shape=shape, data_ptr=address or 1, data_len=size)


def _write_error(error: SafetensorError, path: Any) -> Exception:
    """The OSError that safetensors reports as text, or else a FormatError for the header."""
    if found := re.search(r"([^:]*)\(os error (\d+)\)", str(error)):
        # The number is the system's own. On Windows, Python derives errno from the last argument.
        return OSError(int(found[2]), found[1].strip(), os.fspath(path), int(found[2]))
    return FormatError(
        f"Cannot save this tree ({error}). The limit on a header is {schema.MAX_TEXT:,} bytes: "
        "hold bulk data in a few tensors, or split the tree."
    )
