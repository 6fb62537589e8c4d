"""Let compiled code assign to a buffer of a module that was made inside it.

`Module.__setattr__` inspects the signature of `register_buffer`, which the compiler cannot trace
for such a module. So the module gets a stand-in for that method, whose signature is ready.
"""

import inspect
from typing import Any

from treetensor._compat.names import BUFFERS


class _SetBuffer:
    __signature__ = inspect.signature(lambda name, tensor, persistent=True: None)

    def __init__(self, buffers: dict[str, Any]) -> None:
        self.buffers = buffers

    def __call__(self, name: str, tensor: Any, persistent: bool = True) -> None:
        self.buffers[name] = tensor


def allow_buffer_assignment(module: Any) -> None:
    module.__dict__["register_buffer"] = _SetBuffer(module.__dict__[BUFFERS])
