"""What is particular to each estimator: its families, its edge cases and its refusals."""

import math

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from treetensor import func
from treetensor.estimators import (
    DisARM,
    Enumerate,
    Estimator,
    GumbelSoftmax,
    LeaveOneOut,
    Pathwise,
    ScoreFunction,
    UnorderedSet,
)

close = torch.testing.assert_close
ROWS = tt.Plate("data", 3, total=30)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: D.Bernoulli(x[0].sigmoid()),
        lambda x: D.Bernoulli(logits=x.reshape(2, 3)),
        lambda x: D.Independent(D.Bernoulli(x.reshape(2, 3).sigmoid()), 1),
        lambda x: D.Categorical(x.exp().reshape(2, 3)),
        lambda x: D.OneHotCategorical(logits=x),
        lambda x: D.OneHotCategorical(x.exp().reshape(3, 2)),
        lambda x: D.OneHotCategoricalStraightThrough(logits=x),
        lambda x: D.Binomial(4, x[0].sigmoid()),
        lambda x: D.Binomial(3, logits=x[:2]),
    ],
)
def test_enumeration_gives_each_familys_entropy(make):
    def found(x):
        z = tt.sample("z", make(x), Enumerate())
        by_value = tt.vmap(lambda value: make(x).log_prob(value).sum())(z.value)
        return torch.stack([tt.expectation(-cost, z) for cost in (z.log_prob, by_value)])

    def truth(x):
        return make(x).entropy().sum().expand(2)

    x = torch.randn(6)
    close(found(x), truth(x))
    close(
        torch.autograd.functional.jacobian(found, x), torch.autograd.functional.jacobian(truth, x)
    )


@pytest.mark.parametrize("estimator", [Enumerate(), UnorderedSet(3)])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("given", ["probs", "logits"])
def test_an_impossible_outcome_adds_nothing(estimator, bad, given):
    def loss(x, costs):
        masked = {
            "probs": x.exp() * torch.tensor([1, 0, 1]),
            "logits": x.where(possible, -math.inf),
        }
        z = tt.sample("z", D.Categorical(**{given: masked[given]}), estimator)
        return tt.expectation([costs[z.value], z.log_prob], z)

    def truth(x, costs):
        log_p = x[possible].log_softmax(0)
        return log_p.exp() @ (costs[possible] + log_p)

    possible = torch.tensor([True, False, True])
    args = torch.randn(3), torch.tensor([1.0, bad, 4.0])
    close(func.grad_and_value(loss, (0, 1))(*args), func.grad_and_value(truth, (0, 1))(*args))


@pytest.mark.parametrize("inner", [Enumerate(), ScoreFunction(2, LeaveOneOut()), DisARM()])
def test_an_impossible_parent_silences_its_childs_infinite_cost(inner):
    def loss(x):
        y = tt.sample("y", D.Bernoulli(logits=x - math.inf), Enumerate())
        z = tt.sample("z", D.Bernoulli(logits=x + y.value), inner)
        return tt.expectation(torch.where(y.value == 1, math.inf, 3 * x + 0 * z.value), y, z)

    close(func.grad_and_value(loss)(torch.tensor(0.5)), (torch.tensor(3.0), torch.tensor(1.5)))


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_possible_infinite_cost_shows_in_the_value_and_the_gradient(bad):
    def loss(logit):
        z = tt.sample("z", D.Bernoulli(logits=logit), Enumerate())
        return tt.expectation(torch.where(z.value == 1, bad, 2.0), z)

    gradient, value = func.grad_and_value(loss)(torch.tensor(0.5))
    close(value, torch.tensor(bad), equal_nan=True)
    assert not gradient.isfinite()


def test_the_derivative_at_a_probability_of_zero():
    def loss(p):
        z = tt.sample("z", D.Bernoulli(p), Enumerate())
        return tt.expectation(3 * z.value, z)

    close(func.vmap(func.grad(loss))(torch.tensor([0.0, 1.0])), torch.tensor([3.0, 3.0]))


@pytest.mark.parametrize("estimator", [ScoreFunction(4), DisARM(2), GumbelSoftmax(4)])
def test_certain_coordinates_have_finite_gradients(estimator):
    def loss(logits):
        z = tt.sample("z", D.Bernoulli(logits=logits), estimator)
        assert (tt.untag(z.value[:2]) == torch.tensor([0.0, 1.0])).all()
        return tt.expectation([z.value.sum(), z.log_prob], z)

    gradient, value = func.grad_and_value(loss)(torch.tensor([-math.inf, math.inf, 0.0]))
    assert value.isfinite() and gradient.isfinite().all()


