"""Plated values, with every size equal so that a mixed-up axis raises no error."""

import pytest
import torch
from torch.distributions import Normal
from torch.testing import assert_close

import treetensor as tt
from treetensor import func

JACOBIANS = pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_vmap_counts_element_axes(dim):
    raw = torch.randn(2, 2, 2)
    found = func.vmap(lambda row: row.cumsum(0), dim, -1)(tt.tag(raw, "data"))
    expected = [torch.func.vmap(lambda row: row.cumsum(0), dim, -1)(element) for element in raw]
    assert_close(tt.untag(found, "data"), torch.stack(expected))


def test_vmap_leaves_a_plated_scalar_whole():
    x, y = torch.randn(2), torch.randn(2)
    found = func.vmap(torch.mul)(tt.tag(x, "data"), y)
    assert_close(tt.untag(found, "data"), torch.outer(x, y))


def test_vmap_over_a_distribution_of_plated_parameters():
    raw, x = torch.randn(2, 2), torch.randn(2)
    d = tt.vmap(lambda loc: Normal(loc, 1.0))(tt.tag(raw, "data"))
    found = func.vmap(lambda d, x: d.log_prob(x))(d, x)
    assert_close(tt.untag(found, "data"), Normal(raw, 1.0).log_prob(x))


def test_grad_jvp_and_vjp_keep_the_plates():
    raw, tangent = torch.randn(2, 2), torch.randn(2, 2)
    x, t = tt.tag(raw, "data"), tt.tag(tangent, "data")
    assert_close(tt.untag(func.grad(lambda x: x.sin().sum().sum("data"))(x), "data"), raw.cos())
    for found in (func.jvp(torch.sin, (x,), (t,))[1], func.vjp(torch.sin, x)[1](t)[0]):
        assert_close(tt.untag(found, "data"), raw.cos() * tangent)


def test_a_tangent_needs_the_same_plates():
    raw = torch.randn(2, 2)
    with pytest.raises(tt.StructureError, match="tangents"):
        func.jvp(torch.sin, (tt.tag(raw, "data"),), (tt.tag(raw, "model"),))


def test_grad_of_a_plated_value_is_refused():
    with pytest.raises(tt.PlateError, match=r"data.*tt\.vmap"):
        func.grad(lambda w: w * tt.tag(torch.ones(2), "data"))(torch.ones(()))


@JACOBIANS
def test_jacobian_of_a_plated_output(jacobian):
    raw, w = torch.randn(2, 2), torch.randn(2, 2)

    def fn(p, x):
        return {"y": (p["w"] @ x).sin(), "top": x.argmax()}

    found = jacobian(fn)({"n": 1, "w": w}, tt.tag(raw, "data"))
    expected = [torch.func.jacrev(lambda w, x: (w @ x).sin())(w, x) for x in raw]
    assert_close(tt.untag(found["y"]["w"], "data"), torch.stack(expected))
    assert found["top"] is None and found["y"]["n"] is None


@JACOBIANS
def test_jacobian_by_a_plated_argument(jacobian):
    raw, data = torch.randn(2, 2), torch.randn(2, 2)
    x = tt.tag(data, "data")
    plain, plated = jacobian(lambda w: (w.cumsum(0).sin().sum("model"), w.cumsum(0) * x))(
        tt.tag(raw, "model")
    )
    truth = torch.func.jacrev(lambda w: (w.cumsum(1).sin().sum(0), w.cumsum(1) * data[:, None]))(
        raw
    )
    assert_close(tt.untag(plain, "model"), truth[0].movedim(1, 0))
    # The argument's "model" clashes with the output's, so it becomes the last positional axis.
    assert_close(tt.untag(plated, "data", "model"), truth[1].transpose(-1, -2))


def test_hessian_of_a_plated_output():
    raw, w = torch.randn(2, 2), torch.randn(2)
    found = func.hessian(lambda w, x: (w * x).sum().sin())(w, tt.tag(raw, "data"))
    expected = [-(w @ x).sin() * torch.outer(x, x) for x in raw]
    assert_close(tt.untag(found, "data"), torch.stack(expected))


def test_hessian_by_a_plated_argument():
    raw, weights = torch.randn(2, 2), torch.randn(2, 2)

    def loss(x):
        return (x * tt.tag(weights, "data")).sum().sum("data").sin()

    found = func.hessian(loss)(tt.tag(raw, "data"))
    expected = -(raw * weights).sum().sin() * torch.einsum("ai,bj->aijb", weights, weights)
    assert_close(tt.untag(found, "data"), expected)


def test_scan_runs_along_the_element_and_the_carry_may_gain_plates():
    raw = torch.randn(2, 2)
    total, sums = func.scan(lambda c, x: (c + x, c + x), torch.zeros(()), tt.tag(raw, "data"))
    assert_close(tt.untag((total, sums), "data"), (raw.sum(1), raw.cumsum(1)))


def test_unflatten_takes_a_plated_vector():
    _, unflatten = tt.flatten_params({"w": torch.zeros(2, 2), "b": torch.zeros(2)})
    raw = torch.randn(6, 6)
    assert_close(tt.untag(unflatten(tt.tag(raw, "model")), "model"), unflatten(raw))


def test_a_plated_jacobian_compiles(compiled):
    def fn(w, x):
        return tt.untag(
            func.jacrev(lambda w: func.vmap(torch.mul)(w, tt.tag(x, "data")))(w), "data"
        )

    w, x = torch.randn(2), torch.randn(2, 2)
    assert_close(compiled(fn)(w, x), torch.diag_embed(x))
