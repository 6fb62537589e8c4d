"""Sampling and training on a GPU. The containers' own CUDA tests stand beside them."""

import contextlib
import warnings

import pytest
import torch
from torch.distributions import Bernoulli, Beta, Categorical, Normal

import treetensor as tt
from tests.corpus import CORPUS
from tests.training import exact_gradient, make_batch, make_params, make_step
from treetensor.estimators import (
    DisARM,
    Enumerate,
    GumbelSoftmax,
    LeaveOneOut,
    ScoreFunction,
    UnorderedSet,
)

# The CPU runs keep these tests themselves in working order where there is no GPU.
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def devices_of(tree):
    return {leaf.device.type for leaf in tt.tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


@contextlib.contextmanager
def no_host_syncs(device):
    """Validation reads its verdict on the host, as in torch, so it is off here."""
    torch.distributions.Distribution.set_default_validate_args(False)
    if device == "cpu":
        yield
        return
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@DEVICES
@pytest.mark.parametrize("name", CORPUS)
def test_every_node_moves_there_and_back(name, device):
    tree = CORPUS[name]()
    moved = tt.tree_to(tree, device)
    assert devices_of(moved) <= {device}
    assert tt.tree_allclose(tt.tree_to(moved, "cpu"), tree)


@DEVICES
@pytest.mark.parametrize("family", [Normal, Beta])
def test_each_element_draws_for_itself(family, device):
    x = tt.tag(torch.full((20_000,), 2.0, device=device), "data")
    truth = family(2.0, 2.0)
    generator = torch.Generator(device).manual_seed(0)
    for draws in (
        tt.stochastic(lambda x: family(x, x).rsample())(x),
        family(x, x).rsample(),
        tt.sample("z", family(x, x), generator=generator).value,
    ):
        values = tt.untag(draws)
        assert values.device.type == device
        assert values.mean().item() == pytest.approx(truth.mean.item(), rel=0.03)
        assert values.var().item() == pytest.approx(truth.variance.item(), rel=0.05)


@DEVICES
@pytest.mark.parametrize(
    ("estimator", "tolerance"),
    [
        (Enumerate(), 1e-4),
        (ScoreFunction(4000, baseline=LeaveOneOut()), 0.05),
        (DisARM(2000), 0.05),
        (GumbelSoftmax(4000, 0.1, hard=True), 0.5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_training_step_does_not_wait_for_the_host(estimator, tolerance, device):
    params, batch = make_params(device), make_batch(8, device=device)
    flat, unflatten = tt.flatten_params(params)
    step = make_step(unflatten, estimator)
    with no_host_syncs(device):
        gradient, _ = step(flat, batch)
    truth = exact_gradient(params, batch.images)
    assert (gradient - truth).norm() < tolerance * truth.norm()


@DEVICES
def test_elimination_does_not_wait_for_the_host(device):
    logits, table = torch.randn(3, device=device), torch.randn(3, 2, device=device)
    with no_host_syncs(device):
        a = tt.sample("a", Categorical(logits=logits), UnorderedSet(3))
        b = tt.sample("b", Bernoulli(logits=logits[0]), Enumerate())
        inner = tt.marginalize(table[a.value, b.value.long()], b)
        result = tt.expectation(inner, a)
    coin = torch.stack([-logits[0], logits[0]]).sigmoid()
    torch.testing.assert_close(result, logits.softmax(0) @ (table.exp() @ coin).log())
