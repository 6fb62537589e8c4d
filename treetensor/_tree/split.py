"""Take the tensors out of a tree, and put new ones back.

torch's transforms, loops and list kernels take flat lists of tensors. So each of ours splits its
trees, hands torch the tensors, and fills in what comes back, as `partition` and `combine` do.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from treetensor._tree.walk import tree_flatten

# The distinct tensors, and for each given tensor its number among them.
Merged = tuple[list[Any], list[int]]


def keep_apart(tensors: Sequence[Any]) -> Merged:
    return list(tensors), list(range(len(tensors)))


def merge_identical(tensors: Sequence[Tensor]) -> Merged:
    """Count one object once, so that a function still gets one object at all of its places."""
    seen: dict[Tensor, int] = {}
    numbers = [seen.setdefault(tensor, len(seen)) for tensor in tensors]
    return list(seen), numbers


def merge_by_key(tensors: Sequence[Any], keys: Sequence[Hashable], groups: Sequence[Any]) -> Merged:
    """Count tensors once if they agree in both their key and their group."""
    seen: dict[Any, dict[Hashable, int]] = {}
    distinct: list[Any] = []
    numbers = []
    for tensor, key, group in zip(tensors, keys, groups):
        number = seen.setdefault(group, {}).setdefault(key, len(distinct))
        numbers.append(number)
        if number == len(distinct):
            distinct.append(tensor)
    return distinct, numbers


class Split:
    """A tree, split into some of its tensors and everything else.

    Args:
        leaves: All leaves of the tree.
        rebuild: Builds the tree from such a list.
        positions: Where the tensors to take out stand, in order. The default is all tensors.
        merge: Decides which of those count as one tensor.

    Attributes:
        tensors: The distinct tensors that were taken out.
        numbers: For each of `positions`, which of `tensors` stands there.
        others: All leaves, with None in place of those that were taken out.
    """

    def __init__(
        self,
        leaves: list[Any],
        rebuild: Callable[[list[Any]], Any],
        positions: list[int] | None = None,
        merge: Callable[[list[Any]], Merged] = merge_identical,
    ) -> None:
        if positions is None:
            positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self.rebuild, self.positions = rebuild, positions
        is_all = len(positions) == len(leaves)
        self.tensors, self.numbers = merge(leaves if is_all else [leaves[i] for i in positions])
        self.others: list[Any] = [None] * len(leaves) if is_all else list(leaves)
        for position in () if is_all else positions:
            self.others[position] = None

    def leaves_with(self, tensors: Sequence[Any], others: Sequence[Any] | None = None) -> list[Any]:
        """All leaves, with new `tensors` put in, and new `others` if they are given."""
        if len(self.others) == len(self.tensors) == len(tensors):  # there is nothing else
            return list(tensors)
        leaves = list(self.others if others is None else others)
        for position, number in zip(self.positions, self.numbers):
            leaves[position] = tensors[number]
        return leaves

    def fill(self, tensors: Sequence[Any], others: Sequence[Any] | None = None) -> Any:
        """The tree, with new `tensors` put in, and new `others` if they are given."""
        return self.rebuild(self.leaves_with(tensors, others))

    def per_tensor(self, values: list[Any]) -> list[Any]:
        """From a value for each of `positions`, the first value of each of `tensors`."""
        if len(values) == len(self.tensors):
            return values
        firsts: dict[int, Any] = {}
        for number, value in zip(self.numbers, values):
            firsts.setdefault(number, value)
        return list(firsts.values())


def split_tree(tree: Any, flatten: Callable[[Any], tuple[list[Any], Any]] = tree_flatten) -> Split:
    """Take all tensors out of a tree."""
    leaves, treedef = flatten(tree)
    return Split(leaves, treedef.unflatten)
