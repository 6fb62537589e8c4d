"""Calls that a loop refuses, made by giving torch's samples operands of another rank.

A batching rule may take the mapped axis for the one that is missing, and so mix the elements.
"""

import itertools
import warnings

import torch

import treetensor as tt
from tests.sweep.plated_samples import _mixes

SAMPLES, SEEDS = 4, 4
RESHAPES = {
    "0-D": lambda x: x.flatten()[0],
    "1-D": torch.flatten,
    "one axis less": lambda x: x[0],
    "one axis more": lambda x: torch.stack([x] * 3),
}


def _refused_rows(case):
    """The case's rows with one operand, or all, reshaped so that a plain call raises."""
    count = len(case.rows[0])
    choices = dict.fromkeys([*[(i,) for i in range(min(count, 3))], tuple(range(count))])
    for reshape, chosen in itertools.product(RESHAPES.values(), choices):
        try:
            rows = [
                [reshape(x.detach()) if i in chosen else x.detach() for i, x in enumerate(row)]
                for row in case.rows
            ]
        except IndexError:
            continue
        try:
            case.fn(*[x.clone() for x in rows[0]])
        except Exception:
            yield rows


def _results(fn, rows, picks, mix, seed=0):
    """The plated results with one leading axis, where `picks` gives each element's row."""
    args = [
        tt.tag(torch.stack(column)[picks], *"pq"[: picks.ndim]) if i in mix else column[0].clone()
        for i, column in enumerate(zip(*rows))
    ]
    torch.manual_seed(seed)
    results = [x for x in tt.tree_leaves(fn(*args), tt.is_plated) if tt.is_plated(x)]
    return [tt.untag(x).flatten(0, picks.ndim - 1) for x in results]


def _agree(first, second):
    return all(x.isclose(y, 1e-4, 1e-6, equal_nan=True).all() for x, y in zip(first, second))


def _is_mixed(fn, rows, mix, shape, has_values):
    """Whether the call runs, and one element's result depends on the others or on its place."""
    same = torch.zeros(shape, dtype=torch.int64)
    try:
        shapes = [x.shape[1:] for x in _results(fn, rows, same, mix)]
    except Exception:
        return False
    try:
        more = _results(fn, rows, same.new_zeros([size + 1 for size in shape]), mix)
    except Exception:
        return True
    if [x.shape[1:] for x in more] != shapes:
        return True
    if not has_values:
        return False
    is_random = not _agree(more, _results(fn, rows, same.new_zeros([n + 1 for n in shape]), mix, 1))
    if not is_random and not _agree([x[1:] for x in more], [x[:-1] for x in more]):
        return True  # equal elements have different results
    for seed, kept in itertools.product(range(SEEDS if is_random else 1), (0, -1)):
        varied = torch.arange(same.numel()) % 2 + 1
        varied[kept] = 0
        try:
            both = [_results(fn, rows, picks.view(shape), mix, seed) for picks in (same, varied)]
        except Exception:
            return False  # the other values may be invalid
        if not _agree(*[[x[kept] for x in xs] for xs in both]):
            return True
    return False


def mixing_calls(make_cases, is_uninitialised=False):
    """The way of calling and the shapes of each call that a loop refuses, and that mixes."""
    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in itertools.islice(filter(None, make_cases(torch.float64)), SAMPLES):
            ways = {"lifted": case.fn, "tt.vmap": tt.vmap(case.fn, randomness="different")}
            by_shapes = {tuple(x.shape for x in rows[0]): rows for rows in _refused_rows(case)}
            for shapes, rows in by_shapes.items():
                # A mapped axis is most easily taken for one of the same size.
                size = next((n for shape in shapes for n in shape if 1 < n < 7), 3)
                trials = itertools.product(ways, _mixes(len(shapes)), [(size,), (size, size)])
                for way, mix, plates in trials:
                    if _is_mixed(ways[way], rows, mix, plates, not is_uninitialised):
                        found.append(f"{way} {[list(x) for x in shapes]} {mix} {plates}")
    return found
