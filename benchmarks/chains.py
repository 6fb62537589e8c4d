"""Hidden Markov models through `tt.chain`: the gradient, the best path and a posterior sample."""

import pyro
import pyro.distributions
import torch
from pyro.infer import infer_discrete
from torch.distributions import Categorical, Normal

import treetensor as tt
from benchmarks.timing import Job

SIZES = [(100, 16, 32), (2000, 4, 1), (200, 64, 16)]  # steps, states, sequences


def value_and_gradient(log_likelihood, params, observed):
    def run():
        value = log_likelihood(params, observed) / observed.numel()
        return value.detach(), torch.autograd.grad(value, params)

    return run


def messages_by_hand(params, observed, reduce):
    start, moves, means = params
    emissions = Normal(means, 1.0).log_prob(observed.T[..., None]).unbind()
    messages, moves = [start.log_softmax(-1) + emissions[0]], moves.log_softmax(-1)
    for emission in emissions[1:]:
        messages.append(reduce(messages[-1][:, :, None] + moves, 1) + emission)
    return messages


def likelihood_by_hand(params, observed):
    return messages_by_hand(params, observed, torch.logsumexp)[-1].logsumexp(-1).sum()


def model(params, observed):
    start, moves, means = params
    x = tt.tag(observed, "sequence", "time")
    sequence, time = x.plates
    z = tt.chain(
        "z",
        Categorical(logits=start),
        lambda previous: Categorical(logits=moves[previous]),
        along=time,
        plates=[sequence],
    )
    return tt.observe(Normal(means[z.value], 1.0), x), z


def likelihood(params, observed):
    return tt.marginalize(*model(params, observed))


def likelihood_pyro(params, observed):
    """`DiscreteHMM` moves before its first emission, so that one is weighed apart."""
    start, moves, means = params
    emission = pyro.distributions.Normal(means, 1.0)
    first = start.log_softmax(-1) + emission.log_prob(observed[:, :1])
    rest = pyro.distributions.DiscreteHMM(first, moves, emission).log_prob(observed[:, 1:])
    return (first.logsumexp(-1) + rest).sum()


def path_by_hand(params, observed, best):
    def choose(logits):
        return logits.argmax(-1) if best else Categorical(logits=logits).sample()

    *messages, last = messages_by_hand(params, observed, torch.amax if best else torch.logsumexp)
    path, into = [choose(last)], params[1].log_softmax(-1).T
    for message in reversed(messages):
        path.append(choose(message + into[path[-1]]))
    return torch.stack(path[::-1], 1)


def path(params, observed, best):
    decode = tt.most_likely if best else tt.posterior_sample
    return tt.untag(decode(*model(params, observed))["z"], "sequence", "time")


def path_pyro(params, observed, best):
    start, moves, means = params

    @infer_discrete(first_available_dim=-2, temperature=0 if best else 1)
    def decoded():
        states = []
        with pyro.plate("sequence", len(observed)):
            for t in pyro.markov(range(observed.shape[1])):
                dist = pyro.distributions.Categorical(logits=moves[states[-1]] if t else start)
                states.append(pyro.sample(f"z{t}", dist, infer={"enumerate": "parallel"}))
                emission = pyro.distributions.Normal(means[states[-1]], 1.0)
                pyro.sample(f"x{t}", emission, obs=observed[:, t])
        return states

    return torch.stack(decoded(), 1)


def problem(steps, states, sequences, device):
    params = [torch.randn(s, device=device) for s in (states, (states, states), states)]
    return params, torch.randn(sequences, steps, device=device)


def gradient_job(steps, states, sequences, device):
    params, observed = problem(steps, states, sequences, device)
    params = [x.requires_grad_() for x in params]
    by_hand, ours, theirs = (
        value_and_gradient(f, params, observed)
        for f in (likelihood_by_hand, likelihood, likelihood_pyro)
    )
    name = f"HMM gradient, `tt.chain`: {steps:,} steps, {states} states, {sequences} sequences"
    return Job(name, "0.35, and Pyro's", by_hand, ours, {"Pyro": theirs}, tolerance=1e-3)


def decoding_job(best, device):
    params, observed = problem(*SIZES[0], device)
    start, moves, means = params

    def score(states):
        """The mean log-weight of a step. Paths may differ by near ties, and samples by chance."""
        total = Normal(means[states], 1.0).log_prob(observed).sum()
        total += start.log_softmax(-1)[states[:, 0]].sum()
        total += moves.log_softmax(-1)[states[:, :-1], states[:, 1:]].sum()
        return total / states.numel()

    by_hand, ours, theirs = (
        lambda f=f: f(params, observed, best) for f in (path_by_hand, path, path_pyro)
    )
    name = (
        f"`tt.{'most_likely' if best else 'posterior_sample'}`: 100 steps, 16 states, 32 sequences"
    )
    tolerance = 1e-4 if best else 0.03
    return Job(name, "half of Pyro's", by_hand, ours, {"Pyro": theirs}, score, tolerance)


def jobs(device):
    for size in SIZES:
        yield gradient_job(*size, device)
    for best in (True, False):
        yield decoding_job(best, device)
