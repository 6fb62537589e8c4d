"""Nodes with axes or parameters of their own: wrappers and distributions."""

import pytest
import torch
from torch.distributions import Categorical, Independent, MultivariateNormal, Normal
from torch.testing import assert_close

import treetensor as tt
from treetensor import func


class Batch(tt.TensorWrapper):
    x: torch.Tensor
    ids: torch.Tensor
    tokens: list
    mode: str = "train"


def batch():
    tokens = [list("abc"), list("def"), list("ghi")]
    return Batch(torch.randn(3, 3, 2), torch.arange(9).reshape(3, 3), tokens)


@pytest.mark.parametrize("dim", [0, 1])
def test_vmap_over_a_wrapper_keeps_its_lists(dim):
    w = batch()
    found = func.vmap(lambda row: row.replace(x=row.x.cumsum(0)), dim, dim)(w)
    assert found == w.replace(x=w.x.cumsum(1 - dim))


def test_a_cut_inside_vmap_hits_the_sequence():
    w = batch()
    assert func.vmap(lambda row: row[1:])(w) == w[1:]


def test_a_list_of_mapped_tensors_cannot_leave_vmap():
    with pytest.raises(tt.StructureError, match=r"\('tokens',\) differs from row to row"):
        func.vmap(lambda row: row.replace(tokens=[row.x, row.x]))(batch())


def test_derivatives_by_a_wrapper():
    w = batch()

    def loss(w):
        return (w.x.pow(3).sum(-1) * w.ids).sum()

    weights = w.ids[..., None]
    for gradient in (func.grad(loss)(w), func.vmap(func.grad(loss))(w), func.jacfwd(loss)(w)):
        assert_close(gradient.x, 3 * w.x**2 * weights)
        assert gradient.ids is None and gradient.tokens == w.tokens
    hessian = func.hessian(loss)(w)
    assert_close(hessian.x.x.reshape(18, 18), torch.diag((6 * w.x * weights).flatten()))
    assert hessian.ids is None and hessian.x.ids is None


def test_scan_over_a_wrapper_cuts_its_lists():
    w = batch()
    text, rows = func.scan(lambda text, row: (text + row.tokens[0], row), "", w)
    assert text == "adg" and rows == w


def test_a_wrapper_as_the_carry_may_change_its_lists_but_not_its_shapes():
    w = batch()
    first = tt.tree_index(w, 0)
    assert func.scan(lambda _, row: (row, None), first, w)[0].tokens == list("ghi")
    with pytest.raises(tt.StructureError, match=r"\('w', 'x'\) from float32\[3, 2\]"):
        func.scan(lambda _, row: ({"w": row[1:]}, None), {"w": first}, w)


def test_vmap_returns_a_distribution():
    found = func.vmap(lambda x: Independent(Normal(x, 1.0), 1))(torch.randn(5, 3))
    assert (found.batch_shape, found.event_shape) == ((5,), (3,))


@pytest.mark.parametrize("spelled_out", [False, True])
def test_negative_dims_count_batch_axes(spelled_out):
    d = MultivariateNormal(torch.randn(2, 2, 2), torch.eye(2))
    in_dims = (tt.tree_map(lambda _: -1, d),) if spelled_out else -1
    same, mean = func.vmap(lambda d: (d, d.mean), in_dims, (-1, 0))(d)
    assert_close((same.mean, mean), (d.mean, d.mean.transpose(0, 1)))


@pytest.mark.parametrize("transform", [func.grad, func.jacrev, func.jacfwd])
def test_a_derivative_shows_its_parameters_raw(transform):
    d = Categorical(logits=torch.randn(3))
    found = transform(lambda tree: tree["d"].log_prob(torch.tensor(0)))({"d": d})["d"]
    assert_close(found.logits, torch.eye(3)[0] - d.probs)


def test_gradients_per_example_stay_raw():
    d = Categorical(logits=torch.randn(2, 3))
    found = func.vmap(func.grad(lambda d: d.log_prob(torch.tensor(0))))(d)
    assert_close(found.logits, torch.eye(3)[0] - d.probs)


def test_hessian_by_a_distribution_with_a_broadcast_scale():
    x, d = torch.randn(2), Independent(Normal(torch.randn(2), 2.0), 1)
    found = func.hessian(lambda d: d.log_prob(x))(d).base_dist
    z = x - d.mean
    assert_close(found.loc.base_dist.loc, -torch.eye(2) / 4)
    assert_close(found.loc.base_dist.scale, torch.diag(-2 * z / 8))
    assert_close(found.scale.base_dist.scale, torch.diag(1 / 4 - 3 * z**2 / 16))


@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_jacobian_of_a_distribution(jacobian):
    x = torch.randn(2)
    found = jacobian(lambda p: Normal(2 * p["x"], p["x"].exp()))({"x": x, "n": 1})
    assert_close(found.loc, {"x": 2 * torch.eye(2), "n": None})
    assert_close(found.scale["x"], torch.diag(x.exp()))


def test_a_distribution_as_the_carry():
    def update(belief, x):
        precision = 1 / belief.variance + 1
        return Normal((belief.mean / belief.variance + x) / precision, precision**-0.5), belief

    xs = torch.randn(4)
    posterior, history = func.scan(update, Normal(0.0, 1.0), xs)
    assert_close(posterior.mean, xs.sum() / 5)
    assert_close(history.variance, 1 / torch.arange(1.0, 5))
