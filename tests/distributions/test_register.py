import pytest
import torch
from torch import distributions as D
from torch.distributions import constraints

import treetensor as tt
from tests.distributions.table import assert_same, each, normal, positive, raw, real, tril, vector
from tests.peers import import_pyro
from treetensor import func

P = import_pyro().distributions


@tt.register_distribution
class Shifted(D.Distribution):
    arg_constraints = {"rate": constraints.positive, "shift": constraints.real}  # noqa: RUF012
    support = constraints.real
    has_rsample = True

    def __init__(self, rate, shift, sign=1):
        self.rate, self._shift, self.sign = rate, shift, sign
        super().__init__(torch.broadcast_shapes(rate.shape, shift.shape), validate_args=False)

    def rsample(self, sample_shape=()):
        noise = self.rate.new_empty(self._extended_shape(sample_shape)).exponential_()
        return self._shift + self.sign * noise / self.rate

    def log_prob(self, value):
        return self.rate.log() - self.rate * self.sign * (value - self._shift)


@tt.register_distribution
class Scaled(D.Transform):
    domain = codomain = constraints.real
    bijective = True

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def _call(self, x):
        return x * self.factor

    def _inverse(self, y):
        return y / self.factor

    def log_abs_det_jacobian(self, x, y):
        return self.factor.log().expand(x.shape)


ROWS = {
    "own": lambda x: Shifted(positive(x), torch.tensor(1.0), sign=-1),
    "own transform": lambda x: D.TransformedDistribution(normal(x), Scaled(positive(x, 3))),
    "Normal": lambda x: P.Normal(real(x), positive(x)),
    "Categorical": lambda x: P.Categorical(logits=vector(x)),
    "Gamma": lambda x: P.Gamma(positive(x), positive(x, 2)),
    "LogNormal": lambda x: P.LogNormal(real(x), positive(x)),
    "Poisson": lambda x: P.Poisson(positive(x)),
    "Uniform": lambda x: P.Uniform(-positive(x), positive(x)),
    "to_event": lambda x: P.Normal(vector(x), 1.0).to_event(1),
    "BetaBinomial": lambda x: P.BetaBinomial(positive(x), positive(x, 2), 5),
    "Delta": lambda x: P.Delta(vector(x), real(x, 4), event_dim=1),
    "GammaPoisson": lambda x: P.GammaPoisson(positive(x), positive(x, 2)),
    "MultivariateStudentT": lambda x: P.MultivariateStudentT(positive(x), vector(x), tril(x)),
    "ZeroInflatedPoisson": lambda x: P.ZeroInflatedPoisson(positive(x), gate_logits=real(x)),
}
for _make in ROWS.values():
    tt.register_distribution(type(_make(raw())))


@each(ROWS)
def test_a_registered_class_is_cut_joined_mapped_and_saved(make, tmp_path):
    x = raw(3)
    dist = make(x)
    assert_same(tt.tree_index(dist, [2, 0]), make(x[[2, 0]]))
    assert_same(tt.stack([dist, dist]), make(torch.stack([x, x])))
    tt.save(dist, tmp_path / "file")
    assert_same(tt.load(tmp_path / "file"), dist)
    value = dist.sample()
    found = func.vmap(lambda d, v: d.log_prob(v))(dist, value)
    torch.testing.assert_close(found, dist.log_prob(value))


def test_a_registered_class_draws_independently():
    dist = Shifted(torch.full((4000,), 2.0), torch.tensor(1.0))
    mapped = func.vmap(lambda d: d.rsample(), randomness="different")(dist)
    for draws in (mapped, tt.untag(tt.tag(dist, "n").rsample(), "n")):
        assert abs(draws.mean() - 1.5) < 0.05
        assert abs(draws.std() - 0.5) < 0.05


class Unknown(D.Normal):
    pass


class UnknownTransform(D.AffineTransform):
    pass


