"""The two ways to get rid of a draw in log space: sum over its outcomes, or take the best."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from treetensor._inference import chain_kernels


class Semiring(NamedTuple):
    """How elimination adds up alternatives. It always multiplies by adding logarithms.

    Attributes:
        reduce: Adds up one axis, as `reduce(data, dim)`.
        of_equals: What adding up so many equal alternatives adds to each.
        over_paths: Adds up the paths of chains: see `chain_kernels`.
    """

    reduce: Callable[[Tensor, int], Tensor]
    of_equals: Callable[[int], float]
    over_paths: Callable[[Tensor, Tensor, Tensor | None], Tensor]


SUM = Semiring(chain_kernels.logsumexp, math.log, chain_kernels.log_total)
MAX = Semiring(torch.amax, lambda count: 0.0, chain_kernels.best_total)
