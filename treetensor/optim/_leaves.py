"""The leaves of the parameters, and the gradients and moments that go with them."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from treetensor import _compat
from treetensor._compat.list_kernels import PLAIN_TYPES
from treetensor._compat.pytree import match_exactly
from treetensor._errors import StructureError
from treetensor._plates.core.frame import Frame
from treetensor._plates.core.plated import Plated, data_and_axes, frame_of, from_labels
from treetensor._tree.describe import describe
from treetensor._tree.leaves import hides_tensors, is_inexact, unregistered_error
from treetensor._tree.pairing import flatten_updates
from treetensor._tree.ties import same_values, tie_key
from treetensor._tree.walk import paths_of, show_leaf_path, tree_flatten
from treetensor.func._flat_calls import mark_derivative

_shape = operator.attrgetter("shape")
_kind = operator.attrgetter("dtype", "device", "layout")
_FIXES = {
    "gradient": "Pass the gradients of these parameters, as treetensor.func.grad gives them.",
    "state": "Pass the state that init made for these parameters.",
}


def stored(value: Any) -> Any:
    """The tensor inside a `Plated`. Any other value is returned as it is."""
    return data_and_axes(value)[0] if isinstance(value, Plated) else value


def unwrap_hollow(value: Any) -> Any:
    """What a `Plated` holds in place of a tensor, such as the gradient None. Otherwise `value`."""
    if isinstance(value, Plated) and not isinstance(value._data, Tensor):
        return value._data
    return value


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the moments of a parameter, and of the arithmetic on them."""
    if dtype.is_complex:
        return dtype if dtype == torch.complex128 else torch.complex64
    return dtype if dtype == torch.float64 else torch.float32


