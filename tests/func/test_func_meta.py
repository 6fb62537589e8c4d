"""The transforms with data on another device, beside a scalar on the CPU."""

import pytest
import torch
from torch.nn import functional as F

import treetensor as tt
from treetensor import func

SCALE = torch.tensor(2.0)


def make(device):
    w = torch.ones(3, 3, device=device)
    return {"w": w, "v": w + 1, "ids": torch.arange(3, device=device), "mode": "train"}


def loss(p, scale=SCALE):
    return (F.layer_norm(p["w"], (3,)) * p["v"] * p["ids"] * scale).sum() + p["w"].det()


def step(carry, x):
    carry = carry * SCALE + x["w"].sum()
    return carry, {"carry": carry, "w": x["w"]}


def copied(p):
    return tt.tree_map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, p)


CALLS = {
    "grad": func.grad(loss),
    "grad_and_value": lambda p: func.grad_and_value(lambda p: (loss(p), p), has_aux=True)(p),
    "jacrev": func.jacrev(loss),
    "jacfwd": func.jacfwd(loss),
    "hessian": func.hessian(loss),
    "jvp": lambda p: func.jvp(loss, (p, SCALE), (p, SCALE)),
    "jvp along zeros": lambda p: func.jvp(loss, (p, SCALE), (None, SCALE)),
    "jvp along copies": lambda p: func.jvp(loss, (p,), (copied(p),)),
    "vjp": lambda p: func.vjp(loss, p)[1](SCALE.to(p["w"].device)),
    "vjp of a scalar": lambda p: func.vjp(loss, p)[1](SCALE),
    "jacrev with a scalar output": lambda p: func.jacrev(lambda p: (loss(p), SCALE))(p)[0],
    "nothing to differentiate": lambda p: func.jacrev(lambda p: p["w"].argmax())(p),
    "no variable": lambda p: func.jvp(lambda ids: ids * SCALE, (p["ids"],), (None,)),
    "vmap": lambda p: func.vmap(lambda p, scale: p["w"] * scale)(p, SCALE),
    "vmap in chunks": lambda p: func.vmap(lambda p: p["w"] * SCALE, chunk_size=2)(p),
    "vmap of grad": func.vmap(func.grad(lambda p: (p["w"] * SCALE).sum())),
    "scan": lambda p: func.scan(step, p["w"].sum(), p),
    "scan from a scalar": lambda p: func.scan(step, SCALE, p),
    "scan from a number": lambda p: func.scan(step, 0.0, p),
}


@pytest.mark.parametrize("name", CALLS)
def test_like_the_cpu(name):
    found, expected = CALLS[name](make("meta")), CALLS[name](make("cpu"))
    assert tt.tree_structure(found) == tt.tree_structure(expected)
    for x, y in zip(tt.tree_leaves(found), tt.tree_leaves(expected)):
        if isinstance(y, torch.Tensor):
            assert (x.device.type, x.shape, x.dtype) == ("meta", y.shape, y.dtype)
