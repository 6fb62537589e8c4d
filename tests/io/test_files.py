import errno
import json
import os
import re
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import treetensor as tt
from tests.io.support import assert_same, documented_checksum, join_file, split_file
from treetensor._io import files

OLD = {"w": torch.arange(3000.0), "tokens": ["a", "b"]}


@pytest.fixture
def path(tmp_path):
    tt.save(OLD, tmp_path / "tree.safetensors")
    return tmp_path / "tree.safetensors"


def test_plain_safetensors_file_loads_as_a_dict(path):
    tensors = {"a": torch.randn(2, 3), "b.c": torch.arange(2)}
    save_file(tensors, path, {"note": "not ours"})
    assert_same(tt.load(str(path)), tensors)


def test_safetensors_reads_a_saved_state_dict(path):
    state = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).state_dict()
    tt.save(state, path)
    assert_same(sorted(load_file(path).items()), sorted(state.items()))


def test_safetensors_reads_weights_in_any_order_of_axes(path):
    state = torch.nn.Conv2d(2, 3, 4).to(memory_format=torch.channels_last).state_dict()
    state["transposed"] = torch.nn.Parameter(torch.randn(2, 3).T)
    state["packed"] = torch.arange(6).byte().view(torch.float4_e2m1fn_x2).view(2, 3).T
    tt.save(state, path)
    theirs, ours, mapped = load_file(path), tt.load(path), tt.load(path, mmap=True)
    for name, x in state.items():
        assert theirs[name].dtype == x.dtype and ours[name].stride() == x.stride()
        assert mapped[name].is_contiguous() and ours[name].is_leaf
        assert type(ours[name]) is type(mapped[name]) is type(x)
        for found in (theirs[name], ours[name], mapped[name]):
            kind = torch.uint8 if name == "packed" else x.dtype
            assert torch.equal(found.view(kind), x.view(kind))


@pytest.mark.parametrize("write", [tt.save, save_file])
def test_loaded_tensors_outlive_their_file(path, write):
    write({"w": OLD["w"]}, path)
    found = tt.load(path)
    with path.open("rb+") as file:
        file.write(bytes(path.stat().st_size))
        file.truncate(0)
    assert torch.equal(found["w"], OLD["w"])


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_device(path, device):
    weight = torch.nn.Parameter(torch.ones(2, 3))
    tt.save([weight, weight, torch.ones(1).expand(4), torch.zeros(0), torch.ones(2).numpy()], path)
    *tensors, array = tt.load(path, device=device)
    assert {x.device.type for x in tensors} == {device}
    assert tensors[0] is tensors[1] and tensors[0].is_leaf and tensors[2].stride() == (0,)
    assert array.tolist() == [1, 1]


def test_a_bad_device_is_not_blamed_on_the_file(path):
    with pytest.raises(RuntimeError, match="nowhere"):
        tt.load(path, device="nowhere")


def test_default_device_does_not_matter(path):
    tree = [torch.ones(2), torch.zeros(0), torch.zeros(0).numpy()]
    with torch.device("meta"):
        tt.save(tree, path)
        found = tt.load(path), tt.from_json(tt.to_json(tree))
    assert_same(found, (tree, tree))
    assert all(x.is_cpu for tree in found for x in tree[:2])


def save_past_a_size_limit(path, on_signal):
    """The exit code of a child whose save meets a full disk after 100 kB."""
    tree = {"w": torch.ones(100_000)}
    child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGXFSZ, on_signal)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            tt.save(tree, path)
        except OSError as error:
            os._exit(error.errno)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_save_that_runs_out_of_space_leaves_only_the_old_file(path):
    assert save_past_a_size_limit(path, signal.SIG_IGN) == errno.EFBIG
    assert_same(tt.load(path), OLD)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_save_killed_while_writing_leaves_the_old_file(path):
    assert save_past_a_size_limit(path, signal.SIG_DFL) == -signal.SIGXFSZ
    assert_same(tt.load(path), OLD)


def test_a_refused_save_leaves_only_the_old_file(path):
    with pytest.raises(tt.FormatError):
        tt.save({"w": torch.ones(1), "f": print}, path)
    assert_same(tt.load(path), OLD)
    assert list(path.parent.iterdir()) == [path]


def test_threads_that_save_and_load_one_path_see_whole_files(path):
    def work(i):
        tt.save({"w": torch.full((1000 + i,), i), "i": i}, path)
        found = tt.load(path)
        return found["w"].tolist() == [found["i"]] * (1000 + found["i"])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(24)))


