"""Let dropout be compiled inside torch.func's transforms once a size has become dynamic.

Their kernels for it ask for a plain number of entries, and so raise at a second batch size. These
stand in where a size is symbolic. Only the compiler's Python dispatcher reaches them.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from treetensor._compat.patches import patch

_KEY = torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode
_SELU_FLOOR = -1.7580993408473766  # what alpha dropout puts in place of an entry
_NAMES = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


@patch("dynamic dropout")
def allow_dynamic_dropout() -> None:
    """Register the kernels, unless torch has its own."""
    for name in (*_NAMES, *[f"{name}_" for name in _NAMES]):
        operator = getattr(torch.ops.aten, name).default
        if _KEY not in operator.py_kernels:
            operator.py_impl(_KEY)(functools.partial(_kernel, operator, name))


def _kernel(operator: Any, name: str, input: Tensor, p: float, train: bool) -> Any:
    if not any([isinstance(size, torch.SymInt) for size in input.shape]):
        return operator._op_dk(_KEY, input, p, train)
    if not train or p == 0:
        return input
    shape = [*input.shape[:2], *[1] * (input.ndim - 2)] if "feature" in name else input.shape
    kept = torch.rand(shape, device=input.device) >= p
    if p == 1:
        result = input * 0
    elif "alpha" in name:
        scale = 1 / math.sqrt((1 - p) * (1 + p * _SELU_FLOOR**2))
        result = (torch.where(kept, input, _SELU_FLOOR) - p * _SELU_FLOOR) * scale
    else:
        result = input * kept / (1 - p)
    return input.copy_(result) if name.endswith("_") else result
