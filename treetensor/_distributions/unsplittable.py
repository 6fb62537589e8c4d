"""A distribution that cannot be rebuilt from its attributes flattens to one opaque leaf.

So a call that only passes it on works as it does for a class that is not registered, and a call
that needs its parameters is refused.
"""

from typing import Any

from torch.distributions import Distribution

from treetensor._distributions.rebuilt import UNCUTTABLE, Form

WHOLE: Form = ("whole",), (), UNCUTTABLE


class Unsplittable(Distribution):
    """The opaque leaf. As a `Distribution`, it is refused wherever an unregistered one is.

    Attributes:
        dist: The distribution that it stands for.
        _tt_refusal: The message of the error that says why it cannot be taken apart.
    """

    def __init__(self, dist: Any, error: Exception) -> None:
        self.dist, self._tt_refusal = dist, str(error)

    def __repr__(self) -> str:
        return f"Unsplittable({self._tt_refusal!r})"
