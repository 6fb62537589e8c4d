"""Every estimator, and chains with their decoding."""

import torch
from torch import distributions as D

import treetensor as tt
from tests.stand_in.device import counting_waits, no_float64, no_waits
from tests.stand_in.support import as_on_the_cpu, as_on_the_cpu_for, check, randn
from treetensor import estimators as E
from treetensor import func, random


def coin(x):
    return D.Bernoulli(logits=x)


def die(x):
    return D.OneHotCategorical(logits=x)


def normal(x):
    return D.Normal(x, x.exp())


DRAWS = {
    "Pathwise": (normal, E.Pathwise(2)),
    "path_only": (normal, E.Pathwise(2, path_only=True)),
    "Enumerate": (coin, E.Enumerate()),
    "Enumerate_categories": (die, E.Enumerate()),
    "ScoreFunction": (coin, E.ScoreFunction(2, torch.tensor(1.0))),
    "LeaveOneOut": (die, E.ScoreFunction(2, E.LeaveOneOut())),
    "LeaveOneOut_over": (coin, E.ScoreFunction(1, E.LeaveOneOut("data"))),
    "DisARM": (coin, E.DisARM(2)),
    "UnorderedSet": (die, E.UnorderedSet(2)),
    "RaoBlackwell": (die, E.RaoBlackwell(1, 2)),
    "GumbelSoftmax": (die, E.GumbelSoftmax(2, torch.tensor(0.5), hard=True)),
    "Rebar": (coin, E.Rebar(2)),
    "Rebar_categories": (die, E.Rebar(2)),
    "Relax": (coin, E.Relax(lambda height, x: height * x.sigmoid().sum(), torch.tensor(1.0), 2)),
    "Vimco": (coin, E.Vimco(3)),
}


@check
def each_estimator_is_listed(device):
    assert set(E.__all__) - set(DRAWS) == {"Estimator"}


@as_on_the_cpu_for(DRAWS)
def an_estimate_needs_no_wait_and_no_float64(device, draw):
    family, estimator = draw

    def loss(logits):
        x = tt.tag(logits, tt.Plate("data", 2, total=10))
        z = tt.sample("z", family(x), estimator)
        reduce = tt.marginalize if isinstance(estimator, E.Vimco) else tt.expectation
        return reduce((z.value - x).square().sum(), z)

    logits, step = randn(device, 2, 3), func.grad_and_value(loss)
    with no_waits():
        results = [step(logits), random.seeded(step)(random.key(0), logits)]
    with no_float64():
        return *results, random.seeded(step)(random.key(1), logits)


def hidden_markov_model(device, states, steps):
    """A function that gives the terms and the chain, and its parameters."""
    sequence, time = tt.Plate("sequence", 2), tt.Plate("time", steps)
    x = tt.tag(randn(device, 2, steps), sequence, time)
    real = torch.arange(steps) < torch.tensor([[steps], [3]])
    real = tt.tag(real.to(device), sequence, time)

    def model(params):
        start, moves, means = params
        first = D.Categorical(logits=start)
        z = tt.chain("z", first, lambda z: D.Categorical(logits=moves[z]), along=time, mask=real)
        return tt.observe(D.Normal(means[z.value], torch.ones_like(means[0])), x, mask=real), z

    return model, (randn(device, states), randn(device, states, states), randn(device, states))


SIZES = {"short": (12, 5), "long": (3, 40)}  # the kernels choose their method by these


@as_on_the_cpu_for(SIZES)
def the_gradient_of_a_chain_needs_no_wait(device, sizes):
    model, params = hidden_markov_model(device, *sizes)
    step = func.grad_and_value(lambda params: tt.marginalize(*model(params)))
    jitted = func.jit(step)
    jitted(params)
    with no_waits():
        return step(params), jitted(params)


@as_on_the_cpu_for(SIZES)
def a_chain_is_decoded(device, sizes):
    model, params = hidden_markov_model(device, *sizes)
    with no_waits(), no_float64():
        terms, z = model(params)
        sums = tt.marginals(terms, z), tt.expectation(terms, z)
    with counting_waits() as waits, no_float64():
        paths = (
            tt.most_likely(terms, z),
            random.seeded(tt.posterior_sample)(random.key(0), terms, z),
        )
    assert len(waits) <= 4, waits  # not for each step: only to ask whether any path is possible
    return sums, paths


@as_on_the_cpu
def elimination(device):
    logits, table = randn(device, 3), tt.tag(randn(device, 4, 3, 2), "data")
    with no_waits():
        a = tt.sample("a", D.Categorical(logits=logits), E.Enumerate(), plates=())
        b = tt.sample("b", coin(logits[a.value]), E.Enumerate(), plates=table.plates)
        term = table[a.value, b.value.long()]
        sums = tt.marginalize(term, a, b), tt.marginals(term, a, b)
    return sums, tt.most_likely(term, a, b), tt.posterior_sample(term, a, b)


@as_on_the_cpu
def a_draw_of_cpu_scalars_is_decoded_on_the_device(device):
    x = tt.tag(randn(device, 4), "data")
    shared = tt.sample("shared", D.Bernoulli(0.5), E.Enumerate(), plates=())
    own = tt.sample("own", D.Bernoulli(0.5), E.Enumerate(), plates=x.plates)
    term = (shared.value - own.value) * x
    return tt.most_likely(term, shared, own), tt.posterior_sample(term, shared, own)
