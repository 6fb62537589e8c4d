"""Writes in place, which are refused: each element would write to the same tensor."""

from typing import NoReturn

from treetensor import _errors


class PlateError(_errors.PlateError, TypeError):
    """The error for a write in place, which is also a `TypeError`.

    When `tensor += plated` raises a `TypeError`, torch returns `NotImplemented`, and Python falls
    back to `tensor = tensor + plated`. The class has the name of its base because that is the name
    that users see and catch.
    """


def refuse_write(name: str) -> NoReturn:
    raise PlateError(
        f"{name} writes in place, which cannot be done to or from a value with plates. Use the "
        "form that returns a new value, such as x = x + y or torch.where(mask, y, x). If the code "
        "is not yours, run it inside tt.vmap, where it sees plain tensors."
    )
