"""tt.vmap and tt.loop, against each other and against a hand loop."""

import collections

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal
from torch.nn import functional

import treetensor as tt
from tests.plates.oracle import arg, assert_agrees, names_of

SIZES = {"a": 3, "b": 3, "u": 1}
LIFTS = pytest.mark.parametrize("lift", [tt.vmap, tt.loop])
Pair = collections.namedtuple("Pair", ["left", "right"])
BODIES = [
    lambda x, y: torch.dot(x, y),
    lambda x, y: x.exp(),
    lambda x, y: torch.ones(2, dtype=x.dtype),
    lambda x, y: {"outer": torch.outer(x, y), "rest": [y.sum(), Pair(x > y, x.argmax())]},
    lambda x, y: torch.cat([x, y]).softmax(0)[1:],
]


@st.composite
def cases(draw):
    sizes = {name: draw(st.integers(1, 3)) for name in "abc"}
    args = []
    for least in (1, 0):
        names = "".join(draw(st.permutations("abc")))[: draw(st.integers(least, 3))]
        split = draw(st.integers(0, len(names)))
        args.append(arg(sizes, names[:split], (3,), constant=names[split:]))
    return draw(st.sampled_from(BODIES)), args, sizes


@given(cases(), st.sampled_from([None, 1, 2]))
def test_vmap_and_loop_agree_with_a_hand_loop(case, chunk_size):
    fn, args, sizes = case
    assert_agrees(fn, args, sizes, tt.vmap(fn, chunk_size=chunk_size))
    assert_agrees(fn, args, sizes, tt.loop(fn))


@given(cases(), st.data())
def test_any_nesting_gives_the_same(case, data):
    fn, args, sizes = case
    lifts = [
        tt.vmap,
        tt.loop,
        lambda fn, names: tt.vmap(fn, names, chunk_size=2),
        lambda fn, names: tt.vmap(fn, names, randomness="different"),
    ]
    lifted, names = fn, data.draw(st.permutations(names_of(args)))
    while names:
        count = data.draw(st.integers(1, len(names)))
        lifted, names = data.draw(st.sampled_from(lifts))(lifted, names[:count]), names[count:]
    assert_agrees(fn, args, sizes, lifted)


@given(cases(), st.data())
def test_plates_that_are_not_mapped_stay_on_the_arguments(case, data):
    _, args, sizes = case
    name = data.draw(st.sampled_from(names_of(args)))

    def fn(x, y):
        return (x * y).flip(0) @ x

    for lift in (tt.vmap, tt.loop):
        assert_agrees(fn, args, sizes, lift(fn, name))


@LIFTS
def test_an_inner_plate_can_be_made_and_reduced(lift):
    data = torch.randn(3, 4, 2)
    centred = lift(lambda x: (rows := tt.tag(x, "rows")) - rows.mean("rows"))(tt.tag(data, "a"))
    torch.testing.assert_close(tt.untag(centred), data - data.mean(1, keepdim=True))


@LIFTS
def test_a_closure_brings_its_own_plates(lift):
    def lifted(x, y):
        return lift(lambda x: x @ y)(x)

    assert_agrees(torch.dot, [arg(SIZES, "b", (3,)), arg(SIZES, "a", (3,))], SIZES, lifted)


@LIFTS
def test_trees_keywords_and_constants_pass_in_and_out(lift):
    def fn(struct, *, power, label):
        return struct.apply(lambda x: x**power), label, None, 7

    data = tt.TensorStruct({"x": torch.randn(3, 2), "in": {"y": torch.randn(3)}})
    result, *constants = lift(fn)(tt.tag(data, "a"), power=2, label="train")
    assert tt.tree_allclose(tt.untag(result), data**2)
    assert constants == ["train", None, 7]


@LIFTS
def test_distributions_pass_in_and_out(lift):
    logits = torch.randn(3, 3, 4)
    dist = lift(lambda x: Categorical(logits=x))(tt.tag(logits, "a"))
    assert dist.batch_shape == (3,)
    entropy = lift(lambda dist: dist.entropy())(dist)
    torch.testing.assert_close(tt.untag(entropy), Categorical(logits=logits).entropy())


def test_an_ensemble_can_use_torchs_losses():
    args = [arg(SIZES, "ab", (3,)), arg(SIZES, "a", (3,))]
    for loss in (functional.mse_loss, functional.huber_loss, functional.smooth_l1_loss):
        assert_agrees(loss, args, SIZES, tt.vmap(loss))


