"""Malformed data gives a tree or a FormatError, and nothing else."""

import contextlib
import copy
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import treetensor as tt
from tests.corpus import CORPUS
from tests.io.support import assert_same, join_file, split_file, with_structure
from tests.io.test_round_trip import VALUES
from tests.io.test_version1 import version1_tree

ODD = [None, True, -1, 0, 1, 2, 10**9, 2**63, 1e308, "", "x", [], {}, ["list"], ["tuple"]]
ODD += [["array", 0], ["int", "f" * 40], ["float", "nan"], ["dict"], ["type", "builtins.list"]]


def places(value):
    """Each container within a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places(value[key])


def mutated(document, random):
    """A copy with a few parts dropped, doubled, swapped or replaced by odd values."""
    document = copy.deepcopy(document)
    for _ in range(random.randint(1, 3)):
        found = list(places(document))
        (holder, key), (other, other_key) = random.choice(found), random.choice(found)
        action = random.randrange(4)
        if action == 0:
            del holder[key]
            break
        new = copy.deepcopy(other[other_key] if action == 1 else random.choice(ODD))
        if action == 2 and isinstance(holder, list):
            holder.insert(key, new)
        else:
            holder[key] = new
    return document


@pytest.fixture(scope="module")
def samples():
    return [*version1_tree().values(), *VALUES.values(), *(build() for build in CORPUS.values())]


@settings(max_examples=500)
@given(random=st.randoms(use_true_random=True))
def test_mutated_json(samples, random):
    document = json.loads(tt.to_json(random.choice(samples)))
    with contextlib.suppress(tt.FormatError):
        tt.from_json(json.dumps(mutated(document, random)))


@settings(max_examples=150)
@given(random=st.randoms(use_true_random=True))
def test_mutated_structure_of_a_file(samples, tmp_path_factory, random):
    path = tmp_path_factory.mktemp("fuzz") / "tree"
    tree = random.choice(samples)
    tt.save(tree, path)
    content = path.read_bytes()
    document = json.loads(split_file(content)[0]["__metadata__"]["treetensor.structure"])
    path.write_bytes(with_structure(content, json.dumps(mutated(document, random))))
    with contextlib.suppress(tt.FormatError):
        tt.load(path)
    with contextlib.suppress(tt.FormatError, tt.StructureError):
        tt.load(path, at=random.choice([(), *tt.tree_paths(tree)]), mmap=random.random() < 0.5)


@settings(max_examples=200)
@given(random=st.randoms(use_true_random=True))
def test_a_mutated_header_is_judged_as_by_safetensors(tmp_path_factory, random):
    path = tmp_path_factory.mktemp("fuzz") / "plain"
    save_file({"a": torch.ones(2, 1), "b": torch.arange(1), "c": torch.ones(0)}, path, {"x": "y"})
    header, data = split_file(path.read_bytes())
    path.write_bytes(join_file(mutated(header, random), data))
    try:
        found = tt.load(path, mmap=random.random() < 0.5)
    except tt.FormatError:
        with pytest.raises((SafetensorError, RuntimeError, TypeError, ValueError)):
            load_file(path)
    else:
        assert_same(found, dict(sorted(load_file(path).items())))


@given(st.text() | st.binary())
def test_any_text_is_refused(text):
    with pytest.raises(tt.FormatError):
        tt.from_json(text)
