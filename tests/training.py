"""One whole training step, for the tests of compilation and of CUDA."""

import torch
from torch.distributions import Bernoulli

import treetensor as tt
from treetensor import func


class Batch(tt.TensorWrapper):
    images: torch.Tensor
    names: list


def make_params(device="cpu"):
    return tt.TensorStruct.randn({"encoder": (6, 3), "decoder": (3, 6)}, device=device) / 2


def make_batch(rows, tag="a", device="cpu"):
    return Batch(torch.rand(rows, 6, device=device), [f"{tag}{i}" for i in range(rows)])


def make_step(unflatten, estimator):
    def loss(flat, batch):
        params = unflatten(flat)
        x = tt.tag(batch.images, tt.Plate("data", len(batch.images), total=100))
        q = tt.vmap(lambda x: Bernoulli(logits=x @ params["encoder"]))(x)
        z = tt.sample("z", q, estimator)
        cost = tt.vmap(lambda x, z: (z @ params["decoder"] - x).square().sum())(x, z.value)
        return tt.expectation(cost, z)

    def step(flat, batch):
        return func.grad(loss)(flat, batch), batch

    return step


def exact_gradient(params, images):
    """By a loop over the 8 outcomes."""
    encoder, decoder = (x.detach().requires_grad_() for x in params.values())
    total = 0
    for z in torch.cartesian_prod(*[torch.tensor([0.0, 1.0], device=images.device)] * 3):
        probs = (images @ encoder).sigmoid()
        weight = torch.where(z == 1, probs, 1 - probs).prod(-1)
        total = total + (weight * (z @ decoder - images).square().sum(-1)).mean() * 100
    return torch.cat([g.flatten() for g in torch.autograd.grad(total, [encoder, decoder])])