class ParamLeaves:
    """A tree of parameters, taken apart. A `Plated` is one leaf.

    Attributes:
        leaves: All the leaves.
        sources: For each leaf, the position of the first one that it is tied to, which may be its
            own. None for a leaf that is not trained, as it is no floating or complex tensor.
        distinct: The positions of the trained leaves, a tied one once.
        uniform: Whether all leaves are ordinary untied tensors of one floating dtype and device,
            and all that was read is like them. Such trees are checked a whole list at a time.
    """

    def __init__(self, params: Any) -> None:
        classes = []

        def is_leaf(value: Any) -> bool:
            classes.append(type(value))
            return type(value) is Plated

        leaves, self.treedef = tree_flatten(params, is_leaf)
        self.leaves = [unwrap_hollow(x) for x in leaves] if Plated in classes else leaves
        self._classes = classes
        self.uniform = _compat.is_eager() and _are_uniform(self.leaves)
        self.sources: list[Any]
        if self.uniform:
            self.sources = self.distinct = list(range(len(self.leaves)))
            self._shapes = list(map(_shape, self.leaves))
        else:
            self.sources = self._find_sources()
            self.distinct = [i for i, source in enumerate(self.sources) if source == i]

    def _find_sources(self) -> list[int | None]:
        firsts: dict[Any, dict[Any, int]] = {}
        sources: list[int | None] = []
        for i, leaf in enumerate(self.leaves):
            tensor = stored(leaf)
            if is_inexact(tensor):
                names = tuple([plate.name for plate in frame_of(leaf).plates])
                sources.append(firsts.setdefault(names, {}).setdefault(tie_key(tensor), i))
                continue
            if isinstance(leaf, torch.nn.Module) and list(leaf.parameters()):
                raise StructureError(
                    f"The {type(leaf).__name__} at {self.show(i)} is a module, which is no node, "
                    "so it would not be trained. Pass the params from treetensor.func.pure(module)."
                )
            if hides_tensors(leaf):
                raise unregistered_error(leaf, paths_of(self.treedef)[i])
            sources.append(None)
        return sources

    def show(self, position: int) -> str:
        return show_leaf_path(self.treedef, position)

    def without_plates(self) -> Any:
        """The tree with a tensor in place of each `Plated`, so that a walk stops there."""
        return self.treedef.unflatten([stored(leaf) for leaf in self.leaves])

    def read(self, tree: Any, role: str) -> list[Any]:
        """The checked part of `tree` for each leaf. `role` is "gradient" or "state"."""
        parts = match_exactly(self.treedef, tree)
        if parts is None:
            try:
                parts = flatten_updates(self.without_plates(), self.treedef, tree)
            except StructureError as error:
                raise StructureError(
                    f"The {role} does not match the parameters. {error} {_FIXES[role]}"
                ) from None
        if self.uniform and self._are_like_leaves(parts):
            return parts
        self.uniform = False
        return [self._checked(i, unwrap_hollow(part), role) for i, part in enumerate(parts)]

    def _are_like_leaves(self, parts: list[Any]) -> bool:
        return (
            PLAIN_TYPES.issuperset(map(type, parts))
            and list(map(_shape, parts)) == self._shapes
            and set(map(_kind, parts)) == {_kind(self.leaves[0])}
        )

    def _checked(self, position: int, part: Any, role: str) -> Any:
        leaf, tensor = self.leaves[position], stored(part)
        if self.sources[position] is None:
            is_number = isinstance(part, (float, complex, np.ndarray)) and part is not leaf
            if is_inexact(tensor) or is_number:
                raise self._mismatch(position, part, role, "Only floating tensors are trained.")
            return None
        if part is None and role == "gradient":
            return None
        if not is_inexact(tensor) or part.shape != leaf.shape:
            raise self._mismatch(position, part, role, "They need one shape and kind of number.")
        ours = stored(leaf)
        if tensor.device != ours.device or (tensor.is_complex() and not ours.is_complex()):
            raise self._mismatch(position, part, role, "They need one device and kind of number.")
        return part if tensor.layout is torch.strided else part.to_dense()

    def _mismatch(self, position: int, part: Any, role: str, rule: str) -> StructureError:
        return StructureError(
            f"The {role} at {self.show(position)} is {describe(part)}, but the parameter is "
            f"{describe(self.leaves[position])}. {rule} {_FIXES[role]}"
        )

    def read_gradients(self, grads: Any) -> list[Any]:
        """The gradient of each leaf, or None. Tied leaves must have equal ones."""
        parts = self.read(grads, "gradient")
        for i, source in enumerate(() if self.uniform else self.sources):
            if source not in (None, i) and not are_equal(parts[source], parts[i]):
                raise StructureError(
                    f"The parameters at {self.show(source)} and {self.show(i)} are tied, but their "
                    "gradients differ. Use treetensor.func.grad, which gives both the total "
                    "derivative."
                )
        return parts

    def build(self, values: list[Any]) -> Any:
        """A tree like the parameters, from a value for each leaf. Tied leaves get the first's."""
        if len(self.distinct) < len(values):
            values = [None if source is None else values[source] for source in self.sources]
        return self.treedef.unflatten(values)

    def build_updates(self, values: list[Any]) -> Any:
        """Like `build`, but a distribution in the tree is told that it holds no parameters."""
        tree = self.build(values)
        if self.uniform and not any([issubclass(x, Distribution) for x in set(self._classes)]):
            return tree
        return mark_derivative(tree)

    def zeros(self, sweep: Frame) -> Any:
        """A tree of moments, which also have the plates `sweep`.

        Each element is contiguous, as the fused kernel needs, and the plates are outermost in
        memory, as `tag` and vmap leave them.
        """
        values: list[Any] = [None] * len(self.leaves)
        for i in self.distinct:
            leaf = self.leaves[i]
            frame, tensor = frame_of(leaf).merge(sweep), stored(leaf)
            dtype = wide_dtype(tensor.dtype)
            if frame.is_empty and not _compat.in_transform():
                zeros = torch.zeros_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
            else:
                zeros = tensor.new_zeros((*[x.size for x in frame.axes], *leaf.shape), dtype=dtype)
                zeros = from_labels(zeros, [*frame.names, *[None] * leaf.ndim], frame)
            values[i] = zeros
        return self.build(values)

    def zero_counts(self, *shape: int) -> Tensor:
        """int64 zeros on the device of the first parameter."""
        if not self.distinct:
            return torch.zeros(shape, dtype=torch.int64)
        first = stored(self.leaves[self.distinct[0]])
        if _compat.in_transform():  # vmap would expand a constant, and the stride 0 would not last
            return first.new_zeros(shape, dtype=torch.int64)
        return torch.zeros(shape, dtype=torch.int64, device=first.device)


def check_counts(state: dict[str, Any], key: str, shape: tuple[int, ...]) -> Any:
    """`state[key]`, which must be an int64 tensor of this shape."""
    counts = state[key]
    if isinstance(counts, (Tensor, Plated)) and (counts.dtype, counts.shape) == (
        torch.int64,
        shape,
    ):
        return counts
    raise StructureError(
        f"The state at path {(key,)} is {describe(counts)}, where int64{list(shape)} was expected. "
        f"{_FIXES['state']} For a stack of states, map update with treetensor.func.vmap."
    )


def _are_uniform(leaves: list[Any]) -> bool:
    if not (leaves and PLAIN_TYPES.issuperset(map(type, leaves)) and is_inexact(leaves[0])):
        return False
    if set(map(_kind, leaves)) != {(leaves[0].dtype, leaves[0].device, torch.strided)}:
        return False
    return len(set(map(Tensor.data_ptr, leaves))) == len(leaves)


def are_equal(first: Any, second: Any) -> bool:
    """Whether two gradients or two rates are equal."""
    if not (isinstance(first, (Tensor, Plated)) and isinstance(second, (Tensor, Plated))):
        return type(first) is type(second) and first == second
    if frame_of(first).names != frame_of(second).names:
        return False
    if stored(first) is stored(second):
        return True
    return same_values(*[tree_flatten(x)[0][0] for x in (first, second)])
