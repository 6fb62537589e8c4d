"""Gradients through random draws. Distributions validate their arguments in every eager run."""

import pyro
import pyro.distributions
import torch
import torch.nn.functional as F
from pyro.infer import TraceEnum_ELBO
from torch.distributions import Bernoulli, Categorical, Normal

import treetensor as tt
from benchmarks.timing import Job
from treetensor.estimators import Enumerate, LeaveOneOut, ScoreFunction

SAMPLES = 8


def gradient(loss, params, *data):
    return lambda: torch.autograd.grad(loss(params, *data), params)


def encode(params, x):
    return torch.tanh(x @ params[0]) @ params[1]


def error(params, x, z):
    logits = torch.tanh(z @ params[2]) @ params[3]
    return F.binary_cross_entropy_with_logits(logits, x.expand_as(logits), reduction="none").sum(-1)


def leave_one_out(cost, log_prob):
    baseline = (cost.sum(0) - cost) / (SAMPLES - 1)
    return (cost + (cost - baseline).detach() * log_prob).mean(0).sum()


def vae_by_hand(params, images):
    q = Bernoulli(logits=encode(params, images))
    z = q.sample((SAMPLES,))
    return leave_one_out(error(params, images, z), q.log_prob(z).sum(-1))


def vae(params, images):
    x = tt.tag(images, "data")
    q = tt.vmap(lambda x: Bernoulli(logits=encode(params, x)))(x)
    z = tt.sample("z", q, ScoreFunction(SAMPLES, baseline=LeaveOneOut()))
    return tt.expectation(tt.vmap(lambda x, z: error(params, x, z))(x, z.value), z)


def vae_pyro(params, images):
    """Pyro has no leave-one-out baseline, so its traces feed the hand-written one."""

    def site(name, logits, **options):
        return pyro.sample(name, pyro.distributions.Bernoulli(logits=logits).to_event(1), **options)

    def model():
        with pyro.plate("samples", SAMPLES, dim=-2), pyro.plate("data", len(images), dim=-1):
            z = site("z", encode(params, images))
            site("x", torch.tanh(z @ params[2]) @ params[3], obs=images)

    trace = pyro.poutine.trace(model).get_trace()
    trace.compute_log_prob()
    return leave_one_out(-trace.nodes["x"]["log_prob"], trace.nodes["z"]["log_prob"])


def normal(mean, x):
    return Normal(mean, 1.0).log_prob(x)


def hmm_by_hand(params, observations):
    start, move, means = params
    alpha, move = start.log_softmax(-1), move.log_softmax(-1)
    for t, x in enumerate(observations):
        if t:
            alpha = (alpha[:, :, None] + move).logsumexp(1)
        alpha = alpha + normal(means, x[:, None])
    return alpha.logsumexp(-1).sum()


def hmm(params, observations, lift=lambda fn: fn):
    start, move, means = params
    rows = tt.Plate("data", observations.shape[1])
    transition = lift(lambda z: Categorical(logits=move[z]))
    likelihood = lift(lambda z, x: normal(means[z], x))
    draws, terms = [], []
    for t, x in enumerate(observations):
        dist = transition(draws[-1].value) if t else Categorical(logits=start)
        draws.append(tt.sample(f"z{t}", dist, Enumerate(), plates=[rows]))
        terms.append(likelihood(draws[-1].value, tt.tag(x, rows)))
    return tt.marginalize(terms, *draws)


def hmm_pyro(params, observations):
    start, move, means = params

    def model():
        with pyro.plate("data", observations.shape[1]):
            z = None
            for t in pyro.markov(range(len(observations))):
                dist = pyro.distributions.Categorical(logits=move[z] if t else start)
                z = pyro.sample(f"z{t}", dist, infer={"enumerate": "parallel"})
                pyro.sample(f"x{t}", pyro.distributions.Normal(means[z], 1.0), obs=observations[t])

    return -TraceEnum_ELBO(max_plate_nesting=1).differentiable_loss(model, lambda: None)


def jobs(device):
    def parameters(*shapes):
        return [(torch.randn(s, device=device) / s[0] ** 0.5).requires_grad_() for s in shapes]

    weights = parameters((64, 128), (128, 32), (32, 128), (128, 64))
    images = (torch.rand(128, 64, device=device) < 0.3).float()
    by_hand, ours, theirs = (gradient(f, weights, images) for f in (vae_by_hand, vae, vae_pyro))
    name = "VAE gradient: 128 rows, 32 binary latents, 8 samples, leave-one-out"
    yield Job(name, 1.25, by_hand, ours, {"Pyro": theirs}, tolerance=1e-3)

    tables, steps = parameters((16,), (16, 16), (16,)), torch.randn(100, 32, device=device)
    by_hand, ours, theirs = (gradient(f, tables, steps) for f in (hmm_by_hand, hmm, hmm_pyro))
    peers = {"Pyro": theirs, "ours through `tt.vmap`": gradient(hmm, tables, steps, tt.vmap)}
    name = "HMM gradient, step by step: 100 steps, 16 states, 32 rows"
    yield Job(name, "ahead", by_hand, ours, peers, tolerance=1e-3)

    # Last, because the compiler turns validation off for the rest of the process.
    compiled = (torch.compile(f, fullgraph=True) for f in (vae_by_hand, vae))
    by_hand, ours = (gradient(f, weights, images) for f in compiled)
    yield Job("The VAE gradient, both compiled", 1.1, by_hand, ours, tolerance=1e-3)
