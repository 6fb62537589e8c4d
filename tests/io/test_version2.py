"""Files that version 2 of the format wrote. They must load for ever: never write them again."""

import math

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.io.support import assert_same
from tests.io.test_version1 import MODES, grid, read


def version2_tree():
    """What version 1 could not hold, or held in another way."""
    labelled = D.Normal(grid(2), grid(2))
    labelled.label = "prior"
    moves, start = torch.eye(2), D.Categorical(probs=torch.tensor([1.0, 0.0]))
    return {
        "pages": grid(1100),
        "image": grid(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        "narrow": grid(2, dtype=torch.float8_e4m3fnuz),
        "labelled": labelled,
        "draw": tt.sample(
            "z", D.Categorical(logits=torch.tensor([-math.inf, 0.0])), tt.estimators.Enumerate()
        ),
        "chain": tt.chain("s", start, lambda s: D.Categorical(moves[s]), along=tt.Plate("time", 2)),
    }


@pytest.mark.parametrize("mode", MODES)
def test_contents(mode):
    expected = version2_tree()
    saved = read("version2", mode, expected)
    assert_same(saved, expected)
    assert saved["labelled"].label == "prior"
    assert "mapped" in mode or saved["image"].stride() == expected["image"].stride()
    with pytest.raises(tt.PlateError, match="no plates="):
        tt.marginalize(saved["draw"].value * tt.tag(grid(2), "data"), saved["draw"])
