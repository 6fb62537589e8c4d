"""A strict comparison of trees, the two ways through the format, and a way to forge files."""

import collections
import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
import optree
import torch

import treetensor as tt


def through_file(tree):
    with tempfile.TemporaryDirectory() as folder:
        tt.save(tree, Path(folder, "tree"))
        return tt.load(Path(folder, "tree"))


def through_json(tree):
    return tt.from_json(tt.to_json(tree))


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain.unsqueeze(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same(found, expected):
    """Equal in type, order, static data and every bit."""
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.requires_grad == expected.requires_grad
        assert not expected.numel() or torch.equal(bits(found), bits(expected))
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        assert getattr(found, "default_factory", 0) is getattr(expected, "default_factory", 0)
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple, collections.deque)):
        assert getattr(found, "maxlen", 0) == getattr(expected, "maxlen", 0)
        for a, b in zip(found, expected, strict=True):
            assert_same(a, b)
    elif isinstance(expected, (float, complex)):
        assert repr(found) == repr(expected)
    elif expected is None or optree.tree_is_leaf(expected, namespace=tt.NAMESPACE):
        assert found == expected
    else:
        assert tt.tree_structure(found) == tt.tree_structure(expected)
        assert_same(tt.tree_leaves(found), tt.tree_leaves(expected))


def documented_checksum(data):
    return f"{zlib.crc32(data):08x}"


def split_file(content):
    """The header of a safetensors file, and the bytes after it."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def join_file(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def with_structure(content, text):
    """A saved file with another structure, whose checksum is right."""
    header, data = split_file(content)
    metadata = header["__metadata__"]
    metadata["treetensor.structure"] = text
    rest = metadata["treetensor.checksums"][8:]
    metadata["treetensor.checksums"] = documented_checksum(text.encode()) + rest
    return join_file(header, data)
