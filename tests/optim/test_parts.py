"""Schedules, Lion and Muon, and the optimizers that hold others."""

import inspect
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import treetensor as tt
from tests.optim.support import (
    assert_close,
    gradient,
    is_matrix,
    layout,
    loss,
    make_params,
    step,
    train,
    train_stock,
)
from treetensor import func, optim

TIGHT = {"rtol": 1e-12, "atol": 1e-12}


def run(opt, params, all_grads):
    """The parameters and the state after these gradients."""
    state = opt.init(params)
    for grads in all_grads:
        updates, state = opt.update(grads, state, params)
        params = tt.apply_updates(params, updates)
    return params, state


def linear(x):
    return lr_scheduler.LinearLR(x, 1.0, 0.25, 30)


def cosine(x):
    return lr_scheduler.CosineAnnealingLR(x, 50, 0.02)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.linear_schedule(0.1, 0.025, 30), linear),
        (optim.cosine_schedule(0.1, 50, end=0.02), cosine),
        (
            optim.join_schedules(
                [optim.linear_schedule(0.1, 0.025, 30), optim.cosine_schedule(0.1, 50, 0, 0.02)],
                [35],
            ),
            lambda x: lr_scheduler.SequentialLR(x, [linear(x), cosine(x)], [35]),
        ),
        (
            optim.join_schedules([0.1, lambda count: 0.01], [7]),
            lambda x: lr_scheduler.MultiStepLR(x, [7]),
        ),
    ],
)
def test_a_scheduled_run_is_torchs(ours, theirs):
    def make(tensors):
        rival = torch.optim.AdamW(tensors, 0.1)
        scheduler = theirs(rival)
        rival.register_step_post_hook(lambda *_: scheduler.step())
        return rival

    params = make_params()
    assert_close(train(optim.adamw(ours), params, 50), train_stock(make, params, 50), **TIGHT)


@given(st.integers(0, 9), st.integers(1, 9), st.integers(0, 25))
def test_the_cosine_schedule_warms_up_and_stays_at_its_end(warmup, rest, count):
    angle = math.pi * min(count - warmup, rest) / rest
    expected = 3 * count / warmup if count < warmup else 2 + math.cos(angle)
    assert optim.cosine_schedule(3, warmup + rest, warmup, 1)(count).item() == pytest.approx(
        expected
    )


def test_the_lengths_of_a_schedule_can_be_swept():
    warmups, counts = torch.tensor([0, 2, 5]), torch.arange(9)
    swept = optim.cosine_schedule(1.0, 8, tt.tag(warmups, "run"))(counts)
    assert_close(
        tt.untag(swept),
        torch.stack([optim.cosine_schedule(1.0, 8, int(x))(counts) for x in warmups]),
    )


def test_lion_follows_its_formula(path):
    params = expected = make_params()
    means = tt.tree_zeros_like(params)
    for _ in range(50):
        grads = gradient(expected)
        expected = {
            key: x - 0.01 * ((0.9 * means[key] + 0.1 * grads[key]).sign() + 0.001 * x)
            for key, x in expected.items()
        }
        means = {key: 0.99 * x + 0.01 * grads[key] for key, x in means.items()}
    assert_close(train(optim.lion(0.01), params, 50), expected, **TIGHT)
    assert run(optim.lion(0.01), torch.ones(()), [torch.tensor(torch.nan)])[0].isnan()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "nesterov": False,
            "momentum": 0.5,
            "weight_decay": 0,
            "ns_steps": 3,
            "adjust_lr_fn": "match_rms_adamw",
        },
    ],
)
def test_muon_is_torchs(options, path):
    params = [torch.randn(shape, dtype=torch.float64) for shape in [(5, 3), (2, 4), (1, 1)]]
    expected = train_stock(lambda tensors: torch.optim.Muon(tensors, 0.02, **options), params, 50)
    assert_close(train(optim.muon(0.02, **options), params, 50), expected, **TIGHT)


def test_a_swept_muon_differs_only_by_rounding(monkeypatch):
    monkeypatch.setattr("treetensor.optim._muon._PRODUCT_DTYPE", torch.float64)
    params, rates = torch.randn(8, 5).double(), torch.tensor([0.01, 0.1], dtype=torch.float64)
    expected = torch.stack([train(optim.muon(x), params, 3) for x in rates.tolist()])
    assert_close(tt.untag(train(optim.muon(tt.tag(rates, "run")), params, 3)), expected, **TIGHT)


def test_a_boundary_can_be_swept():
    def values(boundary):
        parts = [optim.linear_schedule(0, 1, boundary), optim.cosine_schedule(1, 4), 0.5]
        return optim.join_schedules(parts, [boundary, 5])(torch.arange(7))

    swept = tt.untag(values(tt.tag(torch.tensor([1, 3]), "run")))
    assert_close(swept, torch.stack([values(1), values(3)]), **TIGHT)
    with pytest.raises(ValueError, match=r"boundaries\[1\] is 5"):
        values(tt.tag(torch.tensor([1, 6]), "run"))


