"""One row for each class of torch.distributions, each parameterisation and each transform.

A row makes its distribution from `raw`, unconstrained numbers of shape (*batch, 12), by functions
that act on the last axis alone. So torch itself, given a cut or a stack of `raw`, says what the
cut or the stack of the distribution must be.
"""

import warnings

import pytest
import torch
from torch import distributions as D
from torch.distributions.relaxed_bernoulli import LogitRelaxedBernoulli
from torch.distributions.relaxed_categorical import ExpRelaxedCategorical


def raw(*batch, dtype=torch.float64):
    return torch.randn(*batch, 12, dtype=dtype) * 0.5


def real(x, i=0):
    return x[..., i]


def positive(x, i=1):
    return x[..., i].exp() + 1


def vector(x, i=0):
    return x[..., i : i + 3]


def tril(x):
    square = x[..., 3:12].unflatten(-1, (3, 3))
    return square.tril(-1) + square.diagonal(dim1=-2, dim2=-1).exp().diag_embed()


def definite(x):
    return tril(x) @ tril(x).mT


def number(x, value):
    return torch.tensor(value, dtype=x.dtype, device=x.device)


def normal(x):
    return D.Normal(real(x), positive(x))


def normals(x, count=3):
    return D.Independent(D.Normal(x[..., :count], x[..., 6 : 6 + count].exp() / 2), 1)


def _from(cls, *makers):
    return lambda x: cls(*[make(x, i) for i, make in enumerate(makers)])


FAMILIES = {
    name: _from(getattr(D, name), *makers)
    for names, makers in [
        ("Cauchy Gumbel Laplace LogNormal Normal VonMises", (real, positive)),
        ("Beta FisherSnedecor Gamma InverseGamma Kumaraswamy Pareto Weibull", (positive, positive)),
        ("Chi2 Exponential HalfCauchy HalfNormal Poisson", (positive,)),
        ("StudentT", (positive, real, positive)),
        ("GeneralizedPareto", (real, positive, lambda x, i: x[..., i].sigmoid() / 4)),
    ]
    for name in names.split()
    if hasattr(D, name)
}
FAMILIES |= {
    "Dirichlet": lambda x: D.Dirichlet(vector(x).exp()),
    "Independent": normals,
    "LKJCholesky": lambda x: D.LKJCholesky(3, positive(x)),
    "LogisticNormal": lambda x: D.LogisticNormal(vector(x), vector(x, 3).exp()),
    "LowRankMultivariateNormal": lambda x: D.LowRankMultivariateNormal(
        vector(x), x[..., 3:9].unflatten(-1, (3, 2)), vector(x, 9).exp()
    ),
    "MixtureSameFamily": lambda x: D.MixtureSameFamily(
        D.Categorical(logits=vector(x, 3)), normals(x).base_dist
    ),
    "MultivariateNormal-shared": lambda x: D.MultivariateNormal(
        vector(x), torch.eye(3, dtype=x.dtype, device=x.device)
    ),
    "Normal-shared": lambda x: D.Normal(real(x), number(x, 2.0)),
    "TransformedDistribution": lambda x: D.TransformedDistribution(normal(x), []),
    "Uniform": lambda x: D.Uniform(-positive(x, 0), positive(x)),
}


def _each_option(cls, options, leading=lambda x: ()):
    for key, make in options.items():
        FAMILIES[f"{cls.__name__}-{key}"] = lambda x, key=key, make=make: cls(
            *leading(x), **{key: make(x)}
        )


_BINARY = {"probs": lambda x: real(x).sigmoid(), "logits": real}
_CHOICE = {"probs": lambda x: vector(x).exp(), "logits": vector}
_MATRIX = {"covariance_matrix": definite, "precision_matrix": definite, "scale_tril": tril}
for _cls in (D.Bernoulli, D.ContinuousBernoulli, D.Geometric):
    _each_option(_cls, _BINARY)
for _cls in (D.Categorical, D.OneHotCategorical, D.OneHotCategoricalStraightThrough):
    _each_option(_cls, _CHOICE)
for _cls in (D.RelaxedBernoulli, LogitRelaxedBernoulli):
    _each_option(_cls, _BINARY, lambda x: [positive(x)])
for _cls in (D.RelaxedOneHotCategorical, ExpRelaxedCategorical):
    _each_option(_cls, _CHOICE, lambda x: [number(x, 1.5)])
