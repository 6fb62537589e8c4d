"""The structure of an open file, and its blocks, which are read and checked when asked for."""

import functools
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from treetensor._errors import FormatError
from treetensor._io import schema
from treetensor._io.checksums import checksum, in_background, version1_checksum
from treetensor._io.entries import DTYPES, Entry, EntryFile
from treetensor._io.unpacking import Parsed, alignment_of, parse_record, unpack

VERSION = "treetensor.version"
STRUCTURE = "treetensor.structure"
CHECKSUMS = "treetensor.checksums"
_WORTH_A_THREAD = 2**20  # bytes


class Contents:
    """What a file holds. A plain safetensors file is given the structure of a dict.

    `contents[i]` reads one array. `subtrees.find` needs that for the arrays in static data.

    Attributes:
        tree: The encoded tree.
        records: The record of each array that it refers to.
    """

    def __init__(self, file: EntryFile, mapped: bool) -> None:
        self._file, self._mapped, metadata = file, mapped, file.metadata
        self._plain = not metadata.keys() & {VERSION, STRUCTURE, CHECKSUMS}
        if self._plain:
            self.tree, self.records = _plain_structure(file.entries)
            return
        schema.check_version(int(metadata[VERSION]))
        self._checksum = version1_checksum if int(metadata[VERSION]) == 1 else checksum
        expected, *checksums = metadata[CHECKSUMS].split(" ")
        structure = metadata[STRUCTURE]
        if self._checksum(structure.encode()) != expected:
            raise _damaged("its structure")
        if len(file.entries) != len(checksums):
            raise ValueError(f"it has {len(file.entries)} tensors and {len(checksums)} checksums")
        self._checksums = dict(zip(sorted(file.entries), checksums))
        # Each JSON object but the outermost is the record of an array.
        document = schema.loads(structure, lambda x: x if "tree" in x else parse_record(x))
        self.tree, self.records = document["tree"], list(document["arrays"])
        if not set(map(type, self.records)) <= {tuple}:
            raise ValueError("the record of an array is no JSON object")

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, position: int) -> Any:
        records = [self.records[position]]
        return unpack(records, self.blocks(records))[0]

    def blocks(self, records: list[Parsed]) -> dict[str, Any]:
        """The bytes of the blocks that `records` name, as writable buffers."""
        by_block = {record[0]: record for record in records}
        if self._plain:
            for name in by_block:
                _check_torch_holds(name, self._file.entries[name])
        if self._mapped:
            return {name: self._file.view(name, alignment_of(by_block[name])) for name in by_block}
        names = sorted(by_block, key=self._file.entries.__getitem__)  # in the order of the file
        return {name: self._file.read(name) for name in names} if self._plain else self._read(names)

    def _read(self, names: Iterable[str]) -> dict[str, Any]:
        """Read blocks, and verify each large one while the next is read."""
        blocks, pending = {}, {}
        with ThreadPoolExecutor(1) as pool:
            for name in names:
                data = blocks[name] = self._file.read(name)
                if len(data) >= _WORTH_A_THREAD:
                    pending[name] = in_background(pool, functools.partial(self._checksum, data))
                elif self._checksum(data) != self._checksums[name]:
                    raise _damaged(f"the tensor {name!r}")
        for name, result in pending.items():
            if result() != self._checksums[name]:
                raise _damaged(f"the tensor {name!r}")
        return blocks


def _damaged(part: str) -> FormatError:
    return FormatError(f"It is damaged: the checksum of {part} is wrong. Get a whole copy.")


def _plain_structure(entries: Mapping[str, Entry]) -> tuple[Any, list[Parsed]]:
    tree: list[Any] = ["dict"]
    records: list[Parsed] = []
    for name in sorted(entries):
        _, _, dtype, shape = entries[name]
        sizes = [*shape[:-1], shape[-1] // 2] if dtype == "F4" else list(shape)
        tree += [name, ["array", len(records)]]
        records.append(parse_record({"dtype": DTYPES[dtype][1], "shape": sizes, "block": name}))
    return tree, records


def _check_torch_holds(name: str, entry: Entry) -> None:
    _, _, dtype, shape = entry
    if dtype.startswith("F6_"):
        problem = "torch has no 6-bit floats"
    elif dtype == "F4" and shape[-1] % 2:
        problem = "torch holds 4-bit floats in pairs along the last axis"
    else:
        return
    raise FormatError(
        f"The tensor {name[:200]!r} is {dtype} of shape {shape}, but {problem}. Convert it with "
        "the program that wrote it, or read another tensor with tt.load(path, at=name)."
    )
