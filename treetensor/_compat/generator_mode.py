"""Draw from a given generator. torch.distributions takes none, so a mode passes it on.

Swapping the state of the global generator would be shorter, but not safe beside other threads.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from treetensor._compat.names import RANDOM_CALLS


class DrawFrom(TorchFunctionMode):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in RANDOM_CALLS and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": self.generator}
        return func(*args, **kwargs)
