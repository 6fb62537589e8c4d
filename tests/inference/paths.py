"""Small models with chains, each written twice: with treetensor, and as a list of all its paths."""

import itertools
from typing import NamedTuple

import torch
from torch.distributions import Categorical

import treetensor as tt
from treetensor.estimators import Enumerate


class Case(NamedTuple):
    """Which parts a model has. Each sequence is as long as `mask` has true entries in its row."""

    mask: tuple = ((True, True, True), (True, True, False))
    states: int = 2
    masked: bool = True
    varying: bool = False  # moves that change with time
    crf: bool = False  # a term in .previous
    second: str = ""  # another chain: "free", "joined" by a term, or "fed" by the first
    switch: bool = False  # an enumerated draw at each step, which feeds the transition
    mixture: bool = False  # an enumerated draw for each sequence
    features: bool = False  # a plate within each step


def parameters(case):
    sequences, steps, k = len(case.mask), len(case.mask[0]), case.states
    shapes = {
        "weights": (2,),
        "start": (2, k),
        "moves": (2, 2, k, k),
        "drift": (steps, k),
        "emit": (sequences, steps, 2, k),
        "pair": (k, k),
        "switch": (2,),
        "start2": (2,),
        "moves2": (k, 2, 2),
        "emit2": (k, 2),
    }
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def build(case, p):
    """The terms and the draws."""
    emit = tt.tag(p["emit"], "sequence", "time")
    sequence, time = emit.plates
    mask = torch.tensor(case.mask, dtype=torch.bool).to(emit.device)
    real, draws, c, w = tt.tag(mask, sequence, time), [], 0, 0
    if case.mixture:
        draws += [tt.sample("c", Categorical(logits=p["weights"]), Enumerate(), plates=[sequence])]
        c = draws[-1].value
    if case.switch:
        draws += [tt.sample("w", Categorical(logits=p["switch"]), Enumerate(), plates=real.plates)]
        w = draws[-1].value
    drift = tt.tag(p["drift"], time) if case.varying else 0
    options = {"along": time, "plates": [sequence], "mask": real if case.masked else None}
    first = Categorical(logits=p["start"][c])
    z = tt.chain("z", first, lambda i: Categorical(logits=p["moves"][c, w, i] + drift), **options)
    draws += [z]
    terms = [tt.tag(emit, "feature")[z.value] if case.features else emit[0][z.value]]
    if case.crf:
        terms += [p["pair"][z.previous, z.value]]
    if case.second:
        fed = z.value if case.second == "fed" else 0
        first = Categorical(logits=p["start2"])
        y = tt.chain("y", first, lambda i: Categorical(logits=p["moves2"][fed, i]), **options)
        draws += [y]
        terms += [p["emit2"][z.value if case.second == "joined" else 0, y.value]]
    return [torch.where(real, term, 0) if case.masked else term for term in terms], draws


def sequence_paths(case, p, row):
    """For one sequence without its padding: each assignment, its log-prior, and its terms."""
    real = [t for t, kept in enumerate(case.mask[row]) if kept or not case.masked]
    count = len(real)
    ranges = {
        "c": range(2 if case.mixture else 1),
        "w": itertools.product(range(2 if case.switch else 1), repeat=count),
        "z": itertools.product(range(case.states), repeat=count),
        "y": itertools.product(range(2 if case.second else 1), repeat=count),
    }
    rows = list(itertools.product(*ranges.values()))
    c, w, z, y = [torch.tensor(column, dtype=torch.long) for column in zip(*rows)]
    prior = p["weights"].log_softmax(0)[c] * case.mixture
    terms = torch.zeros(len(rows), len(case.mask[row]))
    for i, t in enumerate(real):
        before = max(i - 1, 0)
        logits = p["moves"][c, w[:, i], z[:, before]] + p["drift"][t] * case.varying
        step = logits if i else p["start"][c]
        prior = prior + step.log_softmax(-1).gather(1, z[:, i, None])[:, 0]
        prior = prior + p["switch"].log_softmax(0)[w[:, i]] * case.switch
        term = p["emit"][row, t, : 2 if case.features else 1].sum(0)[z[:, i]]
        term = term + p["pair"][z[:, before], z[:, i]] * case.crf
        if case.second:
            logits = p["moves2"][z[:, i] * (case.second == "fed"), y[:, before]]
            step = logits if i else p["start2"].expand(len(rows), 2)
            prior = prior + step.log_softmax(-1).gather(1, y[:, i, None])[:, 0]
            term = term + p["emit2"][z[:, i] * (case.second == "joined"), y[:, i]]
        terms[:, t] = term
    return {"c": c, "w": w, "z": z, "y": y}, prior, terms, real


def all_paths(case, p):
    return [sequence_paths(case, p, row) for row in range(len(case.mask))]
