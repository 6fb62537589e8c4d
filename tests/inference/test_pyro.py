"""Agreement with Pyro, which solves the same problems with a trace."""

import torch
from torch import distributions as D

import treetensor as tt
from tests.inference.test_long import assert_same_gradients
from tests.peers import import_pyro
from treetensor.estimators import Enumerate

pyro = import_pyro()
P = pyro.distributions


def parameters(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def pyro_elbo(model, guide):
    return -pyro.infer.TraceEnum_ELBO(max_plate_nesting=1).differentiable_loss(model, guide)


def test_the_elbo_of_a_subsampled_mixture_with_an_enumerated_guide():
    prior, means, slopes = values = parameters(3, 3, 3)
    data = torch.randn(5)

    def rows():
        return pyro.plate("data", 50, subsample=torch.arange(5))

    def model():
        with rows():
            z = pyro.sample("z", P.Categorical(logits=prior))
            pyro.sample("x", P.Normal(means[z], 1.0), obs=data)

    @pyro.infer.config_enumerate
    def guide():
        with rows():
            pyro.sample("z", P.Categorical(logits=data[:, None] * slopes))

    x = tt.tag(data, tt.Plate("data", 5, total=50))
    z = tt.sample("z", D.Categorical(logits=x * slopes), Enumerate())
    terms = [
        D.Categorical(logits=prior).log_prob(z.value),
        D.Normal(means[z.value], 1.0).log_prob(x),
    ]
    assert_same_gradients(tt.expectation([terms, -z.log_prob], z), pyro_elbo(model, guide), values)


def test_a_mixture_with_an_enumerated_global_and_marginalized_locals():
    top, prior, means = values = parameters(2, (2, 3), 3)
    data = torch.randn(5)

    def model():
        y = pyro.sample("y", P.Categorical(logits=torch.zeros(2)))
        with pyro.plate("data", 5):
            z = pyro.sample("z", P.Categorical(logits=prior[y]), infer={"enumerate": "parallel"})
            pyro.sample("x", P.Normal(means[z], 1.0), obs=data)

    @pyro.infer.config_enumerate
    def guide():
        pyro.sample("y", P.Categorical(logits=top))

    x = tt.tag(data, "data")
    y = tt.sample("y", D.Categorical(logits=top), Enumerate())
    z = tt.sample("z", D.Categorical(logits=prior[y.value]), Enumerate(), plates=x.plates)
    likelihood = tt.marginalize(D.Normal(means[z.value], 1.0).log_prob(x), z)
    found = tt.expectation([likelihood, torch.tensor(0.5).log(), -y.log_prob], y)
    assert_same_gradients(found, pyro_elbo(model, guide), values)


def test_the_likelihood_of_an_hmm():
    start, moves, means = values = parameters(4, (4, 4), 4)
    data = torch.randn(3, 20)
    rows = tt.Plate("data", 3)
    draws, terms = [tt.sample("start", D.Categorical(logits=start), Enumerate(), plates=[rows])], []
    for t, observed in enumerate(data.T):
        draws.append(tt.sample(f"z{t}", D.Categorical(logits=moves[draws[-1].value]), Enumerate()))
        terms.append(D.Normal(means[draws[-1].value], 1.0).log_prob(tt.tag(observed, rows)))
    found = tt.untag(tt.marginalize(terms, *draws, keep=rows))
    expected = P.DiscreteHMM(start, moves, P.Normal(means, 1.0)).log_prob(data)
    torch.testing.assert_close(found, expected)
    assert_same_gradients(found.sum(), expected.sum(), values)
