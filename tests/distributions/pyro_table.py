"""One row for each of Pyro's distributions that can be built without further packages.

As in `table`, a row makes its distribution from unconstrained numbers of shape (*batch, 12).
"""

import inspect

import torch
from torch import distributions as D

from tests.distributions.table import definite, positive, real, tril, vector
from tests.peers import import_pyro

P = import_pyro().distributions


def _normal(x):
    return P.Normal(real(x), positive(x))


def _steps(x):
    return P.Normal(x[..., :4].unflatten(-1, (2, 2)), 1.0).to_event(1)


def _state(x):
    return P.Normal(x[..., :2], 1.0).to_event(1)


def _matrices(x):
    return x[..., :8].unflatten(-1, (2, 2, 2))


def _joint(x, size):
    return P.MultivariateNormal(x[..., None, :size], torch.eye(size, dtype=x.dtype))


def _hmm(x):
    return _state(x), _matrices(x), _steps(x), _matrices(x), _steps(x)


# The arguments of the classes for which `arg_constraints` does not tell them.
ARGUMENTS = {
    "AffineBeta": lambda x: (positive(x), positive(x, 2), real(x), positive(x, 3)),
    "AVFMultivariateNormal": lambda x: (vector(x), tril(x), x[..., :6].unflatten(-1, (2, 1, 3))),
    "BetaBinomial": lambda x: (positive(x), positive(x, 2), 5),
    "Binomial": lambda x: (5, real(x).sigmoid()),
    "CoalescentTimes": lambda x: (vector(x), positive(x)),
    "CoalescentTimesWithRate": lambda x: (vector(x), vector(x, 3).exp()),
    "Delta": lambda x: (real(x),),
    "DirichletMultinomial": lambda x: (vector(x).exp(), 4),
    "DiscreteHMM": lambda x: (x[..., :2], _matrices(x), _steps(x).base_dist),
    "Empirical": lambda x: (vector(x), vector(x, 3)),
    "ExpandedDistribution": lambda x: (_normal(x), x.shape[:-1]),
    "ExtendedBetaBinomial": lambda x: (positive(x), positive(x, 2), 5),
    "ExtendedBinomial": lambda x: (5, real(x).sigmoid()),
    "FoldedDistribution": lambda x: (_normal(x),),
    "GammaGaussianHMM": lambda x: (
        P.Gamma(positive(x), positive(x, 2)),
        P.MultivariateNormal(x[..., :2], torch.eye(2, dtype=x.dtype)),
        *(_matrices(x), _joint(x, 2)) * 2,
    ),
    "GaussianHMM": _hmm,
    "GaussianMRF": lambda x: (
        P.MultivariateNormal(x[..., :2], torch.eye(2, dtype=x.dtype)),
        *(_joint(x, 4),) * 2,
    ),
    "GaussianScaleMixture": lambda x: (vector(x).exp(), x[..., :2], x[..., 2:4].exp()),
    "GroupedNormalNormal": lambda x: (
        x[..., :2],
        x[..., 2:4].exp(),
        x[..., 4:6].exp(),
        torch.arange(2),
    ),
    "ImproperUniform": lambda x: (D.constraints.real, x.shape[:-1], ()),
    "Independent": lambda x: (P.Normal(vector(x), 1.0), 1),
    "IndependentHMM": lambda x: (
        P.GaussianHMM(
            P.Normal(x[..., :2, None], 1.0).to_event(1),
            *(x[..., :2, None, None, None], P.Normal(x[..., :2, None, None], 1.0).to_event(1)) * 2,
        ),
    ),
    "LKJ": lambda x: (3, positive(x)),
    "LKJCholesky": lambda x: (3, positive(x)),
    "LKJCorrCholesky": lambda x: (3, positive(x)),
    "LinearHMM": _hmm,
    "LogisticNormal": lambda x: (vector(x), vector(x, 3).exp()),
    "LowRankMultivariateNormal": lambda x: (vector(x), tril(x)[..., :2], vector(x).exp()),
    "MaskedDistribution": lambda x: (_normal(x), real(x, 2) > 0),
    "MaskedMixture": lambda x: (real(x, 2) > 0, _normal(x), _normal(x + 1)),
    "MixtureOfDiagNormals": lambda x: (tril(x), tril(x).exp(), vector(x)),
    "MixtureOfDiagNormalsSharedCovariance": lambda x: (tril(x), vector(x).exp(), vector(x)),
    "MixtureSameFamily": lambda x: (P.Categorical(logits=vector(x)), P.Normal(vector(x, 3), 1.0)),
    "Multinomial": lambda x: (4, vector(x).exp()),
    "MultivariateNormal": lambda x: (vector(x), definite(x)),
    "NanMaskedMultivariateNormal": lambda x: (vector(x), definite(x)),
    "OMTMultivariateNormal": lambda x: (vector(x), tril(x)),
    "OneOneMatching": lambda x: (tril(x),),
    "OneTwoMatching": lambda x: (x[..., :8].unflatten(-1, (4, 2)),),
    "OrderedLogistic": lambda x: (real(x), vector(x).exp().cumsum(-1)),
    "Rejector": lambda x: (_normal(x), lambda value: 0 * value, 0 * real(x)),
    "RelaxedBernoulli": lambda x: (positive(x), real(x).sigmoid()),
    "RelaxedBernoulliStraightThrough": lambda x: (positive(x), real(x).sigmoid()),
    "RelaxedOneHotCategorical": lambda x: (torch.tensor(1.5), vector(x).exp()),
    "RelaxedOneHotCategoricalStraightThrough": lambda x: (torch.tensor(1.5), vector(x).exp()),
    "SineBivariateVonMises": lambda x: (real(x), real(x), positive(x), positive(x), real(x) / 9),
    "SineSkewed": lambda x: (P.VonMises(vector(x), 1.0).to_event(1), vector(x).tanh() / 4),
    "SpanningTree": lambda x: (vector(x),),
    "Stable": lambda x: (1 + real(x).sigmoid(), real(x, 1).tanh()),
    "StableWithLogProb": lambda x: (1 + real(x).sigmoid(), real(x, 1).tanh()),
    "TransformedDistribution": lambda x: (_normal(x), [D.ExpTransform()]),
    "TruncatedPolyaGamma": lambda x: (real(x),),
    "Uniform": lambda x: (-positive(x), positive(x)),
    "Unit": lambda x: (real(x),),
    "VonMises3D": lambda x: (vector(x),),
    "Wishart": lambda x: (positive(x) + 4, definite(x)),
    "ZeroInflatedDistribution": lambda x: (P.Poisson(positive(x)),),
}
KEYWORDS = {
    "ZeroInflatedDistribution": lambda x: {"gate": real(x).sigmoid()},
    "ZeroInflatedNegativeBinomial": lambda x: {"logits": real(x), "gate": real(x, 2).sigmoid()},
    "ZeroInflatedPoisson": lambda x: {"gate": real(x).sigmoid()},
}


