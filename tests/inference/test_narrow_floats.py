"""Estimators and elimination in bfloat16, in float16 and under autocast, against exact values."""

import itertools
import math

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from treetensor import estimators as E
from treetensor import func


@pytest.fixture(autouse=True)
def double_precision():
    """Keep the default dtype at float32, since autocast leaves float64 alone."""


@pytest.fixture(params=["bfloat16", "float16", "autocast bfloat16", "autocast float16"])
def dtype(request):
    dtype = getattr(torch, request.param.split()[-1])
    with torch.autocast("cpu", dtype, enabled="autocast" in request.param):
        yield dtype


class Coin(D.Bernoulli):
    """A class that is no node, as Pyro's are."""


def test_the_mean_of_a_binomial_under_autocast():
    weight = torch.zeros(1, 2, requires_grad=True)
    with torch.autocast("cpu"):
        logit = torch.nn.functional.linear(torch.ones(2), weight)[0]
        z = tt.sample("z", D.Binomial(200, logits=logit), E.Enumerate())
        mean = tt.expectation(z.value, z)
    assert (z.value.dtype, z.log_prob.dtype) == (torch.bfloat16, torch.float32)
    assert mean.item() == pytest.approx(100, rel=1e-3)
    assert torch.autograd.grad(mean, weight)[0][0].tolist() == pytest.approx([50, 50], rel=1e-2)


def test_listed_counts_stay_distinct(dtype):
    z = tt.sample("z", D.Binomial(4096, logits=torch.zeros((), dtype=dtype)), E.Enumerate())
    assert tt.untag(z.value).tolist() == list(range(4097))


def test_many_ones_add_up(dtype):
    one = torch.ones((), dtype=dtype)
    for ones in ([one] * 2100, tt.tag(one.expand(2100 + 1), "data")):
        count = 2100 + tt.is_plated(ones)
        assert tt.expectation(ones).item() == tt.marginalize(ones).item() == count
    assert tt.Dice().expectation([one] * 1000).item() == 1000
    assert tt.magic_box(one.expand(2101)).sum().item() == 2101
    assert tt.magic_box(tt.tag(one.expand(2101), "data")).sum("data").item() == 2101


@pytest.mark.parametrize("family", [D.Bernoulli, Coin])
def test_the_score_at_a_logit_of_five(dtype, family):
    logit = torch.tensor(5.0, dtype=dtype, requires_grad=True)
    coin = family(logits=logit)
    assert coin.probs.dtype == dtype  # a rounded probability is now cached
    z = tt.sample("z", coin, E.ScoreFunction(400_000))
    (found,) = torch.autograd.grad(tt.expectation(1 - z.value, z), logit)
    assert z.value.dtype == dtype
    assert found.item() == pytest.approx(-math.exp(5) / (1 + math.exp(5)) ** 2, rel=0.07)  # 3.6 sd


