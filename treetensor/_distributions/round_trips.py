"""What flattening remembers beside the structure, so that a round trip loses nothing.

None of it counts when structures are compared, is pickled, or keeps a tensor alive.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution, Transform

from treetensor import _compat
from treetensor._compat.levels import write_count
from treetensor._tree.walk import tree_leaves


class Remembering(tuple[Any, ...]):
    """A node's static data, with notes on the object that it came from. It compares as the tuple.

    Attributes:
        attributes: The user's attributes that hold no tensors, by name.
        origin: A function that gives the object, or None once that has been freed.
        snapshot: The object's leaves.
        cache: The last input and output of a transform.
    """

    attributes: Any = None
    origin: Any = None
    snapshot: Any = None
    cache: Any = None

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)


def leaves_of(children: Sequence[Any]) -> Sequence[Any]:
    return children if all(isinstance(x, Tensor) for x in children) else tree_leaves(list(children))


def _condition(leaf: Any) -> Any:
    return (write_count(leaf), leaf.requires_grad) if isinstance(leaf, Tensor) else None


class LeafSnapshot:
    """Weak references to a node's leaves, which tell later whether the leaves have changed."""

    def __init__(self, children: Sequence[Any]) -> None:
        leaves = leaves_of(children)
        parts = (Tensor, Distribution, Transform)
        self.references = [weakref.ref(x) if isinstance(x, parts) else None for x in leaves]
        self.conditions = [_condition(x) for x in leaves]
        self.shapes = [x.shape if isinstance(x, Tensor) else None for x in leaves]

    def matches(self, children: Sequence[Any], wrapped: bool = False) -> bool:
        """Whether these are the same leaves, neither written to nor marked for gradients since.

        With `wrapped`, a torch.func transform may have wrapped them as constants.
        """
        leaves = leaves_of(children)
        if len(leaves) != len(self.references):
            return False
        for leaf, reference, condition in zip(leaves, self.references, self.conditions):
            old = None if reference is None else reference()
            if old is None or _condition(old) != condition:
                return False
            if leaf is not old and not (wrapped and _wraps_as_constant(leaf, old)):
                return False
        return True

    def has_shapes_of(self, children: Sequence[Any]) -> bool:
        leaves = leaves_of(children)
        return self.shapes == [x.shape if isinstance(x, Tensor) else None for x in leaves]


def _wraps_as_constant(leaf: Any, old: Any) -> bool:
    if not (isinstance(leaf, Tensor) and isinstance(old, Tensor)):
        return False
    (ours, our_axes), (theirs, their_axes) = map(_compat.beneath_constant, (leaf, old))
    return ours is theirs and our_axes == their_axes


class InheritedCache:
    """The last input and output of a transform, as its copies hold them. It unpacks like the pair.

    The pair is dropped when the output is freed, so a copy in a replay buffer holds no old graph.
    It is hidden unless `children`, the copy's parameters, are those that it was computed with.
    """

    def __init__(self, pair: Any, snapshot: LeafSnapshot, children: Sequence[Any] = ()) -> None:
        inputs = [pair[0]]
        self.inputs, self.output = inputs, weakref.ref(pair[1], lambda _: inputs.clear())
        self.snapshot, self.children = snapshot, children

    def pair(self) -> tuple[Any, Any]:
        output = self.output()
        return (None, None) if output is None else (self.inputs[0], output)

    def __iter__(self) -> Iterator[Any]:
        valid = not is_compiling() and self.snapshot.matches(self.children, wrapped=True)
        return iter(self.pair() if valid else (None, None))

    def __reduce__(self) -> Any:
        return empty_cache, ()


def empty_cache() -> tuple[None, None]:
    """What an `InheritedCache` is pickled as."""
    return None, None
