"""Parameters at which torch's own formulas have a kink, a flat patch or a logarithm of 0."""

import math

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from treetensor.estimators import Enumerate, Pathwise, ScoreFunction, UnorderedSet


def derivatives(fn, at, orders=3):
    x = torch.tensor(at, dtype=torch.float64, requires_grad=True)
    found = [fn(x)]
    for _ in range(orders):
        found += torch.autograd.grad(found[-1] + 0 * x.exp(), x, create_graph=True)
    return torch.stack(found).detach()


def mixture(p):
    return D.MixtureSameFamily(D.Categorical(torch.ones(2)), D.Binomial(3, torch.stack([p, p / 2])))


FAMILIES = {
    "Binomial": lambda p: D.Binomial(3, p),
    "Binomial logits": lambda p: D.Binomial(3, logits=p - 0.5),
    "Binomial joint": lambda p: D.Binomial(torch.tensor([2, 5]), p),
    "Binomial mixture": mixture,
    "Bernoulli": D.Bernoulli,
    "Bernoulli logits": lambda p: D.Bernoulli(logits=p - 0.5),
    "ContinuousBernoulli": D.ContinuousBernoulli,
    "Geometric": D.Geometric,
    "Geometric logits": lambda p: D.Geometric(logits=p - 0.5),
    "Multinomial": lambda p: D.Multinomial(3, torch.stack([p, 1 - p])),
    "Multinomial logits": lambda p: D.Multinomial(3, logits=torch.stack([p, 1 - p])),
    "NegativeBinomial": lambda p: D.NegativeBinomial(3, p),
    "NegativeBinomial logits": lambda p: D.NegativeBinomial(3, logits=p - 0.5),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_score_is_smooth_at_one_half(name):
    def ours(p):
        torch.manual_seed(0)
        return tt.untag(tt.sample("z", FAMILIES[name](p), ScoreFunction(8)).log_prob).sum()

    torch.manual_seed(0)
    half = torch.tensor(0.5, dtype=torch.float64)
    values = tt.untag(tt.sample("z", FAMILIES[name](half), ScoreFunction(8)).value)
    beside = derivatives(lambda p: FAMILIES[name](p).log_prob(values).sum(), 0.5 + 1e-9)
    torch.testing.assert_close(derivatives(ours, 0.5), beside, rtol=1e-5, atol=1e-4)


def second_moment(dist, estimator):
    z = tt.sample("z", dist, estimator)
    return tt.expectation(z.value**2, z)


def test_the_second_derivative_of_a_fair_binomial():
    found = derivatives(lambda p: second_moment(D.Binomial(3, p), ScoreFunction(200_000)), 0.5, 2)
    assert found.tolist() == pytest.approx([3, 9, 12], abs=1)


@pytest.mark.parametrize("at", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("n", [0, 1, 3, 2000])
def test_an_enumerated_binomial_is_exact_at_the_ends(n, at):
    found = derivatives(lambda p: second_moment(D.Binomial(n, p), Enumerate()), at, 2)
    expected = derivatives(lambda p: n * p * (1 - p) + (n * p) ** 2, at, 2)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_rows_of_a_binomial_at_both_ends():
    probs = torch.tensor([0.0, 0.5, 1.0], requires_grad=True)
    z = tt.sample("z", D.Binomial(3, tt.tag(probs, "data")), Enumerate())
    tt.expectation(z.value, z).backward()
    assert probs.grad.tolist() == pytest.approx([3, 3, 3], abs=1e-4)


@pytest.mark.parametrize("at", [0.0, 0.3, 1.0])
def test_a_set_of_all_outcomes_is_exact(at):
    found = derivatives(lambda p: second_moment(D.Bernoulli(p), UnorderedSet(2)), at, 1)
    assert found.tolist() == pytest.approx([at, 1])


@pytest.mark.parametrize("logit", [0.0, 0.003, -0.003, 1.0])
def test_a_continuous_bernoulli_follows_its_inverse_cdf(logit):
    def ours(x):
        torch.manual_seed(0)
        return tt.untag(tt.sample("z", D.ContinuousBernoulli(logits=x), Pathwise()).value).sum()

    torch.manual_seed(0)
    u = torch.rand(1, dtype=torch.float64).item()
    low, high = (math.log1p(u * math.expm1(x)) / x for x in (logit - 1e-4, logit + 1e-4))
    expected = [(low + high) / 2, (high - low) / 2e-4]
    assert derivatives(ours, logit, 1).tolist() == pytest.approx(expected, abs=1e-7)