ESTIMATORS = {
    "Enumerate": (E.Enumerate(), 0.005),
    "UnorderedSet": (E.UnorderedSet(2), 0.005),
    "DisARM": (E.DisARM(20), 0.06),
    "ScoreFunction": (E.ScoreFunction(40, baseline=1.0), 0.08),
    "LeaveOneOut": (E.ScoreFunction(40, baseline=E.LeaveOneOut()), 0.08),
    "LeaveOneOut over": (E.ScoreFunction(40, baseline=E.LeaveOneOut("data")), 0.08),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_gradients_over_many_rows(dtype, name):
    estimator, tolerance = ESTIMATORS[name]

    def loss(logits):
        z = tt.sample("z", D.Bernoulli(logits=tt.tag(logits, "data")), estimator)
        assert (z.value.dtype, z.log_prob.dtype) == (dtype, torch.float32)
        return tt.expectation(z.value, z)

    gradient, value = torch.func.grad_and_value(loss)(torch.full((10_000,), 5.0, dtype=dtype))
    rare = 1 / (1 + math.exp(5))
    assert 1 - value.item() / 10_000 == pytest.approx(rare, rel=tolerance)
    assert gradient.double().mean().item() == pytest.approx(rare * (1 - rare), rel=tolerance)


def families(x):
    one = torch.tensor(1.0)
    return [
        (D.Normal(x, 1.0), E.Pathwise(3)),
        (D.Poisson(x), E.ScoreFunction(3)),
        (D.Categorical(logits=x), E.Enumerate()),
        (D.Categorical(x), E.UnorderedSet(2)),
        (D.OneHotCategorical(logits=x), E.GumbelSoftmax(3, hard=True)),
        (D.RelaxedBernoulli(one, logits=x), E.Pathwise(3)),
        (D.TransformedDistribution(D.Normal(x, 1.0), D.AffineTransform(one, one)), E.Pathwise(3)),
        (D.MixtureSameFamily(D.Categorical(torch.ones(3)), D.Normal(x, 1.0)), E.ScoreFunction(3)),
        (D.MixtureSameFamily(D.Categorical(x), D.Normal(x.float(), 1.0)), E.ScoreFunction(3)),
    ]


def test_a_draw_is_the_float32_draw_in_the_dtype_of_the_model(dtype):
    x = torch.tensor([0.25, 0.25, 0.5])
    for (narrow, estimator), (wide, _) in zip(families(x.to(dtype)), families(x)):
        found, expected = (
            tt.sample("z", dist, estimator, generator=torch.Generator().manual_seed(0))
            for dist in (narrow, wide)
        )
        assert (found.value.dtype, found.log_prob.dtype) == (narrow.sample().dtype, torch.float32)
        for a, b in [(found.value, expected.value), (found.log_prob, expected.log_prob)]:
            torch.testing.assert_close(
                tt.untag(a).float(), tt.untag(b).float(), atol=0.02, rtol=0.01
            )


def test_rounding_keeps_a_draw_inside_its_support(dtype):
    def total(high):
        uniform = D.Uniform(torch.zeros_like(high), high)
        z = tt.sample("z", uniform, E.Pathwise(20_000))
        assert tt.untag(uniform.log_prob(z.value)).isfinite().all()
        return tt.expectation(z.value.float(), z)

    assert func.grad(total)(torch.ones((), dtype=dtype)).item() == pytest.approx(0.5, abs=0.01)


def test_autocast_leaves_a_float32_density_alone():
    dist = D.MultivariateNormal(torch.zeros(2), torch.tensor([[2.0, 0.3], [0.3, 1.0]]))
    plain = tt.sample("z", dist, E.Pathwise(5), generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu"):
        cast = tt.sample("z", dist, E.Pathwise(5), generator=torch.Generator().manual_seed(0))
    assert torch.equal(tt.untag(cast.log_prob), tt.untag(plain.log_prob))


def test_a_chain_against_brute_force(dtype):
    moves, emissions = torch.randn(3, 3).to(dtype), (20 * torch.randn(4, 3)).to(dtype)
    draws, terms, tables = [], [], []
    for t in range(4):
        dist = D.Categorical(logits=moves[draws[-1].value] if t else moves[0])
        draws.append(tt.sample(f"z{t}", dist, E.Enumerate()))
        terms.append(emissions[t][draws[-1].value])
        tables.append((tt.untag(dist.logits) if t else dist.logits[None]).double().log_softmax(1))
    paths = torch.tensor(list(itertools.product(range(3), repeat=4)))
    steps = [tables[t][paths[:, t - 1] if t else 0, paths[:, t]] for t in range(4)]
    scores = sum(steps) + emissions.double()[range(4), paths].sum(1)

    def sum_by_last_state(weights):
        return torch.zeros(3).index_add(0, paths[:, 3], weights.float())

    assert tt.marginalize(terms, *draws).item() == pytest.approx(
        scores.logsumexp(0).item(), abs=1e-4
    )
    posterior = tt.untag(tt.marginals(terms, *draws)["z3"])
    torch.testing.assert_close(posterior, sum_by_last_state(scores.softmax(0)))
    prior = tt.untag(tt.Dice(*draws).in_context(["z3"]))
    torch.testing.assert_close(prior, sum_by_last_state(sum(steps).exp()))


@pytest.mark.slow
def test_compiled_under_autocast(compiled):
    def mean(weight):
        with torch.autocast("cpu"):
            logits = tt.tag(torch.ones(300, 1) @ weight, "data")
            z = tt.sample("z", D.Bernoulli(logits=logits), E.Enumerate())
            u = tt.sample("u", D.Normal(logits, 1.0))
            return tt.expectation([1 - z.value[0], 0 * u.value[0]], z, u)

    found = compiled(mean)(torch.full((1, 1), 5.0))
    assert found.item() == pytest.approx(300 / (1 + math.exp(5)), rel=1e-4)
