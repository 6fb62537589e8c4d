"""The steps are those of torch.optim."""

import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treetensor as tt
from tests.corpus import CORPUS
from tests.optim.support import (
    BUILDERS,
    RIVALS,
    assert_close,
    layout,
    make_params,
    step,
    train,
    train_stock,
)
from treetensor import optim
from treetensor.optim import _groups
from treetensor.optim._rounding import split_state

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", RIVALS)
def test_the_steps_are_torchs(name, dtype, path):
    ours, theirs, options = RIVALS[name]
    params = make_params(dtype)
    tight = {"rtol": 1e-12, "atol": 1e-12} if dtype in (torch.float64, torch.complex128) else {}
    expected = train_stock(
        lambda ps: theirs(ps, 0.05, **options), params, 50 if dtype == torch.float64 else 6
    )
    assert_close(
        train(ours(0.05, **options), params, 50 if dtype == torch.float64 else 6), expected, **tight
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("max_norm", [0.0, 0.1, 100, float("inf")])
def test_clipping_is_torchs(max_norm, dtype, path):
    params = make_params(dtype)
    expected = train_stock(lambda ps: torch.optim.SGD(ps, 0.5), params, max_norm=max_norm)
    assert_close(train(optim.chain(optim.clip_by_norm(max_norm), optim.sgd(0.5)), params), expected)


@pytest.mark.parametrize(
    "name", [name for name in CORPUS if "plated" not in name and "tied" not in name]
)
def test_any_tree_is_trained(name):
    params = CORPUS[name]()
    if tt.plates_of(params):
        params = tt.untag(params) if name != "draws" else params.value.sum()
        params = tt.untag(params) if tt.plates_of(params) else params
    opt = optim.chain(optim.clip_by_norm(0.1), optim.adamw(0.01))
    expected = train_stock(lambda ps: torch.optim.AdamW(ps, 0.01), params, 2, max_norm=0.1)
    loose = {"rtol": 0.02, "atol": 0.02} if "mixed" in name else {}  # torch's moments are bfloat16
    assert_close(train(opt, params, 2), expected, **loose)


def test_two_parameters_may_share_a_gradient(path):
    params, grad = [torch.zeros(1), torch.zeros(1)], torch.tensor([2.0])
    clipped, _ = optim.clip_by_norm(1.0).update([grad, grad], {}, params)
    assert_close(clipped, [torch.tensor([0.5**0.5])] * 2)


@pytest.mark.parametrize("name", ["nesterov", "adamw"])
@pytest.mark.parametrize("tracked", [False, True])
@given(present=st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), max_size=5))
def test_a_leaf_with_no_gradient_skips_the_step(name, tracked, present):
    ours, theirs, options = RIVALS[name]
    params = {key: torch.randn(2, dtype=torch.float64) for key in "abc"}
    stock = {key: x.clone() for key, x in params.items()}
    opt, rival = ours(0.1, **options), theirs(stock.values(), 0.1, **options)
    state = opt.init(params)
    for flags in present:
        for x, flag in zip(stock.values(), flags):
            x.grad = torch.randn_like(x) if flag else None
        grads = {k: x.grad if x.grad is None else x.grad.clone() for k, x in stock.items()}
        grads = tt.tree_map(lambda x: x.requires_grad_(tracked), grads)
        updates, state = opt.update(grads, state, params, differentiable=tracked)
        assert all((updates[key] is None) == (grads[key] is None) for key in grads)
        params = tt.apply_updates(params, updates)
        params = dict(reversed(params.items()))  # the counts must follow the keys
        rival.step()
        assert tt.tree_allclose(params, stock, 1e-12, 1e-12)
    assert state["count"] == len(present)


