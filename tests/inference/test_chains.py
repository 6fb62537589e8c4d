"""Chains against the list of all their paths."""

import math
import pickle

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Bernoulli, Categorical, Normal, OneHotCategorical

import treetensor as tt
from tests.inference.paths import Case, all_paths, build, parameters
from tests.io.support import through_file
from treetensor import func
from treetensor.estimators import Enumerate, Pathwise, ScoreFunction

close = torch.testing.assert_close
EVERYTHING = Case(varying=True, crf=True, second="fed", switch=True, mixture=True, features=True)
CASES = [
    Case(),
    Case(masked=False, crf=True, states=3),
    Case(mask=((False, True, True), (False, False, False)), mixture=True, second="joined"),
    EVERYTHING,
]


@st.composite
def cases(draw):
    steps = draw(st.integers(1, 3))
    mask = draw(st.lists(st.tuples(*[st.booleans()] * steps), min_size=1, max_size=2))
    flags = {
        name: draw(st.booleans()) for name in "masked varying crf switch mixture features".split()
    }
    second = draw(st.sampled_from(["", "", "free", "joined", "fed"]))
    return Case(tuple(mask), draw(st.integers(1, 3)), second=second, **flags)


def for_random_models(test):
    for case in CASES:
        test = example(case)(test)
    return settings(max_examples=30)(given(cases())(test))


def log_likelihood(case, p):
    terms, draws = build(case, p)
    return tt.untag(tt.marginalize(terms, *draws, keep="sequence"))


def true_log_likelihood(case, p):
    return torch.stack([(x[1] + x[2].sum(1)).logsumexp(0) for x in all_paths(case, p)])


def expected_terms(case, p):
    terms, draws = build(case, p)
    return tt.untag(tt.expectation(terms, *reversed(draws), keep=["sequence", "time"]))


def true_expected_terms(case, p):
    return torch.stack([prior.exp() @ terms for _, prior, terms, _ in all_paths(case, p)])


def with_gradient(fn, case):
    def weighted(p):
        value = fn(case, p)
        return (value * torch.ones_like(value).cumsum(0).cumsum(-1)).sum(), value

    return func.grad(weighted, has_aux=True)


PAIRS = [(log_likelihood, true_log_likelihood), (expected_terms, true_expected_terms)]


@pytest.mark.parametrize(("ours", "truth"), PAIRS)
@for_random_models
def test_values_and_gradients(ours, truth, case):
    p = parameters(case)
    close(with_gradient(ours, case)(p), with_gradient(truth, case)(p))


@for_random_models
def test_marginals_and_best_paths(case):
    p = parameters(case)
    terms, draws = build(case, p)
    marginals, best = tt.marginals(terms, *draws), tt.most_likely(terms, *draws)
    assert list(marginals) == list(best) == [draw.plate.name for draw in draws]
    for row, (values, prior, costs, real) in enumerate(all_paths(case, p)):
        joint = prior + costs.sum(1)
        for name in best:
            places = ("sequence",) if name == "c" else ("sequence", "time")
            assert tuple(plate.name for plate in best[name].plates) == places
            found, path = tt.untag(marginals[name], *places, name)[row], tt.untag(best[name])[row]
            found, path = (found, path) if name == "c" else (found[real], path[real])
            hot = torch.nn.functional.one_hot(values[name], found.shape[-1]).double()
            close(found, torch.tensordot(joint.softmax(0), hot, 1))
            assert path.tolist() == values[name][joint.argmax()].tolist()


@pytest.mark.parametrize("case", CASES)
def test_the_law_of_posterior_samples(case):
    p, count = tt.tree_map(lambda x: x / 2, parameters(case)), 20000
    terms, draws = build(case, p)
    samples = tt.posterior_sample(terms, *draws, plates=[tt.Plate("draw", count)])
    for row, (values, prior, costs, real) in enumerate(all_paths(case, p)):
        drawn = {name: tt.untag(value)[:, row] for name, value in samples.items()}
        drawn = [x[:, None] if name == "c" else x[:, real] for name, x in drawn.items()]
        listed = [values[name].reshape(len(prior), -1) for name in samples]
        drawn, listed = torch.cat(drawn, 1), torch.cat(listed, 1)
        digits = 3 ** torch.arange(listed.shape[1])
        codes, order = (listed * digits).sum(1).sort()
        seen = torch.searchsorted(codes, (drawn * digits).sum(1)).bincount(minlength=len(codes))
        expected = count * (prior + costs.sum(1)).softmax(0)[order]
        assert stats.chisquare(seen, expected).pvalue > 1e-3


def everything(case, p):
    terms, draws = build(case, p)
    found = [fn(terms, *draws) for fn in (tt.marginals, tt.most_likely)]
    return with_gradient(log_likelihood, case)(p), with_gradient(expected_terms, case)(p), found


