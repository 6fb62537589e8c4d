import copy

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from treetensor import func
from treetensor.estimators import DisARM, Enumerate, LeaveOneOut, ScoreFunction

close = torch.testing.assert_close
ROWS = tt.Plate("data", 2)


def coin(name, p=0.25, estimator=None, plates=()):
    return tt.sample(name, D.Bernoulli(p), estimator or Enumerate(), plates=plates)


def test_a_global_cost_counts_once():
    rows = tt.tag(torch.tensor([1.0, 2.0, 3.0]), "data")
    for cost in (
        [5, rows],
        {"a": torch.tensor(5.0), "b": (rows, None)},
        tt.MultiFrameTensor(5, rows),
    ):
        assert tt.expectation(cost) == 11
    assert tt.expectation([]) == 0


def test_a_row_that_stands_for_ten_scales_the_cost_and_not_the_score():
    row = tt.Plate("data", 1, total=10)

    def loss(p, estimator):
        z = coin("z", p, estimator, [row])
        return tt.expectation(3 * z.value, z)

    close(func.grad(loss)(torch.tensor(0.25), Enumerate()), torch.tensor(30.0))
    assert 29 < func.grad(loss)(torch.tensor(0.25), ScoreFunction(100_000)) < 31


def test_sum_to_twice_gives_the_same():
    terms = tt.MultiFrameTensor(tt.tag(torch.ones(2, 3), "a", "b"), tt.tag(torch.ones(2), "a"))
    assert terms.sum_to([]) == terms.sum_to([]) == tt.expectation(terms) == 8
    assert [tt.untag(term).shape for _, term in terms.items()] == [(2, 3), (2,)]


def test_a_plate_takes_its_namesakes_total_across_terms():
    z = coin("z", plates=[ROWS])
    scaled = tt.tag(torch.ones(2), tt.Plate("data", 2, total=20))
    assert tt.expectation([z.value, scaled], z) == tt.expectation([scaled, z.value], z) == 25
    with pytest.raises(tt.PlateError, match="two plates"):
        tt.expectation([scaled, tt.tag(torch.ones(2), tt.Plate("data", 2, total=3))])


@pytest.mark.parametrize("estimator", [Enumerate(), ScoreFunction(2, LeaveOneOut()), DisARM()])
def test_an_empty_plate_adds_nothing(estimator):
    z = coin("z", estimator=estimator, plates=[tt.Plate("data", 0, total=5)])
    assert tt.expectation([z.value, 2], z) == 2


def test_numbers_and_integers_keep_double_precision():
    z = coin("z", torch.tensor(0.25))
    torch.set_default_dtype(torch.float32)
    assert tt.expectation([0.1, torch.zeros((), dtype=torch.float64)]) == 0.1
    assert tt.expectation(z.value.long() * (2**24 + 1), z) == (2**24 + 1) / 4
    assert tt.expectation(z.value > 0, z) == 0.25


def test_rows_are_coupled_by_a_joint_variable_only():
    z = coin("z", plates=[ROWS])
    for mix in [
        lambda: z.value * z.value.sum("data"),
        lambda: z.value.mean("z"),
        lambda: tt.reduce(lambda x: x.sum(0), ["data"])(z.value),
        lambda: tt.MultiFrameTensor(z.value).sum_to(["z"]),
        lambda: tt.MultiFrameTensor(z.value).sum_to(["data"]),
        lambda: tt.untag(z.value, "data"),
    ]:
        with pytest.raises(tt.PlateError, match="'z'"):
            mix()
    joint = coin("z", torch.full((2,), 0.25))
    close(tt.expectation(joint.value[0] * joint.value.sum(), joint), torch.tensor(0.625 / 2))


def test_refusals():
    y, other = coin("y", plates=[ROWS]), coin("other")
    z = coin("z", 0.1 + y.value / 2)
    rowless = tt.tag(torch.ones(2), y.plate)
    for cost, draws, message in [
        (y.value, [], r"\['y'\], but their draws were not given"),
        (z.value, [z], r"\['y'\], but their draws were not given"),
        (y.value, [y, other], "Nothing in the cost depends on the draw 'other'"),
        (y.value, [y, z], "Nothing in the cost depends on the draw 'z'"),
        (tt.untag(other.value).sum(), [other], "Nothing in the cost"),
        (y.value, [y, y], "Two draws are named 'y'"),
        (y.value, [coin("y")], "Two draws are named 'y'"),
        (y.value, [coin("y", estimator=ScoreFunction(3), plates=[ROWS])], "two plates"),
        ({"loss": y.value * torch.ones(3)}, [y], "loss.*a scalar for each element"),
        (y, [y], "for a draw, its .value"),
        (["text"], [], "Pass tensors"),
    ]:
        with pytest.raises(tt.PlateError, match=message):
            tt.expectation(cost, *draws)
    with pytest.raises(tt.PlateError, match="but not the plate 'data'"):
        tt.expectation(rowless, y)
    with pytest.raises(TypeError, match=r"\*draws"):
        tt.expectation(z.value, [y, z])


