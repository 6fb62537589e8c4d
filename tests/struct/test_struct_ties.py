"""Methods that write reach each tensor once, and only predicates fold."""

import operator

import pytest
import torch
from torch.distributions import Categorical

import treetensor as tt

S = tt.TensorStruct


@pytest.mark.parametrize("twin", [lambda w: w, torch.detach])
@pytest.mark.parametrize(
    "halve",
    [
        lambda s: s.mul_(0.5),
        lambda s: operator.imul(s, 0.5),
        lambda s: operator.isub(s, s / 2),
        lambda s: torch.mul(s, 0.5, out=s),
        lambda s: torch.nn.functional.leaky_relu(s, 0.5, inplace=True),
    ],
)
def test_a_tied_tensor_is_written_once(twin, halve):
    w = -torch.ones(2)
    s = S({"a": w, "n": {"b": twin(w)}, "c": w.clone()})
    assert [x.tolist() for x in halve(s).values()] == [[-0.5, -0.5]] * 3
    assert w.tolist() == [-0.5, -0.5]


def test_once_under_compile(compiled):
    w = torch.ones(2)
    compiled(lambda s: s.mul_(0.5))(S({"a": w, "b": w}))
    assert w.tolist() == [0.5, 0.5]


def test_operands_that_differ_write_nothing():
    w, one = torch.zeros(2), torch.ones(2)
    s = S({"c": torch.zeros(2), "a": w, "b": w})
    with pytest.raises(tt.StructureError, match=r"\('a',\) and path \('b',\) are tied"):
        s.add_(S({"c": one, "a": one, "b": 2 * one}))
    assert tt.tree_sum(s) == 0


def test_each_view_gets_a_change_of_its_own_shape_or_flags():
    w = torch.ones(2)
    s = S({"a": w, "b": w, "c": w.detach()}).unsqueeze_(0).requires_grad_()
    assert all(x.shape == (1, 2) and x.requires_grad for x in s.values())


def test_autograd_sees_the_write():
    x = torch.ones((), requires_grad=True)
    y = x + 0
    S({"a": y.detach(), "b": y}).mul_(3)
    assert y == 3 and torch.autograd.grad(y, x)[0] == 3


def test_only_predicates_fold():
    s = S({"done": torch.tensor([True]), "cut": torch.tensor([False])})
    assert s[0].item() == s[0].tolist() == {"done": True, "cut": False}
    assert s.is_contiguous() is True and torch.equal(s, ~s) is False


def test_another_parameterisation_is_named():
    s = S({"policy": Categorical(logits=torch.zeros(4, 3))})
    with pytest.raises(tt.StructureError, match=r"parameterisation.*logits=d\.logits"):
        s[0] = {"policy": Categorical(probs=torch.ones(3))}
