"""Each way in which a tensor's value can reach Python. None may give a stale result."""

import concurrent.futures
import contextlib
import copy
import ctypes
import math
import pickle
import random
import struct

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal
from torch.nn.utils import rnn

import treetensor as tt
from tests.jit.support import assert_same, check, counted, normals
from treetensor import func

GRU = nn.GRU(1, 2).requires_grad_(False)


def packed(x, n):
    return rnn.pack_padded_sequence(x[:, None, None].expand(4, 2, 1), torch.stack([n + 1, n]))


class Doubling(torch.autograd.Function):
    """Reads a value in its backward pass, where no function mode is on."""

    @staticmethod
    def forward(ctx, x, n):
        ctx.n = n
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.n.tolist(), None


READS = {
    "if": lambda x, n: x + 1 if n > 1 else x - 1,
    "item": lambda x, n: x * n.item(),
    "int": lambda x, n: x * int(n),
    "float": lambda x, n: x * float(n),
    "complex": lambda x, n: x * complex(n),
    "math": lambda x, n: x * math.exp(n),
    "index of a list": lambda x, n: x * [5, 6, 7][n],
    "range": lambda x, n: sum(x * i for i in range(n + 1)),
    "tolist": lambda x, n: x * n[None].tolist()[0],
    "map of tolist": lambda x, n: x * next(map(torch.Tensor.tolist, [n])),
    "tolist in a backward pass": lambda x, n: func.grad(lambda x: Doubling.apply(x, n).sum())(x),
    "tolist in torch.func": lambda x, n: torch.func.grad(lambda x: x.sum() * int(n * 1))(x),
    "format": lambda x, n: (x + 1, f"{n}"),
    "repr": lambda x, n: (x + 1, repr(n[None])),
    "in": lambda x, n: x * (1 in n[None]),
    "equal": lambda x, n: x * torch.equal(n, torch.tensor(1)),
    "allclose": lambda x, n: x * torch.allclose(n.float(), torch.tensor(1.0)),
    "is_nonzero": lambda x, n: x * (n - 1).is_nonzero(),
    "tensor of tensors": lambda x, n: x * torch.tensor([n, n]).sum(),
    "float tensor of tensors": lambda x, n: x * torch.tensor([[n / 2]]).sum(),
    "legacy constructor": lambda x, n: x * torch.Tensor([n]),
    "list as an index": lambda x, n: x[None][:, [n, n]],
    "slice": lambda x, n: x[:n] * 2,
    "size": lambda x, n: torch.ones(n) * x[0],
    "scalar argument": lambda x, n: x.add(x, alpha=n),
    "narrow": lambda x, n: x.narrow(0, n, 1) * 2,
    "mask": lambda x, n: x[torch.arange(4) < n].mean() / len(x[torch.arange(4) < n]),
    "nonzero": lambda x, n: x * len((torch.arange(4) < n).nonzero()),
    "unique": lambda x, n: x * len(torch.arange(4).clamp(max=n).unique()),
    "repeat_interleave": lambda x, n: x.repeat_interleave(n.expand(4)).cumsum(0),
    "bincount": lambda x, n: x[0] * n[None].bincount(),
    "one_hot without a count": lambda x, n: x[0] * F.one_hot(n),
    "tensor_split": lambda x, n: x.tensor_split(n[None])[0] * 2,
    "tensor_split in sections": lambda x, n: torch.tensor_split(x, n)[0] * 2,
    "packed sequence": lambda x, n: rnn.pad_packed_sequence(GRU(packed(x, n))[0]),
    "pickle": lambda x, n: (x * 2, pickle.dumps(n).count(struct.pack("qq", 1, 2))),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", READS)
def test_a_value_that_python_read_is_checked(name, mode):
    if mode is torch.inference_mode and ("backward" in name or "torch.func" in name):
        mode = torch.no_grad
    with mode():
        check(READS[name], [(torch.randn(4), torch.tensor(n)) for n in (1, 1, 2, 1, 2)], runs=2)


NO_READS = {
    "backward by a tensor of its own": lambda x, n: (
        (y := (x * n).requires_grad_()).prod().backward(),
        y.grad,
    ),
    "index": lambda x, n: x[n] * 2,
    "index with slices": lambda x, n: x.expand(2, 3, 4)[1:, None, ..., -n] * 2,
    "two indices": lambda x, n: x.outer(x)[n, n - 1] * 2,
    "gradient of an index": lambda x, n: func.grad(lambda x: x[n] ** 2)(x),
    "write at an index": lambda x, n: x.__setitem__(n, x[0] * 2),
    "one_hot": lambda x, n: x * F.one_hot(n, 4),
    "mask of the same size": lambda x, n: x[torch.arange(4) == n],
    "validation": lambda x, n: Normal(x, n.float()).log_prob(x * 2),
}


@pytest.mark.parametrize("name", NO_READS)
def test_a_value_that_stays_in_torch_needs_no_new_record(name):
    check(NO_READS[name], [(torch.randn(4), torch.tensor(n)) for n in (1, 2, 3)])


@pytest.mark.parametrize("target", ["row", "source"])
def test_a_row_at_a_tensor_index_stays_a_view_for_writes(target):
    def fn(x, n):
        table = x.outer(torch.rand(2))
        row = table[n]
        (row if target == "row" else table).add_(1)
        return table * 2, row * 2

    check(fn, [(torch.randn(4), torch.tensor(n)) for n in (1, 1, 2, 1, 2)], runs=4)


@pytest.mark.parametrize(("first", "second"), [(0.0, -0.0), (math.nan, 1.0), (1.0, math.nan)])
@pytest.mark.parametrize("read", [torch.Tensor.item, lambda x: x.tolist()])
def test_zeros_and_nans_are_told_apart(read, first, second):
    calls = [(torch.tensor(x),) for x in (first, first, second, second)]
    check(lambda x: repr(read(x)), calls, runs=2)


def test_invalid_input_raises_the_error_of_the_function():
    fn = counted(lambda scale: Normal(0.0, scale).log_prob(scale))
    fn(torch.tensor(1.0))
    with pytest.raises(ValueError, match="Expected parameter scale"):
        fn(torch.tensor(-1.0))
    assert_same(fn(torch.tensor(2.0)), Normal(0.0, 2.0).log_prob(torch.tensor(2.0)))
    assert len(fn.runs) == 2


def test_an_error_of_an_operator_can_be_caught():
    def root(x):
        try:
            return torch.linalg.cholesky(x)
        except torch.linalg.LinAlgError:
            return torch.zeros_like(x)

    jitted = func.jit(root)
    assert jitted(4 * torch.eye(1)) == 2
    with pytest.warns(UserWarning, match="catches an error of _linalg_check_errors"):
        assert jitted(-torch.eye(1)) == 0
    assert jitted(9 * torch.eye(1)) == 3


def test_writes_and_draws_happen_once_if_a_check_fails_after_them():
    def fn(x, sign):
        x.add_(torch.rand(3))
        x[1:].mul_(2)
        return x * torch.rand(()) if sign > 0 else -x

    check(fn, [(torch.randn(3), torch.tensor(sign)) for sign in (1, 1, -1, 1, -1)], runs=2)


def test_an_error_after_a_write_leaves_that_write_made_once():
    jitted, x = func.jit(lambda x, index: x.add_(1)[index]), torch.zeros(2)
    jitted(x, torch.tensor([0]))
    with pytest.raises(IndexError, match="out of bounds"):
        jitted(x, torch.tensor([5]))
    assert x.tolist() == [2, 2]


@pytest.mark.parametrize(
    "trip",
    [
        lambda x: x.numpy(),
        lambda x: np.sin(x),
        lambda x: np.asarray(x),
        lambda x: np.from_dlpack(x),
        lambda x: ctypes.c_float.from_address(x.data_ptr()),
        lambda x: tt.TensorStruct({"x": x}).apply(lambda x: x.numpy()),
    ],
)
def test_a_trip_out_of_torch_is_refused(trip):
    with pytest.raises(RuntimeError, match=r"cannot follow a tensor's values.*custom_op"):
        func.jit(trip)(torch.ones(2))
    assert "numpy" not in vars(torch.Tensor)


@torch.library.custom_op("jit_tests::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy()[x.numpy() > 0])


def test_numpy_inside_an_operator_is_replayed():
    positive(torch.ones(1))  # the first call fills torch's caches
    calls = [(torch.tensor(x),) for x in ([1.0, -1.0], [-1.0, 2.0], [3.0, 4.0])]
    check(lambda x: positive(x) / len(positive(x)), calls, runs=2)


def in_thread(x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, x).result() * 2


def filled_unseen(x):
    result = torch.empty_like(x)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(result.copy_, x).result()
    return result * 2


def reseeding(x):
    torch.manual_seed(0)
    return x + torch.rand(2)


RNG = np.random.default_rng()


class Holder:
    def __init__(self, x):
        self.x = x

    def __repr__(self):
        return repr(self.x)


UNRECORDABLE = {
    "another thread": in_thread,
    "another library": lambda x: torch.frombuffer(
        bytearray(x.long().abs().tolist()), dtype=torch.uint8
    ),
    "deep copy": copy.deepcopy,
    "no operator has filled": filled_unseen,
    "seeds torch's generator": reseeding,
    "generator that it makes": lambda x: x + torch.rand(2, generator=torch.Generator()),
    "sparse": lambda x: x.to_sparse().to_dense(),
    "no node": lambda x: Holder(x * 2),
}


@pytest.mark.parametrize("cause", UNRECORDABLE)
def test_what_cannot_be_recorded_is_called_each_time_with_one_warning(cause):
    fn = UNRECORDABLE[cause]
    jitted = counted(fn)
    with pytest.warns(UserWarning, match=cause) as caught:
        for (x,) in normals(2):
            torch.manual_seed(0)
            found = jitted(x)
            torch.manual_seed(0)
            assert_same(found, fn(x))
    assert (len(caught), len(jitted.runs)) == (1, 3)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: np.random.rand(), RNG.random])
def test_draws_of_python_and_numpy_are_not_frozen(draw):
    jitted = func.jit(lambda x: x + draw())
    with pytest.warns(UserWarning, match="Python's or NumPy's generator"):
        assert len({jitted(torch.zeros(())).item() for _ in range(4)}) == 4


def test_a_value_that_keeps_changing_warns_once_with_its_line():
    jitted = func.jit(lambda x: x * x.item())
    with pytest.warns(
        UserWarning, match=r"reads a tensor's value .* line \d+ of .*reads"
    ) as caught:
        assert [jitted(torch.tensor(i)).item() for i in range(40)] == [i * i for i in range(40)]
    assert len(caught) == 1
