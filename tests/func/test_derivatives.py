import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treetensor as tt
from treetensor import func

JACOBIANS = pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])


def double(*shape):
    return torch.randn(shape, dtype=torch.float64)


def layer(p, x):
    return torch.tanh(p["w"] @ x + p["b"]) ** p["power"]


def params():
    return {"w": double(2, 3), "power": 2, "b": double(2), "name": "dense", "ids": torch.arange(2)}


def finite_differences(fn, x, step=1e-6):
    basis = step * torch.eye(x.numel(), dtype=x.dtype).reshape(-1, *x.shape)
    columns = torch.stack([(fn(x + e) - fn(x - e)) / (2 * step) for e in basis], -1)
    return columns.reshape(columns.shape[:-1] + x.shape)


@JACOBIANS
def test_jacobians_match_finite_differences(jacobian):
    p, x = params(), double(3)
    by_p, by_x = jacobian(layer, (0, -1))(p, x)
    assert_close(by_p["w"], finite_differences(lambda w: layer({**p, "w": w}, x), p["w"]))
    assert_close(by_x, finite_differences(lambda x: layer(p, x), x))
    assert [by_p[key] for key in ("power", "name", "ids")] == [None] * 3


def test_hessian_matches_finite_differences_of_the_gradient():
    p, x = params(), double(3)

    def loss(p, x):
        return layer(p, x).sum()

    found = func.hessian(loss, (0, 1))(p, x)
    assert_close(found[0]["w"][1], finite_differences(lambda x: func.grad(loss)(p, x)["w"], x))
    assert found[0]["name"] is None and found[1][0]["ids"] is None


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("transform", [func.grad, func.jacrev])
def test_the_buffers_of_batch_norm_get_none(training, transform):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).train(training), torch.randn(5, 3)
    state = tt.TensorStruct.from_module(model).clone()
    found = transform(lambda s: torch.func.functional_call(model, s.to_dict(), x).pow(3).sum())(
        state
    )
    model(x).pow(3).sum().backward()
    expected = {name: p.grad for name, p in model.state_dict(keep_vars=True).items()}
    assert expected["1.num_batches_tracked"] is None
    assert_close(found.to_dict(), expected)
    assert_close(state.to_dict(), dict(model.state_dict()))


def test_the_name_alone_does_not_stop_a_derivative():
    found = func.grad(lambda s: s["running_mean"] * s["n"])(
        {"running_mean": torch.ones(()), "n": torch.tensor(3)}
    )
    assert found == {"running_mean": 3, "n": None}


@pytest.mark.parametrize("transform", [func.grad, func.jacrev, func.jacfwd])
def test_aux_and_keywords_pass_through(transform):
    def fn(x, *, scale, mode):
        return (scale * x).sum(), {"mode": mode, "twice": 2 * x, "top": x.argmax(), "no": None}

    x = double(3)
    derivative, aux = transform(fn, has_aux=True)(x, scale=torch.tensor(4.0), mode="train")
    assert derivative.tolist() == [4] * 3
    assert aux.pop("mode") == "train"
    assert_close(aux, {"twice": 2 * x, "top": x.argmax(), "no": None})


def test_nothing_to_differentiate():
    tree = {"ids": torch.arange(2), "table": np.ones(2)}
    assert func.grad(lambda t: t["ids"].float().sum())(tree) == {"ids": None, "table": None}
    assert func.jacfwd(lambda x: x.argmax())(double(2)) is None
    assert func.jacfwd(torch.sum)(double(0)).shape == (0,)
    assert func.jacrev(lambda x: x[:0])(double(2)).shape == (0, 2)
    assert func.jvp(torch.sum, (double(0),), (double(0),)) == (0, 0)
    assert func.jvp(lambda x: "done", (double(2),), (None,)) == ("done", None)
    assert func.vjp(lambda x: 3, double(2))[1](None)[0].tolist() == [0, 0]


def test_gradients_reach_the_outer_graph_to_third_order():
    x = torch.tensor(2.0, requires_grad=True)
    second = func.grad(lambda p: func.grad(lambda q: q["x"] ** q["n"])(p)["x"])({"x": x, "n": 4})
    second["x"].backward()
    assert second["x"] == 48 and x.grad == 48