def test_one_none_stands_for_a_subtree_and_a_dict_for_a_struct():
    params = tt.TensorStruct({"body": {"w": torch.ones(2), "b": torch.ones(1)}, "h": torch.ones(1)})
    opt = optim.adam(0.5)
    updates, state = opt.update({"h": torch.ones(1), "body": None}, opt.init(params), params)
    assert updates.values()[:2] == [None, None]
    assert updates["h"].item() == pytest.approx(-0.5)
    assert state["leaf_counts"].tolist() == [0, 0, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("saved_without", [False, True])
@pytest.mark.parametrize(
    "opt",
    [
        optim.sgd(2**-14),
        optim.adam(2**-14),
        optim.chain(optim.lion(2**-13, weight_decay=0), optim.clip_by_norm(2**-13)),
        optim.accumulate(optim.sgd(2**-13), 2),
        optim.from_torch(lambda tensors: torch.optim.SGD(tensors, 2**-14)),
    ],
)
def test_small_steps_on_narrow_floats_add_up(opt, saved_without, dtype):
    params = {"w": torch.tensor([1.0, -2.0, 2**-8, 0.0], dtype=dtype), "wide": torch.ones(1)}
    grads, start = {"w": torch.ones(4, dtype=dtype), "wide": None}, params["w"]
    state = opt.init(tt.tree_to(params, torch.float32) if saved_without else params)
    for _ in range(256):
        updates, state = opt.update(grads, state, params)
        params = tt.apply_updates(params, updates)
    torch.testing.assert_close(params["w"], start - 2**-6, rtol=0, atol=1e-4)
    assert layout(state) == layout(opt.init(params))


def test_an_infinite_parameter_with_no_decay_stays():
    for dtype in (torch.float32, torch.bfloat16):
        params = [torch.tensor([-torch.inf, torch.finfo(dtype).min], dtype=dtype)]
        opt = optim.adamw(0.1, weight_decay=[0.0])
        updates, _ = opt.update([torch.ones(2, dtype=dtype)], opt.init(params), params)
        assert_close(tt.apply_updates(params, updates), params)


@pytest.mark.parametrize("name", BUILDERS)
def test_other_leaves_are_left_alone(name):
    others = {"ids": torch.arange(3), "name": "net", "rate": 0.5, "none": None, "act": torch.relu}
    params, opt = make_params(), BUILDERS[name](0.1)
    trained = train(opt, {**others, **params})
    assert all(trained.pop(key) is value for key, value in others.items())
    assert_close(trained, train(opt, params))
    assert all(isinstance(x, torch.Tensor) for x in tt.tree_leaves(opt.init({**others, **params})))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", BUILDERS)
def test_narrow_floats_get_float32_moments(name, dtype, path):
    opt, params = BUILDERS[name](0.1), make_params(dtype)
    wide = tt.tree_to(params, torch.float32)
    state, wide_state = opt.init(params), opt.init(wide)
    before = tt.tree_zeros_like(wide)
    for size in (1e-4, 1e-2):  # the square of the first is 0 in float16
        grads = tt.tree_map(lambda x, size=size: size * torch.randn_like(x), params)
        updates, state = opt.update(grads, state, params)
        expected, wide_state = opt.update(tt.tree_to(grads, torch.float32), wide_state, wide)
        moments, rest = split_state(state)
        assert_close(
            moments,
            wide_state,
        )
        assert {x.dtype for x in updates.values()} == {dtype}
        for key, x in updates.items():  # nothing is lost: it is either taken or kept
            torch.testing.assert_close(x + rest[key] - before[key], expected[key])
        before = rest


def test_a_norm_beyond_float16_is_clipped(path):
    grads = [torch.full((10_000,), 6e4, dtype=torch.float16)]
    clipped, _ = optim.clip_by_norm(1.0).update(grads, {}, grads)
    assert_close(clipped, [torch.full_like(grads[0], 0.01)])


@pytest.mark.parametrize("name", BUILDERS)
def test_strides_change_nothing_and_no_argument_is_written(name, path):
    opt = BUILDERS[name](0.1)
    params = [torch.randn(3, 4).T, torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)]
    params += [torch.randn(3, 4), torch.randn(3, 1)]
    grads = [torch.randn(4, 6)[:, ::2], torch.randn(2, 3, 2, 2), torch.randn(4, 3).T]
    grads += [torch.tensor(1.0).expand(3, 1)]
    first = opt.init(params)
    state = opt.update(grads, first, params)[1]
    assert layout(state) == layout(first)
    dense = tt.tree_map(lambda x: x.contiguous().clone(), (grads, state, params))
    result = opt.update(grads, state, params)
    assert_close((grads, state, params), dense, rtol=0, atol=0)
    assert_close(result, opt.update(*dense))


