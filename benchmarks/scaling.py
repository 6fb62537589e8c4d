"""How time and peak memory grow when a job is ten times as large, and the time of the import."""

import gc
import statistics
import subprocess
import sys

import torch
from torch.distributions import Bernoulli

import treetensor as tt
from benchmarks import chains
from benchmarks.inference import gradient, hmm
from benchmarks.timing import peak_bytes, seconds
from treetensor import func
from treetensor.estimators import ScoreFunction

_IMPORT = "import time, torch; t = time.time(); import treetensor; print(time.time() - t)"


def on_leaves(fn):
    def prepare(count):
        data = {f"a{i}": {f"b{j}": torch.ones(4, 8) for j in range(10)} for i in range(count // 10)}
        struct = tt.TensorStruct(data)
        return lambda: fn(struct)

    return prepare


def round_trip(tree):
    flat, unflatten = tt.flatten_params(tree)
    return func.grad(lambda flat: tt.tree_sum(unflatten(flat)))(flat)


def scan(steps):
    xs = torch.randn(steps, 8)
    total = func.grad(lambda xs: func.scan(lambda c, x: (c * 0.5 + x, c), xs[0], xs)[1].sum())
    return lambda: total(xs)


def enumerated_hmm(steps):
    tables = [torch.randn(shape, requires_grad=True) for shape in [(16,), (16, 16), (16,)]]
    return gradient(hmm, tables, torch.randn(steps, 32))


def chain_gradient(steps):
    params, observed = chains.problem(steps, 16, 1, "cpu")
    return gradient(chains.likelihood, [x.requires_grad_() for x in params], observed)


def chain_path(steps):
    params, observed = chains.problem(steps, 16, 1, "cpu")
    return lambda: chains.path(params, observed, best=True)


def rollout(steps):
    episodes = tt.Plate("episode", 32)

    def cost(weight):
        state, draws, costs = torch.zeros(()), [], []
        for t in range(steps):
            policy = Bernoulli(logits=weight * state)
            draws.append(tt.sample(f"a{t}", policy, ScoreFunction(), plates=[episodes]))
            state = state / 2 + draws[-1].value
            costs.append(state**2)
        return tt.expectation(costs, *draws)

    return lambda: func.grad(cost)(torch.tensor(0.3))


JOBS = [
    ("Leaves: build a struct", 1000, on_leaves(lambda s: tt.TensorStruct(s.data()))),
    (
        "Leaves: `tree_map_with_path`",
        1000,
        on_leaves(lambda s: tt.tree_map_with_path(lambda _, x: -x, s)),
    ),
    ("Leaves: `unstack` and `stack`", 1000, on_leaves(lambda s: tt.stack(tt.unstack(s)))),
    ("Leaves: `flatten_params` and `func.grad`", 1000, on_leaves(round_trip)),
    ("Leaves: `tag` and `tt.vmap`", 1000, on_leaves(lambda s: tt.vmap(torch.neg)(tt.tag(s, "a")))),
    ("Steps: gradient of a `scan`", 1000, scan),
    ("Steps: gradient of an enumerated HMM", 100, enumerated_hmm),
    ("Steps: gradient of a `tt.chain` of 16 states", 10_000, chain_gradient),
    ("Steps: its `most_likely` path", 10_000, chain_path),
    ("Steps: gradient of a sampled rollout", 100, rollout),
]


def growth(small, large, collector):
    """The time of `large`, and its ratio to that of `small`, with Python's collector on or off."""
    rounds = []
    for _ in range(7):
        gc.collect()
        if not collector:
            gc.disable()
        rounds.append((seconds(small, 10), seconds(large)))
        gc.enable()
    short, long = (statistics.median(column) for column in zip(*rounds))
    return long, long / short


def main():
    print("| Job | Sizes | Time at the larger | Growth in time | With `gc` off | In peak memory |")
    print("|---|---|---|---|---|---|")
    for name, size, prepare in JOBS:
        small, large = prepare(size), prepare(10 * size)
        long, ratio = growth(small, large, collector=True)
        _, bare = growth(small, large, collector=False)
        memory = peak_bytes(large) / peak_bytes(small)
        sizes = f"{size:,} → {10 * size:,}"
        print(
            f"| {name} | {sizes} | {long * 1e3:,.0f} ms | {ratio:.1f} | {bare:.1f} | {memory:.1f} |"
        )
    times = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(5)]
    print(f"\n`import treetensor` after `import torch`: {statistics.median(times):.2f} s")
