"""Missing data, indexing a plate, and an expectation for each row."""

import math

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.distributions.table import FAMILIES, draw, each, raw
from tests.io.support import through_file
from tests.wrappers import text
from treetensor import func
from treetensor.estimators import Enumerate, LeaveOneOut, Pathwise, ScoreFunction

close = torch.testing.assert_close
MASK = torch.tensor([True, False, True, False])


@pytest.mark.filterwarnings("ignore:Singular sample detected")
@each(FAMILIES)
def test_masked_values_reach_nothing(make):
    x = raw(4)
    value = draw(make(x))
    broken = value.clone()
    broken[1], broken[3] = math.nan if value.is_floating_point() else 10**6, -7

    def truth(x):
        return torch.where(MASK, make(x).log_prob(value), 0)

    def plain(x):
        return tt.observe(make(x), broken, MASK)

    def plated(x):
        return tt.untag(tt.observe(*tt.tag((make(x), broken, MASK), "data")))

    for fn in (plain, plated):
        close(fn(x), truth(x))
        close(*[func.grad(lambda x, f=f: f(x).sum())(x) for f in (fn, truth)])


def test_a_differentiated_value_gets_no_gradient_where_it_is_masked(compiled):
    def total(x):
        return tt.observe(D.LogNormal(0.0, 1.0), tt.tag(x, "data"), tt.tag(MASK, "data")).sum(
            "data"
        )

    x = torch.tensor([1.0, math.nan, 1.0, -1.0])
    for gradient in (func.grad(total), compiled(func.grad(total))):
        assert gradient(x).tolist() == [-1, 0, -1, 0]


def test_a_mask_that_does_not_fit_is_refused():
    x = tt.tag(torch.ones(4), "data")
    with pytest.raises(tt.PlateError, match="Tag the mask"):
        tt.observe(D.Normal(0.0, 1.0), x, MASK)
    with pytest.raises(tt.PlateError, match="no event axes"):
        tt.observe(D.Dirichlet(torch.ones(4)), torch.ones(4) / 4, MASK)
    with pytest.raises(tt.PlateError, match="holds bools"):
        tt.observe(D.Normal(0.0, 1.0), x, x)


COUNTY = tt.Plate("county", 3)
HOUSES = torch.tensor([2, 0, 2, 2, 1])
INDEX = tt.tag(HOUSES, "house")


def test_take_is_indexing(compiled):
    table, other = torch.randn(3, 2, 4), tt.tag(torch.ones(2), "model")
    tree = {"a": tt.tag(table, COUNTY, "model"), "b": other, "name": "x"}
    for call in (tt.take, compiled(tt.take)):
        taken = call(tree, "county", INDEX)
        close(tt.untag(taken["a"], "house", "model"), table[HOUSES])
        assert taken["b"].plates == other.plates and taken["name"] == "x"
    per_model = tt.tag(torch.tensor([1, 2]), "model")
    close(tt.untag(tt.take(tree["a"], COUNTY, per_model)), table[[1, 2], [0, 1]])
    close(tt.untag(tt.take(tree["a"], COUNTY, 1)), table[1])
    normal = tt.take(tt.tag(D.Normal(table[:, 0, 0], 1.0), COUNTY), COUNTY, INDEX)
    close(tt.untag(normal.mean), table[HOUSES, 0, 0])
    with pytest.raises(RuntimeError, match="outside the plate"):
        compiled(tt.take)(tree, "county", INDEX - 1)


@pytest.mark.parametrize(
    ("index", "message"),
    [(INDEX - 1, "outside"), (INDEX + 1, "outside"), (HOUSES, "Tag its"), (INDEX / 1, "integer")],
)
def test_a_bad_index_is_refused(index, message):
    with pytest.raises(tt.PlateError, match=message):
        tt.take(tt.tag(torch.ones(3), COUNTY), "county", index)


def test_what_cannot_be_taken_is_refused():
    z = tt.sample("z", D.Normal(0.0, 1.0), Pathwise(2), plates=[COUNTY])
    for tree, plate, message in [
        (z.value, "z", "picks from a data plate"),
        (z, "county", r"\.value"),
        (tt.tag(text(3, 2), COUNTY), "county", "only its tensors"),
        (z.value, "state", "no plate 'state'"),
    ]:
        with pytest.raises(tt.PlateError, match=message):
            tt.take(tree, plate, INDEX)
    with pytest.raises(tt.PlateError, match=r"outside tt\.vmap"):
        tt.vmap(lambda x: tt.take(x, "county", INDEX), "z")(z.value)


