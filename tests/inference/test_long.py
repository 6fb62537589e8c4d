"""Chains of a thousand steps, and enumerations that are too large to hold."""

import itertools
import math
import tracemalloc

import pytest
import torch
from torch import distributions as D
from torch.utils._python_dispatch import TorchDispatchMode

import treetensor as tt
from treetensor.estimators import Enumerate, LeaveOneOut, Pathwise, ScoreFunction

close = torch.testing.assert_close


def hmm(start, moves, means, data):
    terms, draws, logits = [], [], start
    for t, observed in enumerate(data):
        x = tt.tag(observed, "data")
        z = tt.sample(f"z{t}", D.Categorical(logits=logits), Enumerate(), plates=x.plates)
        terms.append(-((x - means[z.value]) ** 2))
        draws.append(z)
        logits = moves[z.value]
    return terms, draws


def forward(start, moves, means, data):
    """The scaled forward recursion, in probabilities. It also gives the last step's posterior."""
    belief, total = start.softmax(0), 0
    for observed in data:
        joint = belief * (-((observed[:, None] - means) ** 2)).exp()
        total = total + joint.sum(1).log().sum()
        posterior = joint / joint.sum(1, keepdim=True)
        belief = posterior @ moves.softmax(1)
    return total, posterior


def assert_same_gradients(found, expected, parameters):
    close(found, expected)
    close(*[torch.autograd.grad(y, parameters, retain_graph=True) for y in (found, expected)])


def test_an_hmm_of_a_thousand_steps():
    parameters = [torch.randn(shape, requires_grad=True) for shape in [3, (3, 3), 3]]
    start, moves, means = parameters
    data = 3 * torch.randn(1000, 2)
    terms, draws = hmm(*parameters, data)
    total, posterior = forward(*parameters, data)
    assert total < -5000
    assert_same_gradients(tt.marginalize(terms, *draws), total, parameters)
    close(tt.untag(tt.marginals(terms, *reversed(draws))["z999"]), posterior)

    belief, expected = start.softmax(0), 0
    for observed in data:
        expected = expected - ((observed[:, None] - means) ** 2 @ belief).sum()
        belief = belief @ moves.softmax(1)
    assert_same_gradients(tt.expectation(terms, *draws), expected, parameters)


def test_unreachable_states_have_finite_gradients():
    start, moves, means = parameters = [torch.randn(s, requires_grad=True) for s in [4, (4, 4), 4]]
    onwards = (torch.eye(4) + torch.ones(3).diag(1)).log()
    args = start + torch.eye(4)[0].log(), moves + onwards, means, torch.randn(6, 2)
    terms, draws = hmm(*args)
    assert_same_gradients(tt.marginalize(terms, *draws), forward(*args)[0], parameters)
    second = tt.untag(tt.marginals(terms, *draws)["z1"])
    assert (second[:, 2:] == 0).all()
    assert torch.autograd.grad(second[0, 0], moves)[0].isfinite().all()


@pytest.mark.parametrize("baseline", [None, LeaveOneOut(over="episode")])
def test_a_rollout_of_a_thousand_steps(baseline):
    weight = torch.tensor(0.3, requires_grad=True)
    state, costs, draws = tt.tag(torch.randn(3), "episode"), [], []
    for t in range(1000):
        policy = D.Bernoulli(logits=weight * state)
        draws.append(tt.sample(f"a{t}", policy, ScoreFunction(1, baseline)))
        state = 0.9 * state + draws[-1].value - 0.5
        costs.append(state**2)
    found = tt.expectation(costs, *draws)

    # REINFORCE, with each action credited with the costs that follow it.
    def plain(values):
        return torch.stack([tt.tree_leaves(value)[0] for value in values])

    to_go = plain(costs).flip(0).cumsum(0).flip(0)
    close(found, to_go[0].sum())
    if baseline is not None:
        to_go = to_go - (to_go.sum(1, keepdim=True) - to_go) / 2
    surrogate = (plain([draw.log_prob for draw in draws]) * to_go).sum()
    close(*[torch.autograd.grad(y, weight, retain_graph=True) for y in (found, surrogate)])


