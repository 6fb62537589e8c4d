"""`func.checkpoint` changes no value and no derivative, and lowers the peak memory."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import treetensor as tt
from benchmarks.checkpoint import ROUTES, ode_gradient
from benchmarks.timing import peak_bytes
from treetensor import func, random

KEY = random.key(0)
KEYS = random.split(KEY, 3)


def plain(fn):
    return fn


def inputs():
    generator = torch.Generator().manual_seed(1)
    return [
        torch.randn(size, generator=generator, dtype=torch.float64) for size in [(4, 4), (3, 4)]
    ]


def layer(w, x):
    return F.dropout(x @ w, 0.3).tanh() + torch.randn_like(x) * x


def by_argument(wrap, w, x):
    return wrap(layer)(w, wrap(layer)(w, x))


def by_closure(wrap, w, x):
    scaled, shift = w * 2, x.detach().cos()
    return wrap(lambda h: layer(scaled, h + shift) + w[0])(x) * torch.rand_like(x)


def trees(wrap, w, x):
    def block(tree, *, power):
        h = layer(tree["s"]["w"], tree["x"]) ** power
        return {"h": h, "again": h, "top": h.argmax(), "name": "a", "unused": (h * 0).sqrt()}

    out = wrap(block)({"s": tt.TensorStruct({"w": w}), "x": x}, power=2)
    assert out["name"] == "a" and out["h"] is out["again"]
    return out["h"] * out["top"]


def nested(wrap, w, x):
    def outer(h):
        v = w.sin()
        return wrap(lambda h: layer(v, h) @ w)(wrap(layer)(w, h))

    return wrap(outer)(x)


def scanned(wrap, w, x):
    return func.scan(wrap(lambda h, t: (layer(w, h) + t, h)), x, w[0])[1]


def inner_gradient(wrap, w, x):
    energy = func.grad(lambda h, w: (h @ w).sin().sum())
    return wrap(lambda h: layer(w, energy(h * 1, w)))(x)


def inner_map(wrap, w, x):
    def block(h):
        rows = func.vmap(lambda row: row * h * w[0] * torch.rand(()), randomness="different")
        return rows(w).sum(0)

    return wrap(block)(x)


def plated(wrap, w, x):
    rows = tt.tag(w, "row")
    return tt.untag(wrap(lambda h: (rows * h).sin() + rows.sum("row"))(tt.tag(x[None], "one")))


def own_key(wrap, w, x):
    key = random.fold_in(KEY, (x.flatten()[0] * 1000).long())
    return wrap(lambda h: random.seeded(layer)(key, w, h))(x)


MODELS = [
    by_argument,
    by_closure,
    trees,
    nested,
    scanned,
    inner_gradient,
    inner_map,
    plated,
    own_key,
]


def backward(loss, w, xs):
    w = w.clone().requires_grad_()
    loss(w, xs[0], KEY).backward()
    return w.grad


def twice_by_autograd(loss, w, xs):
    w = w.clone().requires_grad_()
    (slope,) = torch.autograd.grad(loss(w, xs[0], KEY), w, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), w)


def over_rows(loss):
    return lambda w, xs: func.vmap(loss, (None, 0, 0), randomness="different")(w, xs, KEYS)


def over_plates(loss):
    mapped = tt.stochastic(loss)
    return lambda w, xs: tt.untag(mapped(w, tt.tag(xs, "data"), tt.tag(KEYS, "data")))


def slope_of(loss, grad=func.grad):
    return lambda *args: grad(loss)(*args).square().sum()


TRANSFORMS = {
    "backward": backward,
    "twice by autograd": twice_by_autograd,
    "grad": lambda f, w, xs: func.grad_and_value(f, (0, 1))(w, xs[0], KEY),
    "torch's grad": lambda f, w, xs: torch.func.grad(f, (0, 1))(w, xs[0], KEY),
    "grad of grad": lambda f, w, xs: func.grad(slope_of(f))(w, xs[0], KEY),
    "vmap of grad": lambda f, w, xs: over_rows(func.grad(f))(w, xs),
    "grad of vmap": lambda f, w, xs: torch.func.grad(lambda w: over_rows(f)(w, xs).sum())(w),
    "backward of plates": lambda f, w, xs: backward(
        lambda w, *_: over_plates(f)(w, xs).sum(), w, xs
    ),
    "twice around vmap": lambda f, w, xs: func.grad(slope_of(lambda w: over_rows(f)(w, xs).sum()))(
        w
    ),
    "jacrev of vmap": lambda f, w, xs: func.jacrev(over_rows(f))(w, xs),
    "jvp of grad": lambda f, w, xs: func.jvp(lambda w: func.grad(f)(w, xs[0], KEY), (w,), (w,)),
}


@pytest.mark.parametrize("stream", ["global", "seeded"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("model", MODELS)
def test_derivatives_and_streams_are_those_without_it(model, transform, stream):
    def result(wrap):
        def loss(w, x, key):
            run = model if stream == "global" else lambda *args: random.seeded(model)(key, *args)
            return run(wrap, w, x).sin().sum()

        torch.manual_seed(0)
        return TRANSFORMS[transform](loss, *inputs()), torch.rand(())

    assert_close(result(func.checkpoint), result(plain))


def test_against_finite_differences():
    w, x = [x.requires_grad_() for x in inputs()]

    def run(w, x):
        return random.seeded(nested)(KEY, func.checkpoint, w / 3, x)

    assert torch.autograd.gradcheck(run, (w, x), fast_mode=True)
    assert torch.autograd.gradgradcheck(run, (w, x), fast_mode=True)


def test_the_backward_pass_may_run_inside_another_stream():
    x = torch.ones(50, requires_grad=True)
    drop = func.checkpoint(F.dropout)
    for y in (drop(x), random.seeded(drop)(KEY, x)):
        assert torch.equal(random.seeded(torch.autograd.grad)(KEYS[0], y.sum(), x)[0], y)


def test_a_generator_is_replayed():
    x, generator = torch.ones(5, requires_grad=True), torch.Generator()

    def noisy(x):
        return x * torch.randn(5, generator=generator)

    y, state = func.checkpoint(noisy)(x), generator.get_state()
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.equal(generator.get_state(), state)


@pytest.mark.parametrize("grad", [func.grad, torch.func.grad])
@pytest.mark.parametrize("forward_casts", [True, False])
def test_autocast_is_replayed(grad, forward_casts):
    w, x = [x.float() for x in inputs()]
    dtypes = []

    def block(w):
        dtypes.append((x @ w).dtype)
        return random.seeded(layer)(KEY, w, x)

    def loss(w, wrap):
        with torch.autocast("cpu", enabled=forward_casts):
            return wrap(block)(w).sum()

    with torch.autocast("cpu", enabled=not forward_casts):
        assert_close(grad(loss)(w, func.checkpoint), grad(loss)(w, plain))
    assert dtypes == [torch.bfloat16 if forward_casts else torch.float32] * 3


def test_a_module_gets_its_gradients_and_updates_its_averages_once():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    model.unused = nn.Parameter(torch.ones(1))
    twin, x = copy.deepcopy(model), torch.randn(8, 4)
    for run in (func.checkpoint(model), twin):
        torch.manual_seed(0)
        (run(x) * run(x + 1)).sum().backward()
    assert_close(model.state_dict(), twin.state_dict())
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


@pytest.mark.parametrize("grad", [func.grad, torch.func.grad])
def test_a_pure_module_threads_its_state(grad):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    (apply, params, state), x = func.pure(model), torch.randn(8, 4)

    def loss(params, state, key, wrap):
        run = wrap(random.seeded(apply))
        h, state = run(key, params, state, x)
        h, state = run(key, params, state, h)
        return h.sin().sum(), state

    step = grad(loss, has_aux=True)
    for run, key in [(step, KEY), (func.vmap(step, (None, None, 0, None)), KEYS)]:
        found, expected = [run(params, state, key, wrap) for wrap in (func.checkpoint, plain)]
        assert_close(tt.tree_leaves(found), tt.tree_leaves(expected))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[1], g * ctx.saved_tensors[0]


def test_a_closure_that_no_mode_sees_is_refused():
    x, w = torch.tensor(2.0, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    assert torch.autograd.grad(func.checkpoint(Scale.apply)(x, w), (x, w)) == (3, 2)
    for hidden in (w, w * 2):
        with pytest.raises(RuntimeError, match="Pass that tensor as an argument"):
            func.checkpoint(lambda x, hidden=hidden: Scale.apply(x, hidden).sin() * w)(x)


def test_the_loop_variables_of_the_function_keep_their_values():
    def product(wrap, weights):
        h = torch.ones(())
        for power, (w, key) in enumerate(zip(weights, KEYS)):
            h = wrap(lambda h: h * w**power * random.normal(key))(h)  # noqa: B023
        return h

    gradient, weights = func.grad(product, argnums=1), torch.tensor([2.0, 3.0, 4.0])
    assert_close(gradient(func.checkpoint, weights), gradient(plain, weights))


def test_a_closure_that_was_rebound_in_another_function_is_refused():
    def weight():
        return w

    h = torch.ones(())
    for w in torch.tensor([2.0, 3.0], requires_grad=True):  # noqa: B007
        h = func.checkpoint(lambda h: h * weight())(h)
    with pytest.raises(RuntimeError, match="loop variable"):
        h.backward()


def test_writes_to_inputs_are_repeated_or_refused():
    x, count = torch.ones(2, requires_grad=True), torch.ones(2)
    func.checkpoint(lambda x: x * count.add_(1))(x).sum().backward()
    assert x.grad.tolist() == count.tolist() == [2, 2]
    for write in (lambda h: h.relu_(), lambda h: h * count[:].add_(1)):
        with pytest.raises(RuntimeError, match="wrote in place"):
            func.checkpoint(write)(x * 1)
    y = func.checkpoint(lambda x: x + count)(x)
    count.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_an_output_may_be_written():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    func.checkpoint(lambda x: x * 3)(x).relu_().sum().backward()
    assert x.grad.tolist() == [0, 3]


def test_it_needs_a_function():
    with pytest.raises(TypeError, match=r"checkpoint\(fn\)"):
        func.checkpoint(torch.ones(2))


def test_compiled_code_has_the_values(compiled):
    w, x = inputs()

    def loss(w, wrap=func.checkpoint):
        return wrap(lambda h: (h @ w).sin())(x).sum()

    assert_close(compiled(func.grad(loss))(w), func.grad(loss)(w, plain))


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_it_lowers_the_peak_memory(route):
    with_it, without = [ode_gradient(route, wrap, 10, 10) for wrap in (func.checkpoint, plain)]
    assert_close(with_it(), without())
    assert peak_bytes(with_it) < peak_bytes(without) / 4


def test_a_cache_that_grows_is_refused():
    class Cache:
        rows = torch.ones(1)

    def attend(w, cache):
        cache.rows = torch.cat([cache.rows.detach(), w])
        return cache.rows.softmax(0)[-1]

    with pytest.raises(RuntimeError, match="appends to a cache"):
        func.checkpoint(attend)(torch.ones(1, requires_grad=True), Cache()).backward()


@pytest.mark.parametrize("make", [dict, tt.TensorStruct])
def test_a_change_to_an_argument_is_refused(make):
    def step(w, state):
        state["s"] = state["s"] * w
        return state["s"].exp()

    with pytest.raises(RuntimeError, match="Return the new value"):
        func.checkpoint(step)(torch.ones((), requires_grad=True), make({"s": torch.ones(())}))


def test_a_distribution_scores_its_last_draw_through_its_cache():
    def score(wrap, loc):
        tanh = torch.distributions.TanhTransform(cache_size=1)
        base = torch.distributions.Normal(loc, 0.1)
        policy = torch.distributions.TransformedDistribution(base, tanh)
        return wrap(lambda policy, action: policy.log_prob(action))(policy, policy.rsample())

    run = func.grad_and_value(random.seeded(score), argnums=2)
    assert_close(run(KEY, func.checkpoint, torch.tensor(12.0)), run(KEY, plain, torch.tensor(12.0)))
