"""Register a class as a node once, for torch, optree and saved files alike.

An `unflatten` function must only store its children, and compute nothing from them. torch.func
calls `requires_grad_()` after unflattening, so a value computed there would get a gradient of 0. It
also unflattens with ints and whole trees in place of the tensors.
"""

import ast
import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import optree
import torch

from treetensor import _compat
from treetensor._compat import pytree
from treetensor._compat.memory import pinned
from treetensor._compat.patches import allow_loading, patch
from treetensor._compat.patches.stock_control_flow import admit_to_control_flow
from treetensor._errors import StructureError
from treetensor._tree.saved_dataclasses import SavedNames, complete_dataclass
from treetensor._tree.unflatten_check import checked_unflatten

T = TypeVar("T")

# Sharing torch's namespace makes other libraries' nodes ours, and keeps dicts in their order.
NAMESPACE = "torch"


class Keys(tuple[Any, ...]):
    """Several steps of a path at once, for a node that holds nested keys in one flat list."""

    __slots__ = ()


def _same(aux: Any) -> Any:
    return aux


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """How to take the objects of one class apart and put them together again.

    Attributes:
        name: The name of the class in saved files.
        flatten: Gives an object's children and its static data, which the code calls `aux`.
        unflatten: Builds an object from the static data and the children.
        keys: Gives the path entry of each child, from the static data. The default is positions.
        attributes: Whether the keys are attribute names rather than subscripts.
        dump, load: Turn the static data into builtin values and back.
        level: Gives the children one key deep, and a function that rebuilds the node from new ones.
            Only a node whose `flatten` goes several keys deep needs it.
        rank: Gives the number of leading axes that all leaves share, which may be cut and joined.
        rows: Splits several nodes into `Slots`, for a class whose axes have roles.
        derivative: Marks a rebuilt node as holding derivatives rather than parameters.
        complete: Takes the static data and the children that a file holds, and gives both with the
            defaults of the fields that the class has gained since. `load` calls it before
            `unflatten`.
    """

    cls: type
    name: str
    flatten: Callable[[Any], tuple[Sequence[Any], Any]]
    unflatten: Callable[[Any, Any], Any]
    keys: Callable[[Any], Sequence[Any]] | None = None
    attributes: bool = False
    dump: Callable[[Any], Any] = _same
    load: Callable[[Any], Any] = _same
    level: Callable[[Any], tuple[dict[Any, Any], Callable[[list[Any]], Any]]] | None = None
    rank: Callable[[Any], int] | None = None
    rows: Callable[..., Any] | None = None
    derivative: Callable[[Any], None] | None = None
    complete: Callable[[Any, Sequence[Any]], tuple[Any, Sequence[Any]]] | None = None


_BUILTIN = (dict, list, tuple, collections.OrderedDict, collections.defaultdict, collections.deque)
NODES: dict[type, Node] = {}
NODES_BY_NAME: dict[str, Node] = {}


@patch("control flow")
def nodes_in_use() -> None:
    """Note that the program uses our nodes. Until then, torch's control flow is left alone."""
    admit_to_control_flow(NODES)


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_custom_node(value: Any) -> bool:
    """Whether `value` is a node of another class than Python's own containers."""
    return type(value) not in _BUILTIN and pytree.is_registered(type(value))


@patch("nodes")
def register(node: Node) -> None:
    """Make `node.cls` known to torch, optree, torch.load and our own files."""
    cls, flatten, unflatten = node.cls, node.flatten, node.unflatten
    # torch keeps its own entry for such a class, since exported programs name it.
    exported = cls not in NODES and pytree.is_export_dataclass(cls)
    if pytree.is_registered(cls) and not exported:
        raise StructureError(
            f"{qualified_name(cls)} is a pytree node already. A class can be registered once: "
            "remove this call, or define the class again."
        )

    def flatten_for_torch(obj: Any) -> tuple[list[Any], Any]:
        children, aux = flatten(obj)
        return list(children), aux

    with pytree.REGISTRY_LOCK:
        if not exported:
            pytree.register_with_torch(
                cls,
                flatten_for_torch,
                lambda children, aux: unflatten(aux, children),
                serialized_type_name=node.name,
                to_dumpable_context=lambda aux: repr(node.dump(aux)),
                from_dumpable_context=lambda text: node.load(ast.literal_eval(text)),
                flatten_with_keys_fn=functools.partial(flatten_with_keys, node, flatten),
            )
        elif optree.register_pytree_node.get(cls, namespace=NAMESPACE) is not None:
            optree.unregister_pytree_node(cls, namespace=NAMESPACE)
        register_with_optree(node)
        NODES[cls] = NODES_BY_NAME[node.name] = node
    allow_loading(cls)