def _from_constraints(cls, x):
    """A valid value for each required argument, and for `probs` if that comes next."""
    arguments = []
    for i, p in enumerate(list(inspect.signature(cls.__init__).parameters.values())[1:]):
        if p.kind is not p.POSITIONAL_OR_KEYWORD or (
            p.default is not p.empty and p.name != "probs"
        ):
            break
        declared = cls.arg_constraints if isinstance(cls.arg_constraints, dict) else {}
        constraint = declared.get(p.name, D.constraints.positive)
        if p.name == "scale_tril":
            arguments.append(tril(x))
        else:
            free = vector(x, i) if constraint.event_dim else real(x, i)
            arguments.append(D.transform_to(constraint)(free))
    return arguments


def _row(name, cls):
    def make(x):
        arguments = ARGUMENTS[name](x) if name in ARGUMENTS else _from_constraints(cls, x)
        return cls(*arguments, **KEYWORDS.get(name, lambda x: {})(x))

    return make


CLASSES = {
    name: cls
    for name, cls in sorted({**vars(P.torch_distribution), **vars(P)}.items())
    if inspect.isclass(cls) and issubclass(cls, D.Distribution)
    if name not in ("TorchDistribution", "ExponentialFamily")
}
ROWS = {name: _row(name, cls) for name, cls in CLASSES.items()}
