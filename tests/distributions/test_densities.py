import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.distributions.table import FAMILIES, WITH_DENSITY, assert_same, draw, each, has, raw
from treetensor import func


@each(WITH_DENSITY)
def test_log_prob_and_entropy_under_vmap(make):
    x = raw(4, 3)
    dist = make(x)
    value = draw(dist)
    expected = dist.log_prob(value)

    def log_prob(dist, value):
        return dist.log_prob(value)

    torch.testing.assert_close(func.vmap(log_prob)(dist, value), expected)
    torch.testing.assert_close(func.vmap(lambda x, v: make(x).log_prob(v))(x, value), expected)
    plated = tt.vmap(log_prob)(tt.tag(dist, "a", "b"), tt.tag(value, "a", "b"))
    torch.testing.assert_close(tt.untag(plated, "a", "b"), expected)
    # Only the value is mapped, and then only the parameters.
    one, values = make(x[0, 0]), draw(make(x[0, 0].expand(4, 12)))
    loop = torch.stack([one.log_prob(v) for v in values])
    torch.testing.assert_close(func.vmap(one.log_prob)(values), loop)
    copies = make(x[0, 0].expand(4, 12))
    torch.testing.assert_close(func.vmap(log_prob, (0, None))(copies, values[0]), loop[0].expand(4))
    if has(dist, "entropy"):
        torch.testing.assert_close(func.vmap(lambda d: d.entropy())(dist), dist.entropy())
        plated = tt.vmap(lambda x: make(x).entropy())(tt.tag(x, "a"))
        torch.testing.assert_close(tt.untag(plated, "a"), dist.entropy())


@each(WITH_DENSITY)
def test_vmap_returns_a_distribution_built_inside(make):
    x = raw(4, 3)
    assert_same(func.vmap(make)(x), make(x))
    assert_same(tt.untag(tt.vmap(make)(tt.tag(x, "data")), "data"), make(x))


def direction(make, x):
    """A change of the leaves that keeps them valid, and the two distributions a step away."""
    step = 1e-5 * raw(*x.shape[:-1])
    ahead, behind = make(x + step), make(x - step)
    return tt.tree_map(lambda a, b: (a - b) / 2e-5, ahead, behind), ahead, behind


@each(WITH_DENSITY)
def test_derivatives_by_the_leaves_match_finite_differences(make):
    x = raw(2)
    dist = make(x)
    value = draw(dist)

    def total(dist):
        return dist.log_prob(value).sum()

    tangent, ahead, behind = direction(make, x)
    slope = (total(ahead) - total(behind)) / 2e-5
    for gradient in (func.grad(total)(dist), torch.func.grad(total)(dist)):
        assert type(gradient) is type(dist)
        torch.testing.assert_close(tt.tree_dot(gradient, tangent), slope, rtol=1e-5, atol=1e-6)

    hessian = tt.tree_leaves(func.hessian(total)(dist))
    tangents = tt.tree_leaves(tangent)
    change = [tt.tree_leaves(func.grad(total)(d)) for d in (ahead, behind)]
    assert len(hessian) == len(tangents) ** 2
    for i, (a, b) in enumerate(zip(*change)):
        row = hessian[i * len(tangents) :]
        found = sum(torch.tensordot(block, t, t.ndim) for block, t in zip(row, tangents))
        torch.testing.assert_close(found, (a - b) / 2e-5, rtol=1e-4, atol=1e-5)


@each(FAMILIES)
def test_a_derivative_shows_its_parameters_raw(make):
    dist = make(raw(2))
    value = draw(dist)
    gradient = func.grad(lambda d: d.log_prob(value).sum())(dist)
    for path, leaf in zip(tt.tree_paths(gradient), tt.tree_leaves(gradient)):
        found = gradient
        for name in path:
            found = getattr(found, name)
        assert found is leaf
    with pytest.raises(AttributeError, match="holds derivatives"):
        gradient.log_prob(value)
    assert_same(tt.apply_updates(dist, gradient, 0.0), dist)