def test_a_masked_outcome_leaves_the_temperatures_gradient_finite():
    def loss(temperature):
        torch.manual_seed(1)
        die = D.OneHotCategorical(logits=torch.tensor([0.0, -math.inf, 1.0]))
        z = tt.sample("z", die, GumbelSoftmax(2, temperature))
        return tt.expectation(z.value[0], z)

    assert torch.autograd.gradcheck(loss, torch.tensor(0.7, requires_grad=True))


def test_a_large_unordered_set_of_a_sharp_distribution_is_normalised():
    z = tt.sample("z", D.Categorical(logits=20 * torch.randn(500)), UnorderedSet(100))
    close(tt.expectation(1 + 0 * z.value, z), torch.tensor(1.0))


@pytest.mark.parametrize(
    ("plates", "estimator"),
    [
        ([], ScoreFunction(baseline=65.0)),
        ([], ScoreFunction(3, torch.tensor(65.0))),
        ([], ScoreFunction(3, LeaveOneOut())),
        ([ROWS], ScoreFunction(baseline=7)),
        ([ROWS], ScoreFunction(2, tt.tag(torch.full((3,), 7.0), "data"))),
        ([ROWS], ScoreFunction(baseline=LeaveOneOut(over=ROWS))),
    ],
)
def test_a_baseline_counts_once_against_the_whole_cost(plates, estimator):
    def loss(logit):
        z = tt.sample("z", D.Bernoulli(logits=logit), estimator, plates=plates)
        return tt.expectation(
            [5 + 0 * z.value, tt.tag(torch.full((3,), 2.0), ROWS) + 0 * z.value], z
        )

    close(func.grad(loss)(torch.tensor(0.3)), torch.tensor(0.0))


def _after(base, *transforms):
    return D.TransformedDistribution(base, list(transforms))


def _squashed(x):
    return D.ComposeTransform([D.SigmoidTransform(), D.AffineTransform(0.0, x)])


MOVING = [
    lambda x: D.Uniform(0.0, x),
    lambda x: D.Uniform(torch.zeros(2), x),
    lambda x: D.Pareto(x, 2.0),
    lambda x: D.MixtureSameFamily(D.Categorical(torch.ones(2)), D.Uniform(torch.zeros(2), x)),
    lambda x: _after(D.Exponential(1.0), D.AffineTransform(x, 1.0)),
    lambda x: _after(D.Uniform(0.0, x), D.ExpTransform()),
    lambda x: _after(D.Normal(0.0, 1.0), D.SigmoidTransform(), D.AffineTransform(0.0, x)),
    lambda x: _after(D.Normal(0.0, 1.0), _squashed(x)),
    lambda x: _after(D.Normal(torch.zeros(2), 1.0), D.IndependentTransform(_squashed(x), 1)),
    lambda x: _after(_after(D.Normal(0.0, 1.0), _squashed(2.0)), D.AffineTransform(x, 1.0)),
]
FIXED = [
    lambda x: D.Gumbel(x, x),
    lambda x: D.LogNormal(x, x),
    lambda x: D.Pareto(1.0, x),
    lambda x: D.Weibull(x, x),
    lambda x: _after(D.Normal(x, 1.0), D.AffineTransform(x, x), D.TanhTransform()),
    lambda x: _after(D.Beta(x, x), D.AffineTransform(1.0, 2.0)),
]


def _score(make, plates=()):
    def loss(x):
        z = tt.sample("z", make(x), ScoreFunction(4), plates=plates)
        return tt.expectation(z.value.sum(), z)

    return loss


@pytest.mark.parametrize("make", MOVING)
@pytest.mark.parametrize("plates", [(), [ROWS]])
def test_score_function_refuses_a_moving_support(make, plates):
    loss, x = _score(make, plates), torch.tensor(1.5)
    assert loss(x).isfinite()
    for differentiate in [
        lambda: loss(x.clone().requires_grad_()),
        lambda: torch.func.grad(loss)(x),
        lambda: torch.func.jvp(loss, (x,), (x,)),
        lambda: func.grad(lambda x: func.vmap(loss, randomness="different")(x).sum())(x[None]),
    ]:
        with pytest.raises(ValueError, match="can move with a differentiated parameter"):
            differentiate()


