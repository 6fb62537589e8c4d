"""Distributions on the meta device, which stands in for any that is not the CPU."""

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.distributions.table import EVERYTHING, draw, each, raw
from treetensor import func

WITH_CPU_SCALARS = {
    "RelaxedBernoulli": lambda x: D.RelaxedBernoulli(torch.tensor(0.5), logits=x[..., 0]),
    "RelaxedOneHotCategorical": lambda x: D.RelaxedOneHotCategorical(torch.tensor(0.5), logits=x),
    **{
        name: lambda x, make=make: D.TransformedDistribution(D.Exponential(x[..., 0]), make(x))
        for name, make in {
            "Affine": lambda x: D.AffineTransform(torch.tensor(1.0), torch.tensor(2.0)),
            "Affine-mixed": lambda x: D.AffineTransform(x[..., 1], torch.tensor(2.0)),
            "Power": lambda x: D.PowerTransform(torch.tensor(2.0)),
            "Cumulative": lambda x: D.CumulativeDistributionTransform(D.Normal(0.0, 1.0)),
        }.items()
    },
}


@pytest.fixture(autouse=True)
def _no_validation(monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", False)  # it reads values


@each(EVERYTHING | WITH_CPU_SCALARS)
def test_cut_join_and_draw(make):
    x = raw(3).to("meta")
    try:
        expected = draw(make(x))
    except (RuntimeError, NotImplementedError):
        pytest.skip("torch itself reads values here")
    dist = make(x)
    assert {leaf.device.type for leaf in tt.tree_leaves(dist)} == {"meta"}
    draws = [
        draw(tt.tree_index(dist, [2, 0, 1])),
        draw(tt.stack([make(row) for row in x])),
    ]
    if make is not EVERYTHING["CorrCholeskyTransform"]:  # mapped, torch counts a mask's entries
        draws.append(func.vmap(draw, randomness="different")(dist))
        draws.append(tt.untag(draw(tt.tag(dist, "n")), "n"))
    assert {(found.device.type, found.shape) for found in draws} == {("meta", expected.shape)}
