"""The numbers that accelerators make, and those of many keys at once, against NumPy's generator."""

import contextlib

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from tests.random import test_discrete
from tests.random.test_keys import KEY, KEYS, assert_same
from treetensor import func, random
from treetensor.random import _device, _host, _laws

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64]
LAWS = [(law, dtype, 0) for law in ("uniform", "normal") for dtype in FLOATS]
LAWS += [("mask", torch.bfloat16, (p, 1 / 0.9)) for p in (0.0, 0.001, 0.5, 0.9, 1.0)]
LAWS += [("mask", torch.float64, (0.3, 1 / 0.3)), ("words", torch.int64, 0)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("law", "dtype", "option"), LAWS)
def test_tensors_give_numpys_numbers(device, law, dtype, option):
    for count, length in [(1, 1), (3, 1), (3, 37), (2, 2**14 + 3)]:
        rest = -5, 2, law, [count, length], dtype, option
        ours = _laws.fill(KEYS[:count].to(device), *rest)
        check = assert_close if law == "normal" and device != "cpu" else assert_same
        check(ours.cpu(), _laws.fill(KEYS[:count].numpy(), *rest))
        assert ours.is_contiguous()


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_give_numpys_keys(device):
    data = torch.tensor([[0, -1], [2**63 - 1, 5], [7, -(2**63)]])
    ours = _device.fold_in(KEYS.to(device), data.to(device))
    assert ours.tolist() == _host.fold_in(KEYS.numpy(), data.numpy()).tolist()


@pytest.mark.parametrize("count", [1, 4, 5, 32])
def test_many_keys_get_the_words_that_each_gets_alone(count):
    keys = random.split(KEY, 4200)  # more than one chunk
    assert_same(keys[-70:], random.fold_in(KEY, torch.arange(4130, 4200)))
    alone = [_host.words(key[None], -3, 2, count) for key in keys.numpy()]
    assert np.array_equal(_host.words(keys.numpy(), -3, 2, count), np.concatenate(alone))


@contextlib.contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_gpu_makes_the_cpus_numbers_without_a_wait(home, mapped):
    def draws(key, x):
        a, b = random.split(random.fold_in(key, 3))
        masks = random.seeded(lambda: (F.dropout(x, 0.1), F.dropout(x[:9]), torch.rand_like(x)))(a)
        return *masks, random.uniform(b, 9, device=x.device), random.normal(b, 9, device=x.device)

    run, key = (func.vmap(draws, (0, None)), KEYS) if mapped else (draws, KEY)
    x = torch.ones(20_000)
    given = key.to(home), x.cuda()
    with no_waits():
        found = run(*given)
    assert all(x.is_cuda for x in found)
    assert_close(found, run(key, x), check_device=False)


@pytest.mark.cuda
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_gpu_gets_the_cpus_discrete_draws(home):
    run, given = func.vmap(test_discrete.draws), (test_discrete.HIGHS, test_discrete.LOGITS)
    found = run(KEYS.to(home), *[x.cuda() for x in given])
    assert_same([x.cpu() for x in found], run(KEYS, *given))
    assert_same(random.bernoulli(KEY.to(home), 0.3, 99).cpu(), random.bernoulli(KEY, 0.3, 99))
