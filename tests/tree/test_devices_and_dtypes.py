"""Narrow floats, the meta device with CPU scalars mixed in, and plated factors."""

import pytest
import torch
from torch.testing import assert_close

import treetensor as tt
from treetensor import func


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_run_in_float32(dtype, autocast):
    ones = list(torch.ones(1000, dtype=dtype).clone().unbind())
    large = torch.full((1001,), 256.0, dtype=dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        found = [tt.tree_sum(ones), tt.tree_dot(ones, ones), tt.tree_norm(ones), tt.tree_sum(large)]
    assert_close(torch.stack(found), torch.tensor([1000, 1000, 1000**0.5, 256 * 1001]))


@pytest.mark.parametrize("leaf_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_is_rounded_once(dtype, leaf_dtype):
    leaf, step = torch.randn(500).to(leaf_dtype), torch.randn(500).to(dtype)
    expected = (leaf.float() + 0.3 * step.float()).to(leaf_dtype)
    assert torch.equal(tt.apply_updates(leaf, step, 0.3), expected)


def on(device):
    x = torch.ones(3, 2, device=device)
    normal = torch.distributions.Normal(x - 1, x + 1, validate_args=False)
    scalars = {"here": torch.ones((), device=device), "cpu": torch.tensor(2.0), "number": 2}
    return {"x": x, "normal": normal, "plated": tt.tag(x.T + 1, "p"), **scalars}


def scanned(tree):
    return func.scan(lambda c, x: (c + x.sum(), c), torch.tensor(0.0), tree["x"])


CALLS = {
    "map": lambda a, b: tt.tree_map(lambda x, y: x + y, a, b),
    "map_with_path": lambda a, b: tt.tree_map_with_path(lambda _, x: x, a),
    "unflatten": lambda a, b: tt.tree_unflatten(tt.tree_structure(a), tt.tree_leaves(b)),
    "at": lambda a, b: tt.tree_at(a, tt.tree_paths(a)[0], b["x"]),
    "partition": lambda a, b: tt.combine(*tt.partition(a)),
    "to": lambda a, b: tt.tree_to(a, torch.float64),
    "detach": lambda a, b: tt.tree_detach(a),
    "zeros": lambda a, b: tt.tree_zeros_like(a),
    "update": lambda a, b: tt.apply_updates(a, tt.tree_map(lambda x: -x, b), torch.tensor(0.5)),
    "sum": lambda a, b: tt.tree_sum(a, keep=()),
    "dot": lambda a, b: tt.tree_dot(a, b, keep=()),
    "norm": lambda a, b: tt.tree_norm(a, keep=()),
    "stack": lambda a, b: tt.stack([a, b]),
    "stack scalars": lambda a, b: tt.stack([a["cpu"], a["here"]]),
    "cat": lambda a, b: tt.cat([a, b]),
    "unstack": lambda a, b: tt.unstack(a),
    "index list": lambda a, b: tt.tree_index(a, [2, 0]),
    "index scalar": lambda a, b: tt.tree_index(a, torch.tensor(1)),
    "index CPU mask": lambda a, b: tt.tree_index(a, torch.tensor([True, False, True])),
    "index on device": lambda a, b: tt.tree_index(a, a["x"][0].long()),
    "where list": lambda a, b: tt.tree_where([True, False, True], a, b),
    "where bool": lambda a, b: tt.tree_where(True, a, b),
    "where CPU scalar": lambda a, b: tt.tree_where(torch.tensor(True), a, b),
    "where on device": lambda a, b: tt.tree_where(a["x"][:, 0] > 0, a, b),
    "vmap": lambda a, b: func.vmap(lambda t: t["x"] * t["cpu"])(a),
    "scan": lambda a, b: scanned(a),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_meta_device_gives_the_shapes_of_the_cpu(call):
    found, expected = (tt.tree_leaves(CALLS[call](on(x), on(x))) for x in ("meta", "cpu"))
    for x, y in zip(found, expected, strict=True):
        if isinstance(y, torch.Tensor):
            assert (x.shape, x.dtype) == (y.shape, y.dtype)
            assert x.is_meta or not x.ndim or x.tolist() == [2, 2]
    assert any(x.is_meta for x in found if isinstance(x, torch.Tensor))