def test_a_sampled_child_cannot_outlive_its_parent():
    y = coin("y")
    z = coin("z", 0.1 + y.value / 2, ScoreFunction(3))
    with pytest.raises(tt.PlateError, match="sampled for each outcome of 'y'"):
        tt.expectation(tt.marginalize(z.value, y), y, z)


def test_a_baseline_may_depend_on_ancestors_only():
    def loss(logit, source):
        draws = {"other": coin("other"), "x": coin("x", estimator=ScoreFunction(3))}
        y = coin("y", 0.1 + draws["x"].value / 2)
        baseline = ScoreFunction(baseline=draws[source].value)
        z = tt.sample("z", D.Bernoulli(logits=logit * y.value), baseline)
        terms = [draws["x"].value + 0 * z.value, draws["other"].value]
        return tt.expectation(terms, z, y, *draws.values())

    close(func.grad(loss)(torch.tensor(0.3), "x"), torch.tensor(0.0))
    with pytest.raises(tt.PlateError, match="baseline of 'z' depends on the draw 'other'"):
        loss(torch.tensor(0.3), "other")


def test_a_draw_is_not_returned_from_vmap():
    with pytest.raises(tt.PlateError, match="Draw"):
        tt.vmap(lambda p: coin("z", p))(tt.tag(torch.rand(2), "data"))


def test_a_name_that_is_used_twice_cannot_form_a_circle():
    y = coin("y", 0.1 + coin("z").value / 2)
    z = coin("z", 0.1 + y.value / 2)
    with pytest.raises(tt.PlateError, match="Two draws are named 'z'"):
        tt.expectation(z.value, y, z)
    y, z = copy.deepcopy([y, z])  # copies do not know which draw they came from
    with pytest.raises(tt.PlateError, match="in a circle"):
        tt.expectation(z.value, y, z)


def test_magic_box_has_the_derivatives_of_a_probability_ratio():
    x = torch.tensor(0.5)
    assert tt.magic_box(x.sin()) == 1
    ratio = torch.func.hessian(lambda y: (y.sin() - x.sin()).exp())(x)
    close(torch.func.hessian(lambda y: tt.magic_box(y.sin()))(x), ratio)
    assert tt.untag(tt.magic_box(tt.tag(torch.randn(2), "data"))).tolist() == [1, 1]


def test_dice_sums_the_ancestors_down_to_the_context():
    y = coin("y")
    z = coin("z", 0.1 + y.value / 2, plates=[tt.Plate("data", 2, total=9)])
    dice = tt.Dice(z, y)
    p = 0.75 * 0.1 + 0.25 * 0.6
    close(tt.untag(dice.in_context(z.value.plates)), torch.tensor([[1 - p, p]] * 2))
    close(tt.untag(dice.in_context("y")), torch.tensor([0.75, 0.25]))
    assert dice.in_context([]) == 1
    close(dice.expectation(z.value), torch.tensor(9 * p))
    assert repr(dice) == "Dice('y', 'z')"


def test_dice_weights_give_the_expectations_derivatives():
    def loss(logit, by_hand):
        torch.manual_seed(1)
        y = tt.sample("y", D.Bernoulli(logits=logit), ScoreFunction(3), plates=[ROWS])
        z = tt.sample("z", D.Bernoulli(logits=logit * y.value), Enumerate())
        cost = (z.value + logit) ** 2
        if by_hand:
            return tt.untag(tt.Dice(y, z).in_context(cost.plates) * cost).sum()
        return tt.expectation(cost, y, z)

    for transform in (func.grad, lambda f: func.grad(func.grad(f))):
        close(transform(loss)(torch.tensor(0.3), True), transform(loss)(torch.tensor(0.3), False))


@pytest.mark.parametrize(
    "estimator", [DisARM(), ScoreFunction(baseline=1.0), ScoreFunction(2, LeaveOneOut())]
)
def test_dice_refuses_what_is_not_a_plain_weight(estimator):
    y = coin("y", estimator=estimator)
    z = coin("z", 0.1 + y.value / 2)
    with pytest.raises(tt.PlateError, match=r"'y'.*not a plain weight"):
        tt.Dice(y, z).in_context("z")


def test_dice_refuses_a_bad_context():
    y = coin("y", plates=[ROWS])
    z = coin("z", 0.1 + y.value / 2)
    for plates, message in [
        (["typo"], "No draw has or lives in a plate 'typo'"),
        (["z"], "but not the plate 'data'"),
        (["z", "data"], "their draws were not given"),
    ]:
        with pytest.raises(tt.PlateError, match=message):
            tt.Dice(z).in_context(plates)
