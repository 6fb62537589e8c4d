"""One enumerated Categorical, as each step of a chain or a mixture has."""

import math

import pytest
import torch
from torch.distributions import Categorical

import treetensor as tt
from treetensor import func
from treetensor.estimators import Enumerate

close = torch.testing.assert_close


def direct(logits):
    return Categorical(logits=logits)


@pytest.mark.parametrize("name", ["a", "m", "z"])  # before, between and after the plates
@pytest.mark.parametrize("make", [direct, tt.vmap(direct)], ids=["direct", "vmap"])
@pytest.mark.parametrize("shape", [(3, 3, 3), (2, 1, 4), (1, 1, 2), (3, 2, 1)])
def test_the_draw_is_that_of_softmax(name, make, shape):
    logits, extra = torch.randn(shape), tt.Plate("rows", 2)
    dist = make(tt.tag(logits, "q", "data"))
    found = tt.sample(name, dist, Enumerate(), plates=[extra])
    values = tt.untag(found.value, "rows", "q", "data", name)
    close(values, torch.arange(shape[-1]).expand(2, *shape))
    table = tt.untag(found.log_prob, "rows", "q", "data", name)
    close(table, logits.log_softmax(-1).expand(2, *shape))


@pytest.mark.parametrize(
    "logits", [[0.3, -1.0, 2.0], [0.0, -math.inf, 1.0], [1e15, 1e15, -1e15]], ids=str
)
def test_value_and_gradient_are_those_of_softmax(logits):
    logits, cost = torch.tensor(logits), torch.tensor([1.0, 5.0, -2.0])

    def ours(logits):
        z = tt.sample("z", direct(logits), Enumerate())
        return tt.expectation(cost[z.value], z)

    expected = func.grad_and_value(lambda logits: logits.softmax(0) @ cost)(logits)
    close(func.grad_and_value(ours)(logits), expected)


def test_positional_batch_axes_stay_one_joint_variable():
    z = tt.sample("z", direct(torch.zeros(2, 3)), Enumerate())
    close(tt.untag(z.log_prob).exp(), torch.full((9,), 1 / 9))


def test_refusals():
    with pytest.raises(tt.PlateError, match="max_outcomes is 2"):
        tt.sample("z", direct(torch.zeros(3)), Enumerate(max_outcomes=2))
    with pytest.raises(tt.PlateError, match="has the plate 'z' already"):
        tt.sample("z", direct(tt.tag(torch.zeros(2, 3), "z")), Enumerate())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_subclass_of_enumerate_gives_the_same_draw(dtype):
    class Listing(Enumerate):  # which `sample` has no shortcut for
        pass

    logits = torch.tensor([[0.3, -math.inf, 2.0], [1.0, 0.5, -1.0]], dtype=dtype)

    def loss(logits, estimator):
        z = tt.sample("z", direct(tt.tag(logits, "data")), estimator, plates=[tt.Plate("a", 2)])
        return tt.expectation(z.value**2, z), (z.value, z.log_prob)

    found, expected = [func.grad(loss, has_aux=True)(logits, x) for x in (Enumerate(), Listing())]
    close(tt.untag(found), tt.untag(expected))
