"""`apply.method` and `apply.load`, against the module's own methods and `state_dict`."""

import copy

import pytest
import torch
from torch import nn

import treetensor as tt
from tests.func.modules import MODELS
from treetensor import func, optim, random

close = torch.testing.assert_close


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))
        self.decoder = nn.Linear(2, 4)

    def encode(self, x):
        return self.encoder(x).chunk(2, -1)

    def decode(self, z, scale=1.0):
        return scale * self.decoder(z)


def negative_elbo(x, decoded, loc, log_scale):
    divergence = 0.5 * (loc.square() + (2 * log_scale).exp()) - log_scale
    return (x - decoded).square().sum(-1).mean() + divergence.sum(-1).mean()


def test_a_vae_trains_as_in_torch_alone_and_as_an_ensemble():
    models, x = [VAE().double() for _ in range(3)], torch.randn(32, 4, dtype=torch.float64)
    apply, opt = func.pure(models[0])[0], optim.sgd(0.05)

    def loss(params, state, key):
        (loc, log_scale), state = apply.method("encode")(params, state, x)
        z = loc + log_scale.exp() * random.normal(key, (32, 2))
        decoded, state = apply.method("decode")(params, state, z)
        return negative_elbo(x, decoded, loc, log_scale), state

    def step(params, state, opt_state, key):
        grads, state = func.grad(loss, has_aux=True)(params, state, key)
        updates, opt_state = opt.update(grads, opt_state, params)
        return tt.apply_updates(params, updates), state, opt_state

    params, state = func.pure(models[1])[1:]
    alone, first = (params, state, opt.init(params)), loss(params, state, random.key(0))[0]
    many = tt.tag(tt.stack([func.pure(model)[1:] for model in models]), "model")
    many = *many, tt.vmap(opt.init)(many[0])
    stock = torch.optim.SGD(models[1].parameters(), 0.05)
    for key in random.split(random.key(1), 10):
        keys = random.split(key, 3)
        alone, many = step(*alone, keys[1]), tt.vmap(step)(*many, tt.tag(keys, "model"))
        loc, log_scale = models[1].encode(x)
        z = loc + log_scale.exp() * random.normal(keys[1], (32, 2))
        stock.zero_grad()
        negative_elbo(x, models[1].decode(z), loc, log_scale).backward()
        stock.step()
    expected = func.pure(models[1])[1:]
    assert tt.tree_allclose(alone[:2], expected)
    assert tt.tree_allclose(tt.tree_index(tt.untag(many[:2]), 1), expected)
    assert loss(*alone[:2], random.key(0))[0] < 0.9 * first
    z = torch.ones(2, dtype=torch.float64)
    close(tt.untag(apply.method("decode")(*many[:2], z)[0])[1], models[1].decode(z))


def test_a_method_may_be_a_function_or_a_submodule_and_has_modes():
    model, x = VAE(), torch.randn(5, 4)
    apply, params, state = func.pure(model)
    both = apply.method(lambda module, x, scale: module.decode(module.encode(x)[0], scale))
    model.eval()
    close(both.eval()(params, state, x, scale=2)[0], model.decode(model.encode(x)[0], 2))
    close(apply.eval().method("encoder.0")(params, state, x)[0], model.encoder[0](x))
    with pytest.raises(AttributeError, match="generate"):
        apply.method("generate")(params, state)
    with pytest.raises(TypeError, match="a name or a function"):
        apply.method(None)


def test_a_method_compiles(compiled):
    (apply, params, state), x = func.pure(VAE()), torch.randn(5, 4)

    def loss(params):
        loc = apply.method("encode").eval()(params, state, x)[0][0]
        return apply.method(lambda module, z: module.decode(z))(params, state, loc)[0].sum()

    assert tt.tree_allclose(compiled(func.grad(loss))(params), func.grad(loss)(params), atol=1e-6)


@pytest.mark.parametrize("transform", [func.grad, torch.func.grad, func.jacfwd])
def test_no_module_is_made_inside_a_transform(transform):
    apply, params, state = func.pure(VAE())
    with pytest.raises(RuntimeError, match=r"apply\.method"):
        transform(lambda p: apply.module(p, state).decode(torch.ones(2)).sum())(params)


@pytest.mark.parametrize("name", MODELS)
def test_load_equals_load_state_dict(name, tmp_path):
    module, other = MODELS[name](), MODELS[name]().double()
    apply = func.pure(module)[0]
    tt.save(dict(other.state_dict()), tmp_path / "model.safetensors")
    found = apply.load(tt.load(tmp_path / "model.safetensors"))
    module.load_state_dict(other.state_dict())
    assert tt.tree_allclose(found, func.pure(module)[1:], 0, 0)
    assert tt.tree_structure(found) == tt.tree_structure(func.pure(module)[1:])


def test_load_names_what_does_not_fit():
    module = MODELS["mlp"]()
    (apply, params, _), weights = func.pure(module), module.state_dict()
    for tied in ("2.weight", "6.weight"):
        loaded = apply.load({key: x for key, x in weights.items() if key != tied})[0]
        assert tt.tree_allclose(loaded, params)
    loaded["8", "bias"].zero_()
    assert weights["8.bias"].all()
    renamed = copy.copy(weights)
    renamed["head"] = renamed.pop("8.bias")
    for given, message in [
        (renamed, r"Missing keys: \['8.bias'\]. Unexpected keys: \['head'\]"),
        (weights | {"8.bias": torch.ones(7)}, r"shape \(3,\) at '8.bias'"),
        (weights | {"6.weight": torch.ones(6, 6)}, r"ties '2.weight'"),
    ]:
        with pytest.raises(tt.StructureError, match=message):
            apply.load(given)
