"""Give the parts of a distribution its batch axes, so that all leaves share their leading axes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributions import (
    AffineTransform,
    CatTransform,
    ComposeTransform,
    Distribution,
    StackTransform,
    Transform,
)

from treetensor._compat.names import InverseTransform
from treetensor._distributions.transforms import as_leaf, flatten, unflatten
from treetensor._tree.leaves import Lifted, is_lifted
from treetensor._tree.pairing import tree_map
from treetensor._tree.registry import NODES

# Marks a StackTransform whose dim was given from the left. torch lets the sign of that dim decide
# whether the axis belongs to the event, so it is turned back before the constructor runs.
_FROM_LEFT = "_from_left"


def expand_to_batch(value: Any, batch: tuple[int, ...], beyond: int) -> Any:
    """Broadcast a tensor or distribution to `batch`, followed by its own last `beyond` axes."""
    own = tuple(value.batch_shape if isinstance(value, Distribution) else value.shape)
    kept = ((1,) * beyond + own)[len(own) :]
    target = (*batch, *kept)
    if own == target:
        return as_leaf(value)
    if not isinstance(value, Distribution):
        return as_leaf(value.expand(target))

    def expand(leaf: Any) -> Any:
        if not isinstance(leaf, (Tensor, Lifted)):
            return leaf
        return as_leaf(leaf.expand((*target, *leaf.shape[len(own) :])))  # type: ignore[union-attr]

    # Distribution.expand would forget which of probs and logits was given.
    return tree_map(expand, value, is_leaf=is_lifted)


class TransformExpander:
    """Walks a chain of transforms, knowing the rank of the value that each one gets.

    With a `batch` it spreads their parameters over it, and counts their axes from the right, where
    they stay the same as batch axes come and go. `cuttable` then says whether all of them follow
    the batch. Without one it only turns back the axes marked `_FROM_LEFT`.
    """

    def __init__(self, batch: tuple[int, ...] | None) -> None:
        self.batch, self.cuttable = batch, True

    def after(self, base: Any, transforms: Sequence[Any]) -> list[Any]:
        return self._chain(transforms, len(base.batch_shape) + len(base.event_shape))

    def _chain(self, transforms: Sequence[Any], ndim: int) -> list[Any]:
        results = []
        for transform in transforms:
            results.append(self._one(transform, ndim))
            ndim += transform.codomain.event_dim - transform.domain.event_dim
        return results

    def _one(self, transform: Any, ndim: int) -> Any:
        if type(transform) not in NODES:
            return transform  # a leaf, which every cut and cast refuses by name
        children, (names, constants) = flatten(transform)
        if isinstance(transform, ComposeTransform):
            children = [self._chain(transform.parts, ndim)]
        elif isinstance(transform, InverseTransform):
            change = transform.codomain.event_dim - transform.domain.event_dim
            children = [self._one(transform.inv, ndim + change)]
        elif isinstance(transform, (CatTransform, StackTransform)):
            constants = tuple(sorted(self._with_axis(transform, dict(constants), ndim).items()))
            children = [self._parts(transform, ndim)]
        else:
            children = [self._parameter(transform, child, ndim) for child in children]
        return unflatten(type(transform), (names, constants), children)

    def _with_axis(self, transform: Any, constants: dict[str, Any], ndim: int) -> dict[str, Any]:
        if self.batch is None:
            if constants.pop(_FROM_LEFT, False):
                constants["dim"] += ndim
        elif transform.dim >= 0:
            constants["dim"] -= ndim
            if isinstance(transform, StackTransform):
                constants[_FROM_LEFT] = True
        return constants

    def _parts(self, transform: Any, ndim: int) -> list[Any]:
        stacks, axis = isinstance(transform, StackTransform), transform.dim % ndim
        parts, inner = transform.transforms, ndim - 1 if stacks else ndim
        if self.batch is None or axis >= len(self.batch):
            return [self._one(part, inner) for part in parts]
        self.cuttable = False
        sizes = [()] * len(parts) if stacks else [(length,) for length in transform.lengths]
        batches = [(*self.batch[:axis], *size, *self.batch[axis + 1 :]) for size in sizes]
        return [TransformExpander(batch)._one(part, inner) for batch, part in zip(batches, parts)]

    def _parameter(self, transform: Any, value: Any, ndim: int) -> Any:
        if isinstance(value, Transform):
            return self._one(value, ndim)
        if self.batch is None:
            return value
        if isinstance(value, Distribution):
            return expand_to_batch(
                value, self.batch, ndim - len(value.event_shape) - len(self.batch)
            )
        elementwise = isinstance(transform, AffineTransform) or not transform.domain.event_dim
        if isinstance(value, (Tensor, Lifted)) and elementwise:
            return expand_to_batch(value, self.batch, ndim - len(self.batch))
        self.cuttable = False  # there is no telling which of its axes are the event's
        return value
