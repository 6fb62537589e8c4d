"""The MLP's step in JAX with optax, and eight schools in NumPyro, both under `jax.jit`."""

import itertools
import os

# One thread, as torch has here. This must be set before JAX is imported.
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as N
import optax
import torch
from numpyro.infer import Trace_ELBO


def keys():
    return itertools.cycle(list(jax.random.split(jax.random.key(0), 1000)))


def mlp_step(model, batch):
    """The layers of `training.mlp`, from the same weights. Each call returns its loss."""
    x, labels = (jnp.asarray(part.numpy()) for part in batch)
    layers = [
        layer for layer in model if isinstance(layer, (torch.nn.Linear, torch.nn.BatchNorm1d))
    ]
    params = [[jnp.asarray(p.detach().numpy()) for p in layer.parameters()] for layer in layers]
    averages, opt = [(jnp.zeros(64), jnp.ones(64))] * 4, optax.adamw(1e-3, weight_decay=0.01)

    def loss(params, averages, key, x, labels):
        new = []
        blocks = zip(params[:-1:2], params[1::2], averages, jax.random.split(key, 4))
        for (weight, bias), (scale, shift), (mean, variance), own_key in blocks:
            x = x @ weight.T + bias
            new.append((0.9 * mean + 0.1 * x.mean(0), 0.9 * variance + 0.1 * x.var(0, ddof=1)))
            x = jax.nn.relu((x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-5) * scale + shift)
            x = x * jax.random.bernoulli(own_key, 0.9, x.shape) / 0.9
        logits = x @ params[-1][0].T + params[-1][1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new

    @jax.jit
    def step(params, averages, opt_state, *inputs):
        (value, averages), grads = jax.value_and_grad(loss, has_aux=True)(params, averages, *inputs)
        updates, opt_state = opt.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), averages, opt_state, value

    run, next_key = [params, averages, opt.init(params)], keys()

    def advance():
        *run[:], value = step(*run, next(next_key), x, labels)
        return torch.tensor(float(value))

    return advance


def eight_schools():
    """The value and the gradient of the ELBO of `models.eight_schools`, with noise of its own."""
    effects = jnp.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = jnp.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def model(params):
        mean = numpyro.sample("mean", N.Normal(0.0, 10.0))
        spread = numpyro.sample("spread", N.HalfCauchy(25.0))
        with numpyro.plate("school", 8):
            offset = numpyro.sample("offset", N.Normal(0.0, 1.0))
            numpyro.sample("effect", N.Normal(mean + spread * offset, errors), obs=effects)

    def guide(params):
        mean, spread, offset = params
        numpyro.sample("mean", N.Normal(mean[0], jnp.exp(mean[1])))
        numpyro.sample("spread", N.LogNormal(spread[0], jnp.exp(spread[1])))
        with numpyro.plate("school", 8):
            numpyro.sample("offset", N.Normal(offset[0], jnp.exp(offset[1])))

    def elbo(params, key):
        return -Trace_ELBO().loss(key, {}, model, guide, params)

    gradient, next_key = jax.jit(jax.value_and_grad(elbo)), keys()
    params = [jnp.zeros(2), jnp.zeros(2), jnp.zeros((2, 8))]
    return lambda: jax.block_until_ready(gradient(params, next(next_key)))
