"""Each of torch's random operators is served from the key, or refused."""

import math

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from treetensor import func, random
from treetensor._compat.keyed.operators import random_operators
from treetensor._compat.keyed.stream import DISPATCH_KEY_NAME

KEY = random.key(0)
KEYS = random.split(KEY, 3)
OPERATORS = {str(op).removeprefix("aten."): op for op in random_operators()}
NO_NOISE = ("_backward", "_fused_sdp_choice", "_nested_tensor_softmax_with_shape")
# Kernels of devices, which draw for themselves. The calls that would pick them are served.
FUSED = ("cudnn", "miopen", "mps", "flash", "efficient", "mem_eff", "_fused_", "triton")
RECURRENT = ("lstm.", "gru.", "rnn_")  # test_seeded.py has these
NUMBERS = {"p": 0.3, "dropout_p": 0.3, "dropout": 0.3, "mean": 0.5, "std": 2.0, "lambd": 2.0}
NUMBERS |= {"from": 2, "low": 2, "to": 9, "high": 9, "n": 50, "num_samples": 2, "size": [400, 5]}
NUMBERS |= {"train": True, "training": True}


def arguments(name):
    """Valid arguments for a served operator, and ones of the right types for the others."""
    values = {}
    for argument in OPERATORS[name]._schema.arguments:
        key, kind = argument.name, str(argument.type)
        if argument.is_out:
            is_index = name.startswith(("multinomial", "randperm"))
            dtype = torch.bool if key == "out1" else torch.int64 if is_index else None
            size = (400, 5) if name.startswith(("rrelu", "normal.T")) else 0  # these do not resize
            values[key] = torch.empty(size, dtype=dtype)
        elif kind == "Tensor":
            tensor = torch.linspace(0.1, 0.9, 5).repeat(400, 1)
            special = {"count": torch.full((400, 5), 7.0), "high": torch.tensor(9)}
            values[key] = special.get(key, tensor - 0.6 if "rrelu" in name else tensor)
        elif key in NUMBERS:
            values[key] = NUMBERS[key]
        elif not argument.has_default_value():
            simple = {"int": 1, "bool": False, "float": 0.5, "List[Tensor]": [torch.ones(1)]}
            values[key] = [1] if kind == "List[int]" else simple.get(kind)
    return values


def call(name):
    result = OPERATORS[name](**arguments(name))
    return result[0] if isinstance(result, tuple) else result


def test_no_random_operator_lacks_a_kernel():
    random.seeded(list)(KEY)
    schemas = [x for x in torch._C._jit_get_all_schemas() if x.name.startswith("aten::")]
    takers = {f"{x.name}.{x.overload_name}".strip(".") for x in schemas if "Generator?" in str(x)}
    needed = {op.name() for name, op in OPERATORS.items() if not any(x in name for x in NO_NOISE)}
    needed |= takers & set(torch._C._dispatch_get_all_op_names())
    assert len(needed) > 120
    assert [x for x in needed if DISPATCH_KEY_NAME not in torch._C._dispatch_dump(x)] == []


@pytest.mark.parametrize(
    "name", [x for x in OPERATORS if not any(part in x for part in NO_NOISE + RECURRENT)]
)
def test_an_operator_is_served_or_refused(name):
    run, state = random.seeded(call), torch.get_rng_state()
    if any(part in name for part in FUSED):
        with pytest.raises(RuntimeError, match="a key cannot reach"):
            run(KEY, name)
        return
    ours = run(KEY, name)
    assert torch.equal(torch.get_rng_state(), state)
    stock = call(name)
    assert torch.equal(run(KEY, name), ours)
    assert not torch.equal(run(KEYS[0], name), ours)
    assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
    if "attention" not in name:  # whose entries are not independent
        ours, stock = [x.double().round(decimals=4).flatten() for x in (ours, stock)]
        assert stats.ks_2samp(ours, stock, method="asymp").pvalue > 1e-4
    if not OPERATORS[name]._schema.is_mutable:
        assert_close(func.vmap(run, (0, None))(KEYS, name)[1], run(KEYS[1], name))


@pytest.mark.parametrize(
    "bad",
    [
        lambda: torch.rand(-1),
        lambda: torch.randint(3, 3, (1,)),
        lambda: torch.randint(300, (1,), dtype=torch.uint8),
        lambda: torch.empty(1).uniform_(1, 0),
        lambda: torch.empty(1).normal_(0, -1),
        lambda: torch.normal(torch.ones(1), -torch.ones(1)),
        lambda: torch.empty(1).exponential_(0),
        lambda: torch.empty(1).geometric_(1),
        lambda: torch.empty(1).bernoulli_(2.0),
        lambda: torch.bernoulli(torch.tensor([math.nan])),
        lambda: torch.poisson(-torch.ones(1)),
        lambda: torch.multinomial(torch.zeros(2), 1),
        lambda: torch.multinomial(torch.tensor([2.0, -1.0]), 1),
        lambda: torch.multinomial(torch.ones(2), 3),
        lambda: torch.dropout(torch.ones(1), 1.5, True),
        lambda: torch.randn(1, dtype=torch.int64),
    ],
)
def test_what_torch_refuses_is_refused(bad):
    with pytest.raises(RuntimeError):
        bad()
    with pytest.raises((RuntimeError, TypeError)):
        random.seeded(bad)(KEY)


def test_factories_keep_their_options():
    image = torch.empty(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert random.seeded(torch.rand_like)(KEY, image).stride() == image.stride()
    drawn = random.seeded(torch.randn)(KEY, 3, dtype=torch.float64, requires_grad=True)
    assert (drawn.dtype, drawn.requires_grad, drawn.is_leaf) == (torch.float64, True, True)
    assert random.seeded(torch.rand)(KEY, 0, 3).shape == (0, 3)


def test_integers_are_uniform_over_huge_ranges():
    drawn = random.seeded(torch.randint)(KEY, -(2**63), 2**62, (20_000,))
    assert stats.kstest((drawn.double() + 2.0**63) / (3 * 2.0**62), "uniform").pvalue > 1e-3


def test_orders_have_their_exact_probabilities():
    weights = torch.tensor([1.0, 0.0, 2.0, 5.0])
    pairs = random.seeded(torch.multinomial)(KEY, weights.expand(20_000, 4), 2)
    counts = (pairs[:, 0] * 4 + pairs[:, 1]).bincount(minlength=16).double()
    exact = (weights[:, None] / 8 * weights / (8 - weights[:, None])).fill_diagonal_(0).flatten()
    assert not counts[exact == 0].any()
    expected = exact[exact > 0].double()
    assert stats.chisquare(counts[exact > 0], expected / expected.sum() * 20_000).pvalue > 1e-3
    orders = func.vmap(random.seeded(lambda: torch.randperm(3)))(random.split(KEY, 3000))
    counts = orders.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 1e-3
