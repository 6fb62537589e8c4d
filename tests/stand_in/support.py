"""How a check is declared, and how its result is compared with the CPU's."""

import functools

import torch

import treetensor as tt

CHECKS = {}  # by name, functions of the device
CPU = torch.device("cpu")


def check(fn):
    """Declare a check that makes its own assertions."""
    CHECKS[fn.__name__] = fn
    return fn


def as_on_the_cpu(fn):
    """Declare that the tree `fn(device)` lies on the device, and equals `fn(CPU)`."""
    CHECKS[fn.__name__] = functools.partial(compare, fn)
    return fn


def as_on_the_cpu_for(cases):
    """The same for `fn(device, case)`, once for each value of a dict."""

    def declare(fn):
        for name, case in cases.items():
            CHECKS[f"{fn.__name__}-{name}"] = functools.partial(compare, fn, case=(case,))
        return fn

    return declare


def compare(fn, device, case=()):
    torch.manual_seed(0)
    expected = fn(CPU, *case)
    torch.manual_seed(0)
    found = fn(device, *case)
    leaves = zip(tt.tree_paths(found), tt.tree_leaves(found))
    strays = [path for path, x in leaves if isinstance(x, torch.Tensor) and x.device != device]
    assert not strays, f"not on the device: {strays}"
    assert_same(found, expected)


def assert_same(found, expected):
    assert tt.tree_paths(found) == tt.tree_paths(expected)
    for a, b in zip(tt.tree_leaves(found), tt.tree_leaves(expected)):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a.cpu(), b, rtol=1e-4, atol=1e-5, equal_nan=True)
        elif isinstance(b, (bool, int, float)):
            torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)


def randn(device, *shape):
    return torch.randn(shape).to(device)
