"""Every call with its data on the meta device, which stands for any other, beside CPU scalars."""

import pytest
import torch
from torch import distributions as D
from torch.utils._python_dispatch import TorchDispatchMode

import treetensor as tt
from treetensor import estimators as E
from treetensor._compat.widest_float import widest_float
from treetensor._inference.chain_kernels import methods


@pytest.fixture(autouse=True)
def without_validation(_fresh_torch):
    D.Distribution.set_default_validate_args(False)  # torch's checks read the values
    yield
    D.Distribution.set_default_validate_args(True)


def rows():
    return tt.tag(torch.ones(3, device="meta"), "data")


def coin(x):
    return D.Bernoulli(logits=x)


def die(x):
    return D.Categorical(logits=torch.stack([x, -x, x]))


DRAWS = {
    "Pathwise": (lambda x: D.Normal(x, torch.tensor(1.0)), lambda: E.Pathwise(2)),
    "one sample": (lambda x: D.Normal(x, 1.0), E.Pathwise),
    "affine": (
        lambda x: D.TransformedDistribution(D.Normal(x, 1.0), D.AffineTransform(torch.ones(()), 2)),
        lambda: E.ScoreFunction(2),
    ),
    "relaxed": (lambda x: D.RelaxedBernoulli(torch.tensor(0.5), logits=x), lambda: E.Pathwise(2)),
    "Enumerate": (coin, E.Enumerate),
    "Enumerate probs": (lambda x: D.Bernoulli(x / 2), E.Enumerate),
    "categories": (die, E.Enumerate),
    "UnorderedSet": (die, lambda: E.UnorderedSet(2)),
    "DisARM": (coin, E.DisARM),
    "GumbelSoftmax": (coin, lambda: E.GumbelSoftmax(2, torch.tensor(0.5), hard=True)),
    "ScoreFunction": (coin, lambda: E.ScoreFunction(2)),
    "CPU baseline": (coin, lambda: E.ScoreFunction(2, torch.tensor(1.0))),
    "device baseline": (coin, lambda: E.ScoreFunction(2, rows())),
    "LeaveOneOut": (coin, lambda: E.ScoreFunction(2, E.LeaveOneOut())),
    "LeaveOneOut over": (coin, lambda: E.ScoreFunction(1, E.LeaveOneOut("data"))),
}


@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize("name", DRAWS)
def test_every_call_runs(name, on_cpu):
    family, estimator = DRAWS[name][0], DRAWS[name][1]()
    weight = torch.ones((), device="meta", requires_grad=True)
    x = weight * rows()
    z = tt.sample("z", family(torch.tensor(0.5) if on_cpu else x), estimator, plates=x.plates)
    terms = [z.value * x, tt.magic_box(z.log_prob), torch.tensor(1.0), 2]
    results = [tt.expectation(terms, z), tt.Dice(z).expectation(terms)]
    if isinstance(estimator, (E.Enumerate, E.Pathwise)):
        results += [tt.marginalize(terms, z), tt.marginalize(terms[:2], z, keep="data")]
        results += [tt.marginals(terms, z)["z"]]
    results += torch.autograd.grad(results[0], weight)
    if not on_cpu and name != "DisARM" and getattr(estimator, "baseline", None) is None:
        results += [tt.Dice(z).in_context(z.value.plates), tt.Dice(z).in_context(x.plates)]
    assert {result.device.type for result in results} == {"meta"}


def test_a_cpu_draw_as_a_parameter_or_in_a_cost():
    x, z = rows(), tt.sample("z", D.Normal(0.0, 1.0), E.Pathwise(2))
    child = tt.sample("child", D.Normal(z.value, x), E.Pathwise(2))
    assert tt.expectation([z.value * x, child.value], z, child).is_meta
    assert tt.marginals([z.value * x, child.value], z, child)["z"].is_meta


def test_the_example_of_marginalize():
    x = rows()
    z = tt.sample("z", D.Bernoulli(0.5), E.Enumerate(), plates=x.plates)
    result = tt.untag(tt.marginalize(D.Normal(2 * z.value - 1, 1.0).log_prob(x), z, keep="data"))
    assert result.is_meta and result.shape == (3,)


class RefuseFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64, operator
        return result


@pytest.mark.parametrize("k", [2, 8, 40])
@pytest.mark.parametrize("spread", [1, 10])
def test_an_unordered_set_without_float64(monkeypatch, k, spread):
    logits, costs = spread * torch.randn(50).float(), torch.randn(50).float()

    def estimate():
        torch.manual_seed(0)
        x = logits.clone().requires_grad_()
        z = tt.sample("z", D.Categorical(logits=x), E.UnorderedSet(k))
        value = tt.expectation(costs[z.value], z)
        return value, torch.autograd.grad(value, x)

    torch.set_default_dtype(torch.float32)
    expected, on_mps = estimate(), widest_float(torch.device("mps"))
    monkeypatch.setattr("treetensor.estimators._unordered_set.widest_float", lambda _: on_mps)
    with RefuseFloat64():
        torch.testing.assert_close(estimate(), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("steps", "size", "masked"), [(5, 12, False), (61, 3, True)])
def test_the_kernels_of_a_chain_never_read_from_a_device(steps, size, masked):
    with torch.device("meta"):  # where each read raises
        states, moves = torch.ones(steps, 2, size), torch.ones(1, 1, size, size)
        chains = states, moves, torch.ones(steps, 2, dtype=torch.bool) if masked else None
        weights, noise = torch.ones(2), torch.ones(steps, 1, 2)
    assert methods.totals(*chains, True, [])[1].shape == states.shape
    assert methods.gradients(*chains, weights, None, None, [states, moves])[1].shape == moves.shape
    assert methods.decode(*chains, noise, False)[0].shape == noise.shape
