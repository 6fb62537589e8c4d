"""A subclass keeps its flags and methods, and registering it breaks no call that worked."""

import inspect
import warnings

import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.distributions.pyro_table import CLASSES, ROWS, P
from tests.distributions.table import raw
from treetensor import func


@pytest.fixture(scope="module")
def geometric():
    """torch's Geometric, as if a user had pasted it into a module of their own."""
    names = {"__name__": "mine"}
    exec(inspect.getsource(D.geometric), names)
    return tt.register_distribution(names["Geometric"])


@pytest.mark.parametrize("name", ["probs", "logits"])
def test_a_copy_of_geometric_is_mapped_as_torchs(geometric, name):
    given, value = torch.tensor([0.2, 0.5, 1.0]), torch.tensor([3.0, 1.0, 0.0])

    def make(x):
        return geometric(**{name: x}, validate_args=True)

    found = [
        func.vmap(lambda x, v: make(x).log_prob(v))(given, value),
        func.vmap(lambda d, v: d.log_prob(v))(make(given), value),
        tt.untag(make(tt.tag(given, "n")).log_prob(tt.tag(value, "n")), "n"),
    ]
    torch.testing.assert_close(found, [D.Geometric(**{name: given}).log_prob(value)] * 3)
    draws = func.vmap(lambda x: make(x).sample(), randomness="different")(given[:1].expand(4000))
    assert abs(draws.mean() / make(given[0]).mean - 1) < 0.12


@pytest.mark.parametrize("probs", [[0.5, 0.0], [0.0, 0.0]])
def test_a_copy_of_geometric_still_checks(geometric, probs):
    with pytest.raises(ValueError, match="invalid"):
        func.vmap(lambda p: geometric(p, validate_args=True).mean)(torch.tensor(probs))


def test_a_masked_distribution_keeps_its_mask():
    for cls in (P.Normal, P.MaskedDistribution):
        tt.register_distribution(cls)
    x, mask = torch.randn(3, 2), torch.tensor([True, False])
    expected = D.Normal(x, 1.0).log_prob(x) * mask
    plated = P.Normal(tt.tag(x, "n"), 1.0).mask(mask)
    torch.testing.assert_close(tt.untag(plated.log_prob(tt.tag(x, "n")), "n"), expected)
    row = tt.tree_index(P.Normal(x, 1.0).mask(mask), 1)
    torch.testing.assert_close(row.mask(True).log_prob(x[1]), expected[1])


def test_a_flag_survives_plates_cuts_and_maps():
    dist = tt.register_distribution(P.Normal)(torch.zeros(3, requires_grad=True), 1.0)
    dist.has_rsample_(False)
    plated = P.Normal(tt.tag(dist.loc, "n"), 1.0).has_rsample_(False)
    copies = [
        tt.tag(dist, "n"),
        tt.tree_index(dist, 0),
        func.vmap(same)(dist),
        tt.vmap(same)(plated),
    ]
    assert [copy.has_rsample for copy in copies] == [False] * 4
    assert not tt.sample("z", plated).value.requires_grad


@tt.register_distribution
class Counting(D.Normal):
    """Its method caches a number that holds only for these parameters."""

    def count(self):
        if not hasattr(self, "known_count"):
            self.known_count = self.loc.numel()
        return self.known_count


def test_what_a_method_cached_is_computed_again_and_what_the_user_set_is_kept():
    dist = Counting(torch.zeros(5), 1.0)
    dist.step, dist._seen = dist.count(), 7
    part = tt.tree_index(dist, slice(2))
    assert (part.count(), part.step, part._seen) == (2, 5, 7)


def same(x):
    return x


def calls(make):
    """The result of each call that works, with plain and with plated parameters."""
    torch.manual_seed(0)
    x = raw(3)
    try:
        value = torch.stack([make(row).sample() for row in x])
    except (NotImplementedError, AssertionError):  # no sampler, or an HMM without a duration
        value = torch.rand(3, *make(x[0]).event_shape)
    plated, values = tt.tag((x, value), "n")
    w = torch.ones(2)
    todo = {
        "plated value": lambda: make(x[0]).log_prob(values),
        "stock vmap": lambda: torch.func.vmap(lambda d, w: w * d.log_prob(value[0]), (None, 0))(
            make(x[0]), w
        ),
        "grad": lambda: func.grad(lambda w, d: (w * d.log_prob(value[0]).sum()).sum())(
            w, make(x[0])
        ),
        "tt.sample": lambda: tt.sample("z", make(x[0])).value,
    }
    for kind, given, v in [("plain", x[0], value[0]), ("plated", plated, values)]:
        todo |= {
            f"{kind} log_prob": lambda given=given, v=v: make(given).log_prob(v),
            f"{kind} mask": lambda given=given, v=v: make(given).mask(w[0] > 0).log_prob(v),
            f"{kind} expand": lambda given=given, v=v: make(given).expand((2, 3)).log_prob(v),
            f"{kind} draw": lambda given=given: make(given)(),
            f"{kind} mean": lambda given=given: make(given).mean,
        }
    results = {}
    for name, call in todo.items():
        torch.manual_seed(0)
        try:
            results[name] = tt.tree_leaves(call())
        except Exception:  # a call that fails before registering may fail after it
            continue
    return results


@pytest.mark.slow
def test_registering_pyros_classes_breaks_no_call():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pyro's deprecations, and vmap's slow fallbacks
        before = {name: calls(make) for name, make in ROWS.items()}
        for cls in CLASSES.values():
            tt.register_distribution(cls)
        after = {name: calls(make) for name, make in ROWS.items()}
    assert sum(map(len, before.values())) > 8 * len(ROWS)
    assert [(n, call) for n in ROWS for call in before[n] if call not in after[n]] == []
    torch.testing.assert_close(
        {n: {k: after[n][k] for k in before[n]} for n in ROWS}, before, equal_nan=True
    )
