"""Let a constructor check its mapped arguments, as in `if not (probs > 0).all(): raise ...`.

vmap refuses every branch on a mapped value. Where all elements take the same branch, taking it is
exactly what a loop would do, so no call changes its meaning here.
"""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from treetensor._compat import levels
from treetensor._compat.names import all_true


class UnanimousBranches(TorchFunctionMode):
    """In the constructor of `owner`, read a mapped condition on which all elements agree."""

    def __init__(self, owner: str) -> None:
        super().__init__()
        self.owner = owner

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__ and args[0].numel() == 1 and levels.is_mapped(args[0]):
            return self._agreed(args[0] != 0)
        is_masked = func is Tensor.__getitem__ and levels.is_mapped_mask(args[1])
        if is_masked and args[1].shape == args[0].shape and all_true(args[1]):
            return args[0].flatten()  # the invalid values, for the constructor's message
        return func(*args, **(kwargs or {}))

    def _agreed(self, condition: Tensor) -> bool:
        if all_true(condition):
            return True
        if all_true(~condition):
            return False
        raise ValueError(
            f"The constructor of {self.owner} branches on a value that differs between the mapped "
            "elements. If that is a check, a parameter is invalid in some of them. Otherwise "
            "choose with torch.where."
        )
