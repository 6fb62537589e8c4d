"""Let stock forward mode take a broadcast tensor, as the leaves of a distribution often are.

`make_dual` lays a tangent out as its primal, and so raises if entries of that share memory.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from treetensor._compat.dynamo.compiler import run_while_tracing
from treetensor._compat.patches import patch, wrap

STOCK_MAKE_DUAL = forward_ad.make_dual


def is_broadcast(tensor: Tensor) -> bool:
    """Whether several entries of `tensor` are one place in memory."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return any([step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape)])


def _make_dual(original: Any, tensor: Tensor, tangent: Tensor, **options: Any) -> Any:
    if isinstance(tensor, Tensor) and is_broadcast(tensor):
        tensor = tensor.contiguous()
    if is_dynamo_compiling():
        _keep_stock_traceable()
        original = STOCK_MAKE_DUAL  # torch 2.11 has judged the argument before the rule was there
    return original(tensor, tangent, **options)


@run_while_tracing
def _keep_stock_traceable() -> None:
    """The compiler finds its rule for `make_dual` by name, and so may have given it to the hook."""
    rules = sys.modules["torch._dynamo.trace_rules"].get_torch_obj_rule_map()
    if forward_ad.make_dual in rules:
        rules.setdefault(STOCK_MAKE_DUAL, rules[forward_ad.make_dual])


@patch("broadcast duals")
def allow_broadcast_duals() -> None:
    wrap(forward_ad, "make_dual", _make_dual)
