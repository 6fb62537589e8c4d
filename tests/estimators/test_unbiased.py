"""Each estimator, summed over all its outcomes, gives the true value and derivatives."""

import itertools

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.inference.models import Model, Term, Variable
from tests.inference.outcomes import assert_unbiased, average, derivatives
from treetensor.estimators import Enumerate, LeaveOneOut

ROWS = tt.Plate("a", 2, total=7)
KINDS = {
    "enumerate": "die",
    "score": "die",
    "number": "coin",
    "tensor": "coin",
    "plated": "coin",
    "others": "coin",
    "rows": "coin",
    "disarm": "coin",
    "unordered": "die",
    "rao": "die",
    "pathwise": "normal",
    "gumbel": "coin",
}
SCORES = ["score", "score2", "number", "tensor", "plated", "others", "others3", "rows", "rows2"]
SINGLES = [
    *itertools.product(["enumerate", *SCORES], ["coin", "die", "pair"]),
    *itertools.product(["disarm", "disarm2"], ["coin", "pair"]),
    *itertools.product(["unordered", "unordered1", "rao", "rao2", "vimco"], ["coin", "die"]),
    ("pathwise2", "normal"),
]


def check(plates, variables, terms):
    model = Model(plates, variables, terms)
    assert_unbiased(model.estimate, model.expected_cost, model.order())


@pytest.mark.parametrize(("method", "kind"), SINGLES)
def test_a_draw_in_a_subsampled_plate(method, kind):
    terms = [Term("z", "a"), Term("z", "ab"), Term("")]
    check([ROWS, tt.Plate("b", 2, total=1)], [Variable("z", kind, "a", "", method)], terms)


@pytest.mark.parametrize(("method", "kind"), [x for x in SINGLES if "rows" not in x[0]])
def test_a_draw_that_all_rows_share(method, kind):
    check([ROWS], [Variable("z", kind, "", "", method)], [Term("z", "a"), Term("z"), Term("", "a")])


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(KINDS, KINDS)))
def test_each_pair_nested_in_a_plate(outer, inner):
    variables = [
        Variable("y", KINDS[outer], "a", "", outer),
        Variable("z", KINDS[inner], "a", "y", inner),
    ]
    check([ROWS], variables, [Term("y", "a"), Term("z", "a"), Term("yz", "a")])


@pytest.mark.parametrize("outer", ["enumerate", "plated", "others", "disarm", "unordered"])
@pytest.mark.parametrize("inner", ["enumerate", "plated", "others", "rows", "disarm", "unordered"])
def test_a_global_parent_of_local_draws(outer, inner):
    variables = [
        Variable("y", KINDS[outer], "", "", outer),
        Variable("z", KINDS[inner], "a", "y", inner),
    ]
    check([ROWS], variables, [Term("y"), Term("z", "a")])


@pytest.mark.parametrize(("outer", "inner"), [("rao", "others"), ("others", "rao"), ("rao", "rao")])
def test_rao_blackwell_with_a_global_parent(outer, inner):
    test_a_global_parent_of_local_draws(outer, inner)


@pytest.mark.parametrize("method", ["rows", "plated"])
def test_a_rollout_with_a_baseline_at_each_step(method):
    steps = [Variable(z, "coin", "a", y, method) for y, z in [("", "x"), ("x", "y"), ("y", "z")]]
    check([tt.Plate("a", 3)], steps, [Term(z, "a") for z in "xyz"])


@pytest.mark.parametrize("method", ["disarm", "unordered"])
def test_a_biased_second_derivative_is_refused(method):
    model = Model([], [Variable("z", KINDS[method], "", "", method)], [Term("z")])
    with pytest.raises(ValueError, match=r"Second derivatives .* are biased"):
        assert_unbiased(model.estimate, model.expected_cost, 2)


def test_the_harness_sees_a_biased_derivative():
    def with_no_score(tape, theta):
        value, _ = tape.independent(D.Bernoulli(logits=theta), 1)
        return value.sum() * theta

    def truth(theta):
        return theta.sigmoid() * theta

    assert_unbiased(with_no_score, truth, 0)
    with pytest.raises(AssertionError, match="not close"):
        assert_unbiased(with_no_score, truth, 1)


@pytest.mark.parametrize("k", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("spread", [1.0, 4.0])
@pytest.mark.parametrize("family", [D.Categorical, D.OneHotCategorical])
def test_unordered_sets_of_each_size(k, spread, family):
    logits, slopes, costs = torch.randn(3, 5)

    def model(tape, theta):
        z = tt.sample("z", family(logits=spread * logits + theta * slopes), tape.unordered(k))
        cost = costs[z.value] if family is D.Categorical else z.value @ costs
        return tt.expectation((cost + theta) ** 2, z)

    def truth(theta):
        return (spread * logits + theta * slopes).softmax(0) @ (costs + theta) ** 2

    assert_unbiased(model, truth, 1)


@pytest.mark.parametrize("method", ["enumerate", "others", "disarm", "unordered"])
def test_a_loop_branches_on_the_outcomes(method):
    def model(tape, theta):
        make = {
            "enumerate": Enumerate,
            "others": lambda: tape.score(2, LeaveOneOut()),
            "disarm": tape.disarm,
            "unordered": lambda: tape.unordered(2),
        }[method]

        def branch(y):
            if y == 0:
                return theta**3
            z = tt.sample("z", D.Bernoulli(logits=2 * theta), Enumerate())
            return tt.expectation((z.value + theta).exp(), z)

        y = tt.sample("y", D.Bernoulli(logits=theta), make())
        return tt.expectation(tt.loop(branch)(y.value), y)

    def truth(theta):
        p, q = theta.sigmoid(), (2 * theta).sigmoid()
        return (1 - p) * theta**3 + p * ((1 - q) * theta.exp() + q * (1 + theta).exp())

    order = 3 if method in ("enumerate", "others") else 1
    found = derivatives(lambda t: average(lambda tape: model(tape, t), branching=True), order)
    torch.testing.assert_close(found, derivatives(truth, order))


def test_the_second_derivative_with_leave_one_out_averages_zero():
    def model(tape, logit):
        z = tt.sample("z", D.Bernoulli(logits=logit), tape.score(2, LeaveOneOut()))
        return tt.expectation(z.value + 10, z)

    found = derivatives(lambda logit: average(lambda tape: model(tape, logit)), 2, at=0.0)
    torch.testing.assert_close(found, torch.tensor([10.5, 0.25, 0.0]))
