"""An empty plate gives the shapes of any other, and gradients of zero."""

import pytest
import torch
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

import treetensor as tt
from treetensor import func

# A function of an element and a plain weight of shape (3,), and the element's shape.
CASES = {
    "conv": (lambda x, w: F.conv2d(x, w.expand(2, 1, 3, 3)), (1, 8, 8)),
    "conv batch": (lambda x, w: F.conv1d(x, w.expand(2, 1, 3)), (4, 1, 8)),
    "pool": (lambda x, w: F.max_pool2d(x, 2) * w, (1, 6, 6)),
    "0-D and vector": (lambda x, w: torch.mul(x.sum(), w) + x * x.norm(), (3,)),
    "poles": (lambda x, w: w / (x - 1) + w * x.log() + w / x, ()),
    "cholesky": (lambda x, w: torch.linalg.cholesky(x @ x.mT + w.diag()), (3, 3)),
    "lookup": (lambda x, w: w[x.argmax()] * w.gather(0, x.argsort()), (3,)),
    "remainder": (lambda x, w: w * torch.remainder(7, x.long() + 1), (3,)),
    "tuple": (lambda x, w: (x * w).topk(2).values, (3,)),
    "layer norm": (lambda x, w: F.layer_norm(x, (3,), w), (2, 3)),
    "normal": (lambda x, w: D.Normal(x, 1.0).log_prob(x) * w, (3,)),
    "normal 0-D": (lambda x, w: D.Normal(x, w).log_prob(x), ()),
    "beta": (lambda x, w: D.Beta(w, x).log_prob(x), ()),
    "categorical": (lambda x, w: D.Categorical(logits=x * w).log_prob(x.argmax()), (3,)),
    "dirichlet": (lambda x, w: D.Dirichlet(w).log_prob(x.softmax(0)), (3,)),
    "multivariate": (lambda x, w: D.MultivariateNormal(x, w.diag()).log_prob(x), (3,)),
}
LIFTS = {"lifted": lambda fn: fn, "mapped": tt.vmap, "partly": lambda fn: tt.vmap(fn, "a")}


@pytest.mark.parametrize("how", LIFTS)
@pytest.mark.parametrize("sizes", [(0,), (0, 2), (2, 0)])
@pytest.mark.parametrize("case", CASES)
def test_shapes_and_gradients(case, sizes, how):
    fn, shape = CASES[case]
    data = torch.ones(*sizes, *shape, requires_grad=True)
    weight = torch.full((3,), 2.0, requires_grad=True)
    expected = fn(torch.full(shape, 0.5), weight)
    found = tt.untag(LIFTS[how](fn)(tt.tag(data, *"ab"[: len(sizes)]), weight))
    assert (found.shape, found.dtype) == ((*sizes, *expected.shape), expected.dtype)
    assert torch.autograd.grad(found.sum(), weight)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("lift", LIFTS.values())
def test_a_module_gets_zero_gradients(lift):
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True), nn.Flatten(0), nn.Linear(72, 4))
    result = lift(net)(tt.tag(torch.ones(0, 1, 8, 8), "a"))
    assert result.shape == (4,)
    tt.expectation(result.sum()).backward()
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in net.parameters())


def test_derivatives_and_draws_inside_the_map():
    x, weight = tt.tag(torch.ones(0, 3), "a"), torch.ones(3)
    gradients = tt.vmap(func.grad(lambda w, x: (w * x.sum()).norm()))(weight, x)
    assert tt.untag(gradients).shape == (0, 3)
    assert tt.untag(D.Normal(x, 1.0).rsample((2,))).shape == (0, 2, 3)
    assert tt.untag(F.dropout(x)).shape == (0, 3)
    total = func.grad(lambda w: tt.expectation(tt.vmap(lambda x: (w / x.sum()).sum())(x)))
    assert total(weight).tolist() == [0, 0, 0]


def test_true_errors_stay():
    x = tt.tag(torch.ones(0, 3), "a")
    with pytest.raises(RuntimeError, match="size"):
        x @ torch.ones(4)
    with pytest.raises(RuntimeError, match="control flow"):
        tt.vmap(lambda x: x if x.sum() > 0 else -x)(x)
