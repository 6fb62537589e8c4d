"""Read the entries of a safetensors file, and say why if safetensors cannot."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from treetensor._errors import FormatError
from treetensor._io import schema
from treetensor._io.replacing import check_regular


@contextlib.contextmanager
def open_entries(path: Path, backend: str = "pread") -> Iterator[Any]:
    """Open a safetensors file. Its library's errors become an OSError or a FormatError."""
    check_regular(path)
    with path.open("rb") as file:
        start = file.read(9)
    try:
        with safe_open(path, "pt", backend=backend) as entries:
            yield entries
    except SafetensorError as error:
        raise os_error_in(error, path) or FormatError(_reason(start, str(error))) from None


def os_error_in(error: SafetensorError, path: str | os.PathLike[str]) -> OSError | None:
    """The OSError that safetensors reports as text, if `error` is one."""
    code = re.search(r"os error (\d+)", str(error))
    return OSError(int(code[1]), os.strerror(int(code[1])), os.fspath(path)) if code else None


def starts_as_safetensors(data: bytes | bytearray) -> bool:
    """Whether `data` starts with the length of a header, and then the header's opening brace."""
    return data[8:9] == b"{" and int.from_bytes(data[:8], "little") <= schema.MAX_TEXT


def _reason(start: bytes, message: str) -> str:
    """Why a file is refused, from its first 9 bytes and the message of safetensors."""
    if unknown := re.search(r"unknown variant `(\w{1,40})`", message):
        return f"This safetensors has no dtype {unknown[1]!r}. Upgrade safetensors."
    if not starts_as_safetensors(start):
        if start.startswith(b"PK\x03\x04"):
            return "It is a zip archive. If torch.save wrote it, use torch.load."
        if re.match(rb'(\xef\xbb\xbf)?\s*{\s*("|$)', start):
            return "It is JSON. If tt.to_json wrote it, use tt.from_json."
        if len(start) == 9:
            return "It does not start as a safetensors file does. Use the reader of its format."
    return f"It is cut short, or its header is invalid ({message[:300]}). Get a whole copy."


def read_entry(entries: Any, name: str) -> Tensor:
    with torch.device("cpu"):  # safetensors follows torch's default device
        return entries.get_tensor(name)


def read_plain(entries: Any, path: Path) -> dict[str, Tensor]:
    """The tensors of an open file that has no structure of ours, by name."""
    dtypes = {name: _checked_dtype(entries, name) for name in entries.keys()}  # noqa: SIM118
    if "F4" not in dtypes.values():
        return {name: read_entry(entries, name) for name in dtypes}
    # safetensors 0.8 gets the shape of F4 right only in a mapped file. Copies outlive that file.
    with open_entries(path, "mmap") as mapped:
        return {name: read_entry(mapped, name).clone() for name in mapped.keys()}  # noqa: SIM118


def _checked_dtype(entries: Any, name: str) -> str:
    """The dtype of an entry as safetensors names it, if torch can hold the entry."""
    entry = entries.get_slice(name)
    dtype, shape = entry.get_dtype(), entry.get_shape()
    if dtype.startswith("F6_"):
        problem = "torch has no 6-bit floats"
    elif dtype == "F4" and shape[-1] % 2:
        problem = "torch holds 4-bit floats in pairs along the last axis"
    else:
        return dtype
    raise FormatError(
        f"The tensor {name[:200]!r} is {dtype} of shape {tuple(shape)}, but {problem}. Convert it "
        "with the program that wrote it, or read the other tensors with safetensors.safe_open."
    )