def test_loop_may_branch_on_values():
    def fn(x, y):
        return x * y if x.sum() > y.sum() else x + float(y.detach()[0])

    assert_agrees(fn, [arg(SIZES, "a", (3,)), arg(SIZES, "ub", (3,))], SIZES, tt.loop(fn))


@LIFTS
def test_a_total_survives(lift):
    x, y = tt.tag(torch.ones(3), "a"), tt.tag(torch.ones(3), tt.Plate("a", 3, total=30))
    assert lift(lambda x, y: x)(x, y).plates == (tt.Plate("a", 3, total=30),)


def test_a_result_that_ignores_a_plate_is_not_copied_along_it():
    big = tt.tag(torch.zeros(()).expand(10**6, 10**6), "a", "b")
    result = tt.vmap(lambda x, _: x + 1)(torch.ones(2), big).exp().sum(0)
    assert [plate.size for plate in result.plates] == [10**6, 10**6]
    assert tt.untag(result).untyped_storage().nbytes() == 4


def test_chunk_size_bounds_the_elements_in_work():
    calls = []
    x = tt.tag(torch.randn(5, 3), tt.Plate("a", 5, total=50), "b")
    result = tt.vmap(lambda x: (calls.append(None), -x), chunk_size=2)(x)[1]
    assert len(calls) == 3 * 2
    assert result.plates == x.plates
    assert torch.equal(tt.untag(result), -tt.untag(x))


NOISES = pytest.mark.parametrize(
    "noise",
    [
        lambda x: torch.randn(32),
        lambda x: functional.dropout(x + 1),
        lambda x: Normal(x, 1.0).rsample(),
    ],
)


@NOISES
@pytest.mark.parametrize("chunk_size", [None, 1, 2])
@pytest.mark.parametrize(("randomness", "distinct"), [("different", 9), ("same", 1)])
def test_randomness(noise, chunk_size, randomness, distinct):
    x = tt.tag(torch.zeros(3, 1, 32), "a", "u")
    fn = tt.vmap(lambda x, _: noise(x), randomness=randomness, chunk_size=chunk_size)
    first, second = (tt.untag(fn(x, tt.tag(torch.zeros(3), "b"))) for _ in range(2))
    assert len(first.reshape(9, 32).unique(dim=0)) == distinct
    assert not torch.equal(first, second)


@NOISES
@pytest.mark.parametrize("names", ["a", "u"])
def test_randomness_is_an_error_by_default(noise, names):
    with pytest.raises(RuntimeError, match="random"):
        tt.vmap(noise)(arg(SIZES, names, (32,)).plated(SIZES))


@NOISES
@pytest.mark.parametrize("lift", [tt.stochastic, tt.loop])
@pytest.mark.parametrize(("names", "constant", "count"), [("a", "b", 9), ("u", "", 1)])
def test_each_element_has_its_own_noise(noise, lift, names, constant, count):
    x = arg(SIZES, names, (32,), constant=constant).plated(SIZES).detach() * 0
    assert len(tt.untag(lift(noise)(x)).reshape(-1, 32).unique(dim=0)) == count


def test_a_failure_leaves_no_level_open():
    with pytest.raises(ZeroDivisionError):
        tt.vmap(lambda x: 1 / 0)(tt.tag(torch.ones(2, 2), "a", "b"))
    assert torch.randn(2).shape == (2,)  # an open level would refuse randomness


def test_the_lifted_function_keeps_its_name():
    for lift in (tt.vmap, tt.loop, tt.stochastic, tt.deterministic):
        assert lift(names_of).__name__ == "names_of"


@pytest.mark.parametrize("lift", [tt.vmap, tt.loop, tt.stochastic])
def test_with_no_plate_the_function_is_just_called(lift):
    assert lift(lambda x, by: x * by)(torch.ones(2), by=3).tolist() == [3, 3]


@pytest.mark.parametrize("lift", [tt.vmap, tt.loop])
def test_an_empty_list_maps_nothing_but_a_named_plate_must_be_there(lift):
    assert lift(lambda x: x.sum("a"), [])(tt.tag(torch.ones(3), "a")) == 3
    with pytest.raises(tt.PlateError, match="no plate 'a'"):
        lift(torch.neg, "a")(torch.ones(3))
