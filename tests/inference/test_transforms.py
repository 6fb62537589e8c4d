"""Draws under stock torch.func and torch.compile."""

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.inference.models import Model, Term, Variable
from treetensor import func
from treetensor.estimators import (
    DisARM,
    Enumerate,
    GumbelSoftmax,
    LeaveOneOut,
    Pathwise,
    ScoreFunction,
    UnorderedSet,
)

close = torch.testing.assert_close
ESTIMATORS = {
    "pathwise": (lambda x: D.Normal(x, 1.0), Pathwise(2)),
    "score": (lambda x: D.Categorical(logits=x), ScoreFunction()),
    "given": (lambda x: D.Poisson(x.exp()), ScoreFunction(2, 0.5)),
    "others": (lambda x: D.Bernoulli(logits=x), ScoreFunction(3, LeaveOneOut())),
    "rows": (lambda x: D.Bernoulli(x.sigmoid()), ScoreFunction(1, LeaveOneOut(over="data"))),
    "enumerate": (lambda x: D.Bernoulli(logits=x), Enumerate()),
    "probs": (lambda x: D.Categorical(x.exp()), Enumerate()),
    "disarm": (lambda x: D.Bernoulli(logits=x), DisARM(2)),
    "unordered": (lambda x: D.Categorical(logits=x), UnorderedSet(2)),
    "gumbel": (lambda x: D.OneHotCategorical(logits=x), GumbelSoftmax(2, 0.5, hard=True)),
}
each_estimator = pytest.mark.parametrize("case", ESTIMATORS)


def loss_of(case):
    make, estimator = ESTIMATORS[case]

    def loss(weight, data):
        x = tt.tag(data, tt.Plate("data", len(data), total=10))
        z = tt.sample("z", tt.vmap(lambda x: make(weight * x))(x), estimator)
        return tt.expectation(tt.vmap(lambda x, z: ((z * x - weight) ** 2).sum())(x, z.value), z)

    return loss


def seeded(fn, *args):
    torch.manual_seed(1)
    return fn(*args)


@each_estimator
def test_both_modes_agree_with_backward(case):
    loss, weight, data = loss_of(case), torch.randn(3, requires_grad=True), torch.randn(4, 3)
    (expected,) = torch.autograd.grad(seeded(loss, weight, data), weight)
    weight, tangent = weight.detach(), torch.randn(3)
    close(seeded(torch.func.grad(loss), weight, data), expected)
    _, slope = seeded(torch.func.jvp, lambda w: loss(w, data), (weight,), (tangent,))
    close(slope, expected @ tangent)


@each_estimator
@pytest.mark.parametrize("in_dims", [(0, None), (None, 0)], ids=["models", "batches"])
def test_stock_vmap_gives_independent_estimates(case, in_dims):
    args = torch.randn(3) / 2, torch.randn(4, 3)
    gradient = torch.func.grad(loss_of(case))
    many = [x if dim is None else x.expand(2000, *x.shape) for x, dim in zip(args, in_dims)]
    found = torch.func.vmap(gradient, in_dims, randomness="different")(*many)
    looped = torch.stack(
        [gradient(*args) for _ in range(1 if case in ("enumerate", "probs") else 40)]
    )
    assert ((found.mean(0) - looped.mean(0)).abs() <= found.std(0) * 0.8 + 1e-9).all()
    assert (found.std(0).min() > 1e-6) == (len(looped) > 1)


MODEL = Model(
    [tt.Plate("a", 2)],
    [Variable("y", "die"), Variable("z", "pair", "a", "y")],
    [Term("y"), Term("yz", "a")],
)


@pytest.mark.parametrize("call", [tt.expectation, tt.marginalize])
def test_stock_transforms_of_enumerated_draws(call):
    def found(theta):
        terms, draws = MODEL.run(theta)
        return call(terms, *draws.values())

    def truth(theta):
        log_probs, cost = MODEL.table(theta)
        evidence = (sum(log_probs.values()) + cost).flatten().logsumexp(0)
        return evidence if call is tt.marginalize else MODEL.expected_cost(theta)

    thetas = torch.tensor([0.3, -1.0])
    hessians = torch.stack([torch.autograd.functional.hessian(truth, theta) for theta in thetas])
    close(torch.func.hessian(found)(thetas[0]), hessians[0])
    close(func.vmap(func.hessian(found))(thetas), hessians)


