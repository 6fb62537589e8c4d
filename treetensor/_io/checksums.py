"""The checksum of a block, and a way to compute it while the file is read or written."""

import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

_PAGE = 4096


def checksum(data: Any) -> str:
    """The CRC-32 of a buffer of bytes, as 8 hex digits."""
    return f"{zlib.crc32(data):08x}"


def version1_checksum(data: Any) -> str:
    """The CRC-32 of each page's sum of 64-bit words, and of the bytes after the last whole page."""
    if len(data) < _PAGE:
        return checksum(data)
    whole = len(data) - len(data) % _PAGE
    sums = np.frombuffer(data, "<u8", whole // 8).reshape(-1, _PAGE // 8).sum(axis=1)
    return checksum(sums.tobytes() + bytes(data[whole:]))


def in_background(pool: ThreadPoolExecutor, job: Callable[[], str]) -> Callable[[], str]:
    """Start a job in the background, and return a function that gives its result."""
    try:
        return pool.submit(job).result
    except RuntimeError:  # no thread can start, as in an atexit handler
        return job