def test_permissions(path):
    other = path.with_name("other")
    other.touch()
    assert path.stat().st_mode == other.stat().st_mode
    path.chmod(0o640)
    tt.save(1, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_read_only_file_is_not_replaced(path):
    path.chmod(0o444)
    with pytest.raises(PermissionError):
        tt.save(1, path)
    assert_same(tt.load(path), OLD)


def test_save_writes_through_a_symbolic_link(path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    tt.save("new", link)
    assert link.is_symlink() and tt.load(path) == "new"


def test_bad_paths(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for call in (tt.load, lambda path: tt.save(1, path)):
        with pytest.raises(FileNotFoundError, match="missing"):
            call(tmp_path / "missing" / "tree")
        with pytest.raises(IsADirectoryError):
            call(tmp_path)
        with pytest.raises(OSError, match="Not a regular file"):
            call(tmp_path / "pipe")
    with pytest.raises(TypeError, match=r"save\(tree, path\)"):
        tt.save(tmp_path / "tree", OLD)


def test_cut_or_extended_file(path):
    content = path.read_bytes()
    for changed in [content[:n] for n in (0, 5, 8, 100, 1000, -1)] + [content + b"\0"]:
        path.write_bytes(changed)
        with pytest.raises(tt.FormatError, match=rf"{re.escape(path.name)}.*cut short"):
            tt.load(path)


@pytest.mark.parametrize("position", [-12_000, -5_000, -1])
def test_damaged_tensor_is_named(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
    with pytest.raises(tt.FormatError, match="checksum of the tensor 'w'"):
        tt.load(path)


def swapped_sectors(x):
    return torch.cat([x[64:128], x[:64], x[128:]])


def two_flipped_signs(x):
    return torch.cat([-x[:2], x[2:]])


@pytest.mark.parametrize(
    ("tensor", "damage"),
    [
        (torch.arange(4096.0).double(), swapped_sectors),
        (torch.arange(4096.0).double(), two_flipped_signs),
        (torch.full((4096,), 2.0).double(), torch.zeros_like),
        (torch.full((2**17,), 2.0).double(), torch.zeros_like),
    ],
)
def test_damage_that_keeps_the_sum_of_each_page(path, tensor, damage):
    tt.save({"w": tensor}, path)
    path.write_bytes(path.read_bytes()[: -tensor.nbytes] + damage(tensor).numpy().tobytes())
    for at in ((), "w"):
        with pytest.raises(tt.FormatError, match="checksum of the tensor 'w'"):
            tt.load(path, at=at)


def test_a_full_disk_on_windows_is_reported_by_its_windows_code(path, monkeypatch):
    def serialize_file(*args):
        raise SafetensorError("Error while serializing: I/O error: No space. (os error 112)")

    class RecordedError(Exception):  # only on Windows does OSError keep its fourth argument
        pass

    monkeypatch.setattr(files, "serialize_file", serialize_file)
    monkeypatch.setattr(files, "OSError", RecordedError, raising=False)
    with pytest.raises(RecordedError) as error:
        tt.save(1, path)
    assert error.value.args == (112, "No space.", str(path), 112)


def test_no_flipped_bit_in_the_header_changes_the_result(path):
    content, refused = path.read_bytes(), 0
    size = len(content) - OLD["w"].nbytes
    for position in range(size):
        changed = bytearray(content)
        changed[position] ^= 1 << position % 8
        path.write_bytes(changed)
        try:
            assert_same(tt.load(path), OLD)
        except tt.FormatError:
            refused += 1
    assert refused > 0.9 * size


def test_newer_version(path):
    header, data = split_file(path.read_bytes())
    header["__metadata__"] = {"treetensor.version": "3"}
    path.write_bytes(join_file(header, data))
    with pytest.raises(tt.FormatError, match=r"version 3.*Upgrade"):
        tt.load(path)


def test_other_formats_are_named(path):
    torch.save(OLD, path)
    with pytest.raises(tt.FormatError, match=r"torch\.load"):
        tt.load(path)
    path.write_text(tt.to_json(OLD))
    with pytest.raises(tt.FormatError, match=r"tt\.from_json"):
        tt.load(path)


def test_file_is_laid_out_as_documented(path):
    header, data = split_file(path.read_bytes())
    structure = header["__metadata__"]["treetensor.structure"]
    assert json.loads(structure) == {
        "tree": ["dict", "w", ["array", 0], "tokens", ["list", "a", "b"]],
        "arrays": [{"dtype": "float32", "shape": [3000], "block": "w"}],
    }
    checksums = [documented_checksum(part) for part in (structure.encode(), data)]
    assert header["__metadata__"]["treetensor.checksums"].split() == checksums
