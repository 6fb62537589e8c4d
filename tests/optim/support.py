"""Training loops, ours and torch's, on a loss that any tree of tensors can have."""

import torch

import treetensor as tt
from treetensor import func, optim

# For each name, our function, torch's class, and the options of both.
RIVALS = {
    "sgd": (optim.sgd, torch.optim.SGD, {}),
    "sgd_decay": (optim.sgd, torch.optim.SGD, {"weight_decay": 0.1}),
    "momentum": (optim.sgd, torch.optim.SGD, {"momentum": 0.9}),
    "nesterov": (
        optim.sgd,
        torch.optim.SGD,
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    ),
    "sgd_parts": (
        lambda lr, momentum, nesterov, weight_decay: optim.chain(
            optim.add_decayed_weights(weight_decay),
            optim.momentum(momentum, nesterov),
            optim.scale_by_lr(lr),
        ),
        torch.optim.SGD,
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    ),
    "adamw_parts": (
        lambda lr: optim.chain(
            optim.scale_by_adam(), optim.add_decayed_weights(0.01), optim.scale_by_lr(lr)
        ),
        torch.optim.AdamW,
        {},
    ),
    "adam": (optim.adam, torch.optim.Adam, {}),
    "adam_options": (optim.adam, torch.optim.Adam, {"betas": (0.0, 0.5), "eps": 0.1}),
    "adamw": (optim.adamw, torch.optim.AdamW, {}),
    "adamw_options": (optim.adamw, torch.optim.AdamW, {"betas": (0.3, 0.9), "weight_decay": 0.5}),
}
BUILDERS = {
    "nesterov": lambda lr, decay=0.1: optim.sgd(lr, 0.8, True, decay),
    "sgd": lambda lr, decay=0.1: optim.sgd(lr, weight_decay=decay),
    "adamw": lambda lr, decay=0.1: optim.adamw(lr, weight_decay=decay),
    "chain": lambda lr, decay=0.1: optim.chain(
        optim.clip_by_norm(0.5), optim.adamw(lr, weight_decay=decay)
    ),
    "lion": lambda lr, decay=0.1: optim.lion(lr, weight_decay=decay),
    "parts": lambda lr, decay=0.1: optim.chain(
        optim.scale_by_adam(),
        optim.momentum(0.5),
        optim.add_decayed_weights(decay),
        optim.scale_by_lr(lr),
    ),
    "gated": lambda lr, decay=0.1: optim.skip_nonfinite(
        optim.accumulate(optim.adamw(lr, weight_decay=decay), 2)
    ),
    "partition": lambda lr, decay=0.1: optim.partition(
        {True: optim.adamw(lr, weight_decay=decay), False: optim.sgd(lr, 0.5)}, is_matrix
    ),
}


def is_matrix(path, x):
    return x.ndim == 2


def make_params(dtype=torch.float64):
    shapes = {"w": (3, 2), "row": (1, 2), "b": (2,), "scale": ()}
    return {key: torch.randn(shape, dtype=dtype) for key, shape in shapes.items()}


def is_trained(leaf):
    return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def loss(params):
    """It couples all leaves, so that a wrong step of one shows in the others."""
    leaves = [x for x in tt.tree_leaves(params) if is_trained(x)]
    total = sum(
        [((x - 0.3).abs() ** 2).sum() for x in leaves], torch.zeros((), dtype=torch.float64)
    )
    return (1 + total).log()


def gradient(params):
    return (tt.vmap(func.grad(loss)) if tt.plates_of(params) else func.grad(loss))(params)


def step(opt, params, state, **options):
    updates, state = opt.update(gradient(params), state, params, **options)
    return tt.apply_updates(params, updates, **options), state


def train(opt, params, steps=4, **options):
    state = opt.init(params)
    for _ in range(steps):
        params, state = step(opt, params, state, **options)
    return params


def train_stock(make, params, steps=4, max_norm=None):
    """Train a copy of `params` with the optimizer `make(list of tensors)`."""
    copies = {}
    leaves, treedef = tt.tree_flatten(params)
    for x in filter(is_trained, leaves):
        copies.setdefault(id(x), x.clone().requires_grad_())
    params = treedef.unflatten([copies.get(id(x), x) for x in leaves])
    if copies:
        opt = make(list(copies.values()))
        for _ in range(steps):
            opt.zero_grad()
            loss(params).backward()
            if max_norm is not None:
                torch.nn.utils.clip_grad_norm_(copies.values(), max_norm)
            opt.step()
    return tt.tree_detach(params)


def assert_close(ours, theirs, **tolerances):
    assert tt.tree_structure(ours) == tt.tree_structure(theirs)
    for x, y in zip(tt.tree_leaves(ours), tt.tree_leaves(theirs)):
        if isinstance(x, torch.Tensor):
            torch.testing.assert_close(x, y, **tolerances)
        else:
            assert x == y


def layout(tree):
    """All that a compiled function would have to recompile for."""
    leaves, treedef = tt.tree_flatten(tree)
    return treedef, [(x.dtype, x.shape, x.stride(), x.requires_grad) for x in leaves]
