"""`flatten_params`: choose the tensors to pack, and number them.

A tensor's *number* is its position among the packed ones. A shared tensor has one.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from treetensor._errors import StructureError
from treetensor._packing.gradient_matching import match_gradient
from treetensor._packing.object_graph import ObjectGraph, Place
from treetensor._packing.plan import Plan
from treetensor._packing.vector_layout import VectorLayout
from treetensor._tree.leaves import is_inexact, is_lifted, show_path
from treetensor._tree.sharing import merge_shared
from treetensor._tree.walk import Path

T = TypeVar("T")
Where = Callable[[Path, Tensor], bool] | None


def flatten_params(
    tree: T, *, unique: bool = True, where: Where = None, like: Any = None
) -> tuple[Tensor, Callable[[Any], T]]:
    """Pack the floating and complex tensors of a tree, object or module into one vector.

    All that is not packed is carried along. A module gives its parameters, and its copy is
    callable. The copy has the training mode that the module has at this call, and buffers of its
    own.

    Args:
        tree: A tree, a plain object or a module.
        unique: Whether a tensor at several places is packed once, and comes back as one object.
        where: Packs only the tensors for which `where(path, tensor)` holds.
        like: The parameters that `tree` is the gradient of. Their order, sharing and selection are
            used, and `None` in `tree` counts as zeros.

    Returns:
        The vector, and a function `unflatten` that builds a copy of `tree` from a tensor or NumPy
        array of shape `(..., N)`. It restores each dtype, and is differentiable under every
        transform. The plates of a `Plated` vector go on each packed tensor.

    Raises:
        StructureError: If a tensor to pack is sparse or nested, `where` picks one place of a
            shared tensor, `tree` does not match `like`, or something with tensors cannot be copied.

    >>> w = torch.tensor([1.0, 2.0])
    >>> flat, unflatten = tt.flatten_params({"a": w, "b": w, "step": 7})
    >>> flat
    tensor([1., 2.])
    >>> unflatten(2 * flat)
    {'a': tensor([2., 4.]), 'b': tensor([2., 4.]), 'step': 7}
    """
    graph = ObjectGraph(tree if like is None else like)
    needs_paths = not unique or where is not None or like is not None
    by_path = graph.by_path() if needs_paths else graph
    packed, numbers = _assign_numbers(by_path.places, unique, where)
    tensors = [place.tensor for place in packed]
    layout = VectorLayout(tensors, [place.path for place in packed])
    if like is not None:
        graph = ObjectGraph(tree).by_path()
        tensors, numbers = match_gradient(graph, by_path, numbers, packed)
    elif unique:  # a container that was shared is shared in the copy too
        by_tensor = {id(place.tensor): number for place, number in zip(by_path.places, numbers)}
        numbers = [by_tensor[id(place.tensor)] for place in graph.places]
    else:
        graph = by_path
    for vertex in graph.vertices:
        value: Any = vertex.value
        if is_lifted(value) and vertex.parts is not None:  # the vector may have plates too
            vertex.parts = vertex.parts._replace(build=value._from_leaf, aux=value._frame)
    plan = Plan(graph, numbers, len(packed))

    def unflatten(flat: Any) -> T:
        """Build the tree from a vector, or from a batch of them."""
        return plan.build(layout.unpack(flat))

    return layout.pack(tensors), unflatten


def _assign_numbers(
    places: Sequence[Place], unique: bool, where: Where
) -> tuple[list[Place], list[int | None]]:
    """Return the first place of each tensor to pack, and the number of each place.

    The number is None for a tensor that is not packed.
    """
    groups = merge_shared([place.tensor for place in places])[1] if unique else range(len(places))
    packed: list[Place] = []
    numbers: list[int | None] = []
    first: dict[int, int] = {}
    for i, (place, group) in enumerate(zip(places, groups)):
        wanted = is_inexact(place.tensor) and (where is None or where(place.path, place.tensor))
        if first.setdefault(group, i) == i:
            number = len(packed) if wanted else None
            packed += [place] if wanted else []
        else:
            number = numbers[first[group]]
        if bool(wanted) != (number is not None):
            other = places[first[group]]
            raise StructureError(
                f"One tensor stands at {show_path(other.path)} and {show_path(place.path)}, but "
                "`where` picks only one. Pick both or neither, or part them with unique=False."
            )
        numbers.append(number)
    return packed, numbers