@pytest.mark.parametrize("name", BUILDERS)
def test_sparse_gradients_count_as_dense_ones(name):
    opt, params, grad = BUILDERS[name](0.1), [torch.randn(3, 2)], torch.eye(3, 2)
    state = opt.init(params)
    assert_close(opt.update([grad.to_sparse()], state, params), opt.update([grad], state, params))


@pytest.mark.parametrize("name", BUILDERS)
def test_a_large_model_is_stepped_in_parts(name, monkeypatch):
    opt, params = BUILDERS[name](0.1), make_params()
    expected = train(opt, params)
    monkeypatch.setattr(_groups, "MAX_GROUP_ENTRIES", 3)
    assert_close(train(opt, params), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1), optim.cosine_schedule(0.1, 5, 1)])
def test_the_meta_device(name, lr):
    opt, params = BUILDERS[name](lr), tt.tree_to(make_params(), "meta")
    for tree in (params, {**params, "narrow": params["w"].half()}):
        first = opt.init(tree)
        new, state = step(opt, tree, first)
        assert (layout(new), layout(state)) == (layout(tree), layout(first))
        assert all(x.is_meta for x in tt.tree_leaves((new, state)))


def test_a_schedule_is_torchs_scheduler(path):
    params = make_params()
    counts = []

    def schedule(count):
        counts.append(count)
        return 0.1 * 0.5 ** count.double()

    def make(tensors):
        rival = torch.optim.AdamW(tensors, 0.1)
        rival.register_step_post_hook(lambda *_: rival.param_groups[0].update(lr=next(rates)))
        return rival

    rates = iter([0.05, 0.025, 0.0125, 0.0])
    assert_close(train(optim.adamw(schedule), params), train_stock(make, params))
    assert_close(counts[-4:], list(torch.arange(4)))


@pytest.mark.parametrize("container", [dict, tt.TensorStruct])
@pytest.mark.parametrize(
    "lr",
    [
        {"head": 0.1, "body": 0.01},
        {"body": {"w": 0.01, "b": 0.01}, "head": torch.tensor([0.1], dtype=torch.float64)},
        {"head": lambda count: 0.1, "body": 0.01},
        lambda count: {"head": 0.1, "body": 0.01},
    ],
)
def test_prefixes_are_torchs_parameter_groups(container, lr, path):
    body = {"w": torch.randn(2, 2), "b": torch.randn(2)}
    params = container({"body": body, "head": torch.randn(3)})
    opt = optim.adamw(lr, weight_decay={"body": {"b": 0, "w": 0.5}, "head": 0.2})

    def make(tensors):
        options = zip(tensors, (0.01, 0.01, 0.1), (0.5, 0.0, 0.2))
        return torch.optim.AdamW(
            [{"params": [x], "lr": a, "weight_decay": b} for x, a, b in options]
        )

    assert_close(train(opt, params), train_stock(make, params))


@pytest.mark.parametrize("name", ["nesterov", "adamw"])
def test_a_rate_for_each_entry(name):
    params, grads, rates = [torch.randn(3)], [torch.randn(3)], torch.rand(3)
    opt = BUILDERS[name]([rates], [rates / 2])
    updates = opt.update(grads, opt.init(params), params)[0]
    for i, rate in enumerate(rates.tolist()):
        alone = BUILDERS[name](rate, rate / 2)
        expected = alone.update(grads, alone.init(params), params)[0]
        torch.testing.assert_close(updates[0][i], expected[0][i])


@pytest.mark.slow
def test_memory_is_flat_over_2000_steps():
    def count_objects():
        gc.collect()
        return len(gc.get_objects())

    opt, params = BUILDERS["chain"](lambda count: 0.1 / (1 + count)), make_params()
    state, grads = opt.init(params), make_params()
    for number in range(2000):
        updates, state = opt.update(grads, state, params)
        params = tt.apply_updates(params, updates)
        if number == 10:
            before = count_objects()
    assert count_objects() - before < 100
    assert not any(x.requires_grad for x in tt.tree_leaves((params, state)))
