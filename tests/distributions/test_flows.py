"""Plated distributions whose transforms cache their last call, or are modules."""

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.peers import import_pyro

T = import_pyro().distributions.transforms


def squashed(loc, *more):
    return D.TransformedDistribution(D.Normal(loc, 0.1), [D.TanhTransform(cache_size=1), *more])


POLICIES = {
    "tanh": squashed,
    "independent": lambda loc: D.Independent(squashed(loc), 1),
    "scaled": lambda loc: squashed(loc, D.AffineTransform(loc.detach(), 2.0, cache_size=1)),
    "nested": lambda loc: D.TransformedDistribution(squashed(loc), D.ExpTransform(cache_size=1)),
    "inverse": lambda loc: squashed(loc, D.ExpTransform(cache_size=1).inv),
}


@pytest.mark.parametrize("make", POLICIES.values(), ids=POLICIES)
@pytest.mark.parametrize("method", ["rsample", "sample"])
@pytest.mark.parametrize("tagged", [False, True])
def test_a_saturated_policy_scores_its_own_draw(make, method, tagged):
    loc = torch.full((8, 2), 25.0, requires_grad=True)
    results = []
    for dist in (make(loc), tt.tag(make(loc), "n") if tagged else make(tt.tag(loc, "n"))):
        torch.manual_seed(0)
        log_prob = dist.log_prob(getattr(dist, method)())
        log_prob = tt.untag(log_prob, "n") if results else log_prob
        results.append((log_prob, torch.autograd.grad(log_prob.sum(), loc)))
    assert results[0][0].isfinite().all()
    torch.testing.assert_close(results[1], results[0])


def test_another_value_is_scored_as_itself():
    dist, value = squashed(tt.tag(torch.zeros(3), "n")), torch.rand(3) / 2
    dist.rsample()
    found = tt.untag(dist.log_prob(tt.tag(value, "n")), "n")
    torch.testing.assert_close(found, squashed(torch.zeros(3)).log_prob(value))


def test_a_saturated_policy_compiles(compiled):
    def step(loc):
        dist = squashed(tt.tag(loc, "n"))
        return tt.untag(dist.log_prob(dist.rsample()), "n")

    assert compiled(step)(torch.full((3,), 25.0)).isfinite().all()


FLOWS = {
    "coupling": lambda: T.affine_coupling(2),
    "planar": lambda: T.Planar(2),  # it has no inverse but its cache
    "composed": lambda: T.ComposeTransformModule([T.Planar(2), T.affine_autoregressive(2, [4])]),
}


@pytest.mark.parametrize("make", FLOWS.values(), ids=FLOWS)
def test_a_plated_base_under_a_flow_that_is_a_module(make):
    flow, loc, results = make(), torch.randn(8, 2, requires_grad=True), []
    for given in (tt.tag(loc, "n"), loc):
        dist = D.TransformedDistribution(D.Independent(D.Normal(given, 1.0), 1), [flow])
        torch.manual_seed(0)
        value = dist.rsample()
        found = value, dist.log_prob(value)
        value, log_prob = found if results else tt.untag(found, "n")
        gradients = torch.autograd.grad((value.sum(-1) * log_prob).sum(), [loc, *flow.parameters()])
        results.append((value, log_prob, gradients))
    torch.testing.assert_close(results[0], results[1])


def test_a_flow_is_a_constant_part_unless_it_is_conditioned_on_rows():
    flow, loc, value = T.affine_coupling(2), torch.randn(3, 2), torch.randn(2)

    def make(loc, flow=flow):
        return D.TransformedDistribution(D.Independent(D.Normal(loc, 1.0), 1), [flow])

    expected = make(loc).log_prob(value)
    for dist in (tt.vmap(make)(tt.tag(loc, "n")), tt.tag(make(loc), "n")):
        torch.testing.assert_close(tt.untag(dist.log_prob(value), "n"), expected)
    torch.testing.assert_close(tt.tree_index(make(loc), 2).log_prob(value), expected[2])
    with pytest.raises(tt.StructureError, match="cannot be cut"):
        tt.tree_index(make(loc, T.conditional_affine_coupling(2, 2).condition(loc)), [2, 0, 1])
