"""Running statistics under vmap.

torch's normalisation kernels write to their statistics unseen: no version counter moves. Under
vmap they raise if the input has a mapped axis that the statistics lack, and they update a
temporary copy unless the mapped axes come first in memory.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treetensor._compat import levels
from treetensor._compat.dynamo.compiler import run_while_tracing
from treetensor._compat.rules.widening import mapped_like

AVERAGES, COUNTER = ("running_mean", "running_var"), "num_batches_tracked"


@run_while_tracing
def in_vmap() -> bool:
    """Whether any vmap is running."""
    return levels.in_transform() and len(levels.running_vmaps()) > 0


def mapped_zero(like: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """A zero with the axis of each running vmap. Compiled code takes the axes from `inputs`."""
    if is_compiling():
        noise = [torch.rand(0)] if levels.draws_differ() else []
        return mapped_like(like.new_zeros(()), *inputs, *noise)
    return levels.mapped_zero(levels.running_vmaps(), like.dtype, like.device)


def writable_copy(statistic: Tensor, zero: Tensor) -> Tensor:
    """A copy with the mapped axes of `zero`, laid out so that the kernels write to it."""
    empty = zero.new_empty(statistic.shape, dtype=statistic.dtype, device=statistic.device)
    return empty.copy_(statistic)
