"""Draw integers, orders and categories from a key."""

from typing import Any

import torch
from torch import Tensor

from treetensor._plates import Plate, Plated, untag
from treetensor._tree.describe import describe
from treetensor.random._keys import (
    Shape,
    as_integers,
    as_shape,
    check_broadcasts,
    check_key,
    draw_each,
    is_int,
    per_element,
)
from treetensor.random._operators import draw


def randint(
    key: Tensor | Plated, low: int | Tensor | Plated, high: int | Tensor | Plated, shape: Shape = ()
) -> Any:
    """Draw integers that are uniform from `low` up to, but not including, `high`.

    Args:
        key: The key. It is split along each plate that only the bounds have.
        low: An int or an integer tensor.
        high: The same, and above `low`.
        shape: The shape of the result, to which the bounds must broadcast.

    Returns:
        An int64 tensor with the plates of all arguments, on their accelerator if one has any.

    Raises:
        TypeError: If `key` is not one key, or a bound or `shape` is of the wrong kind.
        ValueError: If the bounds are not in order, do not fit in int64, or do not broadcast.

    >>> tt.random.randint(tt.random.key(0), 1, 7, (5,))
    tensor([4, 3, 1, 2, 4])
    """
    check_key(key, "randint")
    sizes, bounds, device = as_shape(shape, "randint", key, low, high), [], key.device
    for name, value in (("low", low), ("high", high)):
        if is_int(value) and not -(2**63) <= value < 2**63:
            raise ValueError(f"{name} must fit in int64, and {value} does not.")
        bounds.append(as_integers(value, f"The {name} of randint"))
        check_broadcasts(name, bounds[-1], sizes)
        device = device if bounds[-1].device.type == "cpu" else bounds[-1].device
    return draw_each(key, "randint", device, sizes, *bounds)


def permutation(key: Tensor | Plated, n: int) -> Any:
    """Draw the numbers from 0 to `n - 1` in a random order.

    Args:
        key: The key. The same key gives the same order.
        n: How many numbers there are.

    Returns:
        An int64 tensor of shape `(n,)`, with the plates and the device of `key`.

    Raises:
        TypeError: If `key` is not one key, or `n` is no int.
        ValueError: If `n` is negative.

    >>> tt.random.permutation(tt.random.key(0), 5)
    tensor([0, 1, 4, 3, 2])
    """
    check_key(key, "permutation")
    if not is_int(n):
        raise TypeError(
            f"permutation needs an int as n, not {describe(n)}. To shuffle x, write "
            "x[random.permutation(key, len(x))]."
        )
    sizes = as_shape(n, "permutation")
    ranks = per_element(lambda key: draw(key, "words", sizes, torch.int64, None), key)
    return ranks.argsort(dim=-1, stable=True)


def categorical(key: Tensor | Plated, logits: Tensor | Plated, dim: int | str | Plate = -1) -> Any:
    """Draw an index along `dim`, with the probabilities `logits.softmax(dim)`.

    Args:
        key: The key. It is split along each plate that only `logits` has, but for `dim`.
        logits: Log probabilities, up to a constant. An outcome at -inf is never drawn.
        dim: The axis of the outcomes, or their plate or its name.

    Returns:
        An int64 tensor like `logits` without `dim`, and with the plates of `key` too.

    Raises:
        TypeError: If `key` is not one key, or `logits` is no floating tensor.
        ValueError: If `dim` is no axis of `logits` or is empty, or if the logits of a draw are all
            -inf, or hold NaN or +inf.
        PlateError: If `logits` lacks the plate `dim`.

    >>> tt.random.categorical(tt.random.key(0), torch.eye(3).log())
    tensor([0, 1, 2])
    """
    check_key(key, "categorical")
    if not isinstance(logits, (Tensor, Plated)) or not logits.dtype.is_floating_point:
        raise TypeError(f"categorical needs a floating tensor as logits, not {describe(logits)}.")
    if isinstance(dim, (str, Plate)):
        logits, dim = untag(logits, dim), 0
    if not (is_int(dim) and -logits.ndim <= dim < logits.ndim and logits.shape[dim] > 0):
        raise ValueError(
            f"categorical finds no outcomes along dim={dim} of {describe(logits)}. Give an axis "
            "that is not empty, or the name of a plate."
        )
    logits = logits.movedim(dim, -1)
    return draw_each(key, "categorical", logits.device, logits.shape, logits)
