"""Inference inside torch.utils.checkpoint, of either kind, against the plain call."""

import functools

import pytest
import torch
from torch import distributions as D
from torch.utils.checkpoint import checkpoint

import treetensor as tt
from treetensor.estimators import Enumerate


@pytest.fixture(params=[False, True], ids=["hooks", "reentrant"])
def checkpointed(request):
    return lambda fn: functools.partial(checkpoint, fn, use_reentrant=request.param)


def value_and_gradient(fn):
    torch.manual_seed(0)
    x = torch.tensor([0.3, -0.2], requires_grad=True)
    value = fn(x)
    value.backward()
    return value, x.grad


def loss(x, generator=None, count=2):
    draws = [tt.sample("z", D.Normal(x, 1.0), generator=generator) for _ in range(count)]
    return sum(tt.expectation(z.value.square().sum(), z) for z in draws)


def seeded():
    return torch.Generator().manual_seed(1)


def posterior(x):
    z = tt.sample("z", D.Categorical(logits=x), Enumerate())
    return tt.untag(tt.marginals(x.sin()[z.value], z)["z"])[0].square()


@pytest.mark.parametrize("fn", [loss, lambda x: loss(x, seeded()), posterior])
def test_the_gradient_is_the_plain_one(checkpointed, fn):
    expected = value_and_gradient(fn)
    torch.testing.assert_close(value_and_gradient(checkpointed(fn)), expected)
    nested = functools.partial(checkpoint, checkpointed(fn), use_reentrant=False)
    torch.testing.assert_close(value_and_gradient(nested), expected)


@pytest.mark.parametrize("count", [1, 2])
def test_a_generator_that_is_not_rewound_is_refused(checkpointed, count):
    value_and_gradient(checkpointed(lambda x: loss(x, seeded(), 3)))  # the same states, rightly
    with pytest.raises(ValueError, match=r"'z' is being recomputed.*seed the generator inside"):
        value_and_gradient(checkpointed(functools.partial(loss, generator=seeded(), count=count)))


def test_a_generator_that_gives_no_noise_is_accepted(checkpointed):
    generator = seeded()

    def mean(x):
        z = tt.sample("z", D.Bernoulli(logits=x), Enumerate(), generator=generator)
        return tt.expectation(z.value.sum(), z)

    expected = value_and_gradient(lambda x: x.sigmoid().sum())
    torch.testing.assert_close(value_and_gradient(checkpointed(mean)), expected)


def test_a_seeded_generator_under_grad_in_a_reentrant_checkpoint():
    def penalty(x):
        return torch.func.grad(lambda x: loss(x, seeded()))(x).square().sum()

    found = value_and_gradient(functools.partial(checkpoint, penalty, use_reentrant=True))
    torch.testing.assert_close(found, value_and_gradient(penalty))


def test_torch_still_refuses_hooks_under_grad():
    with pytest.raises(RuntimeError, match="saved tensor hooks"):
        checkpoint(torch.func.grad(torch.sin), torch.tensor(1.0), use_reentrant=False)
