"""Drop the finished rows of a batch that has 256 x 128 token strings."""

import torch

import treetensor as tt
from benchmarks.timing import Job


class Batch(tt.TensorWrapper):
    ids: torch.Tensor
    mask: torch.Tensor
    tokens: list


def result(value):
    ids, mask, tokens = value if isinstance(value, tuple) else (value.ids, value.mask, value.tokens)
    return ids, mask, [[int(token) for token in row] for row in tokens]


def jobs(device):
    ids = torch.randint(50_000, (256, 128), device=device)
    mask, tokens = ids > 100, [[str(i) for i in row] for row in ids.tolist()]
    batch, active = Batch(ids, mask, tokens), torch.rand(256, device=device) < 0.5

    def by_hand():
        kept = [row for row, keep in zip(tokens, active.tolist()) if keep]
        return ids[active], mask[active], kept

    name = "`select_active` on 256 x 128 tokens"
    yield Job(name, 2.0, by_hand, lambda: batch.select_active(active), result=result)
