"""Keys and direct draws: known answers, statistics, transforms and errors."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

import treetensor as tt
from tests.random import released_numbers
from treetensor import func, random

KEY = random.key(0)
WORD = 2**64 - 1
words = st.integers(-(2**63), WORD)


def philox(counter, key):
    """Philox 4x64-10, from the paper, in Python's integers."""
    (a, b, c, d), (k0, k1) = counter, [k & WORD for k in key]
    for _ in range(10):
        left, right = 0xD2E7470EE14C6C93 * a, 0xCA5A826395121157 * c
        a, b, c, d = (right >> 64) ^ b ^ k0, right & WORD, (left >> 64) ^ d ^ k1, left & WORD
        k0, k1 = (k0 + 0x9E3779B97F4A7C15) & WORD, (k1 + 0xBB67AE8584CAA73B) & WORD
    return [a, b, c, d]


def unsigned(key):
    return [x & WORD for x in key.tolist()]


@given(words, words)
def test_keys_and_draws_are_those_of_philox(seed, data):
    key = random.key(seed)
    assert unsigned(key) == philox([1, seed & WORD, 0, 1], [0, 0])[:2]
    assert unsigned(random.fold_in(key, data)) == philox([1, data & WORD, 0, 1], key.tolist())[:2]
    drawn = philox([1, 0, 0, 0], key.tolist()) + philox([2, 0, 0, 0], key.tolist())
    expected = [(x >> 11) / 2**53 for x in drawn]
    assert random.uniform(key, (8,), dtype=torch.float64).tolist() == expected
    normal = random.normal(key, (8,), dtype=torch.float64)
    np.testing.assert_allclose(normal, stats.norm.ppf(expected), atol=1e-9)


def test_the_streams_never_change():
    assert KEY.tolist() == [6312158256571094726, -7811929492275122136]
    assert (random.uniform(KEY, (3,)) * 2**24).tolist() == [13441483, 10479412, 10568289]
    assert random.normal(KEY, (3,)).tolist() == pytest.approx([0.8458, 0.3176, 0.3316], abs=1e-4)
    assert random.bernoulli(KEY, 0.5, (8,)).int().tolist() == [0, 0, 1, 1, 1, 0, 1, 0]

    def draws():
        kept = [torch.dropout(torch.ones(n), 0.5, True).nonzero()[:5, 0] for n in (12, 2**14)]
        return [x.tolist() for x in (*kept, torch.rand(2) * 2**24, torch.randperm(5))]

    expected = [[2, 5, 6, 7, 9], [1, 2, 3, 4, 5], [12458180, 13751550], [1, 0, 4, 3, 2]]
    assert random.seeded(draws)(KEY) == expected


def test_a_wide_sample_of_draws_is_as_released():
    released = json.loads(released_numbers.PATH.read_text())
    assert released_numbers.exact() == released["exact"]
    np.testing.assert_allclose(released_numbers.rounded(), released["rounded"], rtol=1e-5)


