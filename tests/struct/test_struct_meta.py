"""Structs on another device, with CPU scalars and indices mixed in as torch allows."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import treetensor as tt

S = tt.TensorStruct
TWO, POSITIONS = torch.tensor(2.0), torch.tensor([2, 0])
MASK = torch.tensor([True, False, True])


def make(device):
    x = torch.ones(3, 2, device=device)
    return S({"x": x, "in": {"y": torch.ones(3, device=device)}, "z": x.clone()})


def put(s, index, rows):
    s[index] = rows
    return s


def scalars(value):
    return {"x": value, "in": {"y": value}, "z": value}


def with_a_distribution(device):
    s = S({"d": Normal(torch.zeros(3, device=device), TWO, validate_args=False)})
    return s[POSITIONS]["d"].loc, put(s, 0, s[1])["d"].loc, s.at[0].set(s[1])["d"].loc


INDICES = {
    "int": lambda d: 1,
    "0-D on the CPU": lambda d: torch.tensor(1),
    "slice": lambda d: slice(1, None),
    "list": lambda d: [2, 0],
    "array": lambda d: np.array([2, 0]),
    "positions on the CPU": lambda d: POSITIONS,
    "positions": lambda d: POSITIONS.to(d),
    "mask on the CPU": lambda d: MASK,
    "tuple": lambda d: (POSITIONS, ...),
}
BY_INDEX = {
    "read": lambda s, i: s[i],
    "write": lambda s, i: put(s, i, s.clone()[i]),
    "write from itself": lambda s, i: put(s, i, s[i]),
    "write from the CPU": lambda s, i: put(s, i, make("cpu")[0]),
    "write scalars": lambda s, i: put(s, i, scalars(TWO)),
    "write numbers": lambda s, i: put(s, i, scalars(2)),
    "set": lambda s, i: s.at[i].set(s[i]),
    "add": lambda s, i: s.at[i].add(TWO),
}
CALLS = {
    "factories": lambda s, d: [f({"a": 2}, (3,), device=d) for f in (S.zeros, S.ones, S.empty)],
    "build": lambda s, d: (S.build(torch.rand, {"a": 2}, device=d), S.randn(2, device=d)),
    "from_module": lambda s, d: S.from_module(torch.nn.BatchNorm1d(2, device=d)),
    "contents": lambda s, d: (s.data(), s.to_dict(), s.values(), s.tensors(), s.items(), s.keys()),
    "sizes": lambda s, d: (len(s), s.common_size(0), "x" in s, list(s), len(repr(s)) > 0),
    "operators": lambda s, d: (s + s, s * 2, s / TWO, TWO - s, -s, s > TWO, s + S(scalars(TWO))),
    "scalars on the left": lambda s, d: S(scalars(TWO)) * s,
    "in place": lambda s, d: s.__iadd__(TWO).mul_(s * 2).add_(S(scalars(TWO))),
    "methods": lambda s, d: (s.sum(0), s.apply(torch.sin), s.split(2), make("cpu").to(d)),
    "functions": lambda s, d: (torch.stack([s, s]), torch.cat([s, s]), torch.where(s > 0, s, TWO)),
    "keys": lambda s, d: (s.at["x"].add(TWO), s.at["x"].set(s["x"]), put(s, "in", s["in"] * 2)),
    "copies": lambda s, d: (copy.deepcopy(s), pickle.loads(pickle.dumps(s))),
    "distribution": lambda s, d: with_a_distribution(d),
}


def assert_like_the_cpu(call):
    found, expected = call("meta"), call("cpu")
    assert tt.tree_structure(found) == tt.tree_structure(expected)
    for x, y in zip(tt.tree_leaves(found), tt.tree_leaves(expected)):
        if isinstance(y, torch.Tensor):
            assert (x.device.type, x.shape, x.dtype) == ("meta", y.shape, y.dtype)
        else:
            assert x == y


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("name", BY_INDEX)
def test_rows(name, index):
    assert_like_the_cpu(lambda device: BY_INDEX[name](make(device), INDICES[index](device)))


@pytest.mark.parametrize("name", CALLS)
def test_calls(name):
    assert_like_the_cpu(lambda device: CALLS[name](make(device), device))
