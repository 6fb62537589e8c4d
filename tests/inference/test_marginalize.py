import math

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from treetensor import func
from treetensor.estimators import (
    DisARM,
    Enumerate,
    GumbelSoftmax,
    Pathwise,
    ScoreFunction,
    UnorderedSet,
)

close = torch.testing.assert_close
ROWS = tt.Plate("data", 3, total=12)


def coin(name, plates=(), estimator=None):
    return tt.sample(name, D.Bernoulli(0.25), estimator or Enumerate(), plates=plates)


def by_hand(x):
    return (0.75 + 0.25 * x.exp()).log()


def test_rows_are_scaled_unless_they_are_kept():
    x, z = torch.randn(3), coin("z", [ROWS])
    term = z.value * tt.tag(x, "data")
    close(tt.marginalize([term, 2], z), 4 * by_hand(x).sum() + 2)
    kept = tt.marginalize(term, z, keep="data")
    assert kept.plates == (ROWS,)
    close(tt.untag(kept), by_hand(x))
    close(tt.untag(tt.marginals(term, z)["z"])[:, 1], (x - math.log(3)).sigmoid())


def test_without_terms_or_draws():
    close(tt.marginalize([], coin("z", [ROWS])), torch.tensor(0.0))
    assert tt.marginalize([]) == 0 and tt.marginals([]) == {}
    assert tt.marginalize(tt.MultiFrameTensor(1.0, tt.tag(torch.ones(3), ROWS))) == 13


def test_a_global_term_counts_once_beside_a_local_draw_that_is_left_out():
    y, z = coin("y", [ROWS]), coin("z", [ROWS])
    inner = tt.marginalize([y.value * z.value, 5.0], z)
    assert [plate.name for plate in inner.plates] == ["data", "y"]
    close(tt.expectation(inner, y), 12 * 0.25 * by_hand(torch.tensor(1.0)) + 5)


def test_marginals_are_conditioned_on_a_draw_that_is_left_out():
    x, y, z = torch.randn(3), tt.sample("y", D.Normal(0.0, 1.0), Pathwise(4)), coin("z", [ROWS])
    found = tt.marginals(z.value * y.value * tt.tag(x, "data"), z)["z"]
    expected = (torch.outer(x, tt.untag(y.value)) - math.log(3)).sigmoid()
    close(tt.untag(found, "data", "y", "z")[..., 1], expected)


def test_marginals_are_differentiable_and_need_no_grad_mode():
    def posterior(x):
        z = coin("z")
        return tt.untag(tt.marginals(z.value * x, z)["z"])[1]

    x = torch.tensor(0.4)
    p = (x - math.log(3)).sigmoid()
    close(func.grad(posterior)(x), p * (1 - p))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            close(posterior(x), p)


def test_pathwise_draws_give_the_importance_weighted_bound():
    x, mean = torch.randn(3), torch.randn(3, requires_grad=True)
    z = tt.sample("z", D.Normal(tt.tag(mean, ROWS), 1.0), Pathwise(5))
    term = D.Normal(z.value, 0.5).log_prob(tt.tag(x, "data")) - z.log_prob
    value = tt.untag(z.value, "z", "data")
    ratio = D.Normal(value, 0.5).log_prob(x) - D.Normal(mean, 1.0).log_prob(value)
    found, expected = tt.marginalize(term, z), 4 * ratio.exp().mean(0).log().sum()
    close(found, expected)
    close(*[torch.autograd.grad(y, mean, retain_graph=True) for y in (found, expected)])
    close(tt.untag(tt.marginals(term, z)["z"], "z", "data"), ratio.softmax(0))


def test_a_pathwise_child_has_marginals_for_each_outcome_of_its_parent():
    y = tt.sample("y", D.Categorical(torch.tensor([0.5, 0.0, 0.5])), Enumerate())
    z = tt.sample("z", D.Normal(y.value * 1.0, 1.0), Pathwise(4))
    value = tt.untag(z.value, "y", "z")
    close(tt.marginalize(z.value, z, y), value[::2].exp().mean().log())
    found = tt.untag(tt.marginals(z.value, z, y)["z"], "y", "z")
    close(found, value.softmax(1) * torch.tensor([[1], [0], [1]]))


def test_an_impossible_outcome_adds_nothing():
    def total(x):
        z = tt.sample("z", D.Bernoulli(0.0), Enumerate())
        return tt.marginalize([x * (1 - z.value), z.log_prob], z)

    close(func.grad_and_value(total)(torch.tensor(2.0)), (torch.tensor(1.0), torch.tensor(2.0)))


def test_impossible_data_have_no_posterior():
    z = coin("z")
    assert tt.marginalize(z.value - math.inf, z) == -math.inf
    assert tt.untag(tt.marginals(z.value - math.inf, z)["z"]).isnan().all()


@pytest.mark.parametrize("call", [tt.marginalize, tt.marginals])
@pytest.mark.parametrize("estimator", [ScoreFunction(), DisARM(), GumbelSoftmax(), UnorderedSet(2)])
def test_other_estimators_are_refused(call, estimator):
    z = coin("z", estimator=estimator)
    with pytest.raises(tt.PlateError, match=f"'z' uses {type(estimator).__name__}"):
        call(z.value, z)


def test_refusals():
    a, b = coin("y", [tt.Plate("a", 2)]), coin("z", [tt.Plate("b", 2)])
    top, none = coin("top"), coin("none", [tt.Plate("empty", 0)])
    rows = tt.tag(torch.ones(3), ROWS)
    for terms, draws, keep, message in [
        (a.value * b.value, [a, b], (), r"\['a', 'b'\] do not nest"),
        (top.value * rows, [top], (), "'data' is subsampled"),
        (top.value * a.value, [top, a], "a", "share the draw 'top'"),
        (top.value * a.value, [top], (), "share the draw 'top'"),
        ([a.value, 1.0], [a], "a", "outside the kept plate 'a'"),
        ([a.value, 1.0], [], "a", "outside the kept plate 'a'"),
        ([none.value, 1.0], [], (), "no rows"),
        (a.value, [a], "typo", "keep names 'typo'"),
        (a.value, [a], "y", "keep names 'y'"),
        (a.value, [a], [tt.Plate("a", 5)], "two plates"),
        (a.value, [a, a], (), "Two draws"),
        (a.value * torch.ones(2), [a], (), "a scalar for each element"),
    ]:
        with pytest.raises(tt.PlateError, match=message):
            tt.marginalize(terms, *draws, keep=keep)
