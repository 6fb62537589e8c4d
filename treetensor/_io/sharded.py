"""A checkpoint of several files, whose index says which file holds each tensor."""

from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from treetensor._errors import FormatError
from treetensor._io import schema, subtrees
from treetensor._io.decode import Decoder
from treetensor._io.replacing import check_regular


def load_shards(index: Path, keys: tuple[Any, ...], load: Callable[[Path], Any]) -> Any:
    """The tensors that `index` lists, or the one at `keys`. `load` reads that part of a file."""
    with schema.reading(repr(str(index))):
        files = _read_index(index)
    if keys:
        listing = ["dict", *[text for pair in files.items() for text in pair]]
        return load(index.parent / subtrees.find(listing, keys, Decoder(())).encoded)
    shards = {file: load(index.parent / file) for file in sorted(set(files.values()))}
    for name, file in files.items():
        if not isinstance(shards[file], dict) or name not in shards[file]:
            raise FormatError(
                f"The index {str(index)!r} puts {name[:200]!r} in {file!r}, which lacks it. Get "
                "the index and its files from one checkpoint."
            )
    return {name: shards[file][name] for name, file in files.items()}


def _read_index(index: Path) -> dict[str, str]:
    """The file of each tensor, by a bare name, so that none lies outside the index's folder."""
    check_regular(index)
    schema.check_size(index.stat().st_size)
    files = schema.loads(index.read_bytes()).get("weight_map")
    if not isinstance(files, dict):
        raise FormatError('It has no "weight_map", so it is no index of a sharded checkpoint.')
    for file in files.values():
        # Windows paths have both kinds of slash, and drives.
        if file in ("", "..") or "\0" in file or PureWindowsPath(file).name != file:
            raise FormatError(
                f"It names the file {file[:200]!r}, but only files in its own folder are read. "
                "Put that file beside it, and give only its name."
            )
    return files
