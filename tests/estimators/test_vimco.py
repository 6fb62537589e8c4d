"""Vimco, summed over all its samples, against the bound with each sample enumerated."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as D

import treetensor as tt
from tests.inference.outcomes import assert_mean, assert_unbiased, repeated
from treetensor import func
from treetensor.estimators import Enumerate, Pathwise, Vimco
from treetensor.estimators._vimco import learning_signals

close = torch.testing.assert_close
X = torch.tensor([0.5, -1.0], dtype=torch.float64)
ROWS = tt.Plate("data", 2, total=7)


def exact_bound(probs, log_weights, n):
    """E log mean exp, over all n-tuples of outcomes."""
    tuples = torch.cartesian_prod(*[torch.arange(len(probs))] * n)
    return probs[tuples].prod(1) @ (log_weights[tuples].logsumexp(1) - math.log(n))


def logits_of(theta, x):
    return (torch.arange(3) * theta + x).sin()


def log_joint(theta, x, z):
    return -((z * theta - x) ** 2)


def row_bound(theta, x, n, extra=0.0):
    log_q = logits_of(theta, x).log_softmax(0)
    return exact_bound(log_q.exp(), log_joint(theta, x, torch.arange(3)) - log_q + extra, n)


def draw(theta, x, estimator):
    z = tt.sample("z", D.Categorical(logits=logits_of(theta, x)), estimator)
    return [log_joint(theta, x, z.value), -z.log_prob], z


def bound(theta, estimator):
    return tt.marginalize(*draw(theta, tt.tag(X, ROWS), estimator))


@pytest.mark.parametrize("n", [2, 3])
def test_in_a_subsampled_plate(n):
    assert_unbiased(
        lambda tape, theta: bound(theta, tape.vimco(n)),
        lambda theta: 3.5 * sum(row_bound(theta, x, n) for x in X),
        1,
    )


@pytest.mark.parametrize("parent", ["enumerate", "score", "disarm"])
def test_beneath_a_draw_that_expectation_reduces(parent):
    def model(tape, theta):
        estimator = Enumerate() if parent == "enumerate" else getattr(tape, parent)()
        y = tt.sample("y", D.Bernoulli(logits=theta), estimator)
        return tt.expectation(
            tt.marginalize(*draw(theta, tt.tag(X, ROWS) + y.value, tape.vimco(2))), y
        )

    def truth(theta):
        tails, heads = [3.5 * sum(row_bound(theta, x + y, 2) for x in X) for y in (0, 1)]
        return torch.lerp(tails, heads, theta.sigmoid())

    assert_unbiased(model, truth, 1)


@pytest.mark.parametrize("is_child", [True, False])
@pytest.mark.parametrize("rows", [[], [tt.Plate("data", 3)]], ids=["beside", "inside"])
def test_above_an_enumerated_draw(is_child, rows):
    def model(tape, theta):
        terms, z = draw(theta, X[0], tape.vimco(3))
        logit = theta * z.value if is_child else theta
        y = tt.sample("y", D.Bernoulli(logits=logit), Enumerate(), plates=rows)
        return tt.marginalize([*terms, y.value * z.value], y, z)

    def truth(theta):
        z = torch.arange(3.0)
        p = (theta * z if is_child else theta).sigmoid()
        return row_bound(theta, X[0], 3, (1 - p + p * z.exp()).log() * (3 if rows else 1))

    assert_unbiased(model, truth, 1)


def test_above_a_chain():
    steps = tt.tag(X, "time")

    def likelihood(theta, z):
        def move(state):
            return D.Bernoulli(logits=theta * z - state)

        y = tt.chain("y", D.Bernoulli(logits=theta), move, along=steps.plates[0])
        return y.value * z * steps, y

    def model(tape, theta):
        terms, z = draw(theta, X[0], tape.vimco(2))
        term, y = likelihood(theta, z.value)
        return tt.marginalize([*terms, term], y, z)

    def truth(theta):
        each = [tt.marginalize(*likelihood(theta, z)) for z in range(3)]
        return row_bound(theta, X[0], 2, torch.stack(each))

    assert_unbiased(model, truth, 1)


def test_above_a_reparameterised_draw():
    def model(tape, theta):
        terms, z = draw(theta, X[0], tape.vimco(2))
        y = tt.sample("y", D.Normal(theta * z.value, theta), tape.pathwise())
        return tt.marginalize([*terms, y.value.sin()], z, y)

    def truth(theta):
        z, noise = torch.cartesian_prod(torch.arange(3), torch.tensor([-1, 1])).T
        log_q = logits_of(theta, X[0]).log_softmax(0)[z]
        terms = log_joint(theta, X[0], z) - log_q + (theta * (z + noise)).sin()
        return exact_bound(log_q.exp() / 2, terms, 2)

    assert_unbiased(model, truth, 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_real_draws_of_joint_bits_with_an_impossible_outcome(dtype):
    def estimate(logit):
        q = D.Bernoulli(logits=torch.stack([logit, logit.detach() - math.inf]))
        z = tt.sample("z", q, Vimco(3))
        return tt.marginalize([2 * z.value[0] + (1 - z.value[1]).log(), -z.log_prob], z)

    def truth(logit):
        probs = torch.stack([-logit, logit]).sigmoid()
        return exact_bound(probs, torch.tensor([0, 2]) - probs.log(), 3)

    found = repeated(lambda: func.grad_and_value(estimate)(torch.tensor(-0.5, dtype=dtype)), 20_000)
    for estimates, exact in zip(found, func.grad_and_value(truth)(torch.tensor(-0.5))):
        assert_mean(estimates, exact, bias=0.1)


@given(
    st.lists(st.sampled_from([-math.inf, -1e30, -700.0, -1.0, 0.0, 900.0]), min_size=2, max_size=5)
)
def test_the_signals_are_those_of_the_paper_at_any_scale(numbers):
    logs = torch.tensor(numbers)
    for i, found in enumerate(learning_signals(logs[None], 1)[0]):
        others = torch.cat([logs[:i], logs[i + 1 :]])
        expected = logs.logsumexp(0) - torch.cat([others, others.mean()[None]]).logsumexp(0)
        close(found, expected if expected.isfinite() else torch.tensor(0.0))


def test_samples_of_weight_zero_leave_value_and_gradient_finite():
    def estimate(logit):
        z = tt.sample("z", D.Bernoulli(logits=logit), Vimco(2))
        return tt.marginalize([z.value.log(), -z.log_prob], z)

    gradients, values = repeated(lambda: func.grad_and_value(estimate)(torch.tensor(0.0)), 64)
    assert sorted(set(values.exp().round().tolist())) == [0, 1, 2]
    assert gradients.isfinite().all()


def test_marginals_are_the_normalised_weights():
    terms, z = draw(torch.tensor(0.3), tt.tag(X, "data"), Vimco(4))
    expected = tt.untag(terms[0] + terms[1], "z", "data").softmax(0)
    close(tt.untag(tt.marginals(terms, z)["z"], "z", "data"), expected)


def test_compiled(compiled):
    step, found = func.grad_and_value(bound), []
    for fn in (step, compiled(step)):
        torch.manual_seed(1)
        found.append(fn(torch.tensor(0.3), Vimco(4)))
    close(*found)


@pytest.mark.parametrize("outer", [Enumerate(), Vimco(2), Pathwise(2), Pathwise()], ids=repr)
@pytest.mark.parametrize("is_parent", [True, False])
def test_it_is_refused_beneath_another_given_draw(outer, is_parent):
    y = tt.sample(
        "y",
        D.Normal(0.0, 1.0) if isinstance(outer, Pathwise) else D.Bernoulli(0.5),
        outer,
        plates=(),
    )
    terms, z = draw(y.value if is_parent else X[0], tt.tag(X, "data"), Vimco(2))
    with pytest.raises(tt.PlateError, match="'z' uses Vimco beneath 'y'"):
        tt.marginalize([*terms, y.value * z.value], z, y)


def test_what_else_is_refused():
    with pytest.raises(ValueError, match="int of 2 or more"):
        Vimco(1)
    with pytest.raises(ValueError, match="Vimco would give a biased"):
        tt.sample("z", D.Uniform(0.0, torch.tensor(1.0, requires_grad=True)), Vimco(2))
    y, z = [tt.sample(name, D.Bernoulli(0.5), Vimco(2)) for name in "yz"]
    with pytest.raises(tt.PlateError, match="one joint variable"):
        tt.marginalize(y.value * z.value, y, z)
    with pytest.raises(tt.PlateError, match="does not list"):
        tt.most_likely(z.value, z)
    with pytest.raises(tt.PlateError, match="not a plain weight"):
        tt.Dice(z).in_context(["z"])