def chain(logits, data):
    x = tt.tag(data, "data")
    y = tt.sample("y", D.Categorical(logits=logits[0]), Enumerate(), plates=x.plates)
    z = tt.sample("z", D.Categorical(logits=logits[y.value]), Enumerate())
    return [x * y.value, -((x - z.value) ** 2)], z, y


CALLS = {
    "expectation": lambda *args: tt.expectation(*chain(*args)),
    "marginalize": lambda *args: tt.untag(tt.marginalize(*chain(*args), keep="data")),
    "marginals": lambda *args: tt.untag(tt.marginals(*chain(*args))["y"]),
    "dice": lambda *args: tt.untag(tt.Dice(*chain(*args)[1:]).in_context(["data", "z"])),
}


@pytest.mark.parametrize("name", CALLS)
def test_stock_vmap_gives_gradients_per_example_and_per_model(name):
    gradient = torch.func.grad(lambda *args: CALLS[name](*args).square().sum())
    logits, data = torch.randn(2, 3, 3), torch.randn(4, 1)
    found = torch.func.vmap(torch.func.vmap(gradient, (None, 0)), (0, None))(logits, data)
    close(found, torch.stack([torch.stack([gradient(w, x) for x in data]) for w in logits]))


@pytest.mark.parametrize("case", ["others", "pathwise"])
def test_second_derivatives_of_sampled_draws(case):
    loss, weight, data = loss_of(case), torch.randn(3), torch.randn(4, 3)
    expected = seeded(torch.autograd.functional.hessian, lambda w: loss(w, data), weight)
    close(seeded(torch.func.jacrev(torch.func.grad(loss)), weight, data), expected)
    close(
        seeded(torch.func.jacfwd(torch.func.grad(loss), randomness="same"), weight, data), expected
    )


@each_estimator
def test_each_estimator_compiles(compiled, case):
    step = func.grad_and_value(loss_of(case))
    fast = compiled(step)
    for _ in range(2):
        args = torch.randn(3), torch.randn(4, 3)
        close(seeded(fast, *args), seeded(step, *args))
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("name", CALLS)
def test_each_reduction_compiles(compiled, name):
    logits, data = torch.randn(3, 3, requires_grad=True), torch.randn(4)
    results = compiled(CALLS[name])(logits, data), CALLS[name](logits, data)
    close(*results)
    close(*[torch.autograd.grad(result.square().sum(), logits) for result in results])


def test_one_graph_serves_every_number_of_rows(compiled):
    def both(*args):
        model = chain(*args)
        return tt.expectation(*model), tt.marginalize(*model)

    fast = compiled(both)
    for rows in (4, 5, 6):
        logits, data = torch.randn(3, 3), torch.randn(rows)
        torch._dynamo.mark_dynamic(data, 0)
        close(fast(logits, data), both(logits, data))
    assert len(compiled.graphs) == 1


def test_draws_enter_and_leave_compiled_code(compiled):
    z = compiled(lambda p: tt.sample("z", D.Bernoulli(p), Enumerate()))(torch.tensor(0.25))
    close(compiled(lambda z: tt.expectation([3 * z.value, 1], z))(z), torch.tensor(1.75))


def test_compiled_code_refuses_a_moving_support_and_a_generator(compiled):
    def moving(x):
        z = tt.sample("z", D.Uniform(0.0, x), ScoreFunction())
        return tt.expectation(z.value, z)

    generator, refusal = torch.Generator(), torch._dynamo.exc.Unsupported
    with pytest.raises(refusal, match="can move with a differentiated parameter"):
        compiled(func.grad(moving))(torch.tensor(1.0))
    with pytest.raises(refusal, match="does not work under torch"):
        compiled(lambda x: tt.sample("z", D.Normal(x, 1.0), generator=generator))(torch.ones(()))
