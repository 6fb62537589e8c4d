import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treetensor as tt
from treetensor import func


def setup_model():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), torch.randn(8, 3)
    twin = copy.deepcopy(model)
    twin(x).pow(3).sum().backward()
    expected = torch.cat([p.grad.flatten() for p in twin.parameters()])
    flat, unflatten = tt.flatten_params(model)
    return model, flat.detach(), lambda flat: unflatten(flat)(x).pow(3).sum(), expected


@pytest.mark.parametrize("transform", [func.grad, torch.func.grad, func.jacrev, func.jacfwd])
def test_a_batch_norm_trains_inside_a_transform(transform):
    model, flat, loss, expected = setup_model()
    assert_close(transform(loss)(flat), expected, atol=1e-4, rtol=1e-4)
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()


def test_and_compiled(compiled):
    model, flat, loss, expected = setup_model()
    assert_close(compiled(func.grad(loss))(flat), expected, atol=1e-4, rtol=1e-4)
    assert model[1].num_batches_tracked == 0


def test_the_mode_is_that_at_flatten_time():
    model = nn.BatchNorm1d(2)
    flat, unflatten = tt.flatten_params(model)
    model.eval()
    assert unflatten(flat).training


def test_a_call_of_the_copy_leaves_the_originals_averages():
    model = nn.BatchNorm1d(2)
    flat, unflatten = tt.flatten_params(model)
    twin = unflatten(flat)
    twin(torch.randn(4, 2))
    assert twin.running_mean.any() and twin.num_batches_tracked == 1
    assert not model.running_mean.any() and model.num_batches_tracked == 0
