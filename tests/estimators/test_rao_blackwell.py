"""RaoBlackwell with its real noise. test_unbiased.py sums over that noise in nested models."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as D

import treetensor as tt
from tests.inference.outcomes import assert_mean, assert_unbiased, repeated
from treetensor import func
from treetensor.estimators import Enumerate, RaoBlackwell, ScoreFunction

close = torch.testing.assert_close
LOGITS = torch.tensor([1.0, -1.0, 2.0, 0.0, -0.5], dtype=torch.float64)
FAMILIES = {
    "index": lambda x: D.Categorical(logits=x),
    "probs": lambda x: D.Categorical(x.exp()),
    "one-hot": lambda x: D.OneHotCategorical(logits=x),
    "joint of one": lambda x: D.OneHotCategorical(logits=x[None]),
    "binomial": lambda x: D.Binomial(4, logits=x[0]),
}


def loss(logits, estimator, make=FAMILIES["index"], offset=0.0):
    z = tt.sample("z", make(logits), estimator)
    number = z.value.argmax() if z.value.ndim else z.value
    return tt.expectation((number + logits[1]).sin() + offset, z)


step = func.grad_and_value(loss)


@pytest.mark.parametrize(("k", "n"), [(1, 3), (2, 1), (3, 2), (4, 1)])
def test_the_sum_over_all_samples(k, n):
    def model(theta, estimator):
        return loss(LOGITS + theta * torch.arange(5).cos(), estimator)

    assert_unbiased(
        lambda tape, theta: model(theta, tape.rao_blackwell(k, n)),
        lambda theta: model(theta, Enumerate()),
        1,
    )


@pytest.mark.parametrize("make", FAMILIES.values(), ids=FAMILIES)
def test_the_mean_of_real_draws(make):
    found = repeated(lambda: step(LOGITS, RaoBlackwell(2, 2), make), 10_000)
    for estimates, exact in zip(found, step(LOGITS, Enumerate(), make)):
        assert_mean(estimates, exact, bias=0.02)


@given(st.lists(st.sampled_from([-math.inf, -3.0, 0.0, 0.5]), max_size=4), st.integers(0, 3))
def test_it_is_exact_where_at_most_one_possible_outcome_is_left(others, spare):
    def cost(logits, estimator):
        z = tt.sample("z", D.Categorical(logits=logits), estimator)
        return tt.expectation(logits.detach()[z.value] ** 2 + z.value, z)

    logits = torch.tensor([*others, 0.0, 1.0])
    estimator = RaoBlackwell(int(logits.isfinite().sum()) - 1 + spare, 2)
    close(*[func.grad_and_value(cost)(logits, x) for x in (estimator, Enumerate())])


def test_rows_with_and_without_mass_left():
    probs = torch.tensor([[0.0, 1.0, 0.0, 0.0], [0.5, 0.0, 0.5, 0.0], [0.5, 0.0, 0.25, 0.25]])
    z = tt.sample("z", D.Categorical(tt.tag(probs, "data")), RaoBlackwell(2, 3))
    close(tt.expectation(-z.log_prob, z), torch.tensor(2.5 * math.log(2)))


def test_a_constant_adds_no_noise_and_the_variance_is_below_that_of_plain_samples():
    def gradients(estimator, offset):
        torch.manual_seed(0)
        return repeated(lambda: step(LOGITS, estimator, offset=offset)[0], 2000)

    found = gradients(RaoBlackwell(3), 0.0)
    close(gradients(RaoBlackwell(3), 100.0), found)
    assert found.var(0).sum() < gradients(ScoreFunction(4), 0.0).var(0).sum() / 10


def test_narrow_floats():
    def cost(logits, estimator):
        z = tt.sample("z", D.Binomial(4, logits=tt.tag(logits, "data")), estimator)
        assert z.value.dtype == logits.dtype
        return tt.expectation(z.value**2, z)

    found = func.grad(cost)(torch.full((4000,), 0.5, dtype=torch.bfloat16), RaoBlackwell(2))
    assert_mean(found, func.grad(cost)(torch.full((1,), 0.5), Enumerate()), bias=0.3)


def test_compiled(compiled):
    found = []
    for fn in (step, compiled(step)):
        torch.manual_seed(1)
        found.append(fn(LOGITS, RaoBlackwell(2, 2)))
    close(*found)


def test_what_is_refused():
    with pytest.raises(ValueError, match="RaoBlackwell needs one categorical variable"):
        tt.sample("z", D.Bernoulli(logits=LOGITS), RaoBlackwell(1))
    for counts in [(0, 1), (1, 0), (1.0, 1)]:
        with pytest.raises(ValueError, match="int of 1 or more"):
            RaoBlackwell(*counts)
    z = tt.sample("z", D.Categorical(logits=LOGITS), RaoBlackwell(1))
    with pytest.raises(tt.PlateError, match="cannot be marginalized"):
        tt.marginalize(z.log_prob, z)
