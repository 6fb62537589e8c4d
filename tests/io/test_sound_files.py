"""A sound file loads, or gets an error that names the true cause."""

import errno
import gzip
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import treetensor as tt
from tests.io.support import assert_same, join_file, through_file, through_json

SHARED_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def write_plain(path, dtype, shape, data):
    """A safetensors file written by hand, with the entry "w" and then the bytes "scale"."""
    end = len(data)
    header = {
        "w": {"dtype": dtype, "shape": shape, "data_offsets": [0, end]},
        "scale": {"dtype": "U8", "shape": [2], "data_offsets": [end, end + 2]},
    }
    path.write_bytes(join_file(header, data + b"\7\5"))


def refusal(cause, call, *args):
    with pytest.raises(tt.FormatError, match=cause) as error:
        call(*args)
    assert not any(word in str(error.value) for word in ("damaged", "cut short", "whole copy"))
    return error.value


@pytest.mark.parametrize("rows", [2, 0])
@pytest.mark.parametrize("name", SHARED_DTYPES)
def test_each_dtype_that_torch_shares_with_safetensors(path, name, rows):
    dtype = getattr(torch, SHARED_DTYPES[name])
    data = bytes(i % (2 if name == "BOOL" else 256) for i in range(rows * 3 * dtype.itemsize))
    write_plain(path, name, [rows, 6 if name == "F4" else 3], data)
    found = tt.load(path)
    assert tt.load(path, device="meta")["w"].is_meta
    assert_same(tt.load(path, mmap=True), found)
    with path.open("rb+") as file:  # the tensors must not be views of the file
        file.write(bytes(path.stat().st_size))
    assert (found["w"].dtype, found["w"].shape) == (dtype, (rows, 3))
    assert not rows or bytes(found["w"].view(torch.uint8).flatten().tolist()) == data
    assert found["scale"].tolist() == [7, 5]
    assert_same(through_file(found), found)
    tt.save(found, path)
    assert_same(load_file(path)["w"], found["w"])


def test_a_pair_of_4_bit_floats_with_no_axis():
    pair = torch.tensor(7).byte().view(torch.float4_e2m1fn_x2)
    assert_same(through_file(pair), pair)


@pytest.mark.parametrize("space", [b" ", b"\n\t"])
def test_a_header_that_starts_with_a_space(path, space):
    header = space + b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\7")
    assert_same(tt.load(path), load_file(path))


@pytest.mark.parametrize(
    ("dtype", "size", "cause"),
    [
        ("F6_E2M3", 9, "'w' is F6_E2M3.*no 6-bit"),
        ("F4", 6, r"'w' is F4 of shape \(4, 3\).*pairs"),
        ("F2_NEW", 3, "no dtype 'F2_NEW'. Upgrade treetensor"),
    ],
)
def test_dtypes_that_cannot_be_held(path, dtype, size, cause):
    write_plain(path, dtype, [4, 3], bytes(size))
    refusal(cause, tt.load, path)
    assert dtype == "F2_NEW" or tt.load(path, at="scale").tolist() == [7, 5]


def test_files_of_other_formats(path):
    indented = json.dumps(json.loads(tt.to_json(1)), indent=8)
    for content, cause in [
        (pickle.dumps({"w": [1, 2, 3]}), "reader of its format"),
        (gzip.compress(b"data"), "reader of its format"),
        (indented.encode(), "from_json"),
        (tt.to_json(1).encode("utf-8-sig"), "from_json"),
        (b'{"abcd":{}}', "It is JSON"),
    ]:
        path.write_bytes(content)
        refusal(cause, tt.load, path)
    tt.save(1, path)
    refusal(r"tt\.load", tt.from_json, path.read_bytes())
    refusal("Decode it", tt.from_json, '{"treetensor": 1, "é": 1}'.encode("cp1252"))


@pytest.mark.parametrize(
    ("value", "ours", "theirs", "cause"),
    [
        (torch.device("cpu"), "cpu", "abacus:0", "no device 'abacus:0'"),
        (torch.ones(1), "float32", "float2", "no dtype 'float2'"),
        (np.ones(3), "<f8", "<f24", "NumPy has no dtype '<f24'"),
    ],
)
def test_values_of_another_system(value, ours, theirs, cause):
    refusal(cause, tt.from_json, tt.to_json(value).replace(ours, theirs))


@pytest.mark.parametrize("trip", [through_file, through_json])
@pytest.mark.parametrize("kind", [KeyError, RuntimeError, ImportError, RecursionError])
def test_an_unflatten_that_raises(trip, kind):
    class Fragile:
        pass

    def unflatten(aux, children):
        raise kind("my own words")

    tt.register_node(Fragile, lambda _: ((), None), unflatten)
    error = refusal(f"Fragile.*{kind.__name__}.*my own words", trip, [Fragile()])
    assert type(error.__cause__) is kind


def test_a_key_whose_class_lost_its_hash():
    class Key:
        pass

    tt.register_node(Key, lambda _: ((), None), lambda aux, children: Key())
    text = tt.to_json({Key(): 1})
    Key.__hash__ = None
    refusal("unhashable", tt.from_json, text)


@pytest.mark.parametrize("plain", [False, True])
def test_a_device_that_fails_raises_its_own_error(path, monkeypatch, plain):
    def to(*args):
        raise RuntimeError("the device is lost")

    if plain:
        write_plain(path, "U8", [1], b"\1")
    else:
        tt.save(torch.ones(1), path)
    monkeypatch.setattr(torch.Tensor, "to", to)
    with pytest.raises(RuntimeError, match="the device is lost"):
        tt.load(path, device="meta")


def test_a_disk_that_fails_raises_an_os_error(path, monkeypatch):
    class Failing(io.BufferedReader):
        def readinto(self, buffer):
            raise OSError(errno.EIO, "Input/output error")

    tt.save(torch.ones(1), path)
    monkeypatch.setattr(Path, "open", lambda path, mode: Failing(io.FileIO(path)))
    with pytest.raises(OSError, match="Input/output"):
        tt.load(path)


@pytest.mark.parametrize("derive", [torch.func.grad, torch.func.jacfwd])
def test_json_is_read_inside_a_transform(derive):
    text = tt.to_json({"a": torch.ones(2, 2), "ids": np.arange(3)})
    assert derive(lambda x: (x * tt.from_json(text)["a"]).sum())(torch.ones(())) == 4