def test_a_rollout_of_single_samples_is_marginalized_to_its_sum():
    state, terms, draws = tt.tag(torch.randn(3), "episode"), [], []
    for t in range(1000):
        draws.append(tt.sample(f"x{t}", D.Normal(state / 2, 1.0), Pathwise()))
        state = draws[-1].value
        terms.append(-(state**2))
    close(tt.marginalize(terms, *draws), tt.tree_sum(terms, keep=()))


def _hmm_likelihood(steps):
    terms, draws = hmm(torch.randn(3), torch.randn(3, 3), torch.randn(3), torch.randn(steps, 2))
    return tt.marginalize(terms, *draws)


def _rollout_cost(steps):
    state, draws = tt.tag(torch.randn(3), "episode"), []
    for t in range(steps):
        draws.append(tt.sample(f"a{t}", D.Bernoulli(logits=state)))
        state = state / 2 + draws[-1].value
    return tt.expectation([draw.value for draw in draws], *draws)


@pytest.mark.parametrize("run", [_hmm_likelihood, _rollout_cost])
def test_the_bookkeeping_takes_linear_memory(run):
    def peak(steps):
        tracemalloc.start()
        try:
            run(steps)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    run(2)
    assert peak(1000) <= 15 * peak(100)


class SmallTensorsOnly(TorchDispatchMode):
    """Fails, before the operation runs, where it would allocate over a million elements."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        if torch.Tag.pointwise in op.tags:
            assert math.prod(torch.broadcast_shapes(*[x.shape for x in tensors])) <= 2**20
        result = op(*args, **(kwargs or {}))
        assert op.is_view or not isinstance(result, torch.Tensor) or result.numel() <= 2**20
        return result


def die(name, sides=1000, shift=0, estimator=None):
    dist = D.Categorical(logits=torch.zeros(sides) + shift)
    return tt.sample(name, dist, estimator or Enumerate())


def test_a_cost_of_too_many_draws_is_refused():
    x, y, z = map(die, "xyz")
    with SmallTensorsOnly(), pytest.raises(tt.PlateError, match="'x': 1000, 'y': 1000, 'z': 1000"):
        x.value + y.value + z.value


@pytest.mark.parametrize("call", [tt.marginalize, tt.marginals])
def test_too_dense_a_graph_is_refused(call):
    draws = [die(f"z{i}", 10) for i in range(12)]
    terms = [a.value * b.value for a, b in itertools.combinations(draws, 2)]
    with SmallTensorsOnly(), pytest.raises(tt.PlateError, match=r"'z0': 10, 'z1': 10.*268,435,456"):
        call(terms, *draws)


def test_too_large_a_product_of_weight_and_cost_is_refused():
    x, y = die("x"), die("y")
    z = die("z", shift=y.value)
    with SmallTensorsOnly(), pytest.raises(tt.PlateError, match="'x': 1000, 'y': 1000, 'z': 1000"):
        tt.expectation(x.value * z.value, x, y, z)


@pytest.mark.parametrize(
    "make", [lambda x: D.Bernoulli(logits=x.expand(16)), lambda x: D.Binomial(60_000, logits=x)]
)
def test_too_many_outcomes_for_all_rows_are_refused(make):
    dist = tt.vmap(make)(tt.tag(torch.zeros(10_000), "data"))
    with SmallTensorsOnly(), pytest.raises(tt.PlateError, match=r"'z'.*'data': 10000.*limit"):
        tt.sample("z", dist, Enumerate())


def test_too_many_samples_under_other_samples_are_refused():
    y = die("y", estimator=ScoreFunction(1000))
    with SmallTensorsOnly(), pytest.raises(tt.PlateError, match="'y': 1000, 'z': 300000"):
        tt.sample("z", D.Bernoulli(logits=y.value * 1.0), ScoreFunction(300_000))
