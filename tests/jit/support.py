"""Compare a jitted function with the function itself, and count how often its Python runs."""

import torch

import treetensor as tt
from treetensor import func


def counted(fn, **options):
    """The jitted `fn`. Its `runs` has an entry for each time that `fn` itself has run."""
    runs = []

    def counting(*args, **kwargs):
        runs.append(None)
        return fn(*args, **kwargs)

    jitted = func.jit(counting, **options)
    jitted.runs = runs
    return jitted


def copy_of(tree):
    return tt.tree_map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, tree)


def assert_same(found, expected, **tolerance):
    leaves, treedef = tt.tree_flatten(found)
    others, other = tt.tree_flatten(expected)
    assert treedef == other
    for x, y in zip(leaves, others):
        if isinstance(y, torch.Tensor):
            torch.testing.assert_close(x, y, equal_nan=True, **tolerance)
            assert x.requires_grad == y.requires_grad
            assert x.is_inference() == y.is_inference()
        else:
            assert type(x) is type(y)
            assert repr(x) == repr(y)


def check(fn, calls, runs=1, backend=None, **tolerance):
    """For each tuple of arguments, the same result, writes and random stream as `fn` has."""
    jitted, calls = counted(fn, backend=backend), list(calls)
    assert len(calls) > runs, "No call is left for a replay."
    for seed, args in enumerate(calls):
        outcomes = []
        for contender in (jitted, fn):
            given = copy_of(args)
            torch.manual_seed(seed)
            outcomes.append((contender(*given), given, torch.rand(())))
        assert_same(*outcomes, **tolerance)
    assert len(jitted.runs) == runs
    return jitted


def normals(*shapes, count=3):
    """Arguments for `count` calls."""
    return [tuple(torch.randn(shape) for shape in shapes) for _ in range(count)]
