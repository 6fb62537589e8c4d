"""Small graphs of draws, written once with plates and once as a table of all assignments."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import distributions as D

import treetensor as tt
from treetensor.estimators import Enumerate, LeaveOneOut, Rebar, Relax

OUTCOMES = {
    "coin": [0.0, 1.0],
    "pair": [[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]],
    "die": [0, 1, 2],
    "sure": [0],
    "normal": [-1.0, 1.0],
}


class Variable(NamedTuple):
    name: str
    kind: str
    homes: str = ""  # one letter for each data plate, as for parents
    parents: str = ""
    method: str = "enumerate"


class Term(NamedTuple):
    draws: str
    plates: str = ""


def distribution(kind, x):
    if kind == "normal":
        return D.Normal(x, x.exp())
    if kind == "coin":
        return D.Bernoulli(logits=x)
    if kind == "pair":
        return D.Bernoulli(logits=torch.stack([x, 0.4 - x * x], -1))
    return D.Categorical(logits=torch.stack([x, 0.4 - x * x, x.cos()][: len(OUTCOMES[kind])], -1))


def feature(kind, value):
    return value[..., 0] + 2.5 * value[..., 1] if kind == "pair" else value * 1.0


def mix(theta, offset, features):
    """A function in which all arguments interact."""
    return (
        offset + theta * (1 + offset) + sum((i + 0.7) * x for i, x in enumerate(features))
    ).sin()


def control(params, perturbed):
    return (params["height"] * perturbed.sigmoid() + params["row"]).sum().cos()


def estimator(method, tape, theta, context):
    """`context` has the plates of the distribution."""
    return {
        "enumerate": Enumerate,
        "score": lambda: tape.score(),
        "score2": lambda: tape.score(2),
        "number": lambda: tape.score(baseline=1.5),
        "tensor": lambda: tape.score(2, baseline=theta.exp()),
        "plated": lambda: tape.score(baseline=context.exp()),
        "others": lambda: tape.score(2, baseline=LeaveOneOut()),
        "others3": lambda: tape.score(3, baseline=LeaveOneOut()),
        "rows": lambda: tape.score(baseline=LeaveOneOut(over="a")),
        "rows2": lambda: tape.score(2, baseline=LeaveOneOut(over="a")),
        "disarm": lambda: tape.disarm(),
        "disarm2": lambda: tape.disarm(2),
        "unordered": lambda: tape.unordered(2),
        "unordered1": lambda: tape.unordered(1),
        "pathwise": lambda: tape.pathwise(),
        "pathwise2": lambda: tape.pathwise(2),
        "gumbel": lambda: tape.gumbel(),
        "rao": lambda: tape.rao_blackwell(1),
        "rao2": lambda: tape.rao_blackwell(1, 2),
        "vimco": lambda: tape.vimco(2),
        "rebar": lambda: tape.integrated(Rebar, 1, 0.5, 0.8),
        "relax": lambda: tape.integrated(Relax, control, {"height": theta.exp(), "row": context}),
    }[method]()


class Model:
    def __init__(self, plates, variables, terms):
        self.plates = {plate.name: plate for plate in plates}
        self.variables = {variable.name: variable for variable in variables}
        self.terms = terms
        noise = torch.Generator().manual_seed(0)
        self.offsets = {
            key: torch.randn([self.plates[p].size for p in names], generator=noise)
            for key, names in [
                *[(v.name, v.homes) for v in variables],
                *[(i, term.plates) for i, term in enumerate(terms)],
            ]
        }

    def __repr__(self):
        return f"Model({[*self.plates.values()]}, {[*self.variables.values()]}, {self.terms})"

    def order(self):
        """How many derivatives are unbiased."""
        orders = {"gumbel": 0, "disarm": 1, "unordered": 1, "rao": 1, "rebar": 1, "relax": 1}
        return min(orders.get(v.method.rstrip("12"), 3) for v in self.variables.values())

    def run(self, theta, tape=None):
        """The terms, and the draws by name."""
        draws, features = {}, {}

        def plated(key, plates, names):
            offset = tt.tag(self.offsets[key], *[self.plates[p] for p in plates])
            return mix(theta, offset, [features[name] for name in names])

        for name, kind, homes, parents, method in self.variables.values():
            x = plated(name, homes, parents)
            chosen = estimator(method, tape, theta, x)
            draws[name] = tt.sample(name, distribution(kind, x), chosen, plates=())
            features[name] = feature(kind, draws[name].value)
        return [plated(i, t.plates, t.draws) for i, t in enumerate(self.terms)], draws

    def rows(self, plates):
        return itertools.product(*[range(self.plates[p].size) for p in plates])

    def sites(self):
        return [(v.name, row) for v in self.variables.values() for row in self.rows(v.homes)]

    def shape(self):
        return [len(OUTCOMES[self.variables[name].kind]) for name, _ in self.sites()]

    def table(self, theta):
        """Each draw's log-probability and the total cost, with an axis for each site."""
        features, log_probs = {}, dict.fromkeys(self.variables, 0)

        def at(key, plates, row, names):
            index = dict(zip(plates, row))
            sites = [(n, tuple(index[p] for p in self.variables[n].homes)) for n in names]
            return mix(theta, self.offsets[key][row], [features[site] for site in sites])

        choices = torch.meshgrid([torch.arange(size) for size in self.shape()], indexing="ij")
        for (name, row), choice in zip(self.sites(), choices):
            _, kind, homes, parents, _ = self.variables[name]
            dist = distribution(kind, at(name, homes, row, parents))
            value = torch.tensor(OUTCOMES[kind])[choice]
            if kind == "normal":
                value, log_prob = dist.loc + dist.scale * value, value * 0 - math.log(2)
            else:
                log_prob = dist.log_prob(value)
            features[name, row] = feature(kind, value)
            log_probs[name] = log_probs[name] + (log_prob.sum(-1) if kind == "pair" else log_prob)
        cost = 0
        for i, (names, plates) in enumerate(self.terms):
            scale = math.prod((p.total or p.size) / p.size for p in map(self.plates.get, plates))
            cost = cost + scale * sum(at(i, plates, row, names) for row in self.rows(plates))
        return log_probs, cost

    def expected_cost(self, theta):
        log_probs, cost = self.table(theta)
        return (sum(log_probs.values()).exp() * cost).sum()

    def estimate(self, tape, theta):
        terms, draws = self.run(theta, tape)
        return tt.expectation(terms, *reversed(draws.values()))
