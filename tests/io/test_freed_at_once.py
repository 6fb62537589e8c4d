"""With the cycle collector off, files, JSON and displays keep no tensor alive."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.distributions import Normal

import treetensor as tt
from tests.wrappers import batch


def refused(tree, path):
    with contextlib.suppress(tt.FormatError):
        return tt.save([tree, print], path)


CALLS = {
    "save": tt.save,
    "refused save": refused,
    "load": lambda tree, path: tt.load(path),
    "mapped": lambda tree, path: tt.load(path, mmap=True),
    "part": lambda tree, path: tt.load(path, at=("batch", "extra")),
    "json": lambda tree, path: tt.from_json(tt.to_json(tree)),
    "repr": lambda tree, path: repr(tree),
    "html": lambda tree, path: tree._repr_html_(),
}


@pytest.mark.parametrize("name", CALLS)
def test_tensors_are_freed_at_once(name, tmp_path):
    def references():
        large, prior = torch.ones(2**18), Normal(torch.ones(2), 1.0)
        tree = tt.TensorStruct({"large": large, "batch": batch(), "prior": prior})
        tt.save(tree, tmp_path / "tree")
        leaves = tt.tree_leaves([tree, CALLS[name](tree, tmp_path / "tree")])
        return [weakref.ref(x.untyped_storage()) for x in leaves if isinstance(x, torch.Tensor)]

    references()  # the first display imports treescope
    gc.disable()
    try:
        assert not any([reference() is not None for reference in references()])
    finally:
        gc.enable()