def test_muon_is_swept_mapped_and_differentiated():
    def trained(x):
        return train(optim.muon(x / 10, momentum=x), params, 1)

    params, values = torch.eye(4, 3) + torch.randn(4, 3) / 10, torch.tensor([0.5, 0.9])
    expected = torch.stack([trained(x) for x in values.tolist()])
    loose = {"rtol": 0, "atol": 0.01}  # mapped products round to bfloat16 at other places
    assert_close(tt.untag(trained(tt.tag(values, "run"))), expected, **loose)
    assert_close(func.vmap(trained)(values), expected, **loose)
    slope = func.jacrev(lambda lr: train(optim.muon(lr), params, 1))(values[0])
    assert_close(slope, train(optim.muon(1.0), params, 1) - params)


@pytest.mark.parametrize("container", [dict, tt.TensorStruct])
@pytest.mark.parametrize("labels", [{"rest": False, "w": True}, is_matrix])
def test_a_partition_is_two_optimizers(container, labels):
    params = container(
        {"w": torch.randn(3, 2), "rest": {"b": torch.randn(2), "ids": torch.arange(2)}}
    )
    opts = {True: optim.adamw(0.1), False: optim.sgd(0.2, 0.9), "unused": optim.adam(0.1)}

    def make(tensors):
        first, second = torch.optim.AdamW(tensors[:1], 0.1), torch.optim.SGD(tensors[1:], 0.2, 0.9)
        first.register_step_post_hook(lambda *_: (second.step(), second.zero_grad()))
        return first

    assert_close(train(optim.partition(opts, labels), params), train_stock(make, params))


@pytest.mark.parametrize(
    "labels", [{"w": "a", "b": "typo"}, {"w": "a"}, lambda path, x: "a" * x.ndim]
)
def test_a_label_with_no_optimizer(labels):
    with pytest.raises(tt.StructureError, match=r"\('b',\) has the label .* one of \['a'\]"):
        optim.partition({"a": optim.sgd(0.1)}, labels).init(
            {"w": torch.ones(1), "b": torch.ones(())}
        )


@pytest.mark.parametrize("every", [1, 3])
def test_accumulating_parts_is_one_step_on_the_whole_batch(every, path):
    inner = optim.chain(optim.clip_by_norm(0.5), optim.adamw(optim.cosine_schedule(0.1, 4)))
    slope = func.grad(lambda w, x: (x @ w - 1).square().mean())
    opt, w = optim.accumulate(inner, every), torch.randn(2, dtype=torch.float64)
    state, whole, whole_state = opt.init(w), w, inner.init(w)
    for batch in torch.randn(4, 6, 2, dtype=torch.float64):
        for part in batch.chunk(every):
            assert_close(w, whole, **TIGHT)
            updates, state = opt.update(slope(w, part), state, w)
            w = tt.apply_updates(w, updates)
        updates, whole_state = inner.update(slope(whole, batch), whole_state, whole)
        whole = tt.apply_updates(whole, updates)
        assert_close((w, state["inner"]), (whole, whole_state), **TIGHT)


def test_accumulate_loses_no_gradient_to_a_none():
    opt, one = optim.accumulate(optim.sgd(1.0, weight_decay=1.0), 2), torch.ones(())
    params = {"late": torch.zeros(()), "frozen": one}
    grads = [{"late": None, "frozen": None}, {"late": one, "frozen": None}]
    assert run(opt, params, grads)[0] == {"late": -0.5, "frozen": 1}
    with pytest.raises(tt.StructureError, match=r"\('late',\).*Give zeros"):
        run(opt, params, grads[::-1])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "inner",
    [
        optim.adamw(optim.linear_schedule(0.1, 0, 5)),
        optim.accumulate(optim.lion(0.1), 2),
        optim.from_torch(torch.optim.NAdam),
    ],
)
def test_a_step_that_is_not_finite_never_happened(inner, bad, path):
    params, *grads = [[torch.randn(9), torch.randn(2).bfloat16(), torch.ones(0)] for _ in range(5)]
    grads[2][0][0] = 1e30  # its square is not finite
    spoilt = tt.tree_map(torch.clone, grads[0])
    spoilt[0][3] = bad
    found, state = run(optim.skip_nonfinite(inner), params, [spoilt, grads[0], spoilt, *grads[1:]])
    assert_close(found, run(inner, params, grads)[0], rtol=0, atol=0)
    assert state["skips"] == 2


