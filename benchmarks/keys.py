"""Many keys at once, against one flat draw of as many numbers from one key."""

import torch
from torch.nn import functional as F

from benchmarks.timing import Job
from treetensor import func, random

COUNT = 4096


def jobs(device):
    """Contenders draw other numbers, so only their sizes in bytes are compared."""
    key = random.key(0).to(device)
    keys, x = random.split(key, COUNT), torch.ones(COUNT, 256, device=device)

    def size(drawn):
        return torch.tensor(drawn.nbytes)

    def flat():
        return random.normal(key, (COUNT, 4))

    many = {
        "mapped keys, 4 normals each": lambda: func.vmap(lambda key: random.normal(key, 4))(keys),
        "keys by `split`": lambda: random.split(key, COUNT),
        "mapped keys, `fold_in`": lambda: func.vmap(lambda key: random.fold_in(key, 1))(keys),
    }
    for name, ours in many.items():
        yield Job(f"{COUNT:,} {name}, against one flat draw", 10, flat, ours, result=size)
    drop = random.seeded(F.dropout)
    yield Job(
        "Seeded dropout of a million entries, against torch's",
        "",
        lambda: F.dropout(x, 0.1),
        lambda: drop(key, x, 0.1),
        result=size,
    )
