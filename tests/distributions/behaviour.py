"""Import the modules named on the command line, then print what torch's distributions do."""

import copy
import importlib
import json
import pickle
import sys
import warnings

import torch
from torch import distributions as D

from tests.distributions import stock_programs, table


class Broken(D.Normal):
    @property
    def mean(self):
        return self.loc.no_such_thing


class Learned(D.Distribution, torch.nn.Module):
    def __init__(self):
        torch.nn.Module.__init__(self)
        self.weight = torch.nn.Parameter(torch.ones(2))
        super().__init__(validate_args=False)


def outcome(fn):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = fn()
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
    shown = result.tolist() if isinstance(result, torch.Tensor) else result
    return [repr(shown), [str(warning.message) for warning in caught]]


def observe(make):
    torch.manual_seed(0)
    x = table.raw(2).requires_grad_()
    return [
        outcome(fn)
        for fn in (
            lambda: make(x),
            lambda: list(vars(make(x))),
            lambda: make(x).sample(),
            lambda: torch.autograd.grad(make(x).rsample().sum(), x)[0],
            lambda: make(x).log_prob(make(x).sample()),
            lambda: make(x).entropy(),
            lambda: make(x).expand((3, 2)).mean,
            lambda: D.kl_divergence(make(x), make(x + 1)),
            lambda: make(x * torch.nan),
            lambda: make(x).log_prob(make(x).sample() * torch.nan),
            lambda: make(x).log_prob(0.5),
            lambda: make(x).no_such_thing,
            lambda: pickle.loads(pickle.dumps(make(x.detach()))).sample(),
            lambda: copy.deepcopy(make(x.detach())).sample(),
        )
    ]


def main():
    for name in sys.argv[1:]:
        importlib.import_module(name)
    torch.set_default_dtype(torch.float64)
    seen = {name: observe(make) for name, make in table.EVERYTHING.items()}
    seen["property"] = outcome(lambda: Broken(0.0, 1.0).mean)
    seen["module"] = outcome(lambda: (Learned().weight, list(Learned().state_dict())))
    seen |= {name: outcome(run) for name, run in stock_programs.EAGER.items()}
    seen["default"] = D.Distribution._validate_args
    if "treetensor" in sys.modules:
        tt = sys.modules["treetensor"]
        assert not hasattr(D.Distribution._validate_sample, "__wrapped__")
        classes = [D.Categorical]
        if "pyro" in sys.modules:
            classes.append(tt.register_distribution(sys.modules["pyro"].distributions.Categorical))
        half, value = D.HalfCauchy(1.0), torch.rand(3)
        found = tt.untag(half.log_prob(tt.tag(value, "k")), "k")
        torch.testing.assert_close(found, half.log_prob(value))
        for cls in classes:
            logits = torch.randn(4, 3)
            cut = tt.tree_index(cls(logits=logits), slice(2))
            torch.testing.assert_close(cut.probs, logits[:2].softmax(-1))
    if "pyro" not in sys.modules:  # last, as the compiler turns validation off
        seen |= {name: outcome(run) for name, run in stock_programs.COMPILED.items()}
    json.dump(seen, sys.stdout)


if __name__ == "__main__":
    main()
