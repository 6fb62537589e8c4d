"""Let dropout be compiled inside torch.func's transforms once a size has become dynamic.

Their kernels for it ask for a plain number of entries, and so raise at a second batch size. These
stand in where a size is symbolic. Only the compiler's Python dispatcher reaches them.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from treetensor._compat.patches import patch
from treetensor._compat.rules.dropout import DROPOUTS, dropout

_KEY = torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode


@patch("dynamic dropout")
def allow_dynamic_dropout() -> None:
    """Register the kernels, unless torch has its own."""
    for name in (*DROPOUTS, *[f"{name}_" for name in DROPOUTS]):
        operator = getattr(torch.ops.aten, name).default
        if _KEY not in operator.py_kernels:
            operator.py_impl(_KEY)(functools.partial(_kernel, operator, name))


def _kernel(operator: Any, name: str, input: Tensor, p: float, train: bool) -> Any:
    if not any([isinstance(size, torch.SymInt) for size in input.shape]):
        return operator._op_dk(_KEY, input, p, train)
    result = dropout(input, p, **DROPOUTS[name.removesuffix("_")]) if train else input
    return input.copy_(result) if name.endswith("_") and result is not input else result
