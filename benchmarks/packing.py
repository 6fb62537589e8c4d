"""Unflatten a vector into 200 tensors, against split and view."""

import torch
from optree.integrations.torch import tree_ravel

import treetensor as tt
from benchmarks.timing import Job


def jobs(device):
    params = {f"w{i:03}": torch.randn(16, 1 + i % 16, device=device) for i in range(200)}
    shapes = [x.shape for x in params.values()]
    sizes = [x.numel() for x in params.values()]
    flat, ours = tt.flatten_params(params)
    theirs = tree_ravel(params)[1]

    def by_hand(vector):
        return {k: x.view(shape) for k, x, shape in zip(params, vector.split(sizes), shapes)}

    def forward(unflatten):
        return lambda: unflatten(flat)

    def backward(unflatten):
        leaf, cotangents = flat.clone().requires_grad_(), list(params.values())
        return lambda: torch.autograd.grad(list(unflatten(leaf).values()), leaf, cotangents)

    for name, target, timed in [("", "ahead", forward), (", with backward", 1.1, backward)]:
        peers = {"optree": timed(theirs)}
        yield Job(f"Unflatten 200 tensors{name}", target, timed(by_hand), timed(ours), peers)
