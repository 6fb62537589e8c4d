"""Sweeps, derivatives, compiled steps and files."""

import copy
import pickle

import pytest
import torch

import treetensor as tt
from tests.optim.support import BUILDERS, assert_close, layout, loss, make_params, step, train
from treetensor import func, optim

RATES = torch.tensor([0.01, 0.1, 0.3], dtype=torch.float64)


def members(tree, plate):
    return tt.unstack(tt.untag(tree, plate))


@pytest.mark.parametrize("plated", [False, True])
@pytest.mark.parametrize(
    ("name", "swept"),
    [
        (name, swept)
        for name in list(BUILDERS)[:4]
        for swept in ("lr", "decay", "schedule", "prefix")
    ]
    + [("lion", "decay"), ("parts", "schedule"), ("gated", "lr"), ("partition", "prefix")],
)
def test_each_member_of_a_sweep_is_trained_as_if_alone(name, plated, swept):
    def build(x):
        if swept == "prefix":
            return BUILDERS[name]({"w": x, "row": 0.1, "b": 0.1, "scale": x})
        if swept == "schedule":
            return BUILDERS[name](lambda count: x / (1 + count))
        return BUILDERS[name](x) if swept == "lr" else BUILDERS[name](0.1, x)

    starts = [make_params() for _ in RATES] if plated else [make_params()] * len(RATES)
    params = tt.tag(tt.stack(starts), "run") if plated else starts[0]
    trained = train(build(tt.tag(RATES, "run")), params, 3)
    assert_close(members(trained, "run"), [train(build(x), p, 3) for x, p in zip(RATES, starts)])


@pytest.mark.parametrize("name", BUILDERS)
def test_two_plates_cross(name):
    starts = [make_params(torch.complex128) for _ in range(2)]
    params = tt.tag(tt.stack(starts), "seed")
    trained = train(BUILDERS[name](tt.tag(RATES, "rate")), params, 2)
    for rate, row in zip(RATES.tolist(), members(trained, "rate")):
        assert_close(members(row, "seed"), [train(BUILDERS[name](rate), x, 2) for x in starts])


def test_the_other_settings_can_be_swept():
    def build(x):
        return optim.chain(
            optim.clip_by_norm(x),
            optim.scale_by_adam((x, 1 - x), x),
            optim.sgd(optim.cosine_schedule(x, 4, 1, x / 2), momentum=x),
        )

    params = make_params()
    expected = [train(build(x), params) for x in RATES.tolist()]
    assert_close(members(train(build(tt.tag(RATES, "run")), params), "run"), expected)
    assert_close([train(build(x), params) for x in RATES], expected)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        (name, how)
        for name in BUILDERS
        for how in ("func", "stock", "plates", "inside")
        if (name, how) != ("partition", "stock")  # its state holds None, which torch.func refuses
    ],
)
def test_a_mapped_step(name, how):
    starts = [make_params() for _ in RATES]
    expected = [train(BUILDERS[name](x, x), p, 2) for x, p in zip(RATES.tolist(), starts)]
    params, opt = tt.stack(starts), tt.stack([BUILDERS[name](x, x) for x in RATES])
    vmap = {"stock": torch.func.vmap, "plates": tt.vmap}.get(how, func.vmap)
    if how == "inside":
        params = vmap(lambda x, p: train(BUILDERS[name](x, x), p, 2))(RATES, params)
    else:
        params, opt = tt.tag((params, opt), "run") if how == "plates" else (params, opt)
        state = first = vmap(lambda opt, params: opt.init(params))(opt, params)
        for _ in range(2):
            params, state = vmap(step)(opt, params, state)
            assert layout(state) == layout(first)
    assert_close(members(params, "run") if how == "plates" else tt.unstack(params), expected)


def test_each_example_is_clipped_alone():
    params, grads = make_params(), [make_params() for _ in range(3)]
    clip = optim.clip_by_norm(3.0)
    clipped = clip.update(tt.tag(tt.stack(grads), "example"), {}, params)[0]
    assert_close(members(clipped, "example"), [clip.update(x, {}, params)[0] for x in grads])


@pytest.mark.parametrize("name", BUILDERS)
def test_the_state_of_a_sweep_has_its_plates_from_the_start(name):
    opt, params = BUILDERS[name](tt.tag(RATES, "run")), make_params()
    state = first = opt.init(params)
    for _ in range(3):
        params, state = step(opt, params, state)
        assert layout(state) == layout(first)


