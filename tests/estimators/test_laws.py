"""The real `draw` of each estimator has the law that tests/inference/outcomes.py assumes."""

import math

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.inference.outcomes import disarm_law, set_law
from treetensor import func
from treetensor.estimators import (
    DisARM,
    Enumerate,
    GumbelSoftmax,
    Pathwise,
    ScoreFunction,
    UnorderedSet,
)

REPEATS = tt.Plate("repeat", 40_000)


def repeated(dist, estimator):
    """The values, shaped (repeat, sample, ...)."""
    return tt.untag(tt.sample("z", dist, estimator, plates=[REPEATS]).value, "repeat", "z")


def assert_independent(digits, laws):
    """The columns of `digits` have these laws and are independent, to 5 standard errors."""
    codes, joint = 0, torch.ones(1)
    for column, law in zip(digits.flatten(1).long().T, laws, strict=True):
        codes, joint = codes * len(law) + column, torch.outer(joint, law).flatten()
    found = torch.bincount(codes, minlength=len(joint)) / len(digits)
    assert ((found - joint).abs() <= 5 * (joint * (1 - joint) / len(digits)).sqrt()).all()


@pytest.mark.parametrize("estimator", [ScoreFunction(2), GumbelSoftmax(2, 0.3, hard=True)])
def test_samples_and_coordinates_are_independent(estimator):
    p = torch.tensor([0.2, 0.7])
    laws = list(torch.stack([1 - p, p], 1))
    assert_independent(repeated(D.Bernoulli(p), estimator), laws * 2)
    p = torch.tensor([0.2, 0.0, 0.5, 0.3])
    assert_independent(repeated(D.OneHotCategorical(p), estimator).argmax(-1), [p, p])


def test_pathwise_noise_is_independent():
    value = repeated(D.Normal(torch.tensor([1.0, -2.0]), 3.0), Pathwise(2))
    below = D.Normal(torch.tensor([1.0, -2.0]), 3.0).cdf(torch.tensor(0.0))
    assert_independent(value > 0, list(torch.stack([below, 1 - below], 1)) * 2)


def test_each_outcome_of_a_parent_has_its_own_samples():
    y = tt.sample("y", D.Bernoulli(0.5), Enumerate(), plates=[REPEATS])
    z = tt.sample("z", D.Bernoulli(0.3 + 0 * y.value))
    assert_independent(tt.untag(z.value, "repeat", "y", "z"), [torch.tensor([0.7, 0.3])] * 2)


def test_disarm_pairs_are_antithetic():
    p = torch.tensor([0.2, 0.7])
    first, second = repeated(D.Bernoulli(p), DisARM(2)).chunk(2, 1)
    assert ((first != second) | (first == (p > 0.5))).all()
    assert_independent(torch.where(first == second, 2, second), list(disarm_law(p).T) * 2)


@pytest.mark.parametrize("k", [1, 2, 3])
def test_unordered_sets_are_drawn_without_replacement(k):
    p = torch.tensor([0.1, 0.2, 0.3, 0.4])
    sets, law = set_law(p, k)
    drawn = repeated(D.Categorical(p), UnorderedSet(k)).sort(1).values
    matches = (drawn[:, None] == torch.tensor(sets)).all(-1)
    assert matches.any(1).all()
    assert_independent(matches.nonzero()[:, 1:], [law])


def test_relaxed_draws_follow_torchs_concrete_distribution():
    value = repeated(D.Bernoulli(0.3), GumbelSoftmax(temperature=0.5))
    edges = torch.tensor([0.1, 0.4, 0.8])
    below = (0.5 * edges.logit() - math.log(0.3 / 0.7)).sigmoid()
    law = torch.diff(below, prepend=torch.zeros(1), append=torch.ones(1))
    assert_independent(torch.bucketize(value.contiguous(), edges), [law])


def test_straight_through_has_the_relaxed_gradient():
    def loss(logits, hard):
        torch.manual_seed(1)
        z = tt.sample("z", D.OneHotCategorical(logits=logits), GumbelSoftmax(3, 0.7, hard))
        return tt.expectation(z.value @ torch.tensor([1.0, 5.0, -2.0]), z)

    logits = torch.randn(3)
    assert torch.autograd.gradcheck(lambda x: loss(x, False), logits.clone().requires_grad_())
    torch.testing.assert_close(func.grad(loss)(logits, True), func.grad(loss)(logits, False))


@pytest.mark.parametrize(
    "estimator",
    [ScoreFunction(3), Enumerate(), DisARM(2), UnorderedSet(2), GumbelSoftmax(2, hard=True)],
)
def test_log_prob_belongs_to_the_value(estimator):
    coins = D.Bernoulli(logits=tt.tag(torch.randn(4), "data"))
    z = tt.sample("z", coins, estimator)
    torch.testing.assert_close(tt.untag(z.log_prob), tt.untag(coins.log_prob(z.value)))
