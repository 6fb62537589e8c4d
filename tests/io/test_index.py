"""A checkpoint of several files, read through its index."""

import json

import pytest
import torch
from safetensors.torch import save_file

import treetensor as tt
from tests.io.support import assert_same

TENSORS = {"b.w": torch.ones(2, 3), "a.w": torch.arange(4), "b.bias": torch.zeros(2)}
FILES = {"b.w": "one.safetensors", "a.w": "two.safetensors", "b.bias": "one.safetensors"}


@pytest.fixture
def index(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for file in set(FILES.values()):
        save_file({name: x for name, x in TENSORS.items() if FILES[name] == file}, folder / file)
    return write(folder / "model.safetensors.index.json", FILES)


def write(index, files):
    index.write_text(json.dumps({"metadata": {"total_size": 64}, "weight_map": files}))
    return index


@pytest.mark.parametrize("mmap", [False, True])
def test_all_tensors_or_one(index, mmap):
    assert_same(tt.load(str(index), mmap=mmap), TENSORS)
    assert tt.load(index, "meta", mmap=mmap)["a.w"].is_meta
    (index.parent / "one.safetensors").unlink()
    assert_same(tt.load(index, at="a.w", mmap=mmap), TENSORS["a.w"])
    with pytest.raises(FileNotFoundError, match=r"one\.safetensors"):
        tt.load(index)
    with pytest.raises(tt.StructureError, match=r"no 'a'.*'b.w', 'a.w'"):
        tt.load(index, at="a")


def test_a_folder_of_links_as_in_the_cache_of_a_hub(index, tmp_path):
    for file in list(index.parent.iterdir()):
        file.symlink_to(file.rename(tmp_path / f"blob-{file.stem}"))
    assert_same(tt.load(index), TENSORS)


def test_the_index_decides_which_file_counts(index):
    save_file({"a.w": TENSORS["a.w"], "b.w": torch.zeros(1)}, index.parent / "two.safetensors")
    assert_same(tt.load(index), TENSORS)
    with pytest.raises(tt.FormatError, match=r"'c' in 'two\.safetensors', which lacks it"):
        tt.load(write(index, FILES | {"c": "two.safetensors"}))


def test_files_outside_the_folder_are_refused(index, tmp_path):
    save_file({"x": torch.ones(1)}, tmp_path / "other")
    for file in ["../other", str(tmp_path / "other"), "..\\other", "C:other", "a/b", "..", ".", ""]:
        for at in ((), "x"):
            with pytest.raises(tt.FormatError, match="only files in its own folder"):
                tt.load(write(index, {"x": file}), at=at)


@pytest.mark.parametrize("text", ["", "[]", '{"weight_map": []}', '{"weight_map": {"x": 1}}'])
def test_a_malformed_index(index, text):
    index.write_text(text)
    with pytest.raises(tt.FormatError, match=r"index\.json"):
        tt.load(index)


def test_what_transformers_wrote(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2Model(config)
    model.save_pretrained(tmp_path, max_shard_size=500)
    found = tt.load(tmp_path / "model.safetensors.index.json")
    assert_same(sorted(found.items()), sorted(model.state_dict().items()))
