"""Pathwise(path_only=True), against the closed form of a KL divergence."""

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.inference.outcomes import assert_mean, repeated
from treetensor import func
from treetensor.estimators import Enumerate, Pathwise, ScoreFunction

close = torch.testing.assert_close
PATH_ONLY, ROWS = Pathwise(2, path_only=True), tt.Plate("data", 2, total=1)
THETA = torch.tensor([0.5, 1.5], dtype=torch.float64)


class Scale(D.Transform, torch.nn.Module):
    """A flow whose weight is no leaf of the distribution."""

    domain = codomain = D.constraints.real
    bijective, __hash__ = True, object.__hash__

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def _call(self, x):
        return x * self.weight

    def _inverse(self, y):
        return y / self.weight

    def log_abs_det_jacobian(self, x, y):
        return self.weight.log().expand_as(x)


FAMILIES = {
    "normal": lambda t: D.Normal(t[0], t[1]),
    "joint": lambda t: D.Normal(t, t.exp()),
    "gamma": lambda t: D.Gamma(t[0] + 4, t[1]),
    "multivariate": lambda t: D.MultivariateNormal(t, scale_tril=t.exp().diag_embed()),
    "log-normal": lambda t: D.LogNormal(t[0], t[1]),
}


def divergence(theta, make, target, estimator=PATH_ONLY):
    z = tt.sample("z", make(theta), estimator, plates=[ROWS])
    return tt.expectation([z.log_prob, -tt.vmap(target.log_prob)(z.value).sum()], z)


@pytest.mark.parametrize("make", FAMILIES.values(), ids=FAMILIES)
def test_the_mean_is_the_gradient_of_the_divergence(make):
    target = make(THETA + 0.4)
    found = repeated(lambda: func.grad_and_value(divergence)(THETA, make, target), 5000)
    truth = func.grad_and_value(lambda t: D.kl_divergence(make(t), target).sum())(THETA)
    for estimates, exact in zip(found, truth):
        assert_mean(estimates, exact, bias=0.08)


def flow(theta):
    return D.TransformedDistribution(D.Normal(theta[0], 1.0), [Scale(theta[1])])


@pytest.mark.parametrize("make", [*FAMILIES.values(), flow], ids=[*FAMILIES, "flow"])
def test_no_noise_is_left_at_the_exact_posterior(make):
    close(func.grad(divergence)(THETA, make, make(THETA)), torch.zeros(2))
    assert func.grad(divergence)(THETA, make, make(THETA), Pathwise(2)).abs().max() > 1e-3


def test_a_saturated_tanh_is_scored_through_its_cache():
    def entropy(mean):
        q = D.TransformedDistribution(D.Normal(mean, 1.0), [D.TanhTransform(cache_size=1)])
        z = tt.sample("z", q, Pathwise(4000, path_only=True))
        return tt.expectation(z.log_prob, z)

    assert (func.grad(entropy)(torch.tensor(40.0)) - 2).abs() < 0.08  # 5 standard errors


def test_beneath_and_above_other_draws():
    def loss(theta, exact):
        y = tt.sample("y", D.Bernoulli(logits=theta[0]), Enumerate() if exact else ScoreFunction())
        mean, prior = theta[0] * y.value, D.Normal(0.0, 1.0)
        if exact:
            lower = (mean**2 + theta[1] ** 2 + theta[0] ** 2 - 1) / 2 - theta[0].log()
            return tt.expectation([D.kl_divergence(D.Normal(mean, theta[1]), prior), lower], y)
        z = tt.sample("z", D.Normal(mean, theta[1]), PATH_ONLY, plates=[ROWS])
        w = tt.sample("w", D.Normal(z.value, theta[0]), PATH_ONLY)
        return tt.expectation([x.log_prob - prior.log_prob(x.value) for x in (z, w)], y, z, w)

    found = repeated(lambda: func.grad(loss)(THETA, False), 30_000)
    assert_mean(found, func.grad(loss)(THETA, True), bias=0.1)


def test_its_rows_may_be_picked_from():
    def loss(mean):
        z = tt.sample("z", D.Normal(tt.tag(mean, "group"), 1.0), PATH_ONLY)
        return tt.expectation(tt.take(z.value, "group", tt.tag(torch.tensor([1, 1, 0]), "data")), z)

    close(func.grad(loss)(THETA), torch.tensor([1.0, 2.0]))


def test_narrow_floats():
    def entropy(scale):
        z = tt.sample("z", D.Normal(torch.zeros_like(scale), scale), PATH_ONLY)
        return tt.expectation(-z.log_prob, z)

    found = repeated(lambda: func.grad(entropy)(torch.tensor(2.0, dtype=torch.bfloat16)), 5000)
    assert_mean(found, 0.5, bias=0.06)


def test_compiled(compiled):
    step, found = func.grad(divergence), []
    for fn in (step, compiled(step)):
        torch.manual_seed(1)
        found.append(fn(THETA, FAMILIES["joint"], D.Normal(0.0, 1.0)))
    close(*found)


def test_what_is_refused():
    z = tt.sample("z", D.Normal(0.0, 1.0), PATH_ONLY)
    with pytest.raises(tt.PlateError, match="path_only=True"):
        tt.marginalize(-z.log_prob, z)
    with pytest.raises(ValueError, match="support of this Uniform"):
        tt.sample("z", D.Uniform(0.0, torch.tensor(1.0, requires_grad=True)), PATH_ONLY)
    with pytest.raises(ValueError, match="True or False"):
        Pathwise(1, "yes")
