"""At top level func.grad uses plain autograd. It must give what torch.func.grad gives."""

import gc
import weakref

import pytest
import torch
from torch import distributions as D
from torch.utils.checkpoint import checkpoint

import treetensor as tt
from treetensor import func

X = torch.tensor([1.0, 2.0])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("where", ["nowhere", "closure", "argument", "primal", "aux", "linear"])
def test_results_and_their_graphs_are_those_of_torch(where, mode):
    outer = torch.tensor(3.0, requires_grad=True)
    derived = 2 * outer

    def fn(x, scale):
        scale = derived if where == "closure" else scale
        value = (x**3 * scale).sum() + (derived if where == "linear" else 0)
        return value, (x.sin(), derived * x if where == "aux" else x.detach())

    args = X * (outer if where == "primal" else 1), derived if where == "argument" else X[1]
    with mode():
        results = [
            tt.tree_leaves(transform(fn, has_aux=True)(*args))
            for transform in (func.grad_and_value, torch.func.grad_and_value)
        ]
    torch.testing.assert_close(*results)
    for ours, theirs in zip(*results, strict=True):
        assert ours.requires_grad == theirs.requires_grad
        if ours.requires_grad:
            pair = [torch.autograd.grad(x.sum(), outer, retain_graph=True) for x in (ours, theirs)]
            torch.testing.assert_close(*pair)


def test_variables_that_share_memory_stay_apart():
    def fn(a, b):
        flat, _ = tt.flatten_params([a, b, X])
        return (flat * torch.arange(6)).sum()

    assert tt.tree_allclose(func.grad(fn, (0, 1))(X, X), (X - 1, X + 1))


def test_an_inner_gradient_by_closure_is_differentiated():
    inner = func.grad(lambda x: func.grad(lambda y: (x * y**2).sum())(X).sum())
    assert inner(X).tolist() == [2, 4]


def test_a_kl_that_torch_detaches_has_its_gradient():
    class Exponential(D.ExponentialFamily):
        def __init__(self, rate):
            self._natural = -rate
            super().__init__(rate.shape, validate_args=False)

        _natural_params = property(lambda self: (self._natural,))

        def _log_normalizer(self, x):
            return -(-x).log()

    gradients = [
        func.grad(lambda rate, cls=cls: D.kl_divergence(cls(rate), cls(X + 1)).sum())(X)
        for cls in (Exponential, D.Exponential)
    ]
    torch.testing.assert_close(*gradients)


def test_stock_checkpoints_and_old_style_functions_work():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, cotangent):
            return 2 * cotangent

    def fn(x):
        return checkpoint(lambda x: Double.apply(x).square(), x, use_reentrant=False).sum()

    assert func.grad(fn)(X).tolist() == [8, 16]


def test_no_activation_outlives_the_call():
    seen = []

    def fn(x):
        hidden = x.exp()
        seen.append(weakref.ref(hidden))
        return hidden.square().sum(), hidden.mean()

    gc.disable()
    try:
        results = func.grad_and_value(fn, has_aux=True)(X)
        assert seen[0]() is None and not any(x.requires_grad for x in tt.tree_leaves(results))
    finally:
        gc.enable()
