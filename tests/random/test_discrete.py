"""`randint`, `permutation`, `categorical`, and plated parameters."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import distributions as D

import treetensor as tt
from tests.random.test_keys import KEY, KEYS, assert_same, philox
from treetensor import estimators, func, random

LOGITS = torch.tensor([[0.0, 1.0, -math.inf, 2.0], [-math.inf, 0.0, 0.0, -math.inf], [3, 1, 2, 0]])
HIGHS = torch.tensor([5, 1000, 2**62])
int64s = st.integers(-(2**63), 2**63 - 1)


def assert_frequencies(drawn, probabilities):
    counts, possible = drawn.flatten().bincount(minlength=len(probabilities)), probabilities > 0
    assert not counts[~possible].any()
    expected = probabilities[possible].double()
    assert stats.chisquare(counts[possible], expected / expected.sum() * counts.sum()).pvalue > 1e-4


@given(int64s, st.sets(int64s, min_size=2, max_size=2))
def test_randint_scales_a_fraction_of_128_bits(seed, bounds):
    key, (low, high) = random.key(seed), sorted(bounds)
    a, b, c, d = philox([1, 0, 0, 0], key.tolist())
    expected = [low + ((x << 64 | y) * (high - low) >> 128) for x, y in [(a, b), (c, d)]]
    assert random.randint(key, low, high, 2).tolist() == expected


def test_randint_is_uniform():
    drawn = random.randint(KEY, -3, torch.tensor([4, -2, 0], dtype=torch.int8), (20_000, 3))
    assert drawn.dtype == torch.int64
    for column, span in zip(drawn.T + 3, (7, 1, 3)):
        assert column.unique().tolist() == list(range(span))
    assert_frequencies((drawn[:, 0] + 3) * 3 + drawn[:, 2] + 3, torch.ones(21))
    wide = random.randint(KEY, -(2**63), 2**62, 20_000)
    assert stats.kstest((wide.double() + 2.0**63) / (3 * 2.0**62), "uniform").pvalue > 1e-3
    assert_frequencies(wide % 3, torch.ones(3))


def test_all_orders_are_equally_likely():
    orders = func.vmap(lambda key: random.permutation(key, 4))(random.split(KEY, 5000))
    counts = orders.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 1e-3
    for n in (0, 1, 1000):
        assert random.permutation(KEY, n).sort().values.tolist() == list(range(n))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_categorical_has_the_probabilities_of_softmax(dtype):
    logits = (LOGITS - 200).to(dtype)
    by_rows = random.categorical(KEY, logits.expand(10_000, 3, 4))
    by_keys = func.vmap(random.categorical, (0, None))(random.split(KEY, 10_000), logits)
    exact = LOGITS.softmax(-1)
    for drawn in (by_rows, by_keys):
        assert_frequencies(drawn[:, 1], exact[1])
        assert_frequencies(drawn[:, 0] * 4 + drawn[:, 2], exact[0].outer(exact[2]).flatten())
    assert_same(by_rows, random.categorical(KEY, logits.repeat(10_000, 1, 1).mT, dim=1))


def test_particles_are_resampled_in_linear_memory():
    count = 100_000  # a table of all pairs would take 80 GB
    log_weights = tt.tag(LOGITS[0].repeat(count // 4), "particle")
    for new in (tt.Plate("new", count), tt.Plate("particle", count)):
        parents = random.categorical(random.split(KEY, new), log_weights, "particle")
        assert list(tt.plates_of(parents)) == [new]
        assert_frequencies(tt.untag(parents) % 4, LOGITS[0].softmax(0))


def test_a_plate_of_outcomes_is_like_an_axis():
    plated = tt.tag(LOGITS.T, "outcome")
    for dim in ("outcome", tt.Plate("outcome", 4)):
        assert_same(random.categorical(KEY, plated, dim), random.categorical(KEY, LOGITS))


def draws(key, high, logits):
    kept = random.bernoulli(key, logits.sigmoid())
    index = random.categorical(key, logits.expand(6, 4))
    return random.randint(key, 1, high, (2, 3)), random.permutation(key, 9), index, kept


@pytest.mark.parametrize("dims", [(0, 0, 0), (0, None, None), (None, 0, 0)])
def test_mapped_elements_draw_what_they_draw_alone(dims):
    args = [x[0] if dim is None else x for x, dim in zip((KEYS, HIGHS, LOGITS), dims)]
    rows = [draws(*[x if d is None else x[i] for x, d in zip(args, dims)]) for i in range(3)]
    assert_same(func.vmap(draws, dims)(*args), tt.stack(rows))
    assert_same(torch.func.vmap(draws, dims)(*args), tt.stack(rows))
    assert func.vmap(draws)(KEYS[:0], HIGHS[:0], LOGITS[:0])[2].shape == (0, 6)


def test_the_key_is_split_along_the_plates_that_it_lacks():
    keys, high, logits = tt.tag(KEYS, "a"), tt.tag(HIGHS, "b"), tt.tag(LOGITS, "b")
    found = draws(keys, high, logits)
    alone = draws(random.fold_in(KEYS[2], 1), HIGHS[1], LOGITS[1])
    for i in (0, 2, 3):
        assert_same(tt.untag(found[i], "a", "b")[2, 1], alone[i])
    matched = draws(keys, *tt.tag((HIGHS, LOGITS), "a"))
    assert_same(tt.untag(matched), func.vmap(draws)(KEYS, HIGHS, LOGITS))


def test_each_element_of_a_plate_has_its_own_noise():
    p = tt.tag(torch.full((2, 5000), 0.5), "a", "b")
    first, second = tt.untag(random.bernoulli(KEY, p), "a", "b").long()
    assert_frequencies(first * 2 + second, torch.ones(4))
    assert_frequencies(first[::2] * 2 + first[1::2], torch.ones(4))
    z = tt.sample("z", D.Normal(tt.tag(torch.zeros(50), "row"), 1e-9), estimators.Pathwise(40))
    kept = random.bernoulli(KEY, z.value.sigmoid())
    assert tt.plates_of(kept) == tt.plates_of(z.value)
    assert len(tt.untag(kept, "z", "row").unique(dim=0)) == 40


def test_the_shape_of_a_plated_value_needs_its_plates():
    x, keys = tt.tag(torch.full((3, 4), 0.5), "a"), tt.tag(KEYS, "a")
    calls = [random.normal, random.uniform, lambda key, shape: random.randint(key, 0, 9, shape)]
    for call in [*calls, lambda key, shape: random.bernoulli(key, 0.5, shape)]:
        with pytest.raises(tt.PlateError, match="all elements would share"):
            call(KEY, x.shape)
        assert_same(tt.untag(call(keys, x.shape))[1], call(KEYS[1], tuple(x.shape)))
    assert_same(tt.untag(random.bernoulli(KEY, x, x.shape)), tt.untag(random.bernoulli(KEY, x)))


def test_derivatives_pass_around_the_draws():
    def loss(x):
        return x.gather(0, random.categorical(KEY, x)[None]).sum()

    expected = torch.eye(4)[random.categorical(KEY, LOGITS[2])]
    for transform in (func.grad, torch.func.grad, func.jacfwd):
        assert_same(transform(loss)(LOGITS[2]), expected)


def test_compiled_code_draws_and_refuses_the_same(compiled):
    def run(keys, highs, logits):
        by_plate = random.categorical(keys[0], tt.tag(logits, "row", "outcome"), "outcome")
        noise = random.uniform(tt.tag(keys, "row"), by_plate.shape)
        return func.vmap(draws)(keys, highs, logits), tt.untag(by_plate + noise)

    fast = compiled(run)
    assert_same(fast(KEYS, HIGHS, LOGITS), run(KEYS, HIGHS, LOGITS))
    with pytest.raises(ValueError, match="all -inf"):
        fast(KEYS, HIGHS, LOGITS - math.inf)


def test_the_meta_device():
    found = draws(KEY.to("meta"), 5, LOGITS[0].to("meta"))
    assert all(x.is_meta for x in found)
    assert [(x.shape, x.dtype) for x in found] == [
        (x.shape, x.dtype) for x in draws(KEY, 5, LOGITS[0])
    ]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: random.randint(KEY, 3, 3), ValueError, "low < high"),
        (lambda: random.randint(KEY, 6, HIGHS, 3), ValueError, "low < high"),
        (lambda: random.randint(KEY, 0, HIGHS), ValueError, "high has the shape.*as shape"),
        (lambda: random.randint(KEY, 2**63, 2**63 + 1), ValueError, "fit in int64"),
        (lambda: random.randint(KEY, 0, 2.0), TypeError, "high of randint must be an int"),
        (lambda: random.randint(0, 0, 2), TypeError, "needs a key"),
        (lambda: random.permutation(KEY, HIGHS), TypeError, r"x\[random.permutation"),
        (lambda: random.permutation(KEY, -1), ValueError, "0 or more"),
        (lambda: random.categorical(KEY, LOGITS[:1], 0), ValueError, "all -inf.*one finite"),
        (lambda: random.categorical(KEY, -LOGITS), ValueError, r"\+inf"),
        (lambda: random.categorical(KEY, LOGITS * 0), ValueError, "NaN"),
        (lambda: random.categorical(KEY, HIGHS), TypeError, "floating"),
        (lambda: random.categorical(KEY, LOGITS, 2), ValueError, "dim=2"),
        (lambda: random.categorical(KEY, LOGITS[:, :0]), ValueError, "not empty"),
        (lambda: random.categorical(KEY, tt.tag(HIGHS / 2, "a")), ValueError, "name of a plate"),
        (lambda: random.categorical(KEY, LOGITS, "a"), tt.PlateError, "'a'"),
    ],
)
def test_wrong_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()
