"""A struct of 32 tensors of shape (256, 8), 3 deep, against recursive dict code."""

import torch
import torch._functorch.vmap
from torch.utils.data import DataLoader

import treetensor as tt
from benchmarks.timing import Job

VMAP = vars(torch._functorch.vmap)
TORCHS_OWN = dict(VMAP)

from tensordict import TensorDict  # noqa: E402  It replaces parts of vmap.


def unpatched(fn):
    """`fn` with the vmap of a process that has not imported tensordict."""
    own = {name: value for name, value in TORCHS_OWN.items() if VMAP[name] is not value}
    patched = {name: VMAP[name] for name in own}

    def call():
        VMAP.update(own)
        try:
            return fn()
        finally:
            VMAP.update(patched)

    return call


def each(fn, tree):
    return {k: each(fn, v) if isinstance(v, dict) else fn(v) for k, v in tree.items()}


def add(a, b):
    return {k: add(v, b[k]) if isinstance(v, dict) else v + b[k] for k, v in a.items()}


def stack(trees):
    return {
        k: (stack if isinstance(v, dict) else torch.stack)([tree[k] for tree in trees])
        for k, v in trees[0].items()
    }


def write(tree, index, row):
    for k, v in tree.items():
        if isinstance(v, dict):
            write(v, index, row[k])
        else:
            v[index] = row[k]
    return tree


def assign(target, index, row):
    target[index] = row
    return target


def as_dict(value):
    if isinstance(value, tt.TensorStruct):
        return value.data()
    return value.to_dict() if isinstance(value, TensorDict) else value


def loader_job(device):
    """One shuffled epoch. By hand, the loader draws positions and each batch is gathered."""
    d = {f"x{k}": torch.randn(4096, 8, device=device) for k in range(8)}
    s, t = tt.TensorStruct(d), TensorDict(d, [4096])

    def epoch(data, **options):
        return lambda: list(DataLoader(data, batch_size=128, shuffle=True, **options))

    def gather(positions):
        index = torch.tensor(positions, device=device)
        return each(lambda x: x[index], d)

    return Job(
        "Struct: a shuffled `DataLoader` over 8 tensors of (4096, 8), in batches of 128",
        "ahead",
        epoch(range(4096), collate_fn=gather),
        epoch(s),
        {"tensordict": epoch(t), "tensordict, collating nothing": epoch(t, collate_fn=lambda x: x)},
        lambda batches: [as_dict(batch) for batch in batches],
    )


def jobs(device):
    def leaves():
        return {f"c{k}": torch.randn(256, 8, device=device) for k in range(4)}

    d = {f"a{i}": {f"b{j}": leaves() for j in range(4)} for i in range(2)}
    s, t = tt.TensorStruct(each(torch.clone, d)), TensorDict(each(torch.clone, d), [256])
    index = torch.randint(256, (64,), device=device)
    d_rows = [each(lambda x, i=i: x[i].clone(), d) for i in range(32)]
    s_rows = [tt.TensorStruct(row) for row in d_rows]
    t_rows = [TensorDict(row, []) for row in d_rows]
    identity = torch.vmap(lambda x: x)

    def job(name, target, by_hand, ours, theirs):
        return Job(f"Struct: {name}", target, by_hand, ours, {"tensordict": theirs}, as_dict)

    yield job("slice", 0.9, lambda: each(lambda x: x[8:72], d), lambda: s[8:72], lambda: t[8:72])
    yield job(
        "gather 64 rows",
        0.8,
        lambda: each(lambda x: x[index], d),
        lambda: s[index],
        lambda: t[index],
    )
    yield job(
        "`tree_map(torch.neg)`",
        1.15,
        lambda: each(torch.neg, d),
        lambda: tt.tree_map(torch.neg, s),
        lambda: t.apply(torch.neg),
    )
    flat, structure = tt.tree_flatten(s.data())

    def keyed(value):
        bare = isinstance(value, (list, tuple))
        return tt.tree_unflatten(structure, value) if bare else as_dict(value)

    sums = {
        "tensordict": lambda: t + t,
        "bare `_foreach_add`": lambda: torch._foreach_add(flat, flat),
    }
    yield Job("Struct: `s + s`", "", lambda: add(d, d), lambda: s + s, sums, keyed)
    yield job(
        "stack 32 rows",
        0.9,
        lambda: stack(d_rows),
        lambda: tt.stack(s_rows),
        lambda: torch.stack(t_rows),
    )
    yield job(
        "write one row",
        1.0,
        lambda: write(d, 100, d_rows[0]),
        lambda: assign(s, 100, s_rows[0]),
        lambda: assign(t, 100, t_rows[0]),
    )
    yield job(
        "stock vmap of the identity",
        "ahead",
        lambda: identity(d),
        lambda: identity(s),
        lambda: identity(t),
    )
    yield job(
        "the same, with tensordict's patch of vmap on for tensordict alone",
        "",
        unpatched(lambda: identity(d)),
        unpatched(lambda: identity(s)),
        lambda: identity(t),
    )
    yield loader_job(device)
