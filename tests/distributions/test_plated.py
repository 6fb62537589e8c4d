import io

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.distributions.laws import N, assert_same_law, assert_uncorrelated
from tests.distributions.table import EVERYTHING, WITH_DENSITY, draw, each, has, raw
from treetensor import func

# A distribution built directly from plated parameters, and one that got its plates afterwards.
WAYS = pytest.mark.parametrize(
    "plate",
    [
        lambda make, x, *names: make(tt.tag(x, *names)),
        lambda make, x, *names: tt.tag(make(x), *names),
    ],
    ids=["direct", "tagged"],
)


@each(WITH_DENSITY)
@WAYS
def test_densities_with_plated_parameters(make, plate):
    x = raw(3, 3)  # a plate and a batch axis of one size, where a mix-up raises no error
    dist, plain = plate(make, x, "data"), make(x)
    assert (dist.batch_shape, dist.event_shape) == ((3,), plain.event_shape)
    value = draw(plain)
    checks = [("log_prob", value), ("entropy",), ("cdf", value), ("icdf", torch.rand(3, 3))]
    for name, *args in checks:
        if name == "icdf" and plain.event_shape:
            continue
        if has(plain, name, *args):
            found = getattr(dist, name)(*[tt.tag(arg, "data") for arg in args])
            torch.testing.assert_close(tt.untag(found, "data"), getattr(plain, name)(*args))


@each(WITH_DENSITY)
def test_a_plain_distribution_scores_a_plated_value(make):
    x = raw(3)
    if type(make(x)).log_prob.__code__.co_filename.endswith("torch_patch.py"):
        pytest.skip("Pyro has replaced this log_prob; behaviour.py checks it without Pyro")
    value = draw(make(x.expand(3, 3, 12)))
    found = make(x).log_prob(tt.tag(value, "k"))
    expected = torch.stack([make(x).log_prob(row) for row in value])
    torch.testing.assert_close(tt.untag(found, "k"), expected)


@each(EVERYTHING)
@WAYS
def test_each_element_draws_its_own_noise(make, plate):
    rows = raw().expand(N, 2, 12)
    dist, expected = plate(make, rows, "a", "b"), draw(make(rows))
    for method in ("sample", "rsample")[: 1 + dist.has_rsample]:
        draws = tt.untag(getattr(dist, method)(), "a", "b")
        assert_same_law(draws, expected)
        assert_uncorrelated(draws[:, 0], draws[:, 1])


def test_plates_of_parameters_and_values_meet_by_name():
    loc, scale, value = torch.randn(3), torch.rand(3) + 1, torch.randn(3)
    dist = D.Normal(tt.tag(loc, "a"), tt.tag(scale, "b"))
    expected = D.Normal(loc[:, None, None], scale[:, None]).log_prob(value)
    torch.testing.assert_close(tt.untag(dist.log_prob(tt.tag(value, "c")), "a", "b", "c"), expected)
    assert tt.untag(dist.rsample((5,)), "a", "b").shape == (3, 3, 5)


@pytest.mark.parametrize(
    "make",
    [
        lambda zero: D.Normal(zero, 1.0).expand((1,)),
        lambda zero: D.TransformedDistribution(
            D.Normal(0.0, 1.0), D.AffineTransform(zero, 1.0).inv
        ),
        lambda zero: D.MixtureSameFamily(
            D.Categorical(logits=zero[None]), D.Normal(torch.zeros(1), 1.0)
        ),
        lambda zero: tt.tree_detach(D.Normal(zero, 1.0)),
        lambda zero: tt.vmap(lambda loc: D.Normal(loc, 1.0))(zero),
    ],
)
def test_one_plated_part_is_enough_for_independent_draws(make):
    draws = tt.untag(make(tt.tag(torch.zeros(N), "n")).sample(), "n")
    assert_same_law(draws.flatten(), torch.randn(N))


def test_a_parameter_that_is_set_later_is_used():
    dist = D.Normal(tt.tag(torch.zeros(N), "n"), 1.0)
    dist.loc = dist.loc + 5
    assert_same_law(tt.untag(dist.rsample(), "n"), 5 + torch.randn(N))


def test_gradients_pass_through_a_plated_draw():
    scale = torch.ones(3, requires_grad=True)
    draws = tt.untag(D.Normal(0.0, tt.tag(scale, "n")).rsample(), "n")
    draws.sum().backward()
    torch.testing.assert_close(scale.grad, draws.detach())


def test_a_plated_distribution_survives_torch_save():
    file = io.BytesIO()
    torch.save(tt.tag(D.Normal(torch.zeros(N), 1.0), "n"), file)
    dist = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_same_law(tt.untag(dist.rsample(), "n"), torch.randn(N))


def test_a_plated_value_is_validated():
    with pytest.raises(ValueError, match="support"):
        D.Exponential(1.0).log_prob(tt.tag(torch.tensor([1.0, -1.0]), "n"))


def test_plated_parameters_compile(compiled):
    def step(logits, value):
        dist = D.Bernoulli(logits=tt.tag(logits, "data"))
        noise = D.Normal(tt.tag(0 * logits, "data"), 1.0).rsample()
        return tt.untag((dist.log_prob(tt.tag(value, "data")), noise), "data")

    logits, value = torch.randn(N), torch.ones(N)
    log_prob, noise = compiled(step)(logits, value)
    torch.testing.assert_close(log_prob, D.Bernoulli(logits=logits).log_prob(value))
    assert_same_law(noise, torch.randn(N))


@pytest.mark.parametrize("family", [lambda w, **kw: D.Gamma(w, w, **kw), D.HalfCauchy])
@pytest.mark.parametrize("inside", [False, True])
def test_a_density_in_a_branch_that_is_not_taken_adds_no_nan(family, inside):
    data, weight = torch.tensor([2.0, -1.0, 0.0, -torch.inf, 0.5]), torch.tensor(1.5)

    def loss(w):
        x, outside = tt.tag(data, "data"), family(w, validate_args=False)

        def density(x):
            return (family(w, validate_args=False) if inside else outside).log_prob(x)

        return tt.untag(func.cond(x > 0, density, torch.zeros_like, x)).sum()

    expected = func.grad(lambda w: family(w).log_prob(data[data > 0]).sum())(weight)
    torch.testing.assert_close(func.grad(loss)(weight), expected)
