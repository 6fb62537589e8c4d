"""Derivatives at a kink that torch's formula has and the function has not, and on fused kernels."""

import pytest
import torch
from torch import distributions as D
from torch import linalg, nn
from torch.nn import functional as F
from torch.testing import assert_close

import treetensor as tt
from treetensor import func

HESSIANS = [
    func.hessian,
    lambda f: func.jacrev(func.jacrev(f)),
    lambda f: func.jacrev(func.jacfwd(f)),
    lambda f: func.jacfwd(func.jacfwd(f)),
]


@pytest.mark.parametrize("hessian", HESSIANS)
@pytest.mark.parametrize("plated", [False, True])
def test_a_binomial_at_logit_0(hessian, plated):
    def log_prob(logits):
        if plated:
            return D.Binomial(10, logits=tt.tag(logits, "a")).log_prob(torch.tensor(3.0)).sum("a")
        return D.Binomial(10, logits=logits).log_prob(torch.tensor(3.0)).sum()

    x = torch.tensor([0.0, 1.0, -200.0])
    assert_close(hessian(log_prob)(x), torch.diag(-10 * x.sigmoid() * (-x).sigmoid()))


def times_itself(x):
    return x * x


SQUARES = {
    "**": lambda w: w.norm() ** 2,
    "pow": lambda w: torch.norm(w, 2, dim=1).pow(2.0).sum(),
    "square": lambda w: linalg.vector_norm(w, ord=2, dim=(0,), keepdim=True).square().sum(),
    "product": lambda w: times_itself(linalg.norm(w, "fro")),
    "plated": lambda w: (tt.tag(w, "a").norm() ** 2).sum("a"),
    "mapped": lambda w: func.vmap(lambda row: row.norm() ** 2)(w).sum(),
}


@pytest.mark.parametrize("hessian", HESSIANS)
@pytest.mark.parametrize("name", SQUARES)
def test_the_square_of_a_norm(hessian, name):
    for w in (torch.zeros(2, 3), torch.randn(2, 3)):
        assert_close(hessian(SQUARES[name])(w).reshape(6, 6), 2 * torch.eye(6))


@pytest.mark.parametrize(
    "fn",
    [
        lambda w: linalg.norm(w, 2) ** 2,
        lambda w: w.norm(3) ** 2,
        lambda w: w.norm() ** 3 + w.norm() * 2,
        lambda w: w.norm() ** w.norm(),
        lambda w: w.abs().sum() ** 2,
    ],
)
def test_other_norms_and_powers_keep_their_derivatives(fn):
    w = torch.rand(2, 3, dtype=torch.float64)
    assert_close(func.hessian(fn)(w), torch.autograd.functional.hessian(fn, w))


def test_a_norm_that_was_written_to_is_another_value():
    w = torch.tensor([3.0, 4.0])
    found = func.jacfwd(func.jacfwd(lambda w: w.norm().mul_(3) ** 2))(w)
    assert_close(found, 18 * torch.eye(2))


@pytest.mark.parametrize("options", [{"padding_idx": 0}, {"scale_grad_by_freq": True}])
def test_forward_mode_of_an_embedding(options):
    def embed(table):
        return F.embedding(torch.tensor([0, 2, 2]), table, **options).sin()

    table = torch.randn(3, 2)
    expected = torch.autograd.functional.jacobian(embed, table)
    assert_close(func.jacfwd(embed)(table), expected)
    assert not torch.allclose(torch.func.jacfwd(embed)(table), expected)


def test_stock_torch_still_has_0_at_the_kinks():
    def log_prob(x):
        return D.Binomial(10, logits=x).log_prob(torch.tensor(3.0))

    assert torch.func.hessian(log_prob)(torch.tensor(0.0)) == 0
    assert not torch.func.hessian(SQUARES["**"])(torch.zeros(2)).any()


LAYERS = [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", LAYERS)
def test_forward_mode_of_a_recurrent_layer(kind, device):
    layer, x = kind(3, 4).double(), torch.randn(2, 3, dtype=torch.float64)

    def output(x):
        return tt.tree_leaves(layer(x))[0].square().sum()

    expected = [getattr(torch.autograd.functional, n)(output, x) for n in ("jacobian", "hessian")]
    layer.to(device)
    found = [derivative(output)(x.to(device)).cpu() for derivative in (func.jacfwd, func.hessian)]
    assert_close(found, expected)