def test_derivatives_stay_raw_through_tree_functions():
    dist, k = D.Categorical(logits=torch.randn(4, 3)), torch.tensor([0, 2, 1, 0])
    gradients = func.vmap(func.grad(lambda d, k: d.log_prob(k)))(dist, k)
    expected = torch.eye(3)[k] - dist.probs
    torch.testing.assert_close(gradients.logits, expected)
    torch.testing.assert_close(tt.tree_map(torch.neg, gradients).logits, -expected)
    torch.testing.assert_close(tt.from_json(tt.to_json(gradients)).logits, expected)
    assert tt.tree_structure(gradients) == tt.tree_structure(dist)


def test_a_hessian_is_a_distribution_of_distributions():
    dist = D.Normal(torch.tensor(0.0), torch.tensor(2.0))
    for hessian in (func.hessian, torch.func.hessian):
        found = hessian(lambda d: d.log_prob(torch.tensor(1.0)))(dist)
        assert (found.loc.loc, found.loc.scale, found.scale.loc) == (-0.25, -0.25, -0.25)


def _row(cls):
    if cls is D.ExponentialFamily:  # torch has no other formula for Wishart
        return FAMILIES["Wishart-scale_tril"]
    if cls is D.TransformedDistribution:
        return lambda x: cls(FAMILIES["Normal"](x), D.AffineTransform(torch.tensor(1.0), 2.0))
    return next(make for make in FAMILIES.values() if type(make(raw())) is cls)


KL_PAIRS = [
    pytest.param(_row(p), _row(q), id=f"{p.__name__}-{q.__name__}")
    for p, q in D.kl._KL_REGISTRY
    if p.__module__.startswith("torch.") and q.__module__.startswith("torch.")
]


@pytest.mark.parametrize(("p", "q"), KL_PAIRS)
def test_every_kl_under_vmap_and_with_plates(p, q):
    x, y = raw(3), raw(3)
    table = torch.stack([torch.stack([D.kl_divergence(p(a), q(b)) for b in y]) for a in x])

    def check(found, expected):
        torch.testing.assert_close(found, expected, equal_nan=True)

    check(func.vmap(D.kl_divergence)(p(x), q(y)), table.diagonal())
    check(func.vmap(D.kl_divergence, (0, None))(p(x), q(y[0])), table[:, 0])
    check(func.vmap(D.kl_divergence, (None, 0))(p(x[0]), q(y)), table[0])
    first, second = tt.tag(p(x), "a"), tt.tag(q(y), "b")
    check(tt.untag(tt.vmap(D.kl_divergence)(first, second), "a", "b"), table)
    direct = D.kl_divergence(first, second)
    # Where the divergence is infinite for all q, torch's result does not depend on q.
    check(tt.untag(direct + tt.tag(torch.zeros(3, 3), "a", "b"), "a", "b"), table)


@pytest.mark.parametrize(("p", "q"), KL_PAIRS)
def test_every_kl_under_grad(p, q):
    def kl(x):
        return D.kl_divergence(p(x[0]), q(x[1])) + 0 * x.sum()

    x, step = raw(2), raw(2)
    gradient = func.grad(kl)(x)
    assert gradient.shape == x.shape
    if kl(x).isfinite():
        slope = (kl(x + 1e-6 * step) - kl(x - 1e-6 * step)) / 2e-6
        torch.testing.assert_close((gradient * step).sum(), slope, rtol=1e-5, atol=1e-6)


def test_masked_cases_keep_their_values_under_vmap():
    probs = torch.tensor([0.0, 0.5, 1.0])
    cases = [
        (lambda a, b: D.kl_divergence(D.Bernoulli(a), D.Bernoulli(b)), probs, probs),
        (lambda a, b: D.Geometric(a).log_prob(b), probs[1:], torch.tensor([0.0, 2.0])),
        (
            lambda a, b: D.kl_divergence(D.Binomial(a, 0.5), D.Binomial(b, b / 5)),
            torch.tensor([3.0, 4.0]),
            torch.tensor([2.0, 3.0]),
        ),
        (
            lambda a, b: D.Multinomial(2, logits=a).log_prob(b),
            torch.tensor([[0.0, -torch.inf], [0.0, 1.0]]),
            torch.tensor([[2.0, 0.0], [1.0, 1.0]]),
        ),
    ]
    for fn, xs, ys in cases:
        expected = torch.stack([torch.stack([fn(x, y) for y in ys]) for x in xs])
        found = func.vmap(func.vmap(fn, (None, 0)), (0, None))(xs, ys)
        torch.testing.assert_close(found, expected)
