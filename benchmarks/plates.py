"""Named axes, against positional code and torch's first-class dimensions."""

import torch
from functorch.dim import dims

import treetensor as tt
from benchmarks.timing import Job


def jobs(device):
    i, j = dims(2)
    a, b = torch.randn(8, 4, device=device), torch.randn(4, 4, device=device)
    plated_a, plated_b, dim_a, dim_b = tt.tag(a, "i"), tt.tag(b, "j"), a[i], b[j]
    yield Job(
        "Add (8, 4) and (4, 4) on different plates",
        2.5,
        lambda: a[:, None] + b,
        lambda: plated_a + plated_b,
        {"functorch.dim": lambda: dim_a + dim_b},
        positional(i, j),
    )

    i, j = dims(2)
    x = torch.randn(128, 16, 64, device=device)
    weight, bias = torch.randn(64, 256, device=device), torch.randn(256, device=device)

    def layer(x):
        return torch.relu(x @ weight + bias)

    plated_x, dim_x, lifted = tt.tag(x, "i", "j"), x[i, j], tt.vmap(layer)
    yield Job(
        "`tt.vmap` of a 64 → 256 layer over plates of 128 and 16",
        1.15,
        lambda: layer(x),
        lambda: lifted(plated_x),
        {"functorch.dim": lambda: layer(dim_x)},
        positional(i, j),
    )


def positional(i, j):
    def result(value):
        if isinstance(value, tt.Plated):
            return tt.untag(value, "i", "j")
        return value.order(i, j) if hasattr(value, "order") else value

    return result
