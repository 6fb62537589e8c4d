"""Each estimator on the discrete VAE, against the same gradient written by hand.

The hand-written forms use the same noise, so their gradients can be compared with ours. Like ours,
they build a distribution, which validates its arguments, and they decode all outcomes in one call.
"""

import math

import torch
import torch.nn.functional as F
from torch.distributions import Bernoulli, Categorical, Normal

import treetensor as tt
from benchmarks.inference import encode, error, gradient
from benchmarks.timing import Job
from treetensor.estimators import Pathwise, RaoBlackwell, Rebar, Relax, Vimco

SAMPLES, TEMPERATURE = 8, 0.5


def noisy_logits(params, images, count):
    """Bits, their log-probability, and the logits plus noise: free, and conditioned on the bits."""
    logits = Bernoulli(logits=encode(params, images)).logits
    noise = torch.rand(count, *logits.shape, device=logits.device).clamp(min=1e-38)
    probs = logits.detach().sigmoid()
    bits = (noise < probs).float()
    free = logits - (noise / (1 - noise)).log()
    conditional = free - (bits - probs) / (bits - noise) * (logits - logits.detach())
    return bits, F.logsigmoid((2 * bits - 1) * logits).sum(-1), free, conditional


def rebar_by_hand(params, images):
    bits, log_q, *noisy = noisy_logits(params, images, 3)
    soft = (torch.cat(noisy) / TEMPERATURE).sigmoid()
    cost, free, conditional = error(params, images, torch.cat([bits, soft])).chunk(3)
    return (cost + (cost - conditional).detach() * log_q + free - conditional).mean(0).sum()


def control(params, perturbed):
    return torch.tanh(perturbed @ params[0]) @ params[1]


def relax_by_hand(params, images, control_params):
    bits, log_q, *noisy = noisy_logits(params, images, SAMPLES)
    cost = error(params, images, bits)
    free, conditional = [control(control_params, x) for x in noisy]
    return (cost + (cost - conditional).detach() * log_q + free - conditional).mean(0).sum()


def binary_vae(params, images, estimator):
    x = tt.tag(images, "data")
    z = tt.sample("z", tt.vmap(lambda x: Bernoulli(logits=encode(params, x)))(x), estimator)
    return tt.expectation(tt.vmap(lambda x, z: error(params, x, z))(x, z.value), z)


def vimco_by_hand(params, images):
    q = Bernoulli(logits=encode(params, images))
    z = (torch.rand(SAMPLES, *q.batch_shape, device=images.device) < q.probs).float()
    log_q = F.logsigmoid((2 * z - 1) * q.logits).sum(-1)
    log_w = -error(params, images, z) - log_q
    bound, fixed = log_w.logsumexp(0), log_w.detach()
    own = torch.eye(SAMPLES, dtype=torch.bool, device=images.device)[..., None]
    others = torch.where(own, (fixed.sum(0) - fixed) / (SAMPLES - 1), fixed).logsumexp(1)
    return (bound + ((bound.detach() - others) * log_q).sum(0)).sum()


def vimco(params, images):
    x = tt.tag(images, "data")
    z = tt.sample("z", tt.vmap(lambda x: Bernoulli(logits=encode(params, x)))(x), Vimco(SAMPLES))
    log_p = tt.vmap(lambda x, z: -error(params, x, z))(x, z.value)
    return tt.marginalize(log_p - z.log_prob, z)


def error_of_class(params, x, index):
    logits = torch.tanh(F.embedding(index, params[2])) @ params[3]
    return F.binary_cross_entropy_with_logits(logits, x.expand_as(logits), reduction="none").sum(-1)


def rao_blackwell_by_hand(params, images):
    log_q = Categorical(logits=encode(params, images)).logits.T
    top = log_q.detach().topk(SAMPLES - 1, 0).indices
    noise = -(-torch.rand(log_q.shape, device=images.device).log()).log()
    other = (log_q.detach().scatter(0, top, -math.inf) + noise).max(0, keepdim=True).indices
    chosen = torch.cat([top, other])
    cost, log_q = error_of_class(params, images, chosen), log_q.gather(0, chosen)
    probs, baseline = log_q[:-1].exp(), cost[-2].detach()
    rest = 1 - probs.detach().sum(0)
    sampled = rest * (cost[-1] + (cost[-1].detach() - baseline) * log_q[-1])
    return (probs * (cost[:-1] - baseline)).sum() + sampled.sum()


def rao_blackwell(params, images):
    x = tt.tag(images, "data")
    q = tt.vmap(lambda x: Categorical(logits=encode(params, x)))(x)
    z = tt.sample("z", q, RaoBlackwell(SAMPLES - 1))
    return tt.expectation(tt.vmap(lambda x, z: error_of_class(params, x, z))(x, z.value), z)


def path_only_by_hand(params, images):
    mean = encode(params, images)
    z = Normal(mean, 1.0).rsample((SAMPLES,))
    log_q = Normal(mean.detach(), 1.0).log_prob(z).sum(-1)
    return (error(params, images, z) + z.square().sum(-1) / 2 + log_q).mean(0).sum()


def path_only(params, images):
    x = tt.tag(images, "data")
    q = tt.vmap(lambda x: Normal(encode(params, x), 1.0))(x)
    z = tt.sample("z", q, Pathwise(SAMPLES, path_only=True))
    cost = tt.vmap(lambda x, z: error(params, x, z) + z.square().sum() / 2)(x, z.value)
    return tt.expectation([cost, z.log_prob], z)


def jobs(device):
    def tensors(*shapes):
        return [torch.randn(s, device=device) / s[0] ** 0.5 for s in shapes]

    weights = [x.requires_grad_() for x in tensors((64, 128), (128, 32), (32, 128), (128, 64))]
    images = (torch.rand(128, 64, device=device) < 0.3).float()
    control_params = tensors((32, 32), (32,))

    def job(name, by_hand, ours):
        both = [gradient(loss, weights, images) for loss in (by_hand, ours)]
        return Job(f"VAE gradient, 128 rows: {name}", 1.3, *both, tolerance=1e-3)

    yield job(
        "`Rebar(3)`, 32 bits",
        rebar_by_hand,
        lambda *inputs: binary_vae(*inputs, Rebar(3, TEMPERATURE)),
    )
    yield job(
        "`Relax` with 8 samples, 32 bits",
        lambda *inputs: relax_by_hand(*inputs, control_params),
        lambda *inputs: binary_vae(*inputs, Relax(control, control_params, SAMPLES)),
    )
    yield job("`Vimco(8)`, 32 bits", vimco_by_hand, vimco)
    yield job("`RaoBlackwell(7)`, 32 classes", rao_blackwell_by_hand, rao_blackwell)
    yield job("`Pathwise(8, path_only=True)`, 32 normals", path_only_by_hand, path_only)
