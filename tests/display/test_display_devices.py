"""A display of data on the meta device shows its shapes, and the CPU scalars beside it."""

import pytest
import torch
from torch.distributions import Normal

import treetensor as tt


class Scaled(tt.TensorWrapper):
    x: torch.Tensor
    scale: torch.Tensor


X, SCALE = torch.ones(3, 17, device="meta"), torch.tensor(2.625)
TREES = {
    "wrapper": lambda: Scaled(X, SCALE),
    "struct": lambda: tt.TensorStruct({"x": X, "scale": SCALE}),
    "plated": lambda: tt.tag(X, "data") * SCALE,
    "distribution": lambda: tt.TensorStruct({"q": Normal(X, X, validate_args=False)}),
    "draw": lambda: tt.sample("z", Normal(X, X, validate_args=False)),
}


@pytest.mark.parametrize("name", TREES)
def test_shapes_and_scalars_are_shown(render, name):
    tree = TREES[name]()
    page = render(tree)
    assert "17" in repr(tree) and "17" in page.text and not page.pictures
    assert ("2.625" in page.text) == (name in ("wrapper", "struct"))
