"""Give a tensor more mapped axes, so that vmap lets mapped values be written to it."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treetensor._compat import levels


def mapped_like(tensor: Tensor, *others: Tensor) -> Tensor:
    """`tensor`, with the mapped axes of `others` too."""
    for other in others:
        tensor = tensor + other.new_zeros((), dtype=tensor.dtype)
    return tensor


class WideningMode(TorchFunctionMode):
    """A mode that can widen, in place, the tensors that were made while it ran."""

    made: Any = None  # for each, by id: a weak reference, and the level at which it was made

    def note(self, tensor: Tensor) -> None:
        """Record a new tensor. Modes of one class share the record of the outermost."""
        if self.made is None:  # a weak reference in a second record would make torch refuse a swap
            outer = torch.overrides._get_current_function_mode_stack()
            self.made = next((x.made for x in outer if type(x) is type(self)), None) or {}
        self.made[id(tensor)] = weakref.ref(tensor), levels.current_level()

    def widen(self, target: Tensor, *sources: Tensor) -> None:
        """Swap the contents of `target` for a copy that has the mapped axes of `sources` too.

        Only a tensor that was noted at this level, and has no view, can be swapped unnoticed.
        """
        record = self.made and self.made.get(id(target))
        if not record or record[0]() is not target or record[1] != levels.current_level():
            return
        mapped = [source for source in sources if levels.is_mapped(source)]
        if not mapped or levels.shares_memory(target):
            return
        wider = mapped_like(target, *mapped)
        if levels.physical(wider).ndim > levels.physical(target).ndim:
            del record, self.made[id(target)]  # torch swaps no tensor that has a weak reference
            if not weakref.getweakrefcount(target):
                torch.utils.swap_tensors(target, wider)
            self.note(target)
