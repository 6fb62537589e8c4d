import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close

import treetensor as tt
from treetensor import func


class Words(tt.TensorWrapper):
    x: torch.Tensor
    tokens: list


def loss(p):
    return (p["s"]["w"].sin() * p["v"] * p["ids"]).sum() ** p["n"]


def tree():
    w = torch.randn(3)
    return {
        "s": tt.TensorStruct({"w": w}),
        "v": -w,
        "ids": torch.arange(3),
        "n": 2,
        "m": "train",
    }


def step(carry, x):
    return {"h": carry["h"] * x["s"]["w"] + x["ids"]}, {"h": carry["h"], "m": x["m"]}


CALLS = {
    "grad": func.grad(loss),
    "made_inside": lambda p: func.grad_and_value(lambda p: (loss(p), p), has_aux=True)(p),
    "vmap": func.vmap(lambda p: (loss(p), p)),
    "vmap_by_key": func.vmap(loss, ({"v": None, "s": {"w": 0}, "ids": 0, "n": 0, "m": None},)),
    "vmap_of_grad": func.vmap(func.grad(loss)),
    "jacrev": func.jacrev(loss),
    "jacfwd": func.jacfwd(loss),
    "hessian": func.hessian(loss),
    "jvp": lambda p: func.jvp(loss, (p,), (p,)),
    "vjp": lambda p: func.vjp(loss, p)[1](torch.ones(())),
    "scan": lambda p: func.scan(step, {"h": torch.ones(())}, p),
    "grad_of_scan": func.grad(lambda p: func.scan(step, {"h": torch.ones(())}, p)[0]["h"]),
    "distribution": lambda p: func.vmap(func.grad(lambda d: d.entropy()))(Normal(p["v"], 2.0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_for_all_data(compiled, name, request):
    if torch.__version__ < "2.12" and name in ("jacfwd", "hessian"):
        reason = "torch 2.11 cannot compile its jacfwd of more than one tensor"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=torch._dynamo.exc.UserError))
    run = compiled(CALLS[name])
    for p in (tree(), tree()):
        found, expected = run(p), CALLS[name](p)
        assert tt.tree_structure(found) == tt.tree_structure(expected)
        assert tt.tree_allclose(found, expected, atol=1e-5)
    assert len(compiled.graphs) == 1


def test_new_tokens_do_not_recompile(compiled):
    run = compiled(func.vmap(func.grad(lambda row: row.x.square().sum())))
    for text in ("ab", "cd"):
        w = Words(torch.randn(2, 3), list(text))
        found = run(w)
        assert_close(found.x, 2 * w.x)
        assert found.tokens == list(text)
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize(
    "layer", [nn.Dropout, nn.Dropout1d, nn.AlphaDropout, nn.FeatureAlphaDropout]
)
def test_dropout_with_a_dynamic_batch_size(layer, compiled):
    drop = layer(0.25)
    run = compiled(func.grad(lambda x: (drop(x).sum(), drop(x)), has_aux=True), dynamic=True)
    x = torch.ones(500, 8, 3)
    for found, expected in zip(run(x), func.grad(lambda x: (drop(x).sum(), drop(x)), 0, True)(x)):
        torch.testing.assert_close(found.unique(), expected.unique())
        assert (found == found.min()).float().mean() == pytest.approx(0.25, abs=0.03)
        assert torch.equal(found[..., 0], found[..., 1]) == (
            layer not in (nn.Dropout, nn.AlphaDropout)
        )
