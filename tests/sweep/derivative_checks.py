"""Compare the derivatives of one call with finite differences of its values.

The call is restricted to a random plane through its inputs, and its outputs are folded into one
number. So each derivative has at most four entries, whatever the size of the sample.
"""

import torch

from treetensor import func

STEPS = 1e-4, 1e-5
LINES = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]], dtype=torch.float64)
ORIGIN = torch.zeros(2, dtype=torch.float64)


def transforms(lib):
    """The order and the call of each derivative that is checked, in `func` or in `torch.func`."""
    return {
        "jvp": (1, lambda f, t: torch.stack([lib.jvp(f, (t,), (v,))[1] for v in LINES[:2]])),
        "hessian": (2, lambda f, t: lib.hessian(f)(t)),
        "jacrev of jacfwd": (2, lambda f, t: lib.jacrev(lib.jacfwd(f))(t)),
        "jacfwd of jacfwd": (2, lambda f, t: lib.jacfwd(lib.jacfwd(f))(t)),
        "jacrev of jacrev": (2, lambda f, t: lib.jacrev(lib.jacrev(f))(t)),
    }


def floats_in(output):
    leaves = torch.utils._pytree.tree_leaves(output)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    tensors = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]
    return [x for x in tensors if x.dtype == torch.float64 and x.layout is torch.strided]


def on_a_plane(fn, inputs):
    """`fn` as a function from two numbers to one, or None if it has no float64 output."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    directions = [noise(*x.shape, 2) for x in inputs]
    weights = [noise(*y.shape) for y in floats_in(fn(*[x.clone() for x in inputs]))]

    def restricted(t):
        outputs = floats_in(fn(*[x + (v * t).sum(-1) for x, v in zip(inputs, directions)]))
        return sum([(y * (w + y / 8)).sum() for y, w in zip(outputs, weights, strict=True)])

    return restricted if any(w.numel() for w in weights) else None


def finite_differences(f):
    """The gradient and Hessian of `f` at the origin, by order. Left out where `f` is not smooth."""
    found = {}
    for step in STEPS:
        found = found if 2 in found else _differences(f, step) | found
    return found


def _differences(f, step):
    centre = f(ORIGIN)
    rows = [[f(k * step * line) if k else centre for k in range(-2, 3)] for line in LINES]
    a, b, c, d, e = torch.tensor(rows, dtype=torch.float64).T
    slope, curve = (8 * (d - b) - (e - a)) / (12 * step), (b - 2 * c + d) / step**2
    third, fourth = (e - 2 * d + 2 * b - a).abs().max(), (a - 4 * b + 6 * c - 4 * d + e).abs().max()
    noise = fourth + 2e-15 * centre.abs()
    # The median of equal numbers is straight along each line, but is no plane.
    warp = step * (slope[2] - slope[0] - slope[1]).abs()
    found = {}
    if noise + third + warp < 1e-5 * step * (1 + slope.abs().max()):
        found[1] = slope[:2]
        if noise + third / 30 < 2e-4 * step**2 * (1 + curve.abs().max()):
            mixed = (curve[2] - curve[0] - curve[1]) / 2
            found[2] = torch.stack([curve[0], mixed, mixed, curve[1]]).view(2, 2)
    return found


def verdicts(fn, inputs, lib=func):
    """For each transform: "agrees", "raises: why", "not finite" or "wrong"."""
    try:
        with torch.no_grad():
            f = on_a_plane(fn, inputs)
            truth = {} if f is None else finite_differences(f)
    except (RuntimeError, ValueError):  # the point, or one beside it, is outside the domain
        return {}
    found = {}
    for name, (order, transform) in transforms(lib).items():
        if order not in truth:
            continue
        try:
            result = transform(f, ORIGIN)
        except Exception as error:
            if "called random operation" not in str(error):  # `jacfwd` rightly wants randomness=
                found[name] = f"raises: {str(error)[:100]}"
            continue
        close = (result - truth[order]).abs().max() <= 1e-3 * (1 + truth[order].abs().max())
        found[name] = "agrees" if close else "wrong" if result.isfinite().all() else "not finite"
    return found