@pytest.mark.parametrize("case", [Case(crf=True), EVERYTHING])
def test_under_vmap(case):
    rows = [parameters(case) for _ in range(2)]
    mapped = func.vmap(lambda p: everything(case, p))(tt.stack(rows))
    assert tt.tree_allclose(mapped, tt.stack([everything(case, p) for p in rows]))

    def draw(p):
        terms, draws = build(case, p)
        return tt.posterior_sample(terms, *draws, plates=[tt.Plate("draw", 50)])["z"]

    twice = tt.untag(func.vmap(draw, randomness="different")(tt.stack([rows[0]] * 2)))
    assert not torch.equal(twice[..., 0], twice[..., 1])


@pytest.mark.slow
def test_compiled(compiled):
    case = Case(crf=True, mixture=True, varying=True)

    def run(p):
        terms, draws = build(case, p)
        return everything(case, p), tt.posterior_sample([100 * x for x in terms], *draws)["z"]

    p = parameters(case)
    assert tt.tree_allclose(compiled(run)(p), run(p))


@pytest.mark.parametrize(("ours", "truth"), PAIRS)
def test_second_derivatives(ours, truth):
    case = Case(crf=True, mixture=True)
    p = parameters(case)
    hessians = [
        func.hessian(lambda moves, fn=fn: fn(case, {**p, "moves": moves}).sum())(p["moves"])
        for fn in (ours, truth)
    ]
    close(*hessians)


TIME, MOVES = tt.Plate("time", 3), torch.tensor([[0.9, 0.1], [0.3, 0.7]], dtype=torch.float64)


def simple(along=TIME, shift=0.0, **options):
    first = Categorical(MOVES[1])
    return tt.chain("z", first, lambda i: Categorical(MOVES[i] + shift), along=along, **options)


def test_log_prob_and_previous():
    z = simple(tt.Plate("time", 4), mask=tt.tag(torch.tensor([False, True, False, True]), "time"))
    table = tt.untag(z.log_prob, "time", "z.previous", "z")
    zeros = torch.zeros(2, 2)
    close(table, torch.stack([zeros, MOVES[1].log().expand(2, 2), zeros, MOVES.log()]))
    stayed = tt.expectation((z.previous == z.value).double(), z, keep="time")
    close(tt.untag(stayed), torch.tensor([1, 1, 1, 0.3 * 0.9 + 0.7 * 0.7]))
    entropies = Categorical(MOVES).entropy()
    close(-tt.expectation(z.log_prob, z), entropies[1] + MOVES[1] @ entropies)
    assert isinstance(z, tt.Draw)


@pytest.mark.parametrize("family", ["bernoulli", "one_hot"])
def test_other_enumerable_states(family):
    emit = tt.tag(torch.randn(3), TIME)
    if family == "bernoulli":
        z = tt.chain("z", Bernoulli(0.7), lambda on: Bernoulli(0.1 + 0.6 * on), along=TIME)
    else:
        first = OneHotCategorical(MOVES[1])
        z = tt.chain("z", first, lambda hot: OneHotCategorical(hot @ MOVES), along=TIME)
    on, plain = z.value if family == "bernoulli" else z.value[1], simple()
    close(tt.marginalize(emit * on, z), tt.marginalize(emit * plain.value, plain))
    best = tt.untag(tt.most_likely(emit * on, z)["z"])
    expected = tt.untag(tt.most_likely(emit * plain.value, plain)["z"]).double()
    close(best if family == "bernoulli" else best[:, 1], expected)


def test_a_chain_with_no_steps():
    z = simple(tt.Plate("time", 0), plates=[tt.Plate("sequence", 2)])
    term = 3.0 * z.value
    assert tt.untag(tt.marginalize(term, z, keep="sequence")).tolist() == [0, 0]
    assert tt.expectation(term, z) == 0
    assert tt.untag(tt.most_likely(term, z)["z"]).shape == (2, 0)


@pytest.mark.parametrize("estimator", [Pathwise(3), ScoreFunction(3)])
def test_a_sampled_parameter(estimator):
    theta = tt.sample("theta", Normal(0.0, 0.3), estimator)
    emit = tt.tag(torch.randn(3), TIME)

    def results(shift, *others):
        z = simple(shift=shift.abs())
        term = emit * z.value * shift
        found = tt.marginalize(term, z), tt.most_likely(term, z)["z"], tt.marginals(term, z)["z"]
        return found, tt.expectation(term, z, *others)

    found, mean = results(theta.value, theta)
    each = [results(shift) for shift in tt.untag(theta.value)]
    assert tt.tree_allclose(tt.untag(found, "theta"), tt.stack([x[0] for x in each]))
    close(mean, torch.stack([x[1] for x in each]).mean())