class Recorder(TorchDispatchMode):
    """Notes each operator, to run them again with another tensor in the place of one."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args, kwargs or {}, op(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def replay(self, old, new, results):
        values = {id(old): new}

        def renewed(tree):
            return tt.tree_map(lambda x: values.get(id(x), x), tree)

        for op, args, kwargs, result in self.calls:
            again = op(*renewed(args), **renewed(kwargs))
            values.update(zip(map(id, tt.tree_leaves(result)), tt.tree_leaves(again)))
        return renewed(results)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_record_of_operators_follows_a_new_key(mapped):
    def noise():
        kept = torch.dropout(torch.ones(30), 0.5, True)
        return kept, torch.randn(3), torch.randperm(9), torch.poisson(torch.full((5,), 9.0))

    def run(key):
        return random.seeded(noise)(key), draws(key, 3, 0.5)

    run, old, new = (func.vmap(run), KEYS, KEYS + 1) if mapped else (run, KEY, KEY + 1)
    with Recorder() as recorder:
        results = run(old)
    assert_same(recorder.replay(old, new, results), run(new))


def assert_independent(a, b):
    """Uniform samples, by a chi-squared test of their joint histogram and by their correlation."""
    cells = ((a * 8).long() * 8 + (b * 8).long()).flatten().bincount(minlength=64)
    assert stats.chisquare(cells).pvalue > 1e-4
    assert stats.pearsonr(a.flatten().numpy(), b.flatten().numpy()).pvalue > 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_stream_is_uniform_normal_and_independent(dtype):
    u, z = [draw(KEY, (200_000,), dtype=dtype) for draw in (random.uniform, random.normal)]
    assert stats.kstest(u, "uniform").pvalue > 1e-3
    assert stats.kstest(z, "norm").pvalue > 1e-3
    assert stats.normaltest(z.double().numpy()).pvalue > 1e-3
    assert stats.binomtest(int((z.abs() > 3).sum()), len(z), 2 * stats.norm.sf(3)).pvalue > 1e-3
    for lag in (1, 2, 4, 8):
        assert_independent(*u.view(-1, 2, lag).unbind(1))


def first_numbers(keys):
    return func.vmap(lambda key: random.uniform(key, (4,)))(keys)


def test_related_keys_are_independent():
    seeds = torch.arange(8000)
    parents, siblings = random.key(seeds), random.split(KEY, 8000)
    children = func.vmap(random.split)(parents)
    for keys in (parents, siblings):
        assert stats.kstest(first_numbers(keys)[:, 0], "uniform").pvalue > 1e-3
        assert_independent(first_numbers(keys[::2]), first_numbers(keys[1::2]))
    own = first_numbers(parents)
    assert_independent(own, first_numbers(random.key(seeds + 2**32)))
    assert_independent(own, first_numbers(children[:, 0]))
    assert_independent(first_numbers(children[:, 0]), first_numbers(children[:, 1]))
    assert_independent(own, func.vmap(random.seeded(lambda: torch.rand(4)))(parents))
    assert_independent(own[:, 1], (children[:, 0, 0] >> 40) / 2**24 + 0.5)
    assert len(torch.cat([parents, siblings, *children[1:].unbind(1)]).unique(dim=0)) == 31998


def test_every_bit_of_a_key_matters():
    flips = [[1 << i if i < 63 else -(2**63), 0] for i in range(64)]
    keys = KEY ^ torch.tensor([[0, 0], *flips, *[pair[::-1] for pair in flips]])
    assert len(first_numbers(keys).unique(dim=0)) == 129
    assert len(func.vmap(random.seeded(lambda: torch.rand(4)))(keys).unique(dim=0)) == 129


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64])
def test_other_dtypes(dtype):
    u, z = [draw(KEY, 50_000, dtype=dtype) for draw in (random.uniform, random.normal)]
    assert u.dtype == z.dtype == dtype
    assert u.real.min() >= 0 and u.real.max() < 1
    assert u.real.double().mean() == pytest.approx(0.5, abs=0.01)
    assert z.abs().double().square().mean() == pytest.approx(1, abs=0.03)


def test_bernoulli():
    p = torch.tensor([0.0, 0.001, 0.3, 1.0], dtype=torch.float64)
    drawn = random.bernoulli(KEY, p, (50_000, 4))
    assert drawn.dtype == torch.bool
    for count, rate in zip(drawn.sum(0).tolist(), p.tolist()):
        assert stats.binomtest(count, 50_000, rate).pvalue > 1e-3
    assert torch.equal(random.bernoulli(KEY, 0.3, (99,)), random.bernoulli(KEY, p[2].expand(99)))


@given(st.integers(0, 6))
def test_split_stacks_fold_in(n):
    expected = [random.fold_in(KEY, i).tolist() for i in range(n)]
    assert random.split(KEY, n).tolist() == expected
    assert tt.untag(random.split(KEY, tt.Plate("model", n))).tolist() == expected
    assert random.fold_in(KEY, torch.arange(n, dtype=torch.int32)).tolist() == expected


def draws(key, step, p):
    a, b, c = random.split(random.fold_in(key, step), 3)
    seeded = random.uniform(random.fold_in(random.key(step), 5))
    return random.uniform(a, (2, 3)), random.normal(b, (37,)), random.bernoulli(c, p, (9,)), seeded


KEYS, STEPS, RATES = random.split(KEY, 3), torch.tensor([4, -1, 7]), torch.tensor([0.2, 0.5, 0.9])


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("dims", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
def test_mapped_elements_draw_what_they_draw_alone(dims):
    args = [x[0] if dim is None else x for x, dim in zip((KEYS, STEPS, RATES), dims)]
    rows = [draws(*[x if d is None else x[i] for x, d in zip(args, dims)]) for i in range(3)]
    assert_same(func.vmap(draws, dims)(*args), tt.stack(rows))
    assert_same(torch.func.vmap(draws, dims)(*args), tt.stack(rows))


def test_plates_are_crossed_or_matched():
    keys, steps = tt.tag(KEYS, "a"), tt.tag(STEPS, "b")
    found = draws(keys, steps, tt.tag(RATES, "a"))[:3]
    for i, j in [(0, 1), (2, 0)]:
        expected = draws(KEYS[i], STEPS[j], RATES[i])[:3]
        assert_same([tt.untag(x, "a", "b")[i, j] for x in found], expected)


def test_derivatives_pass_around_draws():
    def loss(x):
        kept = random.bernoulli(KEY, x.sigmoid())
        return (random.normal(KEY, (4,)).mul_(2) * kept * x).sum()

    x = torch.linspace(-1, 3, 4)
    expected = 2 * random.normal(KEY, (4,)) * random.bernoulli(KEY, x.sigmoid())
    for transform in (func.grad, torch.func.grad, func.jacfwd):
        assert_same(transform(loss)(x), expected)


def test_compiled_code_draws_the_same(compiled):
    run = compiled(draws)
    for step in (1, 2, 3, 4):
        assert_same(run(KEYS[step % 3], step, 0.5), draws(KEYS[step % 3], step, 0.5))
    assert len(compiled.graphs) <= 2
    mapped = func.vmap(draws)
    assert_same(compiled(mapped)(KEYS, STEPS, RATES), mapped(KEYS, STEPS, RATES))

    def plated(key, x):
        keys = random.split(key, tt.Plate("a", 3))
        return func.grad(lambda x: (random.normal(keys) * x).sum("a"))(x)

    assert_same(compiled(plated)(KEY, RATES[0]), plated(KEY, RATES[0]))


@pytest.mark.slow
def test_inductor_draws_the_same(compiled):
    run = torch.compile(draws, fullgraph=True)
    assert_same(run(KEY, STEPS[0], RATES[0]), draws(KEY, STEPS[0], RATES[0]))


def test_the_meta_device():
    assert random.normal(KEY, (2**20, 2**20), device="meta").is_meta
    found = draws(KEY.to("meta"), 3, 0.5)[:3]
    assert [(x.is_meta, x.shape) for x in found] == [(True, (2, 3)), (True, (37,)), (True, (9,))]


def test_keys_are_saved_and_loaded(tmp_path):
    tree = {"one": KEY, "many": random.split(KEY, tt.Plate("model", 3))}
    tt.save(tree, tmp_path / "keys.safetensors")
    loaded = tt.load(tmp_path / "keys.safetensors")
    assert_same(random.normal(loaded["one"]), random.normal(KEY))
    assert_same(tt.untag(random.normal(loaded["many"])), func.vmap(random.normal)(KEYS))


@pytest.mark.parametrize(
    "bad", [0.5, 3, None, KEY.float(), KEY.int(), torch.tensor(3), KEY.numpy()]
)
def test_a_wrong_key_names_the_fix(bad):
    calls = [random.uniform, random.normal, random.split, random.seeded(print)]
    for call in [*calls, lambda x: random.fold_in(x, 1), lambda x: random.bernoulli(x, 0.5)]:
        with pytest.raises(TypeError, match=r"needs a key.*random\.key\(seed\)"):
            call(bad)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: random.uniform(KEYS), TypeError, "stack of shape .3, 2.*func.vmap"),
        (lambda: random.key(1.0), TypeError, "seed must be an int"),
        (lambda: random.key(True), TypeError, "seed must be an int"),
        (lambda: random.key(2**64), ValueError, "64 bits"),
        (lambda: random.fold_in(KEY, torch.tensor(1.0)), TypeError, "integer tensor"),
        (lambda: random.split(KEY, "model"), TypeError, "tt.Plate"),
        (lambda: random.split(KEY, -1), ValueError, "0 or more"),
        (lambda: random.normal(KEY, (2.0,)), TypeError, "tuple of ints"),
        (lambda: random.normal(KEY, (-1,)), ValueError, "0 or more"),
        (lambda: random.uniform(KEY, dtype=torch.int64), TypeError, "floating"),
        (lambda: random.bernoulli(KEY, 1.5), ValueError, "from 0 to 1"),
        (lambda: random.bernoulli(KEY, torch.tensor(math.nan)), ValueError, "from 0 to 1"),
        (lambda: random.bernoulli(KEY, RATES, (2,)), ValueError, "does not broadcast"),
        (lambda: random.seeded(KEY), TypeError, r"seeded\(fn\)\(key"),
    ],
)
def test_other_wrong_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.slow
def test_drawing_does_not_import_the_compiler():
    program = (
        "import sys, torch; from treetensor import random; key = random.key(0);"
        "random.normal(key); random.seeded(torch.nn.Dropout())(key, torch.ones(3));"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
