"""Loading one subtree of a file, and mapping a file."""

import collections
import dataclasses
import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import treetensor as tt
from tests.corpus import CORPUS
from tests.io.support import assert_same, join_file, split_file, with_structure
from tests.io.test_round_trip import VALUES
from tests.io.test_version1 import DATA, version1_tree
from tests.wrappers import batch
from treetensor._tree.walk import one_level

both_modes = pytest.mark.parametrize("mmap", [False, True])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def part_of(tree, keys):
    for key in keys:
        if isinstance(tree, tt.TensorWrapper):
            tree = getattr(tree, key)
        else:
            tree = tree[key] if isinstance(tree, dict) else one_level(tree)[0][key]
    return tree


def check_every_path(tree, path, mmap):
    for keys in {full[:n] for full in tt.tree_paths(tree) for n in range(len(full) + 1)}:
        assert_same(tt.load(path, at=keys, mmap=mmap), part_of(tree, keys))


@both_modes
@pytest.mark.parametrize("name", CORPUS)
def test_every_path_of_the_corpus(path, name, mmap):
    tree = CORPUS[name]()
    tt.save(tree, path)
    check_every_path(tree, path, mmap)


@both_modes
def test_every_path_of_version_1(mmap):
    check_every_path(version1_tree(), DATA / "version1.safetensors", mmap)


@pytest.mark.parametrize("name", VALUES)
def test_any_value_may_be_mapped(path, name):
    tt.save({"odd": torch.ones(3, dtype=torch.uint8), "value": VALUES[name]}, path)
    assert_same(tt.load(path, at="value", mmap=True), tt.load(path)["value"])


def test_other_ways_to_name_a_part(path):
    point = collections.namedtuple("Point", ["x", "y"])(1, 2)
    tree = {"w": batch(), "list": [5, point], np.int64(3): None, "c": collections.Counter("aa")}
    tt.save(tree, path)
    assert tt.load(path, at=["list", -1, "y"]) == tt.load(path, at=("list", 1, 1)) == 2
    assert tt.load(path, at=3) is None and tt.load(path, at=("c", "a")) == 2
    assert tt.load(path, at=("w", "tokens", 1)) == batch().tokens[1]
    assert tt.load(path, at=("w", "extra", "version")) == 2
    assert tt.load(path, "meta", at=("w", "extra"))["weights"].is_meta


def test_sharing_and_views_within_a_part(path):
    x = torch.arange(6.0).view(2, 3)
    tt.save({"whole": x, "part": [x[1], x[1], x[:, 1:]]}, path)
    for mmap in (False, True):
        row, same, columns = tt.load(path, at="part", mmap=mmap)
        row.neg_()
        assert row is same and columns.tolist() == [[1, 2], [-4, -5]]


def test_a_part_needs_no_class_beside_it_and_gets_new_defaults(path):
    def define(**defaults):
        fields = [("x", object), *[(name, int, value) for name, value in defaults.items()]]
        return tt.register_dataclass(dataclasses.make_dataclass("Grows", fields))

    tt.save({"grows": define()(torch.ones(1)), "gone": batch()}, path)
    text = split_file(path.read_bytes())[0]["__metadata__"]["treetensor.structure"]
    path.write_bytes(with_structure(path.read_bytes(), text.replace("wrappers.Batch", "Gone")))
    define(step=7)
    assert tt.load(path, at="grows").step == tt.load(path, at=("grows", "step")) == 7
    with pytest.raises(tt.FormatError, match="Gone"):
        tt.load(path, at=("gone", "ids"))


@pytest.mark.parametrize("size", [3, 300_000])
def test_only_the_part_is_checked_and_nothing_when_mapped(path, size):
    tt.save(tt.TensorStruct({"a": torch.ones(size), "b": torch.zeros(size)}), path)
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    assert tt.load(path, at="a").all() and tt.load(path, mmap=True)["b"][-1] != 0
    with pytest.raises(tt.FormatError, match="checksum of the tensor 'b'"):
        tt.load(path, at="b")


@both_modes
@pytest.mark.parametrize(
    ("at", "message"),
    [
        ("param", r"no 'param' at the root.*\['params', 'steps', 'many'\]"),
        (("params", "in", "v"), r"no 'v' at path \('params', 'in'\).*\['w'\]"),
        (("steps", 2), r"no 2 at path \('steps',\).*\[0, 1\]"),
        (("steps", 0, "x"), r"no keys. Load at=\('steps', 0\)"),
        (("many", "layr77"), r"'layer0'.*80 more, such as \['layer77'"),
    ],
)
def test_a_wrong_path_names_the_keys(path, at, message, mmap):
    params = tt.TensorStruct({"in": {"w": torch.ones(1)}})
    many = {f"layer{i}": i for i in range(100)}
    tt.save({"params": params, "steps": [torch.ones(1), 2], "many": many}, path)
    with pytest.raises(tt.StructureError, match=message):
        tt.load(path, at=at, mmap=mmap)


