"""Watch a function that gets the plates as leading axes for two common ways to mix elements."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treetensor._compat import name_of
from treetensor._compat.interrupts import NO_MODE
from treetensor._compat.names import ARITHMETIC
from treetensor._compat.rules.vmap_autocast import tensors_in
from treetensor._errors import PlateError
from treetensor._plates.core.frame import Frame, check_mixable

_BROADCASTING = frozenset(
    [side + name for name in (*ARITHMETIC, "div") for side in ("", "r", "i")]
    + "addcdiv addcmul atan2 broadcast_tensors clamp clip eq ge gt le lerp logaddexp lt "
    "masked_fill max maximum min minimum ne where xlogy".split()
)


def mixing_guard(frame: Frame, arguments: Sequence[Any], sizes: list[int], free: Any = ()) -> Any:
    """A mode for the call, or `NO_MODE` where it could find nothing.

    Args:
        frame: The plates of the call.
        arguments: The leaves of its arguments, as the user gave them.
        sizes: The sizes of the leading axes.
        free: The numbers of those axes along which the function is meant to work.
    """
    kept = [size for i, size in enumerate(sizes) if i not in free and size != 1]
    plain = [x for x in arguments if isinstance(x, Tensor) and any([n in kept for n in x.shape])]
    has_draws = any([plate._sample or plate._links for plate in frame.plates])
    return _MixingGuard(frame, plain, sizes, free) if plain or has_draws else NO_MODE


class _MixingGuard(TorchFunctionMode):
    def __init__(self, frame: Frame, plain: list[Tensor], sizes: list[int], free: Any) -> None:
        # `plain` has the plain arguments that fit a plate, and what is computed from them alone.
        self.frame, self.plain, self.sizes, self.free = frame, plain, sizes, free

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name == "batch_norm" and (args[5] if len(args) > 5 else kwargs.get("training")):
            names = [plate.name for plate in self.frame.plates]
            check_mixable(self.frame, names, "A batch norm that is not in .eval() mode")
        if func is Tensor.unflatten:  # under a mode, the compiler cannot trace its call to super()
            func = torch.unflatten
        tensors = tensors_in([*args, *kwargs.values()]) if self.plain else []
        plain = [x for x in tensors if any([x is y for y in self.plain])]
        others = [x for x in tensors if isinstance(x, Tensor) and all([x is not y for y in plain])]
        if name.strip("_") in _BROADCASTING:
            for x, other in [(x, other) for x in plain for other in others]:
                self._check_broadcast(x, other)
        result = func(*args, **kwargs)
        if plain and not others and isinstance(result, Tensor):
            self.plain.append(result)
        return result

    def _check_broadcast(self, plain: Tensor, other: Tensor) -> None:
        leading = list(other.shape[: len(self.sizes)])
        has_plates = len(leading) == len(self.sizes) and any([n != 1 for n in leading])
        if not has_plates or any([n not in (1, size) for n, size in zip(leading, self.sizes)]):
            return
        met = enumerate(plain.shape, other.ndim - plain.ndim)
        if any([i < len(leading) and i not in self.free and n != 1 for i, n in met]):
            raise PlateError(
                f"A plain argument of shape {tuple(plain.shape)} would line up with the axes of "
                f"the plates {self.frame}. If it has an entry for each element, tag it. If each "
                "element should meet all of it, use tt.vmap."
            )
