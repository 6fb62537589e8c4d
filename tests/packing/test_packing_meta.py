"""Packing tensors on another device, beside a scalar on the CPU."""

import numpy as np
import pytest
import torch

import treetensor as tt


def make(scalar_first):
    w = torch.ones(2, 3, device="meta")
    tree = {"w": w, "tied": w, "z": torch.ones(2, dtype=torch.cfloat, device="meta"), "n": 3}
    scalar = {"scale": torch.tensor(2.0)}
    return scalar | tree if scalar_first else tree | scalar


def outline(tensors):
    return [(x.device.type, x.shape, x.dtype) for x in tensors if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize("scalar_first", [False, True])
def test_the_vector_is_on_the_device_of_the_data(scalar_first):
    tree = make(scalar_first)
    flat, unflatten = tt.flatten_params(tree)
    packer = tt.Packer(tree)
    like = tt.flatten_params({**tree, "z": None, "tied": None}, like=tree)[0]
    assert outline([flat, like, packer.get_param_tensor()]) == [("meta", (11,), torch.float32)] * 3
    for new in (unflatten(flat), unflatten(np.ones(11)), packer.construct_from_tensor(flat)):
        assert new["tied"] is new["w"]
        assert outline([new["w"], new["z"]]) == outline([tree["w"], tree["z"]])
        assert (new["w"] * new["scale"]).is_meta
    assert unflatten(flat.expand(4, 11))["w"].shape == (4, 2, 3)
    assert packer.construct_from_tensor_list(packer.get_param_tensor_list())["scale"] == 2


def test_a_module():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).to("meta")
    flat, unflatten = tt.flatten_params(model, where=lambda path, x: path[-1] == "weight")
    gradient = tt.func.grad(lambda flat: unflatten(flat)(torch.ones(4, 3, device="meta")).sum())
    assert outline([gradient(flat)]) == [("meta", (8,), torch.float32)]
    assert tt.flatten_params(model, unique=False)[0].shape == (12,)
