import pytest
import torch
from scipy import stats
from torch import distributions as D

import treetensor as tt
from tests.distributions.laws import N, assert_same_law, assert_uncorrelated
from tests.distributions.table import EVERYTHING, FAMILIES, draw, each, has, raw
from treetensor import func

DRAWS = [
    pytest.param(make, method, id=f"{name}-{method}")
    for name, make in EVERYTHING.items()
    for method in ("sample", "rsample")
    if method == "sample" or make(raw()).has_rsample or name.startswith("LogitRelaxed")
]


@pytest.mark.parametrize(("make", "method"), DRAWS)
def test_draws_under_vmap_follow_torchs_own_sampler(make, method):
    x = raw(2)
    rows = x.expand(N, 2, 12)
    expected = draw(make(rows))

    def sample(dist):
        return getattr(dist, method)()

    def vmap(fn):
        return func.vmap(fn, randomness="different")

    assert_same_law(vmap(sample)(make(rows)), expected)
    unmapped = make(x)
    assert_same_law(vmap(lambda _: sample(unmapped))(rows), expected)
    # The outer vmap maps no parameter, and the inner one builds the distribution.
    nested = vmap(lambda _: vmap(lambda x: sample(make(x)))(x))(rows)
    assert_same_law(nested, expected)
    assert_uncorrelated(nested[:, 0], nested[:, 1])
    plated = tt.stochastic(lambda x: sample(make(x)))(tt.tag(rows, "n", "row"))
    assert_same_law(tt.untag(plated, "n", "row"), expected)


@pytest.mark.filterwarnings("ignore:Singular sample detected")
@pytest.mark.parametrize(("make", "method"), DRAWS)
def test_draws_under_grad(make, method):
    def total(x):
        value = getattr(make(x), method)()
        return value.double().atan().sum() + 0 * x.sum(), value

    rows = raw().expand(N, 12).contiguous()
    expected = draw(make(rows))
    gradient, value = func.grad(total, has_aux=True)(rows)
    assert_same_law(value, expected)
    each_row, value = func.vmap(func.grad(total, has_aux=True), randomness="different")(rows)
    assert_same_law(value, expected)
    if method == "sample":
        assert not gradient.any()
        return
    # torch's own pathwise gradient has the same mean, though its noise may enter otherwise.
    rows.requires_grad_()
    (truth,) = torch.autograd.grad(total(rows)[0], rows)
    for found in (gradient, each_row):
        error = ((found.var(0) + truth.var(0)) / N).sqrt()
        assert ((found.mean(0) - truth.mean(0)).abs() <= 5 * error + 1e-9).all()


@each(FAMILIES)
def test_a_sample_shape_comes_after_the_mapped_axis(make):
    dist = make(raw(4, 3))
    draws = func.vmap(lambda d: d.sample((2,)), randomness="different")(dist)
    assert draws.shape == (4, 2, 3, *dist.event_shape)
    assert dist.log_prob(draws.transpose(0, 1)).isfinite().all()


@each(FAMILIES)
def test_vmap_refuses_to_draw_by_default(make):
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(lambda d: d.sample())(make(raw(4)))


@pytest.mark.parametrize("cls", [D.Normal, D.Cauchy, D.Laplace])
def test_the_same_randomness_shares_the_noise(cls):
    loc = torch.arange(4.0)
    noise = func.vmap(lambda loc: cls(loc, 1.0).rsample() - loc, randomness="same")(loc)
    torch.testing.assert_close(noise, noise[0].expand(4))


@each(FAMILIES)
def test_the_same_randomness_shares_an_unmapped_draw(make):
    dist = make(raw(2))
    draws = func.vmap(lambda _: dist.sample(), randomness="same")(torch.zeros(3))
    torch.testing.assert_close(draws, draws[0].expand(3, 2, *dist.event_shape))


def test_a_mapped_gamma_draw_has_torchs_slope_and_no_second_derivative():
    def draw_one(a):
        value = D.Gamma(a, 1.0).rsample()
        return value, value

    a = torch.tensor([0.5, 2.0, 9.0])
    slope, value = func.vmap(func.grad(draw_one, has_aux=True), randomness="different")(a)
    # The draw keeps its quantile as the concentration moves.
    quantile = stats.gamma.cdf(value, a)
    expected = (stats.gamma.ppf(quantile, a + 1e-6) - stats.gamma.ppf(quantile, a - 1e-6)) / 2e-6
    torch.testing.assert_close(slope, torch.tensor(expected), rtol=1e-2, atol=0)
    with pytest.raises(NotImplementedError, match="second derivative"):
        func.vmap(func.grad(func.grad(lambda a: draw_one(a)[0])), randomness="different")(a)


