"""Structs and wrappers go through torch's own control flow, and give what Python's gives."""

import subprocess
import sys

import pytest
import torch
from torch._higher_order_ops import scan, while_loop
from torch.testing import assert_close

import treetensor as tt


class Labelled(tt.TensorWrapper):
    x: torch.Tensor
    split: str = "train"


KINDS = {
    "struct": (lambda x: tt.TensorStruct({"a": {"x": x}}), lambda node: node["a"]["x"]),
    "wrapper": (lambda x: Labelled(x, "test"), lambda node: node.x),
}


def by_cond(make, read, node):
    def branch(scale):
        return lambda tree: {"out": make(read(tree["in"]) * scale)}

    return torch.cond(read(node).sum() > 0, branch(2), branch(3), ({"in": node},))["out"]


def by_while_loop(make, read, node):
    return while_loop(lambda n: read(n).abs().sum() < 40, lambda n: (make(read(n) * 2),), (node,))[
        0
    ]


def by_scan(make, read, node):
    def step(total, row):
        return make(read(total) + read(row)), make(read(total) + read(row))

    return scan(step, make(torch.zeros(2)), node)[1]


OPERATORS = {
    by_cond: lambda x: x * (2 if x.sum() > 0 else 3),
    by_while_loop: lambda x: x * 4,
    by_scan: lambda x: x.cumsum(0),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("kind", KINDS)
def test_nodes_go_in_and_come_out(kind, operator, is_compiled, compiled):
    make, read = KINDS[kind]
    run = compiled(operator) if is_compiled else operator
    for sign in (1, -1):
        x = sign * torch.arange(6.0).view(3, 2)
        found = run(make, read, make(x))
        assert tt.tree_structure(found) == tt.tree_structure(make(x))
        assert_close(read(found), OPERATORS[operator](x))


def test_a_gradient_and_a_wrappers_lists_pass(compiled):
    class Named(tt.TensorWrapper):
        x: torch.Tensor
        names: list[str]

    def run(node):
        def branch(fn):
            return lambda node: tt.tree_map(fn, node)

        return torch.cond(node.x.sum() > 0, branch(torch.sin), branch(torch.cos), (node,))

    x = torch.ones(2, requires_grad=True)
    found = compiled(run)(Named(x, ["a", "b"]))
    assert found.names == ["a", "b"]
    assert_close(torch.autograd.grad(found.x.sum(), x)[0], x.cos())


def test_branches_with_other_keys_are_refused(compiled):
    def run(x):
        branches = [lambda key=key: tt.TensorStruct({key: x + 1}) for key in "ab"]
        return torch.cond(x > 0, *branches, ())

    with pytest.raises(RuntimeError, match=r"same pytree structure"):
        compiled(run)(torch.ones(()))


@pytest.mark.slow
def test_the_compiler_may_be_imported_after_us():
    program = """
import sys, torch, treetensor as tt
assert "torch._dynamo" not in sys.modules
s = tt.TensorStruct({"x": torch.ones(())})
assert torch.cond(s["x"] > 0, lambda s: s + 1, lambda s: s - 1, (s,))["x"] == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True)
