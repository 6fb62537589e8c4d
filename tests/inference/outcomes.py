"""Sum an estimator over all its possible outcomes, so that unbiasedness is shown exactly.

Each estimator here keeps the real `weights`, and its `draw` reads the digits of one integer in
place of noise. vmap runs over all those integers. tests/estimators/test_laws.py checks that the
real `draw` has the law that is assumed here.
"""

import itertools
import math
from unittest import mock

import numpy
import torch
from torch import distributions as D

import treetensor as tt
from treetensor import estimators, func
from treetensor.estimators import _variables

# Gauss and Legendre's rule on (0, 1).
NODES, MASSES = (torch.tensor(x) / 2 for x in numpy.polynomial.legendre.leggauss(16))
NODES += 0.5


def base_of(dist):
    return base_of(dist.base_dist) if isinstance(dist, D.Independent) else dist


def disarm_law(p):
    """The probabilities of the pairs (1, 0) and (0, 1), and of both taking the likelier value."""
    split = torch.minimum(p, 1 - p)
    return torch.stack([split, split, 1 - 2 * split])


def set_law(p, k):
    """Each set of k outcomes, and its probability under drawing one by one. `p` is (m, *batch)."""
    sets = list(itertools.combinations(range(len(p)), k))

    def in_order(order):
        return math.prod(p[i] / (1 - sum(p[j] for j in order[:t])) for t, i in enumerate(order))

    return sets, torch.stack([sum(map(in_order, itertools.permutations(s))) for s in sets])


class Tape:
    """One outcome of all the draws of a model, and its probability."""

    def __init__(self, code):
        self.code, self.count, self.probability = code, 1, 1.0

    def choose(self, law):
        """An index for each entry of `law`, whose shape is (options, *entries)."""
        options, entries = len(law), law[0].numel()
        digits = self.code // (self.count * options ** torch.arange(entries)) % options
        digits = digits.reshape(law.shape[1:])
        self.count *= options**entries
        self.probability = self.probability * law.detach().gather(0, digits[None]).prod()
        return digits

    def independent(self, dist, n):
        base = base_of(dist)
        support = base.enumerate_support(expand=False)
        law = base.log_prob(support).exp()
        digits = self.choose(law[:, None].expand(-1, n, *law.shape[1:]))
        value = support.reshape(-1, *base.event_shape)[digits.flatten()]
        value = value.reshape(digits.shape + base.event_shape)
        return value, dist.log_prob(value)

    def score(tape, *args, **kwargs):
        class Scripted(estimators.ScoreFunction):
            def draw(self, dist):
                return tape.independent(dist, self.n)

        return Scripted(*args, **kwargs)

    def gumbel(tape, n=1):
        class Scripted(estimators.GumbelSoftmax):
            def draw(self, dist):
                return tape.independent(dist, self.n)

        return Scripted(n, hard=True)

    def disarm(tape, n=1):
        class Scripted(estimators.DisARM):
            def draw(self, dist):
                p = base_of(dist).probs
                state = tape.choose(disarm_law(p.expand(n, *p.shape)))
                value = torch.cat([(state == i) | ((state == 2) & (p > 0.5)) for i in (0, 1)])
                return value.to(p.dtype), dist.log_prob(value.to(p.dtype))

        return Scripted(n)

    def unordered(tape, k):
        class Scripted(estimators.UnorderedSet):
            def draw(self, dist):
                support = dist.enumerate_support(expand=False)
                sets, law = set_law(dist.log_prob(support).exp(), k)
                digits = tape.choose(law)
                chosen = torch.tensor(sets)[digits.flatten()].T.flatten()
                value = support.reshape(-1, *dist.event_shape)[chosen]
                value = value.reshape(k, *dist.batch_shape, *dist.event_shape)
                return value, dist.log_prob(value)

        return Scripted(k)

    def rao_blackwell(tape, k, n=1):
        class Scripted(estimators.RaoBlackwell):
            def draw(self, dist):
                p = dist.log_prob(dist.enumerate_support(expand=False)).exp()
                rest = p * (p.argsort(0, descending=True).argsort(0) >= k)
                index = tape.choose((rest / rest.sum(0))[:, None].expand(-1, n, *p.shape[1:]))
                noise = 1e3 * (index[..., None] == torch.arange(len(p))).movedim(-1, 1)
                with mock.patch.object(_variables, "gumbel", lambda *_: noise):
                    return super().draw(dist)

        return Scripted(k, n)

    def integrated(tape, kind, *settings):
        """`Rebar` or `Relax` for a Bernoulli, with quadrature on each side of the jump at u = p."""

        class Scripted(kind):
            def draw(self, dist):
                p = base_of(dist).probs.detach()
                p = p.expand(self.n, *p.shape)
                masses = MASSES.reshape(-1, *[1] * p.ndim)
                index = tape.choose(torch.cat([masses * p, masses * (1 - p)]))
                node = torch.cat([NODES, NODES])[index.flatten()].reshape(p.shape)
                noise = torch.where(index < len(NODES), node * p, p + node * (1 - p))
                with mock.patch.object(_variables, "uniform", lambda *_: noise):
                    return super().draw(dist)

        return Scripted(*settings)

    def vimco(tape, n):
        class Scripted(estimators.Vimco):
            def draw(self, dist):
                return tape.independent(dist, self.n)

        return Scripted(n)

    def pathwise(tape, n=1):
        """A Normal whose noise is -1 or 1."""

        class Scripted(estimators.Pathwise):
            def draw(self, dist):
                digits = tape.choose(torch.full((2, n, *dist.batch_shape), 0.5))
                value = dist.loc + dist.scale * (2 * digits - 1)
                return value, dist.log_prob(value)

        return Scripted(n)