def test_dirichlet_draws_survive_tiny_concentrations():
    concentration = torch.tensor([1e-3, 2e-3, 1e-3], dtype=torch.float32).expand(N, 3)
    draws = func.vmap(lambda a: D.Dirichlet(a).rsample(), randomness="different")(concentration)
    assert D.Dirichlet(concentration).log_prob(draws).isfinite().all()
    torch.testing.assert_close(
        draws.mean(0).double(), torch.tensor([0.25, 0.5, 0.25]), atol=0.04, rtol=0
    )


def test_dirichlet_has_a_gradient_under_stock_grad():
    a = torch.tensor([2.0, 3.0])
    gradient = torch.func.grad(lambda a: D.Dirichlet(a).rsample((20000,))[:, 0].mean())(a)
    torch.testing.assert_close(gradient, torch.tensor([3.0, -2.0]) / 25, atol=0.005, rtol=0)


def test_other_code_keeps_its_meaning_under_vmap():
    def user(x):
        y = x.clone()
        y[y > 0] = 0
        return y, (x > 0).all(), (x > 0).any(), x.max(), x.min(), x.clone().clamp_(min=0.1)

    x = torch.randn(6, 2)
    expected = [torch.stack(column) for column in zip(*map(user, x))]
    torch.testing.assert_close(list(func.vmap(user)(x)), expected)
    with pytest.raises(RuntimeError, match="dynamic shape"):
        func.vmap(lambda x: x[x > 0])(x)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda x: D.Normal(0.0, x), "scale"),
        (lambda x: D.Bernoulli(probs=x), "probs"),
        (lambda x: D.Geometric(probs=x.clamp(0, 1)), "probs"),
        (lambda x: D.Beta(x, 1.0), "concentration"),
        (lambda x: D.Wishart(x + 1.5, torch.eye(2)), "df"),
        (lambda x: D.MultivariateNormal(torch.zeros(2), x * torch.eye(2)), "covariance_matrix"),
        (lambda x: D.Exponential(1.0).log_prob(x), "value argument"),
    ],
)
def test_an_invalid_parameter_is_named_under_vmap(build, name):
    x = torch.tensor([0.9, -1.0, 0.8])
    with pytest.raises(ValueError, match=name):
        func.vmap(build)(x)
    with pytest.raises(ValueError, match=name):
        func.vmap(func.grad(lambda x: (build(x), x)[1]))(x)
    with pytest.raises(ValueError, match=name):
        tt.vmap(build)(tt.tag(x, "data"))
    with pytest.raises(ValueError, match=name):
        build(tt.tag(x, "data"))


@each(FAMILIES)
def test_other_methods_under_vmap(make):
    dist = make(raw(4))
    for name in ("mean", "variance", "mode"):
        if has(dist, "__getattribute__", name):
            found = func.vmap(lambda d, name=name: getattr(d, name))(dist)
            torch.testing.assert_close(found, getattr(dist, name), equal_nan=True)
    for name, value in (("cdf", draw(dist)), ("icdf", torch.rand(4))):
        if has(dist, name, value):
            found = func.vmap(lambda d, x, name=name: getattr(d, name)(x))(dist, value)
            torch.testing.assert_close(found, getattr(dist, name)(value))


@pytest.mark.parametrize("name", ["mse_loss", "huber_loss", "smooth_l1_loss"])
def test_losses_whose_arguments_are_mapped_by_different_vmaps(name, compiled):
    loss = getattr(torch.nn.functional, name)
    predictions, targets = torch.randn(3, 3, 2), torch.randn(3, 2)
    expected = torch.tensor([[loss(p, y) for p, y in zip(model, targets)] for model in predictions])
    mapped = func.vmap(func.vmap(lambda p, y: loss(p, y)), (0, None))
    torch.testing.assert_close(mapped(predictions, targets), expected)
    torch.testing.assert_close(compiled(mapped)(predictions, targets), expected)
