"""A global term must never be counted once for each row."""

import pytest
import torch
from torch.distributions import Bernoulli

import treetensor as tt
from treetensor.estimators import Enumerate

ROWS = tt.tag(torch.tensor([1.0, 2.0, 3.0]), "data")


def coin(name, *plates):
    return tt.sample(name, Bernoulli(0.5), Enumerate(), plates=plates)


def test_branches_of_a_loop_must_have_the_same_data_plates():
    c, five = coin("c"), torch.tensor(5.0)
    with pytest.raises(tt.PlateError, match=r"'data'.*separate terms"):
        tt.loop(lambda heads: ROWS if heads else five)(c.value)
    terms = tt.loop(lambda heads: (ROWS, 0 * five) if heads else (0 * ROWS, five))(c.value)
    assert tt.expectation(terms, c) == 5.5


def test_branches_may_differ_in_their_draws():
    c, d = coin("c"), coin("d")
    cost = tt.loop(lambda heads: d.value if heads else torch.tensor(5.0))(c.value)
    assert tt.expectation(cost, c, d) == 2.75


def test_a_shared_term_fixes_the_total():
    u, z = coin("u", *ROWS.plates), coin("z", *ROWS.plates)
    marginal = tt.marginalize([0 * ROWS * u.value * z.value, 5.0], z)
    assert tt.expectation([marginal, 0 * ROWS], u).item() == pytest.approx(5)
    subsampled = tt.tag(torch.zeros(3), tt.Plate("data", 3, 30))
    with pytest.raises(tt.PlateError, match="total=30"):
        tt.expectation([marginal, subsampled], u)
    marginal = tt.marginalize([subsampled * u.value * z.value, 5.0], z)
    assert tt.expectation([marginal, subsampled], u).item() == pytest.approx(5)


def test_sum_to_refuses_a_mistyped_name():
    terms = tt.MultiFrameTensor(ROWS, 5.0)
    with pytest.raises(tt.PlateError, match=r"'dta'.*'data'"):
        terms.sum_to(["dta"])
    assert terms.sum_to([tt.Plate("other", 2)]) == 11