def test_a_chain_within_each_step_of_another():
    words, emit = tt.Plate("word", 2), torch.randn(3, 2, 2)
    outer = simple(plates=())
    first = Categorical(MOVES[outer.value])
    inner = tt.chain("w", first, lambda i: Categorical(MOVES[i]), along=words)
    term = tt.tag(emit, TIME, words)[inner.value]
    scores = emit.exp()
    per_state = (scores[:, 0] * (scores[:, 1] @ MOVES.T)) @ MOVES.T
    expected = tt.marginalize(tt.tag(per_state.log(), TIME)[outer.value], outer)
    close(tt.marginalize(term, outer, inner), expected)
    states = torch.stack(
        [MOVES[1] @ MOVES.matrix_power(t + 1 + w) for t in range(3) for w in (0, 1)]
    )
    close(tt.expectation(term, inner, outer), (states.view(3, 2, 2) * emit).sum())


def test_a_chain_is_a_node():
    case = Case(crf=True, varying=True)
    terms, (z,) = build(case, parameters(case))
    for copy in (tt.tree_map(torch.clone, z), through_file(z), pickle.loads(pickle.dumps(z))):
        close(tt.marginalize(terms, copy), tt.marginalize(terms, z))
        close(tt.expectation(terms, copy), tt.expectation(terms, z))
        assert tt.tree_allclose(tt.most_likely(terms, copy), tt.most_likely(terms, z))


def test_a_generator_leaves_the_global_stream_alone():
    z, before = simple(tt.Plate("time", 50)), torch.get_rng_state()
    paths = [
        tt.posterior_sample([], z, generator=torch.Generator().manual_seed(i)) for i in (0, 0, 1)
    ]
    assert tt.tree_allclose(paths[0], paths[1]) and not tt.tree_allclose(paths[0], paths[2])
    assert torch.equal(before, torch.get_rng_state())


def test_on_the_meta_device():
    torch.distributions.Distribution.set_default_validate_args(False)
    found = everything(EVERYTHING, tt.tree_to(parameters(EVERYTHING), "meta"))
    assert all(x.is_meta for x in tt.tree_leaves(found))


def per_step(estimator, **options):
    return tt.sample("w", Bernoulli(0.5), estimator, plates=[TIME], **options)


def fed_by(w, call, *others):
    z = simple(shift=w.value)
    return call(1.0 * z.value, z, *others)


def term_with(w, call, *others, **options):
    z = simple(**options)
    return call(w.value * z.value, z, *others)


def on(call, z, *terms, **options):
    return call([1.0 * z.value, *terms], z, **options)


ROWS, SUBSAMPLED = [tt.Plate("sequence", 2)], tt.Plate("time", 3, total=30)
MISUSES = [
    ("has a total", lambda: simple(SUBSAMPLED)),
    ("has a total", lambda: on(tt.marginalize, simple(), tt.tag(torch.ones(3), SUBSAMPLED))),
    ("has a total", lambda: on(tt.expectation, simple(), tt.tag(torch.ones(3), SUBSAMPLED))),
    ("no separate likelihoods", lambda: on(tt.marginalize, simple(), keep="time")),
    ("affects all later steps", lambda: fed_by(per_step(Enumerate()), tt.marginalize)),
    ("affects all later", lambda: fed_by(w := per_step(ScoreFunction(2)), tt.expectation, w)),
    ("affects all later", lambda: fed_by(per_step(ScoreFunction(1)), tt.most_likely)),
    ("step by step", lambda: term_with(per_step(ScoreFunction(2)), tt.marginalize)),
    ("step by step", lambda: term_with(w := per_step(Enumerate()), tt.marginalize, w, plates=ROWS)),
    ("would mix the rows", lambda: (1.0 * simple().value).cumsum("time")),
    ("holds bools", lambda: simple(mask=tt.tag(torch.ones(3), TIME))),
    ("Tag its axes", lambda: simple(mask=torch.ones(3, dtype=torch.bool))),
    ("from data alone", lambda: simple(mask=per_step(Enumerate()).value > 0)),
    (
        "one step only",
        lambda: tt.chain("z", Bernoulli(tt.tag(torch.ones(3), TIME)), Bernoulli, along=TIME),
    ),
    (
        "same outcomes",
        lambda: tt.chain("z", Categorical(MOVES[0]), lambda _: Bernoulli(0.5), along=TIME),
    ),
    ("no plain weight", lambda: tt.Dice(simple()).in_context(["time"])),
    ("does not list", lambda: tt.most_likely(0.0, per_step(ScoreFunction(2)))),
    ("new plates", lambda: on(tt.posterior_sample, simple(), plates=[TIME])),
    ("outside the kept plate", lambda: on(tt.expectation, simple(), 1.0, keep="time")),
    ("the limit is", lambda: (z := simple(tt.Plate("time", 2**27))).value * z.previous),
]


@pytest.mark.parametrize(("message", "call"), MISUSES)
def test_a_misuse_is_refused(message, call):
    with pytest.raises(tt.PlateError, match=message):
        call()


@pytest.mark.parametrize("call", [tt.most_likely, tt.posterior_sample])
def test_impossible_data_has_no_posterior(call):
    for z in (simple(), per_step(Enumerate())):
        with pytest.raises(ValueError, match="No values of the draws are possible"):
            call(0 * z.value + tt.tag(torch.tensor([0, -math.inf, 0]), TIME), z)
