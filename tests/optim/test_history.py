"""A step passes on autograd history only where that is meant, and keeps nothing else alive."""

import gc
import weakref

import pytest
import torch

import treetensor as tt
from tests.optim.support import BUILDERS, assert_close, loss, make_params, step, train
from treetensor import func, optim


def has_history(tree):
    return any(x.requires_grad for x in tt.tree_leaves(tree))


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("mapped", [False, True])
def test_a_teacher_in_the_loss_leaves_no_history(name, mapped):
    opt, teacher, x = BUILDERS[name](0.1), torch.nn.Linear(2, 1), torch.randn(4, 2)

    def one(w, state):
        grads = func.grad(lambda w: (x @ w - teacher(x)[:, 0]).square().sum())(w)
        updates, state = opt.update(grads, state, w)
        return tt.apply_updates(w, updates), state, tt.apply_updates(w, grads, -0.1)

    w = torch.randn(3, 2) if mapped else torch.randn(2)
    lift = func.vmap if mapped else lambda fn: fn
    result = lift(one)(w, lift(opt.init)(w))
    assert not has_history(result)
    teacher.requires_grad_(False)
    assert_close(result, lift(one)(w, lift(opt.init)(w)))


@pytest.mark.parametrize("name", BUILDERS)
def test_parameters_that_require_grad_need_the_choice(name):
    opt, plain = BUILDERS[name](0.1), make_params()
    params = {**plain, "b": torch.nn.Parameter(plain["b"].clone())}
    message = r"\('b',\) requires grad.*differentiable=False.*differentiable=True"
    with pytest.raises(ValueError, match=message):
        opt.update(plain, opt.init(params), params)
    with pytest.raises(ValueError, match=message):
        tt.apply_updates(params, plain)
    for flag in (False, True):
        result = step(opt, params, opt.init(params), differentiable=flag)
        assert has_history(result) == flag
        assert_close(result, step(opt, plain, opt.init(plain)))
    with torch.no_grad():
        assert_close(train(opt, params), train(opt, plain))


@pytest.mark.parametrize("where", ["setting", "schedule", "function", "own"])
def test_settings_that_require_grad_need_the_choice(where):
    rate, params = torch.tensor(0.5, requires_grad=True), torch.ones(2)
    opt = {
        "setting": optim.sgd(rate),
        "schedule": optim.sgd(optim.linear_schedule(rate, 0, 2)),
        "function": optim.sgd(lambda count: rate),
        "own": optim.Optimizer(lambda params: (), lambda grads, state, _: (-rate * grads, state)),
    }[where]
    args = params, opt.init(params), params
    with pytest.raises(ValueError, match=r"requires grad.*differentiable=True"):
        opt.update(*args)
    assert not has_history(opt.update(*args, differentiable=False))
    assert torch.autograd.grad(opt.update(*args, differentiable=True)[0].sum(), rate)[0] == -2


def test_the_scale_of_apply_updates_is_a_setting():
    scale, w = torch.tensor(0.5, requires_grad=True), torch.ones(2)
    with pytest.raises(ValueError, match="setting requires grad"):
        tt.apply_updates(w, w, scale)
    with pytest.raises(TypeError, match="True, False or None"):
        tt.apply_updates(w, w, scale, differentiable="no")
    assert not tt.apply_updates(w, w, scale, differentiable=False).requires_grad
    new = tt.apply_updates(w, w, scale, differentiable=True)
    assert torch.autograd.grad(new.sum(), scale)[0] == 2


@pytest.mark.parametrize("how", ["grad", "stock", "vjp", "mapped"])
def test_checkpointed_steps_stay_differentiable_in_a_transform(how):
    def outer(w, wrap):
        return loss(wrap(lambda w: train(optim.adam(0.1), w, 2))(w))

    def slope(wrap):
        if how == "vjp":
            value, pull_back = func.vjp(lambda w: outer(w, wrap), w)
            return pull_back(torch.ones_like(value))[0]
        gradient = (torch.func.grad if how == "stock" else func.grad)(lambda w: outer(w, wrap))
        return func.vmap(gradient)(w) if how == "mapped" else gradient(w)

    w = torch.randn(3, 2, dtype=torch.float64)
    assert_close(slope(func.checkpoint), slope(lambda fn: fn))


@pytest.mark.parametrize("name", [*BUILDERS, "from_torch"])
def test_nothing_waits_for_the_cycle_collector(name):
    lr = {"w": optim.linear_schedule(0.1, 0, 5), "rest": 0.1}
    opt = BUILDERS[name](lr) if name in BUILDERS else optim.from_torch(torch.optim.RMSprop)
    params = tt.TensorStruct({"w": torch.ones(2, 2), "rest": {"b": torch.ones(2).half()}})
    train(opt, params, 1)  # torch makes cycles as it imports its compiler
    gc.disable()
    try:
        params = params.clone()
        grads, state = {"rest": None, "w": torch.ones(2, 2)}, opt.init(params)
        updates, new_state = opt.update(grads, state, params)
        trees = [params, grads, state, updates, new_state, tt.apply_updates(params, updates)]
        references = [weakref.ref(x) for x in tt.tree_leaves(trees)]
        del params, grads, state, updates, new_state, trees
        assert [x() for x in references] == [None] * len(references)
    finally:
        gc.enable()
