"""Plain objects and modules."""

import copy
import dataclasses
import functools
import logging
import types

import pytest
import scipy.optimize
import torch
from torch import nn
from torch.testing import assert_close

import treetensor as tt
from treetensor import func


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def total(self, scale=1):
        return scale * self.w.sum()


class Slotted(Plain):
    __slots__ = ("__secret", "unset")

    def __init__(self, secret, w):
        self.__secret, self.w = secret, w

    def total(self):
        return self.__secret.sum() + self.w.sum()


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: torch.Tensor


class Config(dict):
    __getattr__ = dict.get


class Stack(list):
    pass


def doubled(obj, **options):
    flat, unflatten = tt.flatten_params(obj, **options)
    return unflatten(2 * flat)


def one():
    return torch.ones(1)


def test_kinds_of_object():
    objects = [Slotted(one(), one()), Frozen(one()), types.SimpleNamespace(w=one())]
    objects += [Config(w=one()), Stack([one()])]
    slotted, frozen, namespace, config, stack = found = doubled(objects)
    assert [type(x) for x in found] == [type(x) for x in objects]
    assert slotted.total() == 4 and not hasattr(slotted, "unset")
    assert frozen.w == namespace.w == config.w == stack[0] == 2
    assert objects[0].total() == 2


def test_what_holds_no_parameter_is_the_same_object():
    constants = [logging.getLogger("packing"), Plain(ids=torch.arange(2)), torch, len, {1}]
    found = doubled([one(), *constants])
    assert all(a is b for a, b in zip(found[1:], constants))


@pytest.mark.parametrize("unique", [True, False])
def test_cycles_through_objects_and_bound_functions(unique):
    parent = Plain(w=one())
    parent.children = [Plain(w=one(), parent=parent)]
    parent.children[0].siblings = parent.children
    parent.callback, parent.tenfold = parent.total, functools.partial(parent.total, scale=10)
    found = doubled(parent, unique=unique)
    assert found.children[0].parent is found and found.children[0].siblings is found.children
    assert (found.callback(), found.tenfold(), parent.callback()) == (2, 20, 1)


def test_a_shared_object_stays_shared_unless_untied():
    shared = Plain(w=one())
    first, second = doubled([shared, shared])
    assert first is second
    _, unflatten = tt.flatten_params([shared, shared], unique=False)
    assert [x.w for x in unflatten(torch.tensor([3.0, 4.0]))] == [3, 4]


def test_cyclic_deep_and_exploding_containers_are_refused():
    cyclic, deep, exploding = [one()], one(), one()
    cyclic.append(cyclic)
    for _ in range(5000):
        deep = [deep]
    for _ in range(60):
        exploding = [exploding, exploding]
    for tree in (cyclic, deep):
        with pytest.raises(tt.StructureError, match="contains itself, or is nested too deeply"):
            tt.flatten_params(tree)
    assert len(tt.flatten_params(exploding)[0]) == 1
    with pytest.raises(tt.StructureError, match=r"over \d+ paths"):
        tt.flatten_params(exploding, unique=False)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
        self.second.weight = self.first.weight
        self.drop = nn.Dropout(0.0)
        self.register_buffer("shift", torch.ones(3))

    def forward(self, x):
        return self.drop(self.second(self.first(x).tanh())) + self.shift


def test_scipy_fits_a_tied_module():
    teacher, x = Tied().double(), torch.randn(64, 3, dtype=torch.float64)
    y = teacher(x).detach()
    flat, unflatten = tt.flatten_params(teacher)
    start = flat.detach() + 0.1 * torch.randn_like(flat)
    step = func.grad_and_value(lambda flat: (unflatten(flat)(x) - y).square().sum())

    def objective(vector):
        gradient, value = step(torch.from_numpy(vector))
        return value.item(), gradient.numpy()

    result = scipy.optimize.minimize(objective, start.numpy(), jac=True, method="L-BFGS-B")
    fitted = unflatten(result.x)
    assert len(flat) == 12 and fitted.first.weight is fitted.second.weight
    assert_close(fitted.first.weight, teacher.first.weight, atol=1e-3, rtol=0)
    assert_close(fitted(x), y, atol=1e-3, rtol=0)