_each_option(D.Binomial, _BINARY, lambda x: [5])
_each_option(D.NegativeBinomial, _BINARY, lambda x: [positive(x)])
_each_option(D.Multinomial, _CHOICE, lambda x: [4])
_each_option(D.MultivariateNormal, _MATRIX, lambda x: [vector(x)])
_each_option(D.Wishart, _MATRIX, lambda x: [positive(x) + 4])


def _square(x):
    return D.Independent(D.Normal(x[..., :4].unflatten(-1, (2, 2)), 0.5 * number(x, 1.0)), 2)


def _affine(x):
    return D.AffineTransform(real(x, 4), positive(x, 5))


def _cat(x):
    parts = [D.ExpTransform(), D.AffineTransform(x[..., 4:6], 2.0)]
    return D.CatTransform(parts, -1, [1, 2])


# Each transform, with a distribution that it can follow.
TRANSFORMS = {
    "AbsTransform": (lambda x: D.AbsTransform(), normal),
    "AffineTransform": (_affine, normal),
    "AffineTransform-shared": (lambda x: D.AffineTransform(number(x, [1, 2, 3]), 2.0), normals),
    "CatTransform": (_cat, normals),
    "ComposeTransform": (lambda x: D.ComposeTransform([_affine(x), D.ExpTransform()]), normal),
    "CorrCholeskyTransform": (lambda x: D.CorrCholeskyTransform(), normals),
    "CumulativeDistributionTransform": (
        lambda x: D.CumulativeDistributionTransform(D.Cauchy(real(x, 4), positive(x, 5))),
        normal,
    ),
    "ExpTransform": (lambda x: D.ExpTransform(cache_size=1), normal),
    "IndependentTransform": (
        lambda x: D.IndependentTransform(D.AffineTransform(vector(x, 3), number(x, 2.0)), 1),
        normals,
    ),
    "LowerCholeskyTransform": (lambda x: D.LowerCholeskyTransform(), _square),
    "PositiveDefiniteTransform": (lambda x: D.PositiveDefiniteTransform(), _square),
    "PowerTransform": (lambda x: D.PowerTransform(positive(x, 5)), FAMILIES["Gamma"]),
    "ReshapeTransform": (lambda x: D.ReshapeTransform((4,), (2, 2)), lambda x: normals(x, 4)),
    "SigmoidTransform": (lambda x: D.SigmoidTransform(), normal),
    "SoftmaxTransform": (lambda x: D.SoftmaxTransform(), normals),
    "SoftplusTransform": (lambda x: D.SoftplusTransform(), normal),
    "StackTransform": (
        lambda x: D.StackTransform([_affine(x), D.ExpTransform()], x.ndim - 1),
        lambda x: normals(x, 2),
    ),
    "StickBreakingTransform": (lambda x: D.StickBreakingTransform(), normals),
    "TanhTransform": (lambda x: D.TanhTransform(), lambda x: D.Normal(real(x), positive(x) / 4)),
    "_InverseTransform": (lambda x: _affine(x).inv, normal),
}
TRANSFORMED = {
    name: lambda x, make=make, base=base: D.TransformedDistribution(base(x), [make(x)])
    for name, (make, base) in TRANSFORMS.items()
}
# torch has no Jacobian for these, and so no density.
_NO_DENSITY = ("Abs", "LowerCholesky", "PositiveDefinite", "Softmax")
WITH_DENSITY = FAMILIES | {k: v for k, v in TRANSFORMED.items() if not k.startswith(_NO_DENSITY)}
EVERYTHING = FAMILIES | TRANSFORMED


def each(rows):
    return pytest.mark.parametrize("make", rows.values(), ids=rows.keys())


def draw(dist, shape=()):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Singular sample detected")  # torch's Wishart always does
        return dist.sample(shape)


def has(dist, method, *args):
    try:
        getattr(dist, method)(*args)
    except NotImplementedError:
        return False
    return True


def assert_same(found, expected, **tolerance):
    """Two distributions have one class and shape, and the same draws and density."""
    assert type(found) is type(expected)
    assert (found.batch_shape, found.event_shape) == (expected.batch_shape, expected.event_shape)
    torch.manual_seed(1)
    value = draw(expected)
    torch.manual_seed(1)
    torch.testing.assert_close(draw(found), value, **tolerance)
    if has(expected, "log_prob", value):
        torch.testing.assert_close(found.log_prob(value), expected.log_prob(value), **tolerance)
