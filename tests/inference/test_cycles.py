"""With the collector off, each call frees its tensors as soon as its results are dropped.

Transforms are left out: in torch itself, one forms a cycle with its inverse.
"""

import gc

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from treetensor import estimators as E


def rows(x):
    return tt.tag(x, "data")


def drawn(make, estimator):
    def run(x):
        z = tt.sample("z", make(rows(x)), estimator)
        tt.expectation([z.value * rows(x), z.log_prob], z).backward()

    return run


def chained(call):
    def run(x):
        moves = torch.eye(2) * x[0].sigmoid()
        first, time = D.Categorical(moves[0]), rows(x).plates[0]
        z = tt.chain("z", first, lambda i: D.Categorical(moves[i]), along=time)
        y = tt.sample("y", D.Bernoulli(logits=z.value * x[1]), E.Enumerate())
        call(tt.observe(D.Normal(y.value, 1.0), rows(x), rows(x) > 0), z, y)

    return run


def scored(make):
    def run(x):
        for dist in (make(rows(x)), tt.tree_index(make(x), slice(2))):
            dist.log_prob(dist.rsample())

    return run


def coin(x):
    return D.Bernoulli(logits=x)


CALLS = {
    **{
        type(estimator).__name__: drawn(coin, estimator)
        for estimator in [
            *(E.Enumerate(), E.DisARM(), E.Rebar(), E.Vimco(2), E.GumbelSoftmax()),
            *(E.UnorderedSet(2), E.RaoBlackwell(1), E.ScoreFunction(2, 1.0)),
            E.Relax(lambda _, x: x, None),
        ]
    },
    "path_only": drawn(lambda x: D.Normal(x, 1.0), E.Pathwise(2, path_only=True)),
    **{
        call.__name__: chained(call)
        for call in (tt.expectation, tt.marginalize, tt.marginals, tt.most_likely)
    },
    "posterior_sample": chained(tt.posterior_sample),
    "Normal": scored(lambda x: D.Normal(x, 1.0)),
    "Beta": scored(lambda x: D.Beta(x.exp(), 1.0)),
    "stock": lambda x: torch.func.vmap(lambda d: d.mean)(D.Normal(x, 1.0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_cycle_holds_a_tensor(name):
    CALLS[name](torch.randn(3, requires_grad=True))  # first calls import and register
    gc.freeze()  # so that the collection below looks at new objects alone
    gc.disable()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        CALLS[name](torch.randn(3, requires_grad=True))
        gc.collect()
        held = [x for x in gc.garbage if isinstance(x, torch.Tensor)]
        assert not held, {type(x).__name__ for x in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
        gc.unfreeze()