@pytest.mark.parametrize("same_plate", [False, True])
def test_pathwise_draws_that_are_taken_form_joint_samples(same_plate):
    loc = torch.randn(3, requires_grad=True)
    effect = tt.sample("effect", D.Normal(tt.tag(loc, COUNTY), 1.0), Pathwise(4))
    index = torch.tensor([1, 2, 2]) if same_plate else HOUSES
    taken = tt.take(effect.value, COUNTY, tt.tag(index, COUNTY if same_plate else "house"))
    noise = tt.sample("noise", D.Bernoulli(logits=taken), Enumerate())
    cost = [noise.value * (effect.value if same_plate else 1.0), effect.value.square()]
    samples = tt.untag(effect.value, "effect", "county")
    terms = samples[:, index].sigmoid() * (samples if same_plate else 1.0)
    expected = (terms.sum(1) + samples.square().sum(1)).mean()
    found = tt.expectation(cost, effect, noise)
    close(found, expected)
    close(*[torch.autograd.grad(x, loc, retain_graph=True) for x in (found, expected)])
    close(tt.expectation(through_file(tt.tree_detach(cost)), effect, noise), expected.detach())
    summed = tt.expectation(tt.marginalize(noise.value, noise), effect)
    close(summed, (1 + (math.e - 1) * samples[:, index].sigmoid()).log().sum(1).mean())


@pytest.mark.parametrize("estimator", [Enumerate(), ScoreFunction(1), ScoreFunction(3)])
@pytest.mark.parametrize("index", [INDEX, tt.tag(torch.tensor([1, 2, 0]), COUNTY)])
def test_other_draws_in_the_plate_are_refused_and_so_are_ancestors(estimator, index):
    coin = tt.sample("coin", D.Bernoulli(0.5), estimator, plates=[COUNTY])
    child = tt.sample("child", D.Normal(coin.value, 1.0), Pathwise(2))
    for call, value, draws in [
        (tt.expectation, coin.value, [coin]),
        (tt.expectation, child.value, [coin, child]),
        (tt.marginalize, coin.value, [coin]),
        (tt.marginalize, child.value, [child]),
    ]:
        with pytest.raises(tt.PlateError, match=r"tt\.take has picked"):
            call(tt.take(value, COUNTY, index), *draws)


def test_a_draw_outside_the_plate_may_use_any_estimator():
    coin = tt.sample("coin", D.Bernoulli(0.25), Enumerate())
    values = tt.tag(torch.tensor([1.0, 2.0, 3.0]), COUNTY) * coin.value
    close(tt.expectation(tt.take(values, COUNTY, INDEX), coin), torch.tensor(12 / 4))


def test_a_hierarchical_regression_recovers_its_posterior_means():
    county, x = torch.randint(3, (30,)), torch.randn(30)
    y = torch.tensor([-1.0, 0.5, 2.0])[county] + 0.7 * x + 0.5 * torch.randn(30)
    # mean, slope ~ N(0, 1); effect ~ N(mean, 1); y ~ N(effect + slope * x, 0.5): all Gaussian.
    design = torch.cat([torch.zeros(30, 1), x[:, None], torch.eye(3)[county]], 1)
    whiten = torch.eye(5)
    whiten[2:, 0] = -1
    exact = torch.linalg.solve(whiten.T @ whiten + 4 * design.T @ design, 4 * design.T @ y)
    data = tt.tag({"county": county, "x": x, "y": y}, "house")

    def loss(loc):
        torch.manual_seed(0)  # a fixed sample, so that the optimizer can converge
        shared = tt.sample("shared", D.Normal(loc[:2], 0.1), Pathwise(100))
        effect = tt.sample("effect", D.Normal(tt.tag(loc[2:], COUNTY), 0.1), Pathwise(100))
        fitted = tt.take(effect.value, "county", data["county"]) + shared.value[1] * data["x"]
        terms = [
            D.Normal(fitted, 0.5).log_prob(data["y"]),
            D.Normal(shared.value[0], 1.0).log_prob(effect.value),
            D.Normal(0.0, 1.0).log_prob(shared.value).sum(),
            -shared.log_prob,
            -effect.log_prob,
        ]
        return -tt.expectation(terms, shared, effect)

    start = torch.zeros(5)
    step = torch.linalg.solve(func.jacrev(func.grad(loss))(start), func.grad(loss)(start))
    close(start - step, exact, rtol=0, atol=0.04)  # 4 standard errors of the samples' mean


@pytest.mark.parametrize("baseline", [None, 5.0, LeaveOneOut()])
def test_an_expectation_for_each_row(baseline):
    rows, columns = tt.Plate("row", 2, total=10), tt.Plate("column", 3, total=6)
    weights, logit = torch.randn(2, 3), torch.tensor(0.3)

    def by_row(logit, keep):
        torch.manual_seed(0)
        z = tt.sample("z", D.Bernoulli(logits=logit), ScoreFunction(4, baseline))
        u = tt.sample("u", D.Bernoulli(logits=logit), Enumerate(), plates=[rows])
        return tt.expectation(
            tt.tag(weights, rows, columns) * u.value + z.value, z, u, keep=keep
        ), z

    kept, z = by_row(logit, "row")
    assert kept.plates == (rows,)
    close(tt.untag(kept), 2 * (weights * logit.sigmoid() + tt.untag(z.value).mean()).sum(1))
    close(tt.expectation(kept), by_row(logit, ())[0])
    if not isinstance(baseline, float):  # a given baseline counts once, whatever the total
        whole = func.grad(lambda logit: by_row(logit, ())[0])(logit)
        close(func.grad(lambda logit: tt.expectation(by_row(logit, "row")[0]))(logit), whole)
