"""With the cycle collector off, no call keeps its arguments or its results alive."""

import gc
import weakref

import pytest
import torch

import treetensor as tt
from treetensor import func


def loss(tree):
    return (tree["a"] * tree["b"][0]).sum()


def reordered(tree):
    return dict(reversed(tree.items()))


def refused(call):
    def run(tree):
        try:
            call(tree)
        except tt.StructureError:
            return None
        raise AssertionError("not refused")

    return run


CALLS = {
    "map": lambda t: tt.tree_map(torch.add, t, reordered(t)),
    "map_with_path": lambda t: tt.tree_map_with_path(lambda _, x: -x, t),
    "paths": tt.tree_paths,
    "at": lambda t: tt.tree_at(t, ("b", 0), -t["a"]),
    "combine": lambda t: tt.combine(*tt.partition(t)),
    "to": lambda t: tt.tree_to(t, torch.float64),
    "zeros": tt.tree_zeros_like,
    "reductions": lambda t: [tt.tree_sum(t), tt.tree_norm(t), tt.tree_dot(t, t)],
    "allclose": lambda t: tt.tree_allclose(t, reordered(t)),
    "flatten_params": lambda t: tt.flatten_params(t)[1](tt.flatten_params(t, like=t)[0]),
    "packer": lambda t: tt.Packer(t).construct_from_tensor(torch.ones(4), unique=False),
    "grad": func.grad(loss),
    "vmap": func.vmap(lambda t: {"y": loss(t)}, ({"b": 0, "a": 0, "n": None},), {"y": 0}),
    "vmap in chunks": func.vmap(loss, chunk_size=1),
    "vmap of grad": func.vmap(func.grad(loss)),
    "jvp": lambda t: func.jvp(loss, (t,), (reordered(t),)),
    "vjp": lambda t: func.vjp(loss, t)[1](torch.ones(())),
    "jacrev": func.jacrev(loss),
    "jacfwd": func.jacfwd(loss),
    "hessian": func.hessian(loss),
    "refused map": refused(lambda t: tt.tree_map(torch.add, t, {"a": 1})),
    "refused grad": refused(func.grad(lambda t: t["a"])),
    "refused vmap": refused(func.vmap(loss, out_dims=None)),
}


@pytest.mark.parametrize("name", CALLS)
def test_tensors_are_freed_at_once(name):
    def references():
        tree = {"a": torch.ones(2), "b": [torch.ones(2)], "n": torch.arange(2)}
        leaves = tt.tree_leaves([tree, CALLS[name](tree)])
        return [weakref.ref(x.untyped_storage()) for x in leaves if isinstance(x, torch.Tensor)]

    references()  # the first call of a transform imports parts of torch
    gc.disable()
    try:
        assert not any([reference() is not None for reference in references()])
    finally:
        gc.enable()
