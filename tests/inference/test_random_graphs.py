"""Random small graphs of draws, against a table of all assignments."""

import math

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import treetensor as tt
from tests.inference.models import Model, Term, Variable
from tests.inference.outcomes import assert_unbiased, count_outcomes, derivatives

NESTED = ["", "a", "ab", "c"]
METHODS = {
    "coin": ["enumerate", "score", "plated", "others", "disarm"],
    "pair": ["enumerate", "number", "disarm"],
    "die": ["enumerate", "score", "unordered"],
    "sure": ["enumerate", "score"],
    "normal": ["pathwise"],
}


def some(draw, names):
    return "".join(name for name in names if draw(st.booleans()))


@st.composite
def models(draw, homes=(*NESTED, "b", "ac"), sampled=False, nested=False):
    totals = st.none() if nested else st.sampled_from([None, 1, 5])
    plates = [tt.Plate(name, draw(st.sampled_from([2, 1, 2])), draw(totals)) for name in "abc"]
    variables = []

    def within(plates):
        return [v.name for v in variables if set(v.homes) <= set(plates)]

    for name in draw(st.permutations("vwxyz"))[: draw(st.integers(2, 5))]:
        kind = draw(st.sampled_from(list(METHODS)[: 5 if sampled else 4]))
        home = draw(st.sampled_from(homes))
        methods = METHODS[kind] if sampled else ["enumerate"]
        if sampled and kind == "coin" and "a" in home and plates[0].size > 1:
            methods = ["rows", *methods]
        method = draw(st.sampled_from(methods))
        added = [*variables, Variable(name, kind, home, some(draw, within(home)), method)]
        if math.prod(Model(plates, added, []).shape()) <= 5000:
            variables = added

    terms = []
    for variable in variables:
        # A draw with children may be reached through them alone.
        if not any(variable.name in v.parents for v in variables) or draw(st.booleans()):
            wide = "".join(sorted({*variable.homes, *some(draw, "abc")}))
            others = some(draw, within(variable.homes if nested else wide))
            terms.append(Term(variable.name + others.replace(variable.name, ""), wide))
    return Model(plates, variables, [*terms, Term("", some(draw, "abc"))])


def shuffled(draws, random):
    return random.sample(list(draws.values()), len(draws))


@given(models(), st.randoms())
def test_expectation(model, random):
    def found(theta):
        terms, draws = model.run(theta)
        return tt.expectation(terms, *shuffled(draws, random))

    torch.testing.assert_close(derivatives(found, 2), derivatives(model.expected_cost, 2))


@given(models(sampled=True))
@settings(max_examples=40)
def test_expectation_with_any_estimators(model):
    assume(count_outcomes(lambda tape: model.estimate(tape, torch.tensor(0.0))) <= 5000)
    assert_unbiased(model.estimate, model.expected_cost, min(model.order(), 2))


@given(models(NESTED, nested=True), st.randoms())
def test_marginalize(model, random):
    def found(theta):
        terms, draws = model.run(theta)
        return tt.marginalize(terms, *shuffled(draws, random))

    def truth(theta):
        log_probs, cost = model.table(theta)
        return (sum(log_probs.values()) + cost).flatten().logsumexp(0)

    torch.testing.assert_close(derivatives(found, 2), derivatives(truth, 2))


@given(models(NESTED, nested=True), st.randoms())
def test_marginals(model, random):
    theta = torch.tensor(0.3)
    terms, draws = model.run(theta)
    found = tt.marginals(terms, *shuffled(draws, random))
    log_probs, cost = model.table(theta)
    posterior = (sum(log_probs.values()) + cost).flatten().softmax(0).reshape(model.shape())
    for axis, (name, row) in enumerate(model.sites()):
        expected = posterior.movedim(axis, 0).reshape(posterior.shape[axis], -1).sum(1)
        table = tt.untag(found[name], *model.variables[name].homes, name)
        torch.testing.assert_close(table[row], expected)


@given(models(["", "a", "ab"], nested=True), st.randoms(), st.data())
def test_marginalize_then_expectation(model, random, data):
    """The draws left out are closed under ancestors, and lie outside those that are summed."""
    depth = data.draw(st.integers(0, 2))
    left = []
    for v in model.variables.values():
        if len(v.homes) < depth or (
            len(v.homes) == depth and set(v.parents) <= set(left) and data.draw(st.booleans())
        ):
            left.append(v.name)

    def found(theta):
        terms, draws = model.run(theta)
        outer = [draws.pop(name) for name in left]
        inner = tt.marginalize(terms, *shuffled(draws, random))
        return tt.expectation(inner, *outer)

    def truth(theta):
        log_probs, cost = model.table(theta)
        outer = sum([log_probs.pop(name) for name in left], torch.zeros(model.shape()))
        inner = sum(log_probs.values()) + cost
        for axis, (name, _) in enumerate(model.sites()):
            if name not in left:
                inner, outer = inner.logsumexp(axis, keepdim=True), outer.narrow(axis, 0, 1)
        return (outer.exp() * inner).sum()

    torch.testing.assert_close(derivatives(found, 1), derivatives(truth, 1))