def test_a_copy_shares_nothing():
    model = Tied()
    found = doubled(model).eval()
    found.drop.register_forward_hook(print)
    assert found.shift is not model.shift and torch.equal(found.shift, model.shift)
    assert model.drop.training and not model.drop._forward_hooks


def test_paths_and_order_are_those_of_named_parameters():
    model, seen = nn.Sequential(Tied(), nn.BatchNorm1d(3)), []
    flat, _ = tt.flatten_params(model, where=lambda path, _: not seen.append(".".join(path)))
    assert seen == [name for name, _ in model.named_parameters(remove_duplicate=False)]
    assert_close(flat, nn.utils.parameters_to_vector(model.parameters()))


def test_a_state_dict_keeps_its_tie():
    state = Tied().state_dict()
    assert len(tt.flatten_params(state)[0]) == 15
    found = doubled(state)
    assert found["first.weight"] is found["second.weight"]


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3)] * 2)
        self.scales = nn.ParameterList([torch.ones(3)])
        self.hidden = [self.layers[0], self.scales[0]]
        self.finish = self._finish

    def _finish(self, x):
        return self.hidden[0](x) * self.hidden[1]

    def forward(self, x):
        return self.finish(self.layers[1](x))


MODULES = {
    "tied": (Tied, (4, 3)),
    "aliased": (Aliased, (4, 3)),
    "lstm": (lambda: nn.LSTM(3, 2), (4, 3)),
    "batch_norm": (lambda: nn.BatchNorm1d(3), (4, 3)),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), (4, 3)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.0), (3, 4)),
    "channels_last": (lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), (2, 3, 3)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_copy_acts_like_a_module_with_those_parameters(name):
    make, shape = MODULES[name]
    model, x = make().double(), torch.randn(shape, dtype=torch.float64)
    flat, unflatten = tt.flatten_params(model)
    vector, truth = torch.randn_like(flat, requires_grad=True), copy.deepcopy(model)
    nn.utils.vector_to_parameters(vector.detach(), truth.parameters())
    outputs = [tt.tree_leaves(module(x))[0] for module in (unflatten(vector), truth)]
    assert_close(*outputs)
    sum(outputs).sin().sum().backward()
    grads = {name: p.grad for name, p in truth.named_parameters()}
    assert_close(vector.grad, tt.flatten_params(grads, like=model)[0])
    assert_close(tt.flatten_params(model)[0], flat)


def test_an_ensemble_under_vmap():
    x = torch.randn(4, 3)
    flat, unflatten = tt.flatten_params(Tied())
    vectors = torch.randn(2, len(flat))
    found = torch.func.vmap(lambda flat: unflatten(flat)(x))(vectors)
    assert_close(found, torch.stack([unflatten(vector)(x) for vector in vectors]))


def test_a_module_compiled_in_place_is_copied_uncompiled():
    model, x = nn.Linear(3, 2), torch.randn(3)
    expected = 2 * model(x)
    model.compile(backend="eager")
    assert_close(doubled(model)(x), expected)


def test_a_closure_over_the_original_is_refused():
    model = Tied()
    model.finish = lambda x: x * model.first.bias
    for module in (model, torch.compile(Tied(), backend="eager")):
        with pytest.raises(tt.StructureError, match="captured the original"):
            tt.flatten_params(module)


@pytest.mark.parametrize("make", [Tied, Aliased, lambda: nn.Sequential(nn.Linear(3, 2), nn.ReLU())])
def test_a_module_is_rebuilt_in_compiled_code(compiled, make):
    x = torch.randn(4, 3)
    flat, unflatten = tt.flatten_params([make(), Slotted(one(), one())])

    def loss(flat):
        model, other = unflatten(flat)
        return model(x).square().sum() * other.total()

    run = compiled(func.grad(loss))
    for vector in (flat.detach(), 2 * flat.detach()):
        assert_close(run(vector), func.grad(loss)(vector))
    assert len(compiled.graphs) == 1