@pytest.mark.parametrize("how", ["plates", "vmap"])
def test_each_member_skips_alone(how):
    opt = optim.skip_nonfinite(optim.adamw(optim.linear_schedule(0.1, 0, 5)))
    params, grads = torch.randn(3, 2), torch.randn(3, 4, 2)
    grads[0, 1, 0] = grads[2, 0, 1] = grads[2, 3, 1] = torch.nan
    if how == "vmap":
        found = func.vmap(run, (None, 0, 0))(opt, params, grads)
    else:
        found = run(opt, tt.tag(params, "run"), tt.tag(grads, "run").unbind())
        assert layout(found[1]) == layout(opt.init(tt.tag(params, "run")))
        found = tt.untag(found)
    assert_close(tt.unstack(found), [run(opt, *member) for member in zip(params, grads)])
    assert found[1]["skips"].tolist() == [1, 0, 2]


def test_a_skipped_step_spoils_no_derivative():
    def slope(opt, grads):
        return func.grad(lambda lr: loss(run(opt(optim.adam(lr)), params, grads)[0]))(
            torch.tensor(0.1)
        )

    params, good, bad = torch.randn(2), torch.randn(2), torch.full((2,), torch.nan)
    assert_close(slope(optim.skip_nonfinite, [good, bad, good]), slope(optim.chain, [good, good]))


def test_keywords_reach_the_parts_that_take_them():
    def scaled(grads, state, params, *, value):
        return grads * value, state

    def wrapped(grads, state, params, **extras):
        assert extras == {"value": 3.0, "differentiable": True}
        return grads, state

    w, parts = torch.ones(()), [optim.Optimizer(lambda _: (), x) for x in (scaled, wrapped)]
    opt = optim.skip_nonfinite(optim.partition({0: optim.chain(*parts, optim.sgd(0.5))}, 0))
    assert opt.update(w, opt.init(w), w, value=3.0, differentiable=True)[0] == -1.5
    opt = optim.chain(parts[0], optim.sgd(0.5))
    with pytest.raises(TypeError, match="takes the keyword 'valeu'"):
        opt.update(w, opt.init(w), w, valeu=3.0)


STOCK = [
    name
    for name, x in inspect.getmembers(torch.optim, inspect.isclass)
    if name not in ("Optimizer", "LBFGS", "SparseAdam")
]


@pytest.mark.parametrize("name", STOCK)
def test_from_torch_takes_torchs_steps_and_resumes(name, tmp_path):
    make, start = (
        getattr(torch.optim, name),
        [torch.randn(n, 2, dtype=torch.float64) for n in (3, 1)],
    )
    opt, params = optim.from_torch(make), start
    state = opt.init(params)
    for number in range(50):
        if number == 2:
            tt.save(state, tmp_path / "state.safetensors")
            state = tt.load(tmp_path / "state.safetensors")
            before = tt.tree_map(torch.clone, (params, state))
            step(opt, params, state)
            assert_close((params, state), before, rtol=0, atol=0)
        params, state = step(opt, params, state)
    assert_close(params, train_stock(make, start, 50), **TIGHT)


def test_from_torch_carries_numbers_and_sparse_gradients():
    class Counting(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["lr"] /= 2

    ones = [torch.ones(2, 1)] * 3
    halving = optim.from_torch(lambda tensors: Counting(tensors, 1.0))
    assert_close(run(halving, ones[0], ones)[0], -0.75 * ones[0])
    sparse = optim.from_torch(lambda tensors: torch.optim.SparseAdam(tensors, 0.25))
    rows = [torch.tensor([[1.0], [0.0]]).to_sparse(1)] * 3
    assert_close(run(sparse, ones[0], rows)[0], torch.tensor([[0.25], [1.0]]))


def test_from_torch_refuses_what_it_cannot_serve():
    opt, w = optim.from_torch(torch.optim.RMSprop), torch.ones(2)
    state = opt.init(w)
    for call in [
        lambda: func.grad(lambda g: opt.update(g, state, w)[0].sum())(w),
        lambda: func.vmap(lambda g: opt.update(g, state, w))(torch.ones(3, 2)),
        lambda: opt.update(tt.tag(torch.ones(3, 2), "run"), state, w),
        lambda: opt.update(w, state, w, differentiable=True),
    ]:
        with pytest.raises(ValueError, match="cannot be mapped, plated, differentiated"):
            call()
    with pytest.raises(TypeError, match=r"no closure.*LBFGS"):
        optim.from_torch(torch.optim.LBFGS).init(w)

    class Forgetful(torch.optim.SGD):
        steps = 0

        def step(self):
            self.steps += 1

    with pytest.raises(TypeError, match=r"changes its attributes \['steps'\]"):
        run(optim.from_torch(Forgetful), w, [w])
    with pytest.raises(ValueError, match="the tensors that it is given"):
        optim.from_torch(lambda tensors: torch.optim.SGD([w])).init(w)
    with pytest.raises(tt.StructureError, match="this optimizer's init"):
        opt.update([w], state, [w])