@both_modes
def test_a_plain_file(path, mmap):
    save_file({"a.b": torch.arange(3), "data_offsets": torch.ones(())}, path)
    assert tt.load(path, at="a.b", mmap=mmap).tolist() == [0, 1, 2]
    with pytest.raises(tt.StructureError, match=r"\['a.b', 'data_offsets'\]"):
        tt.load(path, at="a", mmap=mmap)


@pytest.mark.parametrize("write", [tt.save, save_file])
@pytest.mark.parametrize("options", [{"mmap": True}, {"at": "a"}, {"at": "a", "mmap": True}])
def test_a_cut_file_is_refused_in_every_mode(path, write, options):
    write({"a": torch.ones(3000), "b": torch.ones(3000)}, path)
    content = path.read_bytes()
    for changed in [content[:n] for n in (0, 8, 50, 5000, -1)] + [content + b"\0"]:
        path.write_bytes(changed)
        with pytest.raises(tt.FormatError, match="cut short"):
            tt.load(path, **options)


def test_writes_to_mapped_tensors_stay_in_memory(path):
    tt.save(tt.TensorStruct({"x": torch.zeros(5000), "w": torch.nn.Parameter(torch.ones(2))}), path)
    content, first, second = path.read_bytes(), tt.load(path, mmap=True), tt.load(path, mmap=True)
    first["x"][4000] = 1.0
    first["w"].sum().backward()
    assert first["x"].sum() == 1 and first["w"].grad.tolist() == [1, 1]
    assert not second["x"].any() and path.read_bytes() == content


@pytest.mark.skipif(sys.platform == "win32", reason="Windows replaces no mapped file")
def test_saving_over_a_mapped_file_harms_neither(path):
    old = tt.TensorStruct({"x": torch.arange(50_000), "y": torch.ones(50_000)})
    tt.save(old, path)
    mapped = tt.load(path, mmap=True)
    mapped[7] = {"x": -1, "y": 0.0}
    tt.save(mapped, path)
    expected = old.at[7].set({"x": -1, "y": 0.0})
    assert torch.equal(tt.load(path), expected)
    tt.save("shorter", path)
    assert tt.load(path) == "shorter" and torch.equal(mapped, expected)
    path.unlink()
    assert torch.equal(next(iter(DataLoader(mapped, 9, num_workers=1))), expected[:9])


def test_mapped_tensors_are_aligned_and_have_storages_of_their_own(path):
    wide = torch.arange(3) * (1 + 1j)
    tree = {"a": torch.ones(3, dtype=torch.int8), "b": wide.to(torch.complex128), "c": wide}
    tt.save(tree, path)
    mapped = tt.load(path, mmap=True)
    assert_same(mapped, tree)
    for x in mapped.values():
        assert x.data_ptr() % x.itemsize == 0 and x.untyped_storage().nbytes() == x.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_mapping_lasts_as_long_as_a_tensor(path):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(path) in maps.read()

    tt.save([torch.ones(9), torch.ones(9)], path)
    kept = tt.load(path, mmap=True)[1][3:]
    assert is_mapped() and kept.sum() == 6
    del kept
    assert not is_mapped()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_a_file_larger_than_memory(path):
    size = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    header = {
        "small": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]},
        "vast": {"dtype": "U8", "shape": [size // 16, 16], "data_offsets": [2, 2 + size]},
    }
    with path.open("wb") as file:
        file.write(join_file(header, b"\7\5"))
        file.seek(size - 1, os.SEEK_CUR)  # the hole takes no room on the disk
        file.write(b"\3")
    vast = tt.load(path, mmap=True)["vast"]
    vast[0] = 1
    assert vast[[0, 1, -1]].sum(1).tolist() == [16, 0, 3]
    assert tt.load(path, at="small").tolist() == [7, 5]
    path.unlink()


def test_saving_leaves_a_tensor_resizable(path):
    x = torch.ones(2)
    tt.save(x, path)
    assert x.resize_(100).shape == (100,)


@both_modes
def test_loading_inside_a_transform(path, mmap):
    tt.save([torch.ones(5000), torch.ones(2, 2)], path)
    gradient = torch.func.grad(lambda w: w * tt.tree_sum(tt.load(path, mmap=mmap)))
    assert gradient(torch.ones(())) == 5004
