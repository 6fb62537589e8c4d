"""The manual's doubly reparameterised gradient, away from the exact posterior."""

import math

import numpy
import torch
from torch.distributions import Normal

import treetensor as tt
from tests.inference.outcomes import assert_mean, repeated
from tests.test_docs import ROOT, blocks
from treetensor import func
from treetensor.estimators import Pathwise


def test_it_is_the_gradient_of_the_bound():
    (block,) = [x for x in blocks(ROOT / "docs" / "expectations.md") if "def bound" in x]
    names = {"tt": tt, "torch": torch, "func": func, "Normal": Normal}
    names["Pathwise"] = lambda _: Pathwise(2)  # few enough samples to integrate over
    exec(block, names)
    nodes, masses = map(torch.tensor, numpy.polynomial.hermite_e.hermegauss(40))
    x, params = torch.tensor(2.0), {"prior": torch.tensor(0.3), "mean": torch.tensor(0.0)}

    def truth(params):
        q = Normal(params["mean"], 0.5**0.5)
        z = q.loc + q.scale * nodes
        logs = Normal(params["prior"], 1.0).log_prob(z) + Normal(z, 1.0).log_prob(x) - q.log_prob(z)
        return masses @ torch.logaddexp(logs[:, None], logs) @ masses / (2 * math.pi)

    found = repeated(lambda: func.grad(names["bound"])(params, x), 20_000)
    for key, exact in func.grad(truth)(params).items():
        assert_mean(found[key], exact, bias=0.05)
