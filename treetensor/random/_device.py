"""The numbers of `_host`, made on an accelerator, with no wait for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treetensor._compat.keyed.cuda_philox import cuda_philox
from treetensor.random import _host, _philox


def _filled(values: Sequence[int], device: torch.device) -> Tensor:
    """`torch.tensor(values)` would copy from the host, and wait for the copy."""
    filled = [torch.full((1,), _philox.signed(x), dtype=torch.int64, device=device) for x in values]
    return torch.cat(filled)


def moved(integers: Tensor, device: torch.device) -> Tensor:
    """Keys, or the data of `fold_in`, on `device`."""
    if integers.is_cpu and 0 < integers.numel() <= 2:
        return _filled(integers.flatten().tolist(), device).reshape(integers.shape)
    # On MPS, a copy that does not block may read its source after that has been freed.
    return integers.to(device, non_blocking=integers.is_cpu and device.type != "mps")


def _runs(keys: Tensor, runs: Tensor, purpose: int, count: int) -> Tensor:
    """`count` words for each entry of `runs`, which has one row, or one for each key."""
    key, runs = keys.T[..., None, None], runs[..., None]
    if keys.is_cuda:
        index = torch.arange(count, device=keys.device)
        return cuda_philox(_philox.CONSTANTS, *key, index, runs, runs.new_full((1,), purpose))
    positions = torch.arange(1, (count + 3) // 4 + 1, device=keys.device).view(1, 1, -1)
    even = torch.stack([positions, torch.zeros_like(positions)])
    odd = torch.stack([runs, torch.full_like(runs, purpose)])
    multipliers, steps = _filled(_philox.CONSTANTS, keys.device).view(2, 2, 1, 1, 1)
    return _philox.blocks(torch, multipliers, steps, key, even, odd).flatten(2)[..., :count]


def words(keys: Tensor, run: int, purpose: int, count: int) -> Tensor:
    return _runs(keys, keys.new_full((1, 1), run), purpose, count)[:, 0].contiguous()


def fold_in(keys: Tensor, data: Tensor) -> Tensor:
    return _runs(keys, data, _philox.FOLD_IN, 2)


def _parts(words: Tensor, dtype: torch.dtype, count: int) -> Tensor:
    """The first `count` halves or bytes of each row."""
    return words.flatten().view(dtype).view(len(words), -1)[:, :count]


def fractions(keys: Tensor, run: int, purpose: int, count: int, bits: int) -> Tensor:
    if bits > 24:
        return ((words(keys, run, purpose, count) >> (64 - bits)) & (2**bits - 1)).double()
    halves = _parts(words(keys, run, purpose, (count + 1) // 2), torch.int32, count)
    return ((halves >> (32 - bits)) & (2**bits - 1)).float()


def mask(keys: Tensor, run: int, purpose: int, count: int, p: float) -> Tensor:
    """Flipping the sign bit of two signed numbers compares them as unsigned ones."""
    if count < _host.LONG_MASK and p < 1:
        halves = _parts(words(keys, run, purpose, (count + 1) // 2), torch.int32, count)
        return (halves ^ -(2**31)) < int(p * 2**32) - 2**31
    byte, rest = _host.byte_and_rest(p)
    # Counting the ties would be a wait. More than `spare` have a probability below 2**-200.
    used, spare = (count + 7) // 8, count // 128 + 256
    found = words(keys, run, purpose, used + spare)
    drawn = _parts(found, torch.uint8, count)
    ties, passed = drawn == byte, (found ^ -(2**63)) < rest - 2**63
    return torch.where(ties, passed[:, used - 1 :].gather(1, ties.cumsum(1)), drawn < byte)