@pytest.mark.parametrize("name", BUILDERS)
def test_derivatives_through_several_steps_match_finite_differences(name):
    def outer(w, b, lr, decay, flag=True):
        return loss(train(BUILDERS[name](lr, decay), {"w": w, "b": b}, 3, differentiable=flag))

    inputs = [torch.randn(2, 1, dtype=torch.float64), *RATES[1].repeat(3).unbind()]
    inputs = [x.clone().requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(outer, inputs)
    expected = torch.autograd.grad(outer(*inputs), inputs)
    for transform, flag in [(func.grad, None), (func.grad, False), (func.jacfwd, None)]:
        assert_close(transform(outer, (0, 1, 2, 3))(*tt.tree_detach(inputs), flag), expected)


@pytest.mark.parametrize("grad", [func.grad, torch.func.grad])
def test_an_optimizer_is_differentiated_as_a_node(grad):
    params = make_params()
    derivative = grad(lambda opt: loss(train(opt, params)))(BUILDERS["chain"](RATES[1]))
    ahead, behind = (loss(train(BUILDERS["chain"](0.1 + h), params)) for h in (1e-6, -1e-6))
    assert_close(tt.tree_leaves(derivative), [(ahead - behind) / 2e-6])


@pytest.mark.parametrize("max_norm", [1.0, float("inf")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_derivatives_are_finite_where_a_gradient_is_zero(max_norm, dtype):
    def moved(grads, lr):
        opt, params = optim.chain(optim.clip_by_norm(max_norm), optim.adam(lr)), torch.ones(2)
        params = params.to(dtype)
        return opt.update(grads, opt.init(params), params)[0].sum()

    grads, lr = torch.zeros(2, dtype=dtype), torch.tensor(0.1, dtype=dtype)
    # The first step is -lr * g / (|g| + eps).
    assert_close(func.grad(moved, (0, 1))(grads, lr), (torch.full_like(grads, -1e7), 0 * lr))
    assert func.hessian(moved)(grads, lr).isfinite().all()


def test_scan_carries_the_state():
    opt, params = BUILDERS["chain"](0.1), make_params()
    carry = params, opt.init(params)
    carry, _ = func.scan(lambda carry, _: (step(opt, *carry), None), carry, torch.arange(4))
    assert_close(carry[0], train(opt, params))


def reloaded(tree, tmp_path):
    tt.save(tree, tmp_path / "run.safetensors")
    return tt.load(tmp_path / "run.safetensors")


def awkward_params():
    params = make_params(torch.float32)
    return tt.TensorStruct({"in": params, "turned": torch.randn(2, 3).T.bfloat16()})


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize(
    "lr",
    [
        0.1,
        torch.tensor(0.1),
        optim.join_schedules([0.1, optim.linear_schedule(tt.tag(RATES, "run"), 0, 3)], [1]),
    ],
)
def test_a_saved_run_resumes_bit_for_bit(name, lr, tmp_path):
    opt, params = BUILDERS[name](lr), awkward_params()
    if name == "partition":  # a file holds no function
        opt = optim.partition({0: optim.muon(lr), 1: optim.adam(lr)}, {"turned": 0, "in": 1})
    run = opt, *step(opt, params, opt.init(params))
    loaded = reloaded(run, tmp_path)
    assert layout(loaded) == layout(run)
    assert_close(step(*loaded), step(*run), rtol=0, atol=0)


def descend(opt, params, state):
    """A step on half the squared norm, which compiles more quickly than one with func.grad."""
    updates, state = opt.update(params, state, params)
    return tt.apply_updates(params, updates), state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "container"),
    [("chain", dict), ("nesterov", tt.TensorStruct), ("gated", dict)],
)
def test_a_compiled_step_never_recompiles(name, container, compiled, tmp_path):
    params, fast = container({"a": torch.randn(2, 3).T, "b": torch.randn(2)}), compiled(descend)
    ours = theirs = params, BUILDERS[name](0.1).init(params)
    for number, rate in enumerate([0.1, 0.2, 0.05]):
        opt = BUILDERS[name](torch.tensor(rate))
        ours = reloaded(ours, tmp_path) if number == 2 else ours
        ours, theirs = fast(opt, *ours), descend(opt, *theirs)
        assert_close(ours, theirs)
    assert len(compiled.graphs) == 1


@pytest.mark.slow
def test_schedules_prefixes_and_missing_gradients_compile(compiled):
    def run(lr, grads, state, params):
        decay = {"w": 0.1, "rest": 0.0}
        opt = optim.adamw(lambda count: lr / (1 + count), weight_decay=decay)
        return opt.update(grads, state, params)

    params = {"w": torch.randn(2), "rest": [torch.randn(1), torch.randn(2), torch.arange(2)]}
    grads = {"w": torch.randn(2), "rest": [None, torch.randn(2), None]}
    fast, state = compiled(run), optim.adam(0.1).init(params)
    for lr in torch.tensor([0.1, 0.2]):
        result = fast(lr, grads, state, params)
        assert_close(result, run(lr, grads, state, params))
        state = result[1]
    assert len(compiled.graphs) == 1
    with pytest.raises(RuntimeError, match="0 or more"):
        fast(torch.tensor(-0.1), grads, state, params)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["plates", "vmap"])