@pytest.mark.parametrize("make", FIXED)
def test_score_function_takes_a_fixed_support(make):
    assert func.grad(_score(make))(torch.tensor(1.5)).isfinite()


def test_score_function_has_no_pathwise_part_in_forward_mode():
    def loss(x):
        torch.manual_seed(1)
        return _score(lambda x: D.LogNormal(x, 1.0))(x)

    x = torch.tensor(0.5)
    close(torch.func.jvp(loss, (x,), (torch.ones(()),))[1], torch.func.grad(loss)(x))


@pytest.mark.parametrize(
    ("dist", "estimator", "message"),
    [
        (D.Bernoulli(0.5), Pathwise(), "continuous distribution with rsample"),
        (D.OneHotCategoricalStraightThrough(torch.ones(2)), Pathwise(), "continuous"),
        (D.VonMises(0.0, 1.0), Pathwise(), "VonMises is not"),
        (D.Poisson(1.0), Enumerate(), "finite support"),
        (D.Categorical(torch.ones(3)), DisARM(), "needs a Bernoulli"),
        (D.Categorical(torch.ones(3)), GumbelSoftmax(), "use one-hot vectors"),
        (D.Categorical(torch.ones(3)), UnorderedSet(4), "cannot draw 4 of 3"),
        (D.Categorical(torch.ones(2, 3)), UnorderedSet(2), "one categorical variable"),
        (D.Poisson(1.0), UnorderedSet(2), "one categorical variable"),
        (D.Categorical(torch.ones(5)), Enumerate(4), "'z'.*5 outcomes, and max_outcomes is 4"),
        (D.Bernoulli(torch.ones(10**5) / 2), Enumerate(), r"2\*\*100000 outcomes"),
        (D.Binomial(2**40, torch.tensor(0.5)), Enumerate(), "1099511627777 outcomes"),
    ],
)
def test_an_estimator_refuses_what_it_cannot_draw(dist, estimator, message):
    with pytest.raises(ValueError, match=message):
        tt.sample("z", dist, estimator)


@pytest.mark.parametrize(
    "cls", [DisARM, Enumerate, GumbelSoftmax, Pathwise, ScoreFunction, UnorderedSet]
)
def test_counts_are_checked(cls):
    assert isinstance(cls(2), Estimator)
    for count in (0, -1, 2.0, True, None):
        with pytest.raises(ValueError, match="an int of 1 or more"):
            cls(count)


def test_options_are_checked():
    for temperature in (0, -1.0, math.nan, math.inf, "1", torch.ones(2)):
        with pytest.raises(ValueError, match="temperature must be"):
            GumbelSoftmax(temperature=temperature)
    with pytest.raises(TypeError, match="A baseline is"):
        ScoreFunction(2, LeaveOneOut)
    with pytest.raises(tt.PlateError, match="2 or more samples"):
        ScoreFunction(baseline=LeaveOneOut())
    with pytest.raises(tt.PlateError, match="one plate"):
        LeaveOneOut(over=["a", "b"])


class Stratified:
    """A user's estimator: the midpoints of n slices of equal probability."""

    def __init__(self, n):
        self.n = n

    def draw(self, dist):
        levels = (torch.arange(self.n) + 0.5) / self.n
        value = dist.icdf(levels.reshape(-1, *[1] * len(dist.batch_shape)))
        return value, dist.log_prob(value)

    def weights(self, dist, value, log_prob):
        return torch.full_like(log_prob, 1 / self.n)


def test_a_users_estimator_works_in_plates_and_under_other_draws():
    def loss(high):
        y = tt.sample("y", D.Bernoulli(0.25), Enumerate())
        z = tt.sample("z", D.Uniform(0.0, tt.tag(high, ROWS) + y.value), Stratified(3))
        return tt.expectation(z.value, y, z)

    found = func.grad_and_value(loss)(torch.tensor([1.0, 2.0, 3.0]))
    close(found, (torch.full((3,), 5.0), torch.tensor(10 * 6.75 / 2)))


@pytest.mark.parametrize(
    ("weights", "error"),
    [(0.5, TypeError), (torch.ones(2), tt.PlateError), (torch.ones(2, 3, 1), tt.PlateError)],
)
def test_a_users_estimator_is_checked(weights, error):
    class Wrong(Stratified):
        def weights(self, dist, value, log_prob):
            return weights

    with pytest.raises(error, match="Wrong"):
        tt.sample("z", D.Normal(0.0, 1.0), Wrong(2), plates=[ROWS])