@pytest.mark.parametrize(
    "use",
    [
        lambda d: tt.tree_index(d, 0),
        lambda d: tt.stack([d, d]),
        lambda d: tt.tree_to(d, torch.float32),
        lambda d: tt.TensorStruct({"d": d})[0],
        lambda d: tt.tag(d, "data"),
        lambda d: func.vmap(lambda d, x: x)(d, torch.zeros(3)),
        lambda d: func.grad(lambda d: d.log_prob(torch.zeros(3)).sum())(d),
        tt.to_json,
    ],
)
def test_an_unregistered_subclass_is_refused_by_name(use):
    loc = torch.zeros(3)
    for dist in (
        Unknown(loc, 1.0),
        D.Independent(Unknown(loc[:, None], 1.0), 1),
        D.TransformedDistribution(D.Normal(loc, 1.0), UnknownTransform(loc, 1.0)),
    ):
        with pytest.raises((ValueError, TypeError), match=r"register_distribution\(Unknown"):
            use(dist)


def test_an_unregistered_subclass_never_shares_noise_between_plates():
    loc = tt.tag(torch.zeros(3), "data")
    for dist in (
        Unknown(loc, 1.0),
        D.TransformedDistribution(D.Normal(0.0, 1.0), UnknownTransform(loc, 1.0)),
    ):
        with pytest.raises(tt.StructureError, match="register_distribution"):
            dist.rsample()


@tt.register_distribution
class Doubles(D.Normal):
    def __init__(self, loc):
        super().__init__(2 * loc, 1.0)


@tt.register_distribution
class Forgets(D.Normal):
    def __init__(self, log_scale):
        super().__init__(0.0, log_scale.exp())


@tt.register_distribution
class Reshapes(D.Normal):
    def __init__(self, loc):
        super().__init__(loc[None], 1.0)


@tt.register_distribution
class PassesOn(D.StudentT):
    def __init__(self, df, **kwargs):
        super().__init__(df, **kwargs)


def test_an_argument_hidden_in_kwargs_is_not_lost():
    assert tt.tree_index(PassesOn(torch.ones(3)), 0).batch_shape == ()
    with pytest.raises(tt.StructureError, match="'scale' does not follow"):
        tt.tree_index(PassesOn(torch.ones(3), scale=2.0), 0)


def test_a_constant_batch_shape_is_not_cut_in_silence():
    cls = tt.register_distribution(P.torch_distribution.ExpandedDistribution)
    row = tt.tree_index(cls(P.Normal(0.0, 1.0), torch.Size([3])), 0)
    with pytest.raises(tt.StructureError, match=r"batch shape \(\)"):
        row.sample()


@pytest.mark.parametrize(
    ("cls", "problem"),
    [(Doubles, "changes 'loc'"), (Forgets, "no attribute 'log_scale'"), (Reshapes, "shapes")],
)
def test_a_class_that_cannot_be_rebuilt_is_refused(cls, problem):
    with pytest.raises(tt.StructureError, match=problem):
        tt.tree_index(cls(torch.ones(3)), 0)


def test_register_distribution_checks_its_argument():
    class Starred(D.Normal):
        def __init__(self, *args):
            super().__init__(*args)

    class Learned(D.Transform, torch.nn.Module):
        pass

    for bad, problem in [
        (dict, "subclass"),
        (normal(raw()), "subclass"),
        (Starred, "position"),
        (Learned, "nn.Module"),
    ]:
        with pytest.raises(TypeError, match=problem):
            tt.register_distribution(bad)
    assert tt.register_distribution(D.Normal) is D.Normal


def test_is_distribution():
    tree = [normal(raw()), Unknown(0.0, 1.0), D.ExpTransform(), torch.zeros(1)]
    assert [tt.is_distribution(x) for x in tree] == [True, True, False, False]


def test_a_cast_says_why_a_class_cannot_be_rebuilt():
    with pytest.raises(tt.StructureError, match="changes 'loc'"):
        tt.tree_to(Doubles(torch.ones(3)), torch.float32)