def test_jvp_pairs_by_key_and_none_is_zero():
    p, x, tangent = params(), double(3), double(2)
    given = {"ids": None, "name": None, "b": tangent, "power": None, "w": None}
    _, found, aux = func.jvp(lambda p, x: (layer(p, x), "aux"), (p, x), (given, None), has_aux=True)
    assert_close(found, func.jacrev(layer)(p, x)["b"] @ tangent)
    assert aux == "aux"


def test_none_stands_for_a_subtree_and_a_dict_for_a_struct():
    s = tt.TensorStruct({"a": double(2), "in": {"b": double(2), "c": double(2)}})
    tangent = double(2)
    _, found = func.jvp(lambda s: s["a"] * s["in", "b"], (s,), ({"in": None, "a": tangent},))
    assert_close(found, tangent * s["in", "b"])


def test_forward_mode_takes_broadcast_primals():
    x, tangent = double(1).expand(3), double(3)
    assert_close(func.jvp(torch.sin, (x,), (tangent,))[1], x.cos() * tangent)
    assert_close(func.jacfwd(torch.sin)(x), torch.diag(x.cos()))
    rows = double(1, 3).expand(4, 3)
    assert_close(func.vmap(func.jacfwd(torch.sin))(rows), torch.diag_embed(rows.cos()))


def test_vjp_sums_the_cotangents_of_a_repeated_output():
    x, u, v = double(2), double(2), double(2)
    output, pull, aux = func.vjp(lambda x: ({"a": x, "b": x, "n": 1}, "aux"), x, has_aux=True)
    assert output["n"] == 1 and aux == "aux"
    assert_close(pull({"b": v, "n": None, "a": u}), (u + v,))


def test_jacrev_in_chunks():
    p, x = params(), double(3)
    assert_close(func.jacrev(layer, chunk_size=1)(p, x), func.jacfwd(layer)(p, x))


def test_a_compiled_function_is_still_transformed():
    fn = torch.compile(lambda x: x.sum(), backend="eager")
    assert not hasattr(func.grad(fn), "_torchdynamo_orig_callable")
    assert func.grad(layer).__name__ == "layer"


@dataclasses.dataclass
class Unregistered:
    x: torch.Tensor


X = torch.ones(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: func.grad(sum)({"net": nn.Linear(1, 1)}), r"Linear at path \('net',\).*flatten_"),
        (lambda: func.grad(sum)([Unregistered(X)]), "register_dataclass"),
        (lambda: func.jacrev(Unregistered)(X), "register_dataclass"),
        (lambda: func.grad(lambda x: (x.sum(), Unregistered(x)), 0, True)(X), "register_dataclass"),
        (lambda: func.grad(torch.sin)(X), r"0-D tensor.*float32\[2\]"),
        (lambda: func.grad(torch.sum, has_aux=True)(X), r"\(output, aux\)"),
        (lambda: func.vjp(torch.sum), "nothing to differentiate"),
        (lambda: func.grad(torch.sum, 1)(X), "out of range for 1"),
        (lambda: func.grad(torch.sum, (0, -1))(X), "twice"),
        (lambda: func.jvp(torch.sin, X, X), "two tuples"),
        (lambda: func.jvp(torch.sin, (X,), (X[:1],)), r"float32\[1\] for float32\[2\]"),
        (lambda: func.jvp(sum, ([X],), (X,)), "where a list is expected"),
        (lambda: func.vjp(lambda x: {"a": x}, X)[1]({"b": X}), r"cotangents.*lacks \['a'\]"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tt.StructureError, match=message):
        call()


def test_derivatives_are_taken_in_inference_mode():
    def cube(x):
        return x**3

    with torch.inference_mode():
        x, one = torch.tensor(2.0), torch.tensor(1.0)
        found = [transform(cube)(x) for transform in (func.grad, func.jacrev, func.jacfwd)]
        found += [func.jvp(cube, (x,), (one,))[1], *func.vjp(cube, x)[1](one)]
        assert found == [12] * 5
        assert torch.is_inference_mode_enabled()
