"""Programs that never call treetensor, but pass distributions through torch's own machinery."""

import tempfile

import torch
from torch import distributed
from torch import distributions as D
from torch.profiler import profile
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint


def compiled(fn):
    return torch.compile(fn, fullgraph=True, backend="eager")


def tanh_policy(*more):
    """Its draws round to 1, so only the cache of the transform can invert them."""
    base = D.Normal(torch.full((2,), 25.0), 0.1)
    return D.TransformedDistribution(base, [D.TanhTransform(cache_size=1), *more], False)


def scaled_policy():
    return tanh_policy(D.AffineTransform(torch.tensor(1.0), torch.tensor(2.0), cache_size=1))


def own_draw_under_vmap(make=tanh_policy, wrap=lambda fn: fn):
    def run(policy, x):
        draw = policy.rsample()
        return torch.func.vmap(lambda d, x: x * d.log_prob(draw), (None, 0))(policy, x)

    return wrap(run)(make(), torch.ones(3))


def own_draw_under_grad():
    policy = scaled_policy()
    draw = policy.sample()
    return torch.func.grad(lambda w, d: (w * d.log_prob(draw)).sum())(torch.ones(2), policy)


def same_object_under_vmap():
    dists = [D.Categorical(torch.rand(3)), scaled_policy(), D.Beta(1.0, torch.ones(2))]
    dists.append(D.RelaxedBernoulli(torch.ones(4), 0.5))  # it has no common batch shape
    seen = []
    torch.func.vmap(lambda d, x: (seen.extend(d), x)[1], (None, 0))(dists, torch.ones(3))
    return [a is b for a, b in zip(dists, seen)], _pytree.tree_map(lambda x: x, dists) == dists


def largest_allocation(transform):
    """Whether a call allocates less than one matrix for each of 256 rows would take."""
    dist = D.MultivariateNormal(torch.zeros(256, 32), scale_tril=torch.eye(32))
    with profile(profile_memory=True, acc_events=True) as record:
        transform(lambda x, d: d.log_prob(x).sum(), torch.ones(32, requires_grad=True), dist)
    return max(event.cpu_memory_usage for event in record.events()) < 256 * 32 * 32


class Head(torch.nn.Linear):
    def forward(self, x):
        dist = D.Independent(D.Normal(super().forward(x), 1.0), 1)
        dist.tag, dist._step, dist.features, dist.base_dist.note = "policy", 3, x, [1]
        return dist


def attributes_through_ddp():
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(Head(2, 2), find_unused_parameters=True)
        x = torch.ones(3, 2)
        dist = model(x)
        distributed.destroy_process_group()
    return dist.tag, dist._step, dist.features is x, dist.base_dist.note, dist.mean.tolist()


def attribute_under_vmap(wrap=lambda fn: fn):
    dist = D.Normal(0.0, 1.0)
    dist.weight = torch.tensor(3.0)
    return wrap(torch.func.vmap(lambda d, x: d.weight * x, (None, 0)))(dist, torch.ones(2))


def module_class(*bases):
    class Learned(*bases):
        def __init__(self):
            torch.nn.Module.__init__(self)
            self.weight = torch.nn.Parameter(torch.ones(2))
            self._validate_args, self.calls = False, 0

        def forward(self, x):
            self.calls += 1
            return x * self.weight + getattr(self, "missing", 1)

    module, x = Learned(), torch.ones(2)
    return compiled(module)(x).tolist(), compiled(lambda x: module(x))(x).tolist(), module.calls


def missing_attribute():
    def run(dist, x):
        inside = D.Normal(x, 1.0)
        return x + getattr(dist, "missing", 1) + hasattr(inside, "missing")

    return compiled(run)(D.Normal(0.0, 1.0), torch.ones(2))


EAGER = {
    "own draw, vmap": own_draw_under_vmap,
    "own scaled draw, vmap": lambda: own_draw_under_vmap(scaled_policy),
    "own draw, grad": own_draw_under_grad,
    "same object": same_object_under_vmap,
    "memory, checkpoint": lambda: largest_allocation(
        lambda f, *args: checkpoint(f, *args, use_reentrant=False).backward()
    ),
    "memory, grad": lambda: largest_allocation(lambda f, *args: torch.func.grad(f)(*args)),
    "attribute, vmap": attribute_under_vmap,
    "attributes, DDP": attributes_through_ddp,
}
COMPILED = {
    "missing attribute": missing_attribute,
    "distribution and module": lambda: module_class(D.Distribution, torch.nn.Module),
    "module and distribution": lambda: module_class(torch.nn.Module, D.Distribution),
    "normal and module": lambda: module_class(D.Normal, torch.nn.Module),
    "own draw, compiled vmap": lambda: own_draw_under_vmap(scaled_policy, compiled),
    "attribute, compiled vmap": lambda: attribute_under_vmap(compiled),
}
