"""A fast path that enumerates a single `Categorical`, as each step of a chain or a mixture does.

The plated logits already have the layout of the result: outcomes first and plates last. So there is
no need for the plain distribution that `sampling` builds for an estimator, or for its transposes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

from treetensor._inference.draw import ENUMERATED, Draw, DrawInfo, make_draw
from treetensor._plates.core.frame import MAX_ELEMENTS, Frame
from treetensor._plates.core.plate import Plate
from treetensor._plates.core.plated import Plated, data_and_axes, from_labels
from treetensor.estimators import Enumerate
from treetensor.estimators._protocol import widened
from treetensor.estimators._variables import given_parameters


def listable_logits(dist: Any, estimator: Any) -> Tensor | Plated | None:
    """The logits of `dist` if `list_categories` can make this draw, and otherwise None.

    Bad input also gives None, so that the general code in `sample` raises the error.
    """
    if type(estimator) is not Enumerate or type(dist) is not Categorical:
        return None
    logits = given_parameters(dist).get("logits")
    if not isinstance(logits, (Tensor, Plated)):
        return None
    data, axes = data_and_axes(logits)
    single = data.ndim == len(axes) + 1 and 1 < data.shape[0] <= estimator.max_outcomes
    return logits if single and data.numel() <= MAX_ELEMENTS else None


def list_categories(
    name: str, logits: Tensor | Plated, frame: Frame, lives_in: list[Plate]
) -> Draw:
    """The draw that `Enumerate` would make. `lives_in` holds its data plates."""
    data, axes = data_and_axes(logits)
    size = data.shape[0]
    plate = Plate(name, size, _sample=True, _links=tuple([p.name for p in lives_in]))
    value = Plated(torch.arange(size, device=data.device), Frame.of([plate, *lives_in]), (name,))
    # torch has normalised them too, but its subtraction is inexact for large logits.
    log_prob = from_labels(
        widened(data).log_softmax(0), [name, *axes], frame.merge(Frame.of_one(plate))
    )
    weight = Plated(log_prob._data.exp(), log_prob._frame, log_prob._axes)
    info = DrawInfo(plate, ENUMERATED, "Enumerate", None, False)
    return make_draw(info, [value, log_prob, weight])