def test_a_compiled_sweep_never_recompiles(how, compiled):
    params = {"w": torch.randn(3, 1, 2, dtype=torch.float64)}
    opt, run = tt.stack([BUILDERS["chain"](x) for x in RATES]), descend
    if how == "plates":
        opt, params = tt.tag((opt, params), "run")
        state = opt.init(params)
    else:
        run, state = func.vmap(descend), func.vmap(lambda o, p: o.init(p))(opt, params)
    fast, ours, theirs = compiled(run), (params, state), (params, state)
    for _ in range(3):
        ours, theirs = fast(opt, *ours), run(opt, *theirs)
        assert_close(ours, theirs)
    assert len(compiled.graphs) == 1


@pytest.mark.slow
def test_the_other_parts_compile(compiled):
    def sign(grads, state, params, *, size):
        return tt.tree_map(lambda x: size * x.sign(), grads), state

    rate = optim.join_schedules([0.1, optim.cosine_schedule(torch.tensor(0.1), 4, 1)], [1])
    own = optim.chain(optim.Optimizer(lambda params: (), sign), optim.scale_by_lr(rate))
    opts = {"w": optim.muon(rate, ns_steps=1), "b": optim.lion(rate), "c": own}
    opt = optim.partition(opts, lambda path, x: path[0])
    params = {"w": torch.randn(3, 2), "b": torch.randn(2).bfloat16(), "c": torch.randn(1)}

    def run(opt, params, state):
        updates, state = opt.update(params, state, params, size=0.5)
        return tt.apply_updates(params, updates), state

    fast, state = compiled(run), opt.init(params)
    for _ in range(3):
        expected = run(opt, params, state)
        params, state = fast(opt, params, state)
        assert_close((params, state), expected)
    assert len(compiled.graphs) == 1


def test_an_optimizer_is_a_record_of_two_functions():
    inner = optim.sgd(0.1)

    def update(grads, state, params):
        return inner.update(tt.tree_map(lambda x: 2 * x, grads), state, params)

    own = optim.Optimizer(inner.init, update)
    assert list(own) == [own.init, own.update]
    assert tt.tree_leaves(own) == []
    params = make_params()
    assert_close(train(own, params), train(optim.sgd(0.2), params))
    assert_close(train(optim.Optimizer(*inner), params), train(inner, params))
    mapped = torch.func.vmap(lambda opt: train(opt, params))
    chained = mapped(tt.stack([optim.chain(optim.scale_by_adam(eps=x), own) for x in RATES]))
    assert_close(
        tt.unstack(chained),
        [train(optim.chain(optim.scale_by_adam(eps=x), own), params) for x in RATES],
    )


def test_an_optimizer_is_copied_and_shown():
    opt = BUILDERS["chain"](RATES[0])
    assert_close(pickle.loads(pickle.dumps(opt)), opt)
    assert_close(copy.deepcopy(opt), opt)
    assert "Adam(lr=float64[], beta1=0.9" in repr(opt)
    assert tt.tree_paths(optim.adam(RATES[0])) == [("lr",)]


@pytest.mark.parametrize("how", ["func", "plates", "plated", "nested"])
@pytest.mark.parametrize("ages", [(1, 1), (0, 2)])
def test_members_keep_their_own_step_counts(how, ages):
    opt, runs = optim.adamw(0.1), []
    for age in ages:
        params = make_params()
        run = params, opt.init(params)
        for _ in range(age):
            run = step(opt, *run)
        runs.append((make_params(), run[1], run[0]))
    stacked = tt.stack(runs)
    if how == "func":
        result = func.vmap(opt.update)(*stacked)
    elif how == "nested":
        result = tt.unstack(func.vmap(func.vmap(opt.update))(*tt.stack([stacked])))[0]
    else:
        update = tt.vmap(opt.update) if how == "plates" else opt.update
        result = tt.untag(update(*tt.tag(stacked, "run")))
    assert_close(tt.unstack(result), [opt.update(*run) for run in runs])


@pytest.mark.parametrize("vmap", [func.vmap, lambda fn: lambda x: fn(tt.tag(x, "run"))])
def test_a_mapped_step_is_differentiable(vmap):
    def outer(w):
        def member(w):
            opt = optim.adamw(0.1)
            flag = True if tt.is_plated(w) else None  # plates are no transform
            state = opt.update(w * w, opt.init(w), w, differentiable=flag)[1]
            return opt.update(w, state, w, differentiable=flag)[0]

        return tt.tree_sum(vmap(member)(w), keep=())

    w = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(outer, w)
    assert_close(func.grad(outer)(w.detach()), torch.autograd.grad(outer(w), w)[0])
