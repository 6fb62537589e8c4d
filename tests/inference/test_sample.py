import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.distributions.table import WITH_DENSITY, each, raw
from treetensor import func
from treetensor.estimators import (
    DisARM,
    Enumerate,
    GumbelSoftmax,
    LeaveOneOut,
    ScoreFunction,
    UnorderedSet,
)

close = torch.testing.assert_close
ROWS = tt.Plate("data", 3)
COIN = D.Bernoulli(torch.tensor(0.5, dtype=torch.float64))
FAMILIES = {name: make for name, make in WITH_DENSITY.items() if name != "StackTransform"}
pytestmark = pytest.mark.filterwarnings("ignore:Singular sample detected")  # torch's Wishart


def names(value):
    return [plate.name for plate in value.plates]


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


@each(FAMILIES)
def test_every_family_draws_from_a_generator_alone(make):
    dist = make(raw(2))
    state = torch.get_rng_state()
    found = tt.sample("z", dist, plates=[ROWS], generator=seeded())
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    close(tt.untag(found.value), tt.untag(tt.sample("z", dist, plates=[ROWS]).value))
    assert found.value.shape == dist.batch_shape + dist.event_shape


@each(FAMILIES)
def test_every_family_draws_for_each_row_under_grad(make):
    def draw(x):
        z = tt.sample("z", tt.vmap(make)(tt.tag(x, "data")), generator=seeded())
        return tt.expectation(z.log_prob, z), z

    x = raw(3)
    state = torch.get_rng_state()
    gradient, z = func.grad(draw, has_aux=True)(x)
    assert torch.equal(torch.get_rng_state(), state) and gradient.isfinite().all()
    close(tt.untag(z.log_prob, "z", "data"), make(x).log_prob(tt.untag(z.value, "z", "data")))


@pytest.mark.parametrize("estimator", [DisARM(), GumbelSoftmax(), UnorderedSet(1), ScoreFunction()])
def test_every_estimator_draws_from_a_generator_alone(estimator):
    def draw(seed):
        z = tt.sample("z", COIN, estimator, plates=[tt.Plate("data", 64)], generator=seeded(seed))
        return tt.untag(z.value)

    state = torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        first, again, other = pool.map(draw, [1, 1, 2])
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_transform_that_splits_a_batch_axis_draws_without_plates_only():
    dist = WITH_DENSITY["StackTransform"](raw(2))
    assert tt.sample("z", dist).value.shape == (2, 2)
    with pytest.raises(tt.StructureError, match="StackTransform"):
        tt.sample("z", dist, plates=[ROWS])


def test_a_wishart_draw_has_a_backward_pass():
    scale = torch.tensor(2.0, requires_grad=True)
    z = tt.sample("z", D.Wishart(torch.tensor(4.0), scale * torch.eye(2)), plates=[ROWS])
    trace = tt.expectation(z.value[0, 0] + z.value[1, 1], z)
    close(torch.autograd.grad(trace, scale)[0], trace / scale)


def test_an_unplated_distribution_is_drawn_for_each_row():
    z = tt.sample("z", COIN, plates=[tt.Plate("data", 1000)])
    assert 400 < tt.untag(z.value).sum() < 600


def test_a_distribution_built_from_plated_values_has_noise_for_each_element():
    z = tt.sample("z", D.Normal(tt.tag(torch.zeros(3), "data"), 1.0), plates=[tt.Plate("m", 2)])
    assert len(tt.untag(z.value).unique()) == 6


def test_the_plates_of_values_and_log_probabilities():
    x = tt.sample("x", COIN, plates=[ROWS])
    y = tt.sample("y", D.Bernoulli(logits=x.value), Enumerate())
    z = tt.sample("z", D.Normal(y.value, 1.0))
    assert (x.plate.kind, x.plate.size, names(x.value)) == ("sample", 1, ["data", "x"])
    assert (names(y.value), names(y.log_prob)) == (["data", "y"], ["data", "x", "y"])
    assert names(z.value) == names(z.log_prob) == ["data", "y", "z"]


@pytest.mark.parametrize(
    ("dist", "estimator"),
    [
        (D.Normal(0.0, 1.0), "Pathwise"),
        (D.RelaxedBernoulli(torch.tensor(1.0), 0.5), "Pathwise"),
        (D.VonMises(0.0, 1.0), "ScoreFunction"),
        (D.OneHotCategoricalStraightThrough(torch.ones(2)), "ScoreFunction"),
    ],
)
def test_the_default_estimator(dist, estimator):
    assert repr(tt.sample("z", dist)).startswith(f"Draw('z', {estimator}, value=Plated(")


