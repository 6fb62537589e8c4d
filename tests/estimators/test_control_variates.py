"""Rebar and Relax. A Bernoulli's noise is integrated out, and a one-hot variable's is sampled."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as D

import treetensor as tt
from tests.inference.models import Model, Term, Variable
from tests.inference.outcomes import assert_mean, assert_unbiased, repeated
from treetensor import func
from treetensor.estimators import Enumerate, Rebar, Relax, ScoreFunction

close = torch.testing.assert_close
ROW, ROWS = tt.Plate("a", 1, total=7), tt.Plate("a", 2, total=7)
OTHERS = {"enumerate": "die", "plated": "coin", "others": "coin", "disarm": "coin", "rao": "die"}
each_method = pytest.mark.parametrize("method", ["rebar", "relax"])


def control(height, perturbed):
    return height * perturbed.sigmoid().cumsum(-1).sum()


each_estimator = pytest.mark.parametrize(
    "make", [Rebar, lambda n: Relax(control, torch.tensor(0.3), n)], ids=["rebar", "relax"]
)
each_family = pytest.mark.parametrize("family", [D.Bernoulli, D.OneHotCategorical])


def check(plates, variables, terms):
    model = Model(plates, variables, terms)
    assert_unbiased(model.estimate, model.expected_cost, 1, tolerance=1e-5)


@each_method
@pytest.mark.parametrize(("kind", "homes"), [("coin", "a"), ("coin", ""), ("pair", "")])
def test_a_draw_in_or_above_a_subsampled_plate(method, kind, homes):
    terms = [Term("z", homes), Term("z", "ab"), Term("")]
    check([ROWS, tt.Plate("b", 2, total=1)], [Variable("z", kind, homes, "", method)], terms)


@each_method
@pytest.mark.parametrize("other", [*OTHERS, "pathwise"])
@pytest.mark.parametrize("above", [True, False])
def test_above_and_beneath_another_draw(method, other, above):
    kind = "coin" if other == "enumerate" else OTHERS.get(other, "normal")
    outer, inner = [("coin", method), (kind, other)][:: 1 if above else -1]
    variables = [
        Variable("y", outer[0], "", "", outer[1]),
        Variable("z", inner[0], "a", "y", inner[1]),
    ]
    check([ROW], variables, [Term("y"), Term("z", "a"), Term("yz", "a")])


@each_method
@pytest.mark.parametrize("inner", ["rebar", "relax"])
def test_beneath_each_other(method, inner):
    variables = [Variable("y", "coin", "a", "", method), Variable("z", "coin", "a", "y", inner)]
    model = Model([tt.Plate("a", 2, total=1)], variables, [Term("y", "a"), Term("yz", "a")])
    unscripted, theta = SimpleNamespace(integrated=lambda kind, *x: kind(*x)), torch.tensor(0.3)
    found = repeated(lambda: func.grad(model.estimate, 1)(unscripted, theta), 20_000)
    assert_mean(found, func.grad(model.expected_cost)(theta), bias=0.05)


def nested(theta, family, estimator, given="logits"):
    """An enumerated parent, the draw with its log-probability in the cost, and a sampled child."""
    x = tt.tag(torch.tensor([0.5, -1.0]).to(theta), tt.Plate("data", 2, total=1))
    y = tt.sample("y", D.Bernoulli(logits=theta[0]), Enumerate())
    logits = theta[:3] * x + y.value * theta[1:]
    probs = logits.sigmoid() if family is D.Bernoulli else logits.softmax(-1)
    z = tt.sample("z", family(**{given: logits if given == "logits" else probs}), estimator)
    score = (z.value * theta[1:]).sum()
    exact = isinstance(estimator, Enumerate)
    w = tt.sample("w", D.Bernoulli(logits=score), Enumerate() if exact else ScoreFunction(2))
    return tt.expectation([(score - x) ** 2, z.log_prob, w.value * x], y, z, w)


THETA = torch.tensor([0.4, -0.8, 1.1, 0.2], dtype=torch.float64)


@each_estimator
@each_family
@pytest.mark.parametrize("given", ["logits", "probs"])
def test_value_and_gradient_between_two_draws(make, family, given):
    step = func.grad_and_value(nested)
    found = repeated(lambda: step(THETA, family, make(2), given), 10_000)
    for estimates, exact in zip(found, step(THETA, family, Enumerate(), given)):
        assert_mean(estimates, exact, bias=0.1)


def plain(logits, family, estimator):
    z = tt.sample("z", family(logits=tt.tag(logits, "data")), estimator)
    return tt.expectation(((z.value * torch.arange(3)).sum() - 0.7) ** 2, z)


def many_gradients(loss, logits, family, estimator, count=20_000):
    return func.grad(loss)(logits.expand(count, 3).clone(), family, estimator)


def test_the_check_finds_the_bias_of_a_relaxation_alone():
    exact = many_gradients(plain, THETA[:3], D.Bernoulli, Enumerate(), 1)
    found = many_gradients(plain, THETA[:3], D.Bernoulli, tt.estimators.GumbelSoftmax(1, 0.5))
    with pytest.raises(AssertionError, match="mean is off"):
        assert_mean(found, exact, bias=0.1)


@each_estimator
@each_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats(make, family, dtype):
    logits = torch.tensor([0.0, -1.0, 0.5])
    assert tt.sample("z", family(logits=logits.to(dtype)), make(1)).value.dtype == dtype
    found = many_gradients(plain, logits.to(dtype), family, make(1))
    assert_mean(found, many_gradients(plain, logits, family, Enumerate(), 1), bias=0.15)


@each_estimator
@pytest.mark.parametrize(
    ("family", "given", "numbers"),
    [
        (D.Bernoulli, "logits", [-math.inf, 0.3, math.inf]),
        (D.Bernoulli, "logits", [-1e9, 0.3, 200.0]),
        (D.Bernoulli, "probs", [0.0, 0.3, 1.0]),
        (D.OneHotCategorical, "logits", [-math.inf, 0.3, 1.0]),
        (D.OneHotCategorical, "probs", [0.0, 0.3, 0.7]),
    ],
)
def test_an_impossible_outcome_is_never_seen(make, family, given, numbers):
    def loss(shift, estimator):
        parameter = torch.tensor(numbers) + shift * torch.tensor([0.0, 1.0, 0.0])
        z = tt.sample("z", family(**{given: parameter}), estimator)
        cost = (z.value[1] + z.value[2]) ** 2 + z.value[1]
        return tt.expectation(torch.where(z.value[0] > 0, math.inf, cost), z)

    step, zero = func.grad_and_value(loss), torch.tensor(0.0)
    for estimates, exact in zip(
        repeated(lambda: step(zero, make(4)), 20_000), step(zero, Enumerate())
    ):
        assert_mean(estimates, exact, bias=0.2)


def assert_same_gradient(gradient, family, estimator):
    logits, found = torch.randn(4, 3), []
    for fn in (func.grad(plain), gradient):
        torch.manual_seed(1)
        found.append(fn(logits, family, estimator))
    close(*found)


@each_estimator
@each_family
def test_forward_mode(make, family):
    assert_same_gradient(func.jacfwd(plain, randomness="same"), family, make(2))


@each_estimator
def test_compiled(compiled, make):
    """test_interface.py compiles them for a Bernoulli."""
    assert_same_gradient(compiled(func.grad(plain)), D.OneHotCategorical, make(2))


@settings(max_examples=20)
@given(st.floats(0.05, 20), st.floats(-3, 3), st.sampled_from([D.Bernoulli, D.OneHotCategorical]))
def test_the_control_changes_neither_the_value_nor_a_decoders_gradient(temperature, scale, family):
    def step(make):
        def loss(inputs):
            z = tt.sample("z", family(logits=THETA), make(*inputs[1:]))
            return tt.expectation((z.value @ inputs[0]).exp(), z)

        torch.manual_seed(0)
        return func.grad_and_value(loss)([THETA, torch.tensor(temperature), torch.tensor(scale)])

    expected = step(lambda *_: Rebar(3, 1.0, 0.0))
    close(step(lambda t, s: Rebar(3, t, s)), expected)
    close(step(lambda t, s: Relax(control, t * s, 3)), expected)


def test_relax_takes_a_cost_with_jumps_and_a_module_as_its_control():
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    estimator = Relax(lambda net, x: net(x)[0], net.requires_grad_(False))

    def loss(logits, family, estimator):
        z = tt.sample("z", family(logits=tt.tag(logits, "data")), estimator)
        return tt.expectation(z.value.argmax(), z)

    found = many_gradients(loss, THETA[:3], D.OneHotCategorical, estimator)
    assert_mean(found, many_gradients(loss, THETA[:3], D.OneHotCategorical, Enumerate(), 1), 0.05)


def network(params, perturbed):
    return (perturbed @ params[0] / 2).tanh() @ params[1] + params[2]


@each_family
@pytest.mark.parametrize("kind", [Rebar, Relax])
def test_training_the_settings_lowers_the_variance(kind, family):
    if kind is Rebar:
        params = [torch.tensor(0.2).log(), torch.tensor(1.5)]
    else:
        params = [torch.eye(3), torch.zeros(3), torch.tensor(0.0)]

    def gradients(params, count):
        estimator = (
            Rebar(1, params[0].exp(), params[1]) if kind is Rebar else Relax(network, params)
        )
        return many_gradients(plain, THETA[:3], family, estimator, count)

    start, before = params, gradients(params, 20_000).var(0).sum()
    for _ in range(40):
        slopes = func.grad(lambda params: gradients(params, 256).square().mean())(params)
        params = [x - 0.05 * slope.sign() for x, slope in zip(params, slopes)]
    after = gradients(params, 20_000)
    assert after.var(0).sum() < before / 2
    assert all((x - y).abs().max() > 0.2 for x, y in zip(params, start))
    assert_mean(after, many_gradients(plain, THETA[:3], family, Enumerate(), 1), bias=0.1)


@each_family
def test_the_derivative_of_the_gradient_by_each_setting(family):
    def gradient(temperature, scale, height):
        torch.manual_seed(0)
        both = Rebar(2, temperature, scale), Relax(control, height, 2)
        return sum(many_gradients(plain, THETA[:3], family, x, 2) for x in both)

    inputs = [torch.tensor(x, requires_grad=True) for x in (0.6, 0.9, 1.5)]
    assert torch.autograd.gradcheck(gradient, inputs)


def test_a_control_may_be_a_scalar_of_the_draws_own_plates_only():
    def draw(*settings):
        return tt.sample("z", D.Bernoulli(logits=THETA), Relax(*settings))

    with pytest.raises(tt.PlateError, match="0-D tensor"):
        draw(lambda _, x: x, None)
    with pytest.raises(tt.PlateError, match="control of 'z' carries the plate 'data'"):
        draw(control, tt.tag(torch.ones(3), "data"))
    with pytest.raises(TypeError, match="function"):
        draw(THETA, control)


def test_a_control_may_not_depend_on_a_draw_that_is_no_ancestor():
    x, y = [tt.sample(name, D.Bernoulli(0.5), Enumerate()) for name in "xy"]
    z = tt.sample("z", D.Bernoulli(logits=y.value), Relax(control, x.value))
    with pytest.raises(tt.PlateError, match="ancestors"):
        tt.expectation(z.value + x.value, z, x, y)


@each_estimator
def test_what_is_refused(make):
    with pytest.raises(ValueError, match="one-hot"):
        tt.sample("z", D.Categorical(logits=THETA), make(1))
    with pytest.raises(ValueError, match="int of 1 or more"):
        make(0)
    z = tt.sample("z", D.Bernoulli(0.5), make(1))
    with pytest.raises(tt.PlateError, match="cannot be marginalized"):
        tt.marginalize(z.value, z)
    with pytest.raises(tt.PlateError, match="not a plain weight"):
        tt.Dice(z).in_context(["z"])


@pytest.mark.parametrize(
    "setting", [{"temperature": 0}, {"temperature": torch.ones(2)}, {"scale": math.nan}]
)
def test_bad_settings_of_rebar(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Rebar(**setting)


def prior_term(how, logits, estimator):
    def log_prior(value, probs):
        return D.OneHotCategorical(probs, validate_args=False).log_prob(value)

    probs = torch.tensor([0.7, 0.2, 0.1])
    z = tt.sample("z", D.OneHotCategorical(logits=logits), estimator)
    probs = tt.tag(probs[None], "model") if how == "plated prior" else probs
    return tt.expectation((tt.vmap(log_prior) if how == "vmap" else log_prior)(z.value, probs), z)


@pytest.mark.parametrize("how", ["direct", "vmap", "plated prior"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_one_hot_prior_keeps_its_gradient_at_soft_values(how, is_compiled, compiled):
    gradient = func.grad(lambda logits: prior_term(how, logits, Rebar(20_000)))
    log_prior = torch.tensor([0.7, 0.2, 0.1]).log()
    found = (compiled(gradient) if is_compiled else gradient)(torch.zeros(3))
    torch.testing.assert_close(found, (log_prior - log_prior.mean()) / 3, atol=0.02, rtol=0)