def count_outcomes(model):
    tape = Tape(torch.tensor(0))
    model(tape)
    return tape.count


def average(model, branching=False):
    """The mean of `model(tape)`. Its derivatives are the means of the model's derivatives."""

    def run(code):
        tape = Tape(code)
        return model(tape), torch.as_tensor(tape.probability)

    count = count_outcomes(model)
    assert count <= 2**16
    codes = torch.arange(count)
    values, probabilities = tt.stack([*map(run, codes)]) if branching else func.vmap(run)(codes)
    torch.testing.assert_close(probabilities.sum(), torch.tensor(1.0))
    return (probabilities * values).sum()


def derivatives(fn, order, at=0.3):
    """The value of a scalar function of a scalar, and its derivatives up to `order`."""
    theta = torch.tensor(at, requires_grad=True)
    found = [fn(theta)]
    for i in range(order):
        found += torch.autograd.grad(found[-1] + theta**9 * 0, theta, create_graph=i + 1 < order)
    return torch.stack(found).detach()


def assert_unbiased(model, truth, order, tolerance=1e-9):
    found = derivatives(lambda theta: average(lambda tape: model(tape, theta)), order)
    torch.testing.assert_close(found, derivatives(truth, order), atol=tolerance, rtol=tolerance)


def assert_mean(estimates, exact, bias):
    """Check independent estimates, with the power to find a bias of this size.

    Their mean must lie within 4.5 standard errors of the truth, and `bias` must be 7.5 of those.
    So each unbiased entry fails 7 times in a million, and a biased one passes 1.4 times in 1,000.
    """
    estimates = estimates.double()
    error = estimates.std(0) / math.sqrt(len(estimates))
    assert (7.5 * error <= bias).all(), f"too few estimates to find a bias below {7.5 * error}"
    assert ((estimates.mean(0) - exact).abs() <= 4.5 * error + 1e-6).all(), "the mean is off"


def repeated(fn, count):
    """`count` independent results of `fn()`."""
    return func.vmap(lambda _: fn(), randomness="different")(torch.arange(count))
