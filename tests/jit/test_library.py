"""All of the library works inside a jitted function, and is replayed."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

import treetensor as tt
from tests.corpus import CORPUS
from tests.jit.support import assert_same, check, counted, normals
from treetensor import estimators as E
from treetensor import func, optim, random


def squares(tree):
    leaves = [x for x in tt.tree_leaves(tree) if torch.is_tensor(x) and x.is_floating_point()]
    return sum([x.double().square().sum() for x in leaves], torch.zeros(()))


@pytest.mark.parametrize("name", CORPUS)
def test_each_kind_of_tree_goes_in_and_comes_out(name):
    def fn(tree):
        return tree, tt.tree_map(torch.clone, tree), squares(tree)

    jitted, first = counted(fn), CORPUS[name]()
    for _ in range(3):
        # Values of another draw would be another signature.
        tree = tt.tree_map(lambda x: x * 2, first) if name == "draws" else CORPUS[name]()
        assert_same(jitted(tree), fn(tree))
    assert len(jitted.runs) == 1


def control(params, perturbed):
    return (params * perturbed).tanh().sum(-1)


def bits(logits):
    return D.Bernoulli(logits=logits)


def classes(logits):
    return D.OneHotCategorical(logits=logits)


ESTIMATORS = [
    (E.Enumerate(), classes),
    (E.ScoreFunction(4, baseline=E.LeaveOneOut()), bits),
    (E.Pathwise(2), lambda x: D.Gamma(x.exp(), 1.0)),
    (E.Pathwise(2, path_only=True), lambda x: D.Normal(x, 1.0)),
    (E.GumbelSoftmax(2, 0.5, hard=True), classes),
    (E.DisARM(2), bits),
    (E.UnorderedSet(2), classes),
    (E.RaoBlackwell(1), classes),
    (E.Rebar(2, 0.5), bits),
    (E.Relax(control, torch.ones(3), 2), bits),
    (E.Vimco(3), bits),
]


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize(("estimator", "family"), ESTIMATORS, ids=lambda x: type(x).__name__)
def test_each_estimator(estimator, family, keyed):
    def loss(weights, data):
        x = tt.tag(data, "data")
        z = tt.sample("z", tt.vmap(lambda x: family(x * weights))(x), estimator)
        cost = (z.value - x).square().sum()
        return (tt.marginalize if type(estimator) is E.Vimco else tt.expectation)(cost, z)

    if keyed:
        calls = [(random.key(i), *args) for i, args in enumerate(normals(3, (5, 3)))]
        check(random.seeded(func.grad(loss)), calls)
    else:
        check(func.grad(loss), normals(3, (5, 3)))


def test_a_cost_belongs_to_the_draw_that_it_was_given():
    jitted = func.jit(torch.square)
    for _ in range(3):
        z = tt.sample("z", D.Poisson(3.0), E.ScoreFunction(4))
        assert tt.expectation(jitted(z.value), z) == tt.untag(z.value).square().mean()


def hmm(moves, data):
    x = tt.tag(data, "sequence", "time")
    sequence, time = x.plates
    start, move = D.Categorical(logits=moves[0]), lambda z: D.Categorical(logits=moves[z])
    z = tt.chain("z", start, move, along=time, plates=[sequence], mask=x < 1)
    return D.Normal(z.value.float(), 1.0).log_prob(x), z


@pytest.mark.parametrize("call", [tt.marginals, tt.most_likely, tt.posterior_sample])
def test_chains_and_decoding(call):
    gradient = func.grad(lambda *args: tt.marginalize(*hmm(*args)))
    check(lambda *args: (gradient(*args), call(*hmm(*args))), normals((3, 3), (2, 6), count=4))


OPTIMIZERS = {
    "sgd": lambda: optim.sgd(0.1, momentum=0.9),
    "adamw": lambda: optim.adamw(0.01),
    "scheduled": lambda: optim.chain(optim.clip_by_norm(0.5), optim.adam(lambda n: 0.1 / (1 + n))),
}


@pytest.mark.parametrize("members", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_train_step_with_its_key(name, members):
    model = nn.Sequential(
        nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 2)
    )
    (apply, params, state), opt = func.pure(model), OPTIMIZERS[name]()

    def loss(params, state, key, x):
        logits, state = random.seeded(func.checkpoint(apply))(key, params, state, x)
        return F.cross_entropy(logits, (x[:, 0] > 0).long()), state

    def step(params, state, opt_state, key, x):
        grads, state = func.grad(loss, has_aux=True)(params, state, key, x)
        updates, opt_state = opt.update(grads, opt_state, params)
        return tt.apply_updates(params, updates), state, opt_state

    run, keys = (params, state, opt.init(params)), random.split(random.key(0), 6)
    if members:
        plate, step = tt.Plate("model", members), tt.vmap(step)
        run, keys = tt.tag(tt.stack([run] * members), plate), [random.split(x, plate) for x in keys]
    jitted, expected = counted(step), run
    for key in keys:
        x = torch.randn(8, 2)
        run, expected = jitted(*run, key, x), step(*expected, key, x)
        assert_same(run, expected)
    assert len(jitted.runs) <= 1 + bool(members)  # a mapped step may lay its results out anew


TRANSFORMS = {
    "grad": lambda f: func.grad(lambda x: f(x).square().sum()),
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),))[1],
    "jacrev": lambda f: lambda x: func.jacrev(f)(x).sum(0),
    "vmap": lambda f: lambda x: func.vmap(f)(torch.stack([x, -x])).prod(0),
    "plates": lambda f: lambda x: tt.vmap(f)(tt.tag(x.outer(x), f"p{id(f)}")).mean(f"p{id(f)}"),
    "checkpoint": func.checkpoint,
    "scan": lambda f: lambda x: func.scan(lambda c, y: (f(c) * y, None), x, x)[0],
    "cond": lambda f: lambda x: func.cond(x.sum() > 0, f, torch.cos, x),
    "jit": func.jit,
}


@settings(max_examples=40)
@given(st.lists(st.sampled_from(sorted(TRANSFORMS)), min_size=1, max_size=4))
def test_compositions_of_transforms(names):
    def fn(x):
        return (x * x.flip(0)).tanh() + 0.5 * x

    for name in names:
        fn = TRANSFORMS[name](fn)
    torch.manual_seed(0)
    check(fn, [(x.double(),) for (x,) in normals(2, count=4)])


@pytest.mark.slow
def test_inductor_keeps_the_values_the_draws_and_the_checks():
    def loss(loc, scale):
        x = D.Normal(loc.outer(loc).T[1:], scale).rsample()
        return (x.sin() * loc).square().sum() + x[:, 0].exp().sum()

    calls = [(torch.randn(3), torch.rand(())) for _ in range(3)]
    jitted = check(func.grad_and_value(loss), calls, backend="inductor", rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="Expected parameter scale"):
        jitted(torch.randn(3), torch.tensor(-1.0))
