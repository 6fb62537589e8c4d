"""A distribution does once what its elements share, in its constructor and in its density."""

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.distributions.table import WITH_DENSITY, draw, each, raw
from tests.plates.work import Operations, constant_along, largest_allocation
from treetensor.estimators import Enumerate

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


@each(WITH_DENSITY)
def test_a_constant_plate_adds_no_work(make):
    x, results, work = raw(3).requires_grad_(), [], []
    value = tt.tag(draw(make(x)), "k")
    for rows in (2, 50):
        parameters = constant_along(tt.tag(x, "k"), "data", rows)
        with Operations() as operations:
            results.append(make(parameters).log_prob(value))
        work.append(operations.entries)
    assert work[0] == work[1]
    expected = make(x).log_prob(tt.untag(value))
    torch.testing.assert_close(tt.untag(results[1]), expected.expand(50, 3))


SIZE, ROWS = 32, 60


def definite(x):
    return x @ x.mT + torch.eye(SIZE)


# Each has SIZE * SIZE parameters, far more than a value has entries.
LARGE = {
    "Categorical-logits": lambda x: D.Categorical(logits=x.flatten()),
    "Categorical-probs": lambda x: D.Categorical(x.flatten().exp()),
    "Independent": lambda x: D.Independent(D.Categorical(logits=x), 1),
    "covariance": lambda x: D.MultivariateNormal(x[0], definite(x)),
    "precision": lambda x: D.MultivariateNormal(x[0], precision_matrix=definite(x)),
    "scale_tril": lambda x: D.MultivariateNormal(x[0], scale_tril=x.tril(-1) / 9 + torch.eye(SIZE)),
    "low rank": lambda x: D.LowRankMultivariateNormal(x[0], x, x[1].exp()),
    "mixture": lambda x: D.MixtureSameFamily(
        D.Categorical(logits=x[0, :2]), D.Categorical(logits=x.reshape(2, -1))
    ),
    "transformed": lambda x: D.TransformedDistribution(
        D.MultivariateNormal(x[0], definite(x)), D.AffineTransform(x[1], 2.0)
    ),
}


@each(LARGE)
@pytest.mark.parametrize("name", ["a", "z", None], ids=["before", "after", "plain"])
def test_parameters_are_not_copied_for_each_row(make, name):
    table = torch.randn(2, SIZE, SIZE, requires_grad=True)
    values, results = make(table[0]).sample((ROWS,)), []

    def run():
        x, chosen = tt.tag(values, "data"), table[0]
        if name:
            z = tt.sample(name, D.Categorical(torch.ones(2)), Enumerate(), plates=x.plates)
            chosen = table[z.value]
        log_prob = tt.untag(make(chosen).log_prob(x), *filter(None, [name, "data"]))
        results.extend([log_prob, *torch.autograd.grad(log_prob.sum(), table)])

    assert largest_allocation(run) < ROWS * SIZE * SIZE * 4 / 2
    expected = torch.stack([make(x).log_prob(values) for x in table])
    expected = expected if name else expected[0]
    for found, wanted in zip(results, [expected, *torch.autograd.grad(expected.sum(), table)]):
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3 * wanted.abs().max().item())


@each({name: WITH_DENSITY[name] for name in ("Normal", "Gamma", "MultivariateNormal-scale_tril")})
def test_a_constant_plate_still_gets_a_draw_for_each_element(make):
    draws = tt.untag(make(constant_along(raw(), "data", 20)).sample(), "data")
    assert len(draws.unique()) == draws.numel()


class NoisyFlow(D.Transform, torch.nn.Module):
    """Its Jacobian is an estimate, as that of a continuous flow is."""

    domain = codomain = D.constraints.real
    bijective, __hash__ = True, torch.nn.Module.__hash__

    def _inverse(self, y):
        return y

    def log_abs_det_jacobian(self, x, y):
        return torch.randn_like(x)


def test_a_density_that_draws_gets_noise_for_each_element():
    base = D.Normal(constant_along(torch.tensor(0.0), "data", 20), 1.0)
    log_prob = D.TransformedDistribution(base, NoisyFlow()).log_prob(torch.tensor(0.0))
    assert len(tt.untag(log_prob, "data").unique()) == 20
