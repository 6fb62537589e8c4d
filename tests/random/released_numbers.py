"""A wide sample of keyed draws. Run with release 47b5888, this file wrote its JSON twin."""

import hashlib
import json
from pathlib import Path

import torch
from torch.nn import functional as F

from treetensor import func, random

PATH = Path(__file__).with_suffix(".json")
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64]
WEIGHTS = torch.arange(1.0, 8.0) / 8


def direct(key):
    found = [random.split(key, 3), random.fold_in(key, -5), random.fold_in(key, 2**63 + 1)]
    found += [random.bernoulli(key, p, (5, 7)) for p in (0.3, WEIGHTS, WEIGHTS.half(), 0, 1)]
    for dtype in FLOATS:
        found += [random.uniform(key, shape, dtype=dtype) for shape in [(), (3,), (5, 13)]]
    return found


def normals(key):
    found = [random.normal(key, (3, 3), dtype=dtype) for dtype in FLOATS]
    return [*found, random.seeded(torch.randn)(key, 5)]


@random.seeded
def served():
    found = [F.dropout(torch.ones(n), p) for n in (1, 7, 100) for p in (0.1, 0.5)]
    found += [torch.rand(5), torch.rand(3, dtype=torch.float64), torch.randperm(6)]
    found += [torch.randint(-3, 9, (5,)), torch.randint(-(2**63), 2**62, (9,))]
    found += [torch.bernoulli(WEIGHTS), torch.empty(9).bernoulli_(1.0), torch.rand(0)]
    found += [torch.multinomial(WEIGHTS, 4, again) for again in (True, False)]
    inner = func.vmap(lambda x: x + torch.rand(2), randomness="different")(torch.zeros(3))
    return [*found, inner, func.cond(torch.tensor(True), *[lambda: torch.rand(3)] * 2)]


@random.seeded
def long_masks():
    return [F.dropout(torch.ones(n), p) for n in (2**14 - 1, 2**14, 20_003) for p in (0.1, 0.5)]


def numbers(draws, count):
    """The draws of `count` mapped keys, or of one key if that is 0."""
    keys = random.split(random.key(2**64 - 7), count or 1)
    found = func.vmap(draws)(keys) if count else draws(keys[0])
    return [torch.view_as_real(x) if x.is_complex() else x for x in found]


def digest(tensor):
    values = tensor.double() if tensor.is_floating_point() else tensor
    return hashlib.sha256(repr(values.tolist()).encode()).hexdigest()[:8]


def exact():
    cases = [(draws, n) for draws in (direct, served) for n in (0, 3, 200)] + [(long_masks, 2)]
    return {f"{i}: {n}": " ".join(map(digest, numbers(f, n))) for i, (f, n) in enumerate(cases)}


def rounded():
    """Normal numbers, whose last digits depend on torch's maths."""
    return [x[-1].double().flatten()[:3].tolist() for n in (3, 200) for x in numbers(normals, n)]


if __name__ == "__main__":
    PATH.write_text(json.dumps({"exact": exact(), "rounded": rounded()}, indent=1) + "\n")