def flatten_with_keys(node: Node, flatten: Any, obj: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """What `flatten` gives, with torch's path entry beside each child."""
    children, aux = flatten(obj)
    if node.keys is None:
        return [(pytree.ChildKey(i, flatten), child) for i, child in enumerate(children)], aux
    entry: Any = pytree.AttributeKey if node.attributes else pytree.SubscriptKey
    return [(entry(key), child) for key, child in zip(node.keys(aux), children)], aux


def register_with_optree(node: Node) -> None:
    flatten, keys = node.flatten, node.keys

    def flatten_for_optree(obj: Any) -> Any:
        children, aux = flatten(obj)
        return (children, aux) if keys is None else (children, aux, keys(aux))

    optree.register_pytree_node(
        node.cls,
        flatten_for_optree,
        node.unflatten,
        path_entry_type=optree.GetAttrEntry if node.attributes else optree.AutoEntry,
        namespace=NAMESPACE,
    )


def pin_memory(tree: Any) -> Any:
    """A copy of `tree` whose tensors are in pinned memory."""
    return optree.tree_map(
        lambda x: pinned(x) if isinstance(x, torch.Tensor) else x, tree, namespace=NAMESPACE
    )


def _add_pin_memory(cls: type[T]) -> type[T]:
    """Give a class a `pin_memory` method, without which a DataLoader does not pin its tensors."""
    if not hasattr(cls, "pin_memory"):
        with contextlib.suppress(TypeError):  # a class written in C takes no attributes
            cls.pin_memory = pin_memory  # type: ignore[attr-defined]
    return cls


def register_node(
    cls: type[T],
    flatten: Callable[[T], tuple[Sequence[Any], Any]],
    unflatten: Callable[[Any, Sequence[Any]], T],
) -> type[T]:
    """Make a class a node for treetensor, torch.func, torch.compile, optree and `save`.

    Args:
        cls: The class to register.
        flatten: A function from an object to `(children, aux)`. `aux` is the static data. It must
            be hashable, and made of builtin values if the node is to be saved.
        unflatten: A function from `(aux, children)` to an object. It must only store the children,
            which may be placeholders or derivatives. One that computes from them raises when used.

    Returns:
        `cls`.

    Raises:
        StructureError: If the class is a node already.

    >>> class Point:
    ...     def __init__(self, x, y):
    ...         self.x, self.y = x, y
    >>> _ = tt.register_node(Point, lambda p: ((p.x, p.y), None), lambda _, xy: Point(*xy))
    >>> tt.tree_map(abs, Point(-1, 2)).x
    1
    """
    nodes_in_use()
    register(Node(cls, qualified_name(cls), flatten, checked_unflatten(flatten, unflatten)))
    return _add_pin_memory(cls)


def register_dataclass(cls: type[T]) -> type[T]:
    """Make a dataclass a node whose children are its fields. This works as a decorator too.

    A field declared with `tt.field(static=True)` is part of the structure instead. Rebuilding an
    object runs neither `__init__` nor `__post_init__`.

    Args:
        cls: The dataclass to register.

    Returns:
        `cls`.

    Raises:
        TypeError: If `cls` is not a dataclass.
        StructureError: If the class is a node already, except by `torch.export.register_dataclass`.

    >>> import dataclasses
    >>> @tt.register_dataclass
    ... @dataclasses.dataclass
    ... class Layer:
    ...     weight: torch.Tensor
    ...     name: str = tt.field(static=True, default="dense")
    >>> tt.tree_paths(Layer(torch.ones(2)))
    [('weight',)]
    """
    if not (inspect.isclass(cls) and dataclasses.is_dataclass(cls)):
        raise TypeError(f"register_dataclass needs a dataclass, not {cls!r}. Add @dataclass.")
    nodes_in_use()
    register(dataclass_node(cls))
    return _add_pin_memory(cls)


def dataclass_node(cls: Any, with_static: bool = True) -> Node:
    """The `Node` of a dataclass. Without `with_static`, every field is a child."""
    declared = tuple(field.name for field in dataclasses.fields(cls))
    static = tuple(x for x in declared if with_static and declaration(cls, x).get("static"))

    def flatten(obj: Any) -> tuple[list[Any], Any]:
        names = tuple(name for name in attribute_names(obj, declared) if name not in static)
        constants = tuple((name, getattr(obj, name)) for name in static)
        for name, value in constants:
            if isinstance(value, torch.Tensor):
                raise StructureError(
                    f"The static field {name!r} of {cls.__name__} holds a tensor, which no "
                    "transform would see. Remove static=True from it."
                )
        return [getattr(obj, name) for name in names], (names, constants)

    def unflatten(aux: Any, children: Iterable[Any]) -> Any:
        obj = object.__new__(cls)
        for name, value in (*zip(aux[0], children), *aux[1]):
            object.__setattr__(obj, name, value)
        return obj

    return Node(
        cls,
        qualified_name(cls),
        flatten,
        unflatten,
        keys=lambda aux: aux[0],
        attributes=True,
        dump=lambda aux: (*aux, tuple(name for name in aux[0] if name not in declared)),
        load=SavedNames,
        complete=functools.partial(complete_dataclass, cls, static),
    )


def declaration(cls: type, name: str) -> Mapping[str, Any]:
    """The options that `tt.field` gave a field, even if a subclass annotates it again."""
    for base in cls.__mro__:
        field = getattr(base, "__dataclass_fields__", {}).get(name)
        if field is not None and "static" in field.metadata:
            return dict(field.metadata)
    return {}


def attribute_names(obj: Any, fields: Sequence[str]) -> list[str]:
    """The names of a dataclass's fields, and then of any other attributes of the instance."""
    stored = _compat.attributes(obj) if type(obj).__dictoffset__ else {}
    return [*fields, *(name for name in stored if name not in fields)]
