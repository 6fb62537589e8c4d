"""Writes in place, which are refused: each element would write to the same tensor."""

from typing import NoReturn

from treetensor import _errors


class PlateError(_errors.PlateError, TypeError):
    """torch answers a TypeError in `tensor += plated` with NotImplemented, so Python rebinds.

    It has its base's name because that is the one that users see and catch.
    """


def refuse_write(name: str) -> NoReturn:
    raise PlateError(
        f"{name} writes in place, which cannot be done to or from a value with plates. Use the "
        "form that returns a new value, such as x = x + y or torch.where(mask, y, x). If the code "
        "is not yours, run it inside tt.vmap, where it sees plain tensors."
    )
