"""Keyed draws give the CPU's numbers, wherever the key is."""

import contextlib

import pytest
import torch
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.stand_in.device import no_float64, no_waits
from tests.stand_in.support import as_on_the_cpu, as_on_the_cpu_for, check
from treetensor import func, random

KEY = random.key(0)
KEYS = random.split(KEY, 3)
# Whether the keys are on the device, whether they are mapped, and what the device lacks.
SETTINGS = {
    "host_key": (False, False, contextlib.nullcontext),
    "device_keys": (True, True, contextlib.nullcontext),
    "host_keys_without_float64": (False, True, no_float64),
    "device_key_without_float64": (True, False, no_float64),
}


def draw_in(setting, fn, x, watch=contextlib.nullcontext):
    on_device, mapped, limit = setting
    key = (KEYS if mapped else KEY).to(x.device if on_device else "cpu")
    with limit(), watch():
        return (func.vmap(fn, (0, None)) if mapped else fn)(key, x)


@as_on_the_cpu_for(SETTINGS)
def noise_needs_no_wait(device, setting):
    def draw(key, x):
        a, b = random.split(random.fold_in(key, 3))
        noise = random.seeded(lambda: (F.dropout(x, 0.1), torch.randn_like(x)))(a)
        return noise, random.uniform(b, 9, device=x.device), random.normal(b, 9, device=x.device)

    return draw_in(setting, draw, torch.ones(20_000, device=device), no_waits)


@as_on_the_cpu_for(SETTINGS)
def categories_and_coins(device, setting):
    def draw(key, p):
        stock = random.seeded(lambda: (Categorical(p).sample((50,)), p.bernoulli()))
        return stock(key), random.bernoulli(key, p), random.categorical(key, p.expand(20, 5))

    return draw_in(setting, draw, torch.linspace(0.1, 0.9, 5).to(device))


@as_on_the_cpu_for({"eager": lambda fn: fn, "jitted": func.jit})
def categories_and_coins_need_no_wait(device, wrap):
    draw = random.seeded(lambda p: (Categorical(p).sample(), p.bernoulli()))
    draw, p = wrap(func.vmap(draw)), torch.rand(3, 5).to(device)
    with no_waits():
        return draw(KEYS, p), draw(KEYS + 1, p)


@check
def the_device_refuses_a_bad_probability(device):
    p = torch.tensor([0.5, -0.5]).to(device)
    for fn in (torch.bernoulli, lambda p: torch.multinomial(p, 1)):
        jitted = func.jit(random.seeded(fn))
        jitted(KEY, p.abs())
        for draw in (random.seeded(fn), jitted):
            with pytest.raises(RuntimeError, match=r"(bernoulli|multinomial) needs"):
                draw(KEY, p)


@as_on_the_cpu
def other_laws_without_float64(device):
    def draw(p):
        fills = [torch.empty_like(p).exponential_(), torch.empty_like(p).geometric_(0.3)]
        return fills, torch.multinomial(p, 3), torch.poisson(p), torch.randint_like(p, 9)

    with no_float64():
        return random.seeded(draw)(KEY, torch.linspace(0.1, 0.9, 5).to(device))


@as_on_the_cpu
def draws_follow_their_key_to_the_device(device):
    key = KEY.to(device)
    with no_waits(), no_float64():
        coins = random.bernoulli(key, 0.3, 50)
        return coins, random.randint(key, -4, 9, 50), random.permutation(key, 9)


@as_on_the_cpu
def a_draw_in_a_backward_hook(device):
    def gradient(x):
        y = x * 1
        y.register_hook(torch.rand_like)
        return torch.autograd.grad(y.sum(), x)

    return random.seeded(gradient)(KEY, torch.ones(5, device=device, requires_grad=True))


@as_on_the_cpu_for({"reentrant": True, "not_reentrant": False})
def torchs_checkpoint_draws_the_same_again(device, reentrant):
    x = torch.ones(50, device=device, requires_grad=True)
    y = random.seeded(checkpoint)(KEY, F.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    return y
