"""Whole programs under torch.compile and torch.export. Single nodes are in the corpus tests."""

import pytest
import torch
from torch.distributions import Normal

import treetensor as tt
from tests.training import Batch, exact_gradient, make_batch, make_params, make_step
from treetensor import func
from treetensor.estimators import Enumerate, LeaveOneOut, ScoreFunction

STATIC_ONLY = pytest.mark.xfail(
    torch.__version__ < "2.12",
    reason="torch 2.11 cannot trace this matmul under nested vmaps once a size is dynamic",
    raises=RuntimeError,
)


@pytest.mark.parametrize(
    ("estimator", "tolerance"),
    [
        (Enumerate(), 1e-5),
        pytest.param(ScoreFunction(4000, baseline=LeaveOneOut()), 0.05, marks=STATIC_ONLY),
    ],
    ids=["enumerated", "sampled"],
)
def test_a_training_step_compiles_once(compiled, estimator, tolerance):
    params = make_params()
    flat, unflatten = tt.flatten_params(params)
    step = compiled(make_step(unflatten, estimator))
    for rows, tag, graphs in [(8, "a", 1), (8, "b", 1), (5, "c", 2), (8, "d", 2), (7, "e", 2)]:
        batch = make_batch(rows, tag)
        gradient, same = step(flat, batch)
        truth = exact_gradient(unflatten(flat), batch.images)
        assert (gradient - truth).norm() < tolerance * truth.norm()
        assert same.names == batch.names
        assert len(compiled.graphs) == graphs
        flat = flat - 1e-3 * gradient


def test_a_training_step_compiles_with_inductor(compiled):
    params, batch = make_params(), make_batch(8)
    flat, unflatten = tt.flatten_params(params)
    gradient, _ = torch.compile(make_step(unflatten, Enumerate()), fullgraph=True)(flat, batch)
    torch.testing.assert_close(gradient, exact_gradient(params, batch.images), rtol=1e-4, atol=1e-3)


class Exported(torch.nn.Module):
    def forward(self, struct, batch, dist, plated):
        z = tt.sample("z", torch.distributions.Bernoulli(logits=plated.sum()), Enumerate())
        return {
            "struct": struct[1:] * 2,
            "batch": batch.replace(images=batch.images + 1),
            "dist": Normal(dist.mean + 1, dist.stddev),
            "plated": tt.vmap(lambda x: x.flip(0))(plated),
            "terms": tt.MultiFrameTensor(plated.sum(), tt.expectation(z.value, z)),
            "draw": z,
        }


def export_inputs():
    struct = tt.TensorStruct.randn({"a": 2, "b": {"c": 3}}, (4,))
    plated = tt.tag(torch.randn(4, 2), "data")
    return struct, make_batch(4), Normal(torch.randn(4), torch.rand(4) + 1), plated


UNSAVED = pytest.mark.xfail(torch.__version__ < "2.12", reason="torch 2.11 cannot save a vmap")


@pytest.mark.parametrize("saved", [False, pytest.param(True, marks=UNSAVED)])
def test_export_takes_nodes_in_and_out(compiled, tmp_path, saved):
    program = torch.export.export(Exported(), export_inputs())
    if saved:
        torch.export.save(program, tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
    inputs = export_inputs()
    result = program.module()(*inputs)
    assert isinstance(result["batch"], Batch)
    assert tt.tree_allclose(result, Exported()(*inputs))


def test_an_exported_program_never_returns_stale_strings(compiled):
    struct, _, dist, plated = inputs = export_inputs()
    module = torch.export.export(Exported(), inputs).module()
    with pytest.raises(ValueError, match="b0"):
        module(struct, make_batch(4, "b"), dist, plated)


class Applied(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def posterior(logits):
    z = tt.sample("z", torch.distributions.Categorical(logits=logits), Enumerate())
    return tt.untag(tt.marginals(z.value * 1.0, z)["z"])


DERIVATIVES = {
    "grad": func.grad(torch.sum),
    "jacrev": func.jacrev(torch.sin),
    "jacfwd": func.jacfwd(torch.sin),
    "hessian": func.hessian(torch.sum),
    "vjp": lambda x: func.vjp(torch.sin, x)[1](x),
    "marginals": posterior,
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_export_refuses_what_would_come_back_fake(compiled, name):
    with pytest.raises(RuntimeError, match="Export the forward pass alone"):
        torch.export.export(Applied(DERIVATIVES[name]), (torch.zeros(3),))


def test_a_plate_made_inside_an_exported_program_takes_any_size(compiled):
    module = Applied(lambda x: tt.untag(tt.tag(x, "data").sum()))
    rows = {0: torch.export.Dim("rows", min=3)}
    program = torch.export.export(module, (torch.ones(4, 3),), dynamic_shapes=(rows,))
    x = torch.randn(6, 3)
    torch.testing.assert_close(program.module()(x), x.sum(1))
