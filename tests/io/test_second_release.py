"""What the release 47b5888 saved must give the numbers that it gave. Never write it again."""

import importlib
import pickle

import pytest
import torch

import treetensor as tt
from tests.io import second_release as release
from tests.io.support import assert_same
from tests.io.test_version1 import DATA


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((DATA / "47b5888.pickle").read_bytes())


@pytest.mark.parametrize("how", ["tt.load", "torch.load", "pickle"])
def test_training_chains_and_estimators_go_on_as_in_the_release(pickled, how):
    if how == "pickle":
        saved, tools = pickled["saved"], pickled["others"]["tools"]
    else:
        path = DATA / "47b5888.safetensors"
        saved = tt.load(path) if how == "tt.load" else torch.load(DATA / "47b5888.training.pt")
        tools = {
            "apply": release.model()[0],
            "optimizers": release.optimizers() | saved["optimizers"],
            "estimators": release.all_estimators() | saved["estimators"],
        }
    found, expected = release.results(saved, **tools), tt.load(DATA / "47b5888.results.safetensors")
    assert tt.tree_structure(found) == tt.tree_structure(expected)
    torch.testing.assert_close(tt.tree_leaves(found), tt.tree_leaves(expected))


def test_the_structure_of_all_that_still_unflattens(pickled):
    saved, structure = tt.load(DATA / "47b5888.safetensors"), pickled["others"]["second_structure"]
    assert structure == tt.tree_structure(saved)
    assert_same(tt.tree_unflatten(structure, tt.tree_leaves(saved)), saved)


def test_the_names_of_optim_and_random_load(pickled):
    for (module, name), found in pickled["others"]["second_names"].items():
        assert found == getattr(importlib.import_module(module), name)
