"""The derivative by a probability that is exactly 0, which does not survive its logarithm.

A second run gives each impossible outcome a tiny probability, and holds all else fixed. Its value
is thrown away, and its derivative is added. That is finite, so a zero that is fixed gives no NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treetensor import _compat
from treetensor._compat.rules.samplers import hides_derivatives
from treetensor._inference.chains import Chain
from treetensor._inference.draw import FROM_PROBS, Draw
from treetensor._plates.core.plated import Plated, data_and_axes
from treetensor._tree.pairing import tree_map
from treetensor.estimators._first_order import first_order

_PROBLEM = (
    "There is no second derivative by an entry of probs that is exactly 0. Keep it above 0, or "
    "give the distribution logits."
)


def with_zero_probabilities(
    compute: Callable[..., Any], terms: Any, draws: Sequence[Draw], linear: bool = False
) -> Any:
    """`compute(terms, draws)`, with the derivatives that it lacks.

    `linear` says that it is an expectation, which takes the logarithms of chains alone.
    """
    result = compute(terms, draws)
    lacking = [(not linear or isinstance(x, Chain)) and _may_lack_derivative(x) for x in draws]
    if not any(lacking):
        return result
    terms = tree_map(lambda term: _fixed(term, finite=linear), terms)
    nudged = compute(terms, [_nudged(draw, lacks) for draw, lacks in zip(draws, lacking)])
    return tree_map(lambda x, y: x + (y - y.detach()).nan_to_num(), result, nudged)


def _may_lack_derivative(draw: Draw) -> bool:
    if FROM_PROBS not in draw._aux.notes:
        return False
    for _, position in draw._tables:
        probs = data_and_axes(draw._children[position])[0]
        # On a device, a second run is better than a wait for the answer.
        may_look = probs.is_cpu and not _compat.values_hidden()
        is_wanted = _compat.is_differentiated(probs) or hides_derivatives()
        if is_wanted and not (may_look and _compat.all_true(probs > 0)):
            return True
    return False


def _fixed(x: Any, finite: bool = False) -> Any:
    if not (isinstance(x, (Tensor, Plated)) and x.dtype.is_floating_point):
        return x
    return x.detach().nan_to_num(0.0, 0.0, 0.0) if finite else x.detach()


def _nudged(draw: Draw, lacks: bool) -> Draw:
    """`draw` without derivatives, but for those of its impossible outcomes if it `lacks` them."""
    children = [_fixed(child) for child in draw._children]
    for position, of_probs in draw._tables if lacks else ():
        logs = children[position]
        impossible, tiny = logs == -math.inf, 1e-100 if logs.dtype == torch.float64 else 1e-25
        zeros: Any = torch.where(impossible, draw._children[of_probs], 0)
        data, axes = data_and_axes(zeros)
        zeros = Plated(first_order(data, _PROBLEM), zeros._frame, axes)
        children[position] = torch.where(impossible, math.log(tiny) + zeros / tiny, logs)
    return draw._with_children(children)
