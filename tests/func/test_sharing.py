"""Each place of a tree is a value of its own: shared variables are refused, and none are made."""

import pytest
import torch
from torch.testing import assert_close

import treetensor as tt
from treetensor import func

ONE = torch.tensor(1.0)
BOTH_PATHS = r"\('a',\) and path \('b',\).*clone"


def shared(*shape):
    w = torch.rand(shape) + 1
    return {"a": w, "b": w.detach()}


def loss(p):
    return p["a"].sum() + 2 * p["b"].sum()


def slope(x, p):
    return x * func.grad(loss)(p)["a"].mean()


WAYS = {
    "unmapped": lambda p: func.vmap(slope, (0, None))(ONE[None], p),
    "keyword": lambda p: func.vmap(slope)(ONE[None], p=p),
    "closure": lambda p: func.vmap(lambda x: slope(x, p))(ONE[None]),
    "stock unmapped": lambda p: torch.vmap(slope, (0, None))(ONE[None], p),
    "mapped": lambda p: func.vmap(slope, (None, 0))(ONE, p),
    "stock mapped": lambda p: torch.vmap(slope, (None, 0))(ONE, p),
    "chunks": lambda p: func.vmap(slope, (None, 1), chunk_size=2)(ONE, p),
    "grad": lambda p: func.grad(slope)(ONE, p),
    "grad keyword": lambda p: func.grad(slope)(ONE, p=p),
    "stock grad": lambda p: torch.func.grad(slope)(ONE, p),
    "jacrev": lambda p: func.jacrev(slope)(ONE, p),
    "jacfwd": lambda p: func.jacfwd(slope)(ONE, p),
    "hessian": lambda p: func.hessian(lambda x, p: x * slope(x, p) / 2)(ONE, p),
    "jvp": lambda p: func.jvp(slope, (ONE, p), (ONE, None))[1],
    "vjp": lambda p: func.vjp(slope, ONE, p)[1](ONE)[0],
    "scan": lambda p: func.scan(lambda c, row: (c, slope(ONE, row)), None, p)[1],
    "vmap of grad": lambda p: func.vmap(func.grad(slope), (None, 0))(ONE, p),
    "plates": lambda p: tt.untag(tt.vmap(slope)(tt.tag(ONE[None], "n"), p), "n"),
}


@pytest.mark.parametrize("way", WAYS)
def test_identical_views_are_refused_inside_every_transform(way):
    p = shared(2, 3)
    with pytest.raises(tt.StructureError, match=BOTH_PATHS):
        WAYS[way](p)
    found = WAYS[way](tt.tree_map(torch.clone, p))
    assert_close(found, torch.ones_like(found))


@pytest.mark.parametrize("second", [lambda z: z, torch.detach, lambda z: z.view(())])
@pytest.mark.parametrize(
    "derivative",
    [
        *[func.grad, func.grad_and_value, func.jacrev, func.jacfwd, func.hessian],
        lambda fn: lambda p: func.jvp(fn, (p,), (p,)),
        lambda fn: lambda p: func.vjp(fn, p),
    ],
)
def test_every_derivative_refuses(derivative, second):
    z = torch.zeros(())
    with pytest.raises(tt.StructureError, match=BOTH_PATHS):
        derivative(loss)({"n": 3, "a": z, "b": second(z)})


def test_what_is_no_shared_variable_is_allowed():
    def surprise(p):
        return -torch.distributions.Normal(p["loc"], p["log_scale"].exp()).log_prob(3 * ONE)

    buffer, ids = torch.zeros(2), torch.arange(2)
    found = func.grad(surprise)({"loc": buffer[0], "log_scale": buffer[1], "i": ids, "j": ids})
    assert found == {"loc": -3, "log_scale": -8, "i": None, "j": None}
    assert func.grad(lambda a, b: a + 2 * b, (0, 1))(ONE, ONE) == (1, 2)
    assert func.grad(lambda x, p: x * loss(p))(ONE, {"a": ONE, "b": ONE}) == 3
    assert func.jvp(loss, ({"a": 1 * ONE, "b": 2 * ONE},), ({"a": ONE, "b": ONE},))[1] == 3


def test_other_axes_of_one_storage_are_two_variables():
    found = func.vmap(slope, (None, {"a": 0, "b": 1}))(ONE, shared(2, 2))
    assert found.tolist() == [1, 1]


def cast_product(a, b):
    a, b = tt.tree_to([a, b], torch.float64)
    return a * a * b


@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("inner", [func.grad, func.jacfwd])
def test_two_variables_with_one_value_stay_two(outer, inner):
    def nested(a, b):
        return inner(lambda x, a, b: x * cast_product(a, b))(ONE, a, b)

    w = torch.tensor(3.0)
    assert [float(x) for x in outer(nested, (0, 1))(w, w)] == [18, 9]


def test_a_detached_twin_passes_no_gradient_on():
    w = torch.tensor(3.0, requires_grad=True)
    func.grad(lambda x, p: x * cast_product(*p))(ONE, [w, w.detach()]).backward()
    assert w.grad == 18


@pytest.mark.parametrize("second", [lambda w: w, torch.detach])
def test_compiled_code_refuses(second, compiled):
    w = torch.ones(2)
    with pytest.raises(Exception, match="One tensor stands at both"):
        compiled(func.grad(loss))({"a": w, "b": second(w)})


def of_sum(p):
    return (p["a"] + p["b"]).square().sum()


def shifted(x):
    return {"a": x + 1, "b": x + 2}


DERIVATIVES = {
    "grad": func.grad(of_sum),
    "grad of sums": func.grad(lambda p: p["a"].sum() + p["b"].sum()),
    "two arguments": lambda p: func.grad(lambda a, b: (a + b).square().sum(), (0, 1))(*p.values()),
    "vmap of grad": func.vmap(func.grad(of_sum)),
    "vjp": lambda p: func.vjp(lambda p: p["a"] + p["b"], p)[1](torch.ones(3))[0],
    "jvp": lambda p: func.jvp(shifted, (p["a"],), (p["b"],))[1],
    "jacrev": func.jacrev(of_sum),
    "jacfwd": lambda p: func.jacfwd(lambda x: shifted(x.sum()))(p["a"]),
}


@pytest.mark.parametrize("way", DERIVATIVES)
def test_unrelated_tensors_get_derivatives_of_their_own(way):
    found = DERIVATIVES[way]({"a": torch.rand(3), "b": torch.rand(3)})
    assert tt.flatten_params(found)[0].shape == (6,)


def test_the_blocks_of_a_hessian_are_not_shared():
    found = func.hessian(of_sum)({"a": torch.rand(3), "b": torch.rand(3)})
    assert tt.flatten_params(found)[0].shape == (36,)


def test_gradients_do_not_overlap():
    def fn(p):
        return (p[0] + torch.cat([torch.ones(1), p[1]])).square().sum()

    whole, tail = func.grad(fn)([torch.ones(3), torch.ones(2)])
    whole.zero_()
    assert tail.tolist() == [4, 4]


@pytest.mark.parametrize("way", ["grad", "vjp", "jvp"])
def test_compiled_derivatives_are_not_shared(way, compiled):
    found = compiled(DERIVATIVES[way])({"a": torch.rand(3), "b": torch.rand(3)})
    assert tt.flatten_params(found)[0].shape == (6,)
