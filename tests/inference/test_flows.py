"""Draws from distributions whose transforms have caches, or are modules."""

import math

import pytest
import torch
from torch import distributions as D
from torch.nn.functional import softplus

import treetensor as tt
from treetensor import func
from treetensor.estimators import Pathwise, ScoreFunction

TANHS = {
    "plain": lambda: D.TanhTransform(cache_size=1),
    "composed": lambda: D.ComposeTransform([D.TanhTransform()], cache_size=1),
    "independent": lambda: D.IndependentTransform(D.TanhTransform(), 1, cache_size=1),
}


@pytest.mark.parametrize("tanh", TANHS)
@pytest.mark.parametrize("plated", [False, True])
@pytest.mark.parametrize("estimator", [ScoreFunction(4), Pathwise(4)])
def test_a_saturated_tanh_policy(estimator, plated, tanh):
    loc = torch.full((3, 1), 25.0, requires_grad=True)
    base = D.Normal(tt.tag(loc, "data") if plated else loc, 0.1)
    policy = D.TransformedDistribution(base, [TANHS[tanh]()])
    z, x = (
        tt.sample("z", dist, estimator, generator=torch.Generator().manual_seed(0))
        for dist in (policy, base)
    )
    assert (tt.untag(z.value) == 1).all()
    expected = x.log_prob - (2 * (math.log(2) - x.value - softplus(-2 * x.value))).sum()
    found, expected = tt.untag(z.log_prob), tt.untag(expected)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(y.sum(), loc, retain_graph=True) for y in (found, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("transform", [func.grad, lambda f: func.jacfwd(f, randomness="same")])
def test_a_cache_hides_no_parameter_from_the_score(transform):
    def score(parameters, cached):
        torch.manual_seed(0)
        steps = [D.AffineTransform(parameters[1], 2.0, cache_size=cached), D.TanhTransform(cached)]
        dist = D.TransformedDistribution(D.Normal(parameters[0], 0.3), steps)
        return tt.untag(tt.sample("z", dist, ScoreFunction(4)).log_prob).sum()

    at = torch.tensor([0.1, 0.2])
    torch.testing.assert_close(*[transform(lambda x: score(x, c))(at) for c in (1, 0)])  # noqa: B023


class Shift(D.Transform, torch.nn.Module):
    domain = codomain = D.constraints.real_vector
    bijective, __hash__ = True, torch.nn.Module.__hash__

    def __init__(self):
        super().__init__(cache_size=1)
        self.weight = torch.nn.Parameter(torch.eye(2))

    def _call(self, x):
        return x + torch.ones_like(x) @ self.weight

    def _inverse(self, y):
        return y - torch.ones_like(y) @ self.weight

    def log_abs_det_jacobian(self, x, y):
        return x.new_zeros(x.shape[:-1])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("estimator", [Pathwise(4000), ScoreFunction(4000)])
def test_a_plated_base_under_a_module(estimator, dtype):
    flow, loc = Shift().to(dtype), torch.full((3, 2), -1.0, dtype=dtype, requires_grad=True)
    z = tt.sample(
        "z", D.TransformedDistribution(D.Normal(tt.tag(loc, "data"), 1.0), flow), estimator
    )
    assert (z.value.shape, z.value.dtype, z.log_prob.shape) == ((2,), dtype, ())
    tt.expectation(z.value.sum(), z).backward()
    torch.testing.assert_close(flow.weight.grad, torch.full_like(flow.weight, 3), atol=0.25, rtol=0)
    torch.testing.assert_close(loc.grad, torch.ones_like(loc), atol=0.15, rtol=0)