@pytest.mark.parametrize("baseline", [None, 2.0, LeaveOneOut(over="data")])
def test_a_draw_is_a_node(baseline):
    z = tt.sample("z", COIN, ScoreFunction(4, baseline), plates=[ROWS])
    stacked = tt.stack([z, z])
    for other in [
        tt.tree_map(torch.clone, z),
        tt.tree_index(stacked, 1),
        tt.unstack(torch.func.vmap(lambda z: z)(stacked))[0],
        tt.from_json(tt.to_json(z)),
        pickle.loads(pickle.dumps(z)),
        copy.deepcopy(z),
    ]:
        assert tt.tree_allclose(other, z)
        close(tt.expectation(other.value, other), tt.expectation(z.value, z))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "estimator",
    [Enumerate(), DisARM(), GumbelSoftmax(), UnorderedSet(2), ScoreFunction(2, LeaveOneOut())],
)
def test_the_value_keeps_its_dtype_and_the_rest_is_float32(dtype, estimator):
    z = tt.sample("z", D.Bernoulli(logits=torch.zeros((), dtype=dtype)), estimator, plates=[ROWS])
    assert z.value.dtype == dtype
    assert z.log_prob.dtype == tt.expectation(z.value, z).dtype == torch.float32


def test_an_unregistered_class_draws_without_plated_parameters():
    class Mine(D.Poisson):
        pass

    z = tt.sample("z", Mine(torch.ones(2)), plates=[ROWS])
    close(tt.untag(z.log_prob), D.Poisson(1.0).log_prob(tt.untag(z.value)).sum(-1))
    with pytest.raises(tt.StructureError, match="register_distribution"):
        tt.sample("z", Mine(tt.tag(torch.ones(2), "data")))


def test_bad_arguments():
    for args, options, message in [
        ((COIN, "z"), {}, "a name and a distribution"),
        (("z", torch.ones(2)), {}, "a name and a distribution"),
        (("z", COIN, Enumerate), {}, "Expected an estimator"),
        (("z", COIN, LeaveOneOut()), {}, "Expected an estimator"),
        (("z", COIN), {"generator": 0}, "torch.Generator"),
    ]:
        with pytest.raises(TypeError, match=message):
            tt.sample(*args, **options)


def test_bad_plates():
    rows = D.Bernoulli(logits=tt.tag(torch.zeros(3), "data"))
    for name, plates, message in [
        ("data", (), "has the plate 'data' already"),
        ("z", ["other"], "no plate 'other'"),
        ("z", [tt.Plate("data", 4)], "two plates"),
        ("", (), "non-empty"),
    ]:
        with pytest.raises(tt.PlateError, match=message):
            tt.sample(name, rows, plates=plates)


def test_bad_baselines():
    y = tt.sample("y", COIN, ScoreFunction(2))
    child = D.Bernoulli(logits=y.value)
    episodes = tt.tag(torch.zeros(3), "episode")
    for dist, plates, baseline, message in [
        (COIN, (), LeaveOneOut(over="episode"), "a data plate that the draw 'z' lives in"),
        (child, (), LeaveOneOut(over="y"), "a data plate that the draw 'z' lives in"),
        (COIN, [tt.Plate("episode", 1)], LeaveOneOut(over="episode"), "2 or more elements"),
        (COIN, (), episodes, "carries the plate 'episode'"),
        (COIN, (), y.value, "carries the plate 'y'"),
        (COIN, [ROWS], torch.zeros(3), "a scalar for each element"),
    ]:
        with pytest.raises(tt.PlateError, match=message):
            tt.sample("z", dist, ScoreFunction(baseline=baseline), plates=plates)


def test_a_users_estimator_gets_a_distribution_that_works_as_torchs_does():
    loc, seen = torch.randn(3, 2), []

    class Watcher(ScoreFunction):
        def draw(self, dist):
            seen.append(dist)
            return super().draw(dist)

    tt.sample("z", tt.vmap(lambda x: D.Normal(x, 2.0))(tt.tag(loc, ROWS)), Watcher())
    (dist,), expected = seen, D.Independent(D.Normal(loc, 2.0), 1)
    assert (dist.batch_shape, dist.event_shape) == ((3,), (2,))
    close(dist.log_prob(loc + 1), expected.log_prob(loc + 1))
    close(dist.expand((5, 3)).entropy(), expected.entropy().expand(5, 3))
    close(D.kl_divergence(dist, expected), torch.zeros(3))
