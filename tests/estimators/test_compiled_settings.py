"""Settings that change between the calls of a compiled step."""

import pytest
import torch
from torch.distributions import Bernoulli

import treetensor as tt
from treetensor.estimators import GumbelSoftmax, ScoreFunction


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "built_inside"), [(ScoreFunction, True), (GumbelSoftmax, False)])
def test_a_python_float_may_change(compiled, kind, built_inside):
    def loss(logits, setting):
        estimator = kind(4, setting) if built_inside else setting
        z = tt.sample("z", Bernoulli(logits=tt.tag(logits, "data")), estimator)
        return tt.expectation(z.value, z)

    step, logits = compiled(loss), torch.zeros(3, requires_grad=True)
    for number in range(12):  # more than torch's limit of recompilations
        setting = 0.5 + number if built_inside else kind(4, 0.5 + number)
        gradients = []
        for fn in (step, loss):
            torch.manual_seed(number)
            gradients += torch.autograd.grad(fn(logits, setting), logits)
        torch.testing.assert_close(*gradients)
    assert len(compiled.graphs) <= 3
