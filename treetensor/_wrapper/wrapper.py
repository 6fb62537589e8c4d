"""TensorWrapper: a dataclass of tensors and Python data whose rows stay together."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, dataclass_transform

from torch.compiler import is_compiling

from treetensor._axes.indexing import change_by, cut_slots, one_axis_index
from treetensor._compat.callers import REBUILD_DATACLASS, called_from
from treetensor._errors import StructureError
from treetensor._tree.arithmetic import map_tensors, to_torch, tree_detach, tree_to
from treetensor._tree.describe import clipped, describe
from treetensor._tree.leaves import ARRAYS
from treetensor._tree.registry import Node, qualified_name, register
from treetensor._wrapper import (
    blueprint,
    boxes,
    conversion,
    dataclass_setup,
    field_slots,
    fields,
    select_active,
)
from treetensor._wrapper.equality import equal
from treetensor._wrapper.fields import WrapperBase
from treetensor._wrapper.roles import BATCH, NAMES, SEQUENCE, field

__all__ = ["TensorWrapper"]


@dataclass_transform(field_specifiers=(field, dataclasses.field))
class TensorWrapper(WrapperBase):
    """A dataclass of tensors and Python data, with a batch axis and a sequence axis.

    A subclass is a dataclass and a node, with or without `@dataclass` on top. Axis 0 of each
    tensor is the batch and axis 1 the sequence, unless `field` says otherwise. A list has one
    entry for each row, and a list of lists has a sequence too. Other values are constants.

    >>> class Batch(tt.TensorWrapper):
    ...     ids: torch.Tensor
    ...     tokens: list[list[str]]
    >>> batch = Batch(torch.tensor([[5, 6], [7, 8]]), [["a", "b"], ["c", "d"]])
    >>> batch.select_active(torch.tensor([False, True]))[:1]
    Batch(ids=int64[1, 1], tokens=[['c']])
    """

    __module__ = "treetensor"
    __slots__ = ()
    # Python would iterate through __getitem__, along the sequence. `unstack` gives the rows.
    __iter__: ClassVar[None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dataclass_setup.check_names(cls, TensorWrapper)
        dataclass_setup.defer(cls)
        if not hasattr(cls.__post_init__, "_notes"):
            cls.__post_init__ = _noting(cls.__post_init__)  # type: ignore[method-assign]
        register(
            Node(
                cls,
                qualified_name(cls),
                fields.flatten,
                lambda aux, children: fields.unflatten(cls, aux, children),
                keys=lambda aux: aux.keys,
                attributes=True,
                dump=blueprint.dump,
                load=functools.partial(blueprint.load, cls),
                rows=field_slots.along_dim,
            )
        )

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls is TensorWrapper:
            raise TypeError("TensorWrapper has no fields. Subclass it, and annotate them there.")
        dataclass_setup.prepare(cls)
        wrapper: Self = fields.blank(cls)
        return wrapper

    def __post_init__(self, *args: Any) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
        # __init__ is followed by one note of all fields.
        if not self._blueprint.outlines or not fields.is_state(type(self), name):
            object.__setattr__(self, name, value)
            return
        outline = boxes.outline_of(fields.box_field(type(self), name, value))
        object.__setattr__(self, name, value)
        fields.record_change(self, name, outline)

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        object.__delattr__(self, name)
        fields.record_change(self, name, boxes.UNKNOWN)

    def __getattr__(self, name: str) -> Any:
        if name == "_held" or name not in self._held:
            # This raises the usual error, or the one that a property met.
            return object.__getattribute__(self, name)
        value = boxes.unbox(self._held[name])
        if not is_compiling():
            object.__setattr__(self, name, value)
            object.__setattr__(self, "_held", {k: v for k, v in self._held.items() if k != name})
        return value

    def __getstate__(self) -> Any:
        children, aux = fields.flatten(self)
        return blueprint.dump(aux), children

    def __setstate__(self, state: Any) -> None:
        aux = blueprint.load(type(self), state[0])
        for name, value in fields.values_of(fields.unflatten(type(self), aux, state[1])).items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "_blueprint", aux)

    def __repr__(self) -> str:
        declared = getattr(self, "__dataclass_fields__")  # noqa: B009
        parts = [
            f"{name}={describe(value)}"
            for name, value in fields.values_of(self).items()
            if name not in declared or declared[name].repr
        ]
        return f"{type(self).__name__}({clipped(', '.join(parts))})"

    def __eq__(self, other: object) -> bool:
        """Whether type, structure, shapes and values agree, within 1e-5. NaN equals NaN."""
        return equal(self, other)

    def __getitem__(self, index: Any) -> Self:
        """Cut the sequence by an int, a slice, a mask or positions."""
        if isinstance(index, tuple):
            raise StructureError(
                "A TensorWrapper is cut one axis at a time, and w[index] cuts the sequence. For "
                "w[:, 1:] write w[1:], and for w[:2, 1:] write w.slice_batch(slice(2))[1:]."
            )
        return self._cut(SEQUENCE, index)

    def slice_batch(self, index: Any) -> Self:
        """Cut the batch by an int, a slice, a mask or positions."""
        return self._cut(BATCH, index)

    def select_active(self, mask: Any) -> Self:
        """Keep the rows where `mask` holds. It is `(B,)` or `(B, 1)`, of bools or 0 and 1."""
        mask = select_active.row_mask(mask)
        kept: Self | None = select_active.keep_plain_rows(self, mask)
        return self._cut(BATCH, mask) if kept is None else kept

    def _cut(self, axis: int, index: Any) -> Self:
        index = one_axis_index(index, ())
        slots, rebuild = field_slots.along_axis([self], axis, change_by(index))
        if all(slot.axis is None for slot in slots) and any(
            isinstance(slot.values[0], ARRAYS) and slot.values[0].ndim > 0 for slot in slots
        ):
            raise StructureError(
                f"No field of this {type(self).__name__} has a {NAMES[axis]} axis. Declare one "
                f"with tt.field({NAMES[axis]}=...), or stack single rows first."
            )
        result: Self = rebuild(cut_slots(slots, index))
        return result

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the tensors, as `tree_to` does. A floating dtype leaves integers alone."""
        result: Self = tree_to(self, *args, **kwargs)
        return result

    def detach(self) -> Self:
        """A wrapper whose tensors are detached from the autograd graph."""
        result: Self = tree_detach(self)
        return result

    def pin_memory(self) -> Self:
        """A wrapper whose tensors are in pinned memory. A `DataLoader` calls this."""
        result: Self = map_tensors(lambda x: x.pin_memory(), self)
        return result

    def numpy(self) -> Self:
        """A wrapper of NumPy arrays. bfloat16, which NumPy lacks, becomes float32.

        Distributions and plated values need tensors, and keep them.
        """
        return conversion.to_numpy(self)

    def torch(self) -> Self:
        """A wrapper with tensors in place of its numeric NumPy arrays."""
        return to_torch(self)

    def clone(self) -> Self:
        """A copy that shares no tensor, array or list with this wrapper. Gradients flow."""
        return conversion.clone(self)

    def clone_empty(self) -> Self:
        """A copy of the fields that start with an underscore. Others get their default or None."""
        defaults = {name: dataclass_setup.default_of(type(self), name) for name in self.to_dict()}
        return self.replace(**defaults).clone()

    def replace(self, /, **changes: Any) -> Self:
        """A wrapper with new values in some fields. `__post_init__` does not run again."""
        boxed, old = fields.boxed_fields(self), self._blueprint
        for name, value in changes.items():
            if name not in boxed:
                raise TypeError(
                    f"{type(self).__name__} has no field {name!r}. Its fields are {list(boxed)}."
                )
            boxed[name] = fields.box_field(type(self), name, value)
        new = fields.blueprint_of(boxed, old.frame, old)
        result: Self = fields.build(type(self), boxed, new)
        return result

    def to_dict(self) -> dict[str, Any]:
        """The fields by name, apart from those that start with an underscore."""
        return {
            name: value
            for name, value in fields.values_of(self).items()
            if not name.startswith("_")
        }


def _noting(post_init: Callable[..., None]) -> Callable[..., None]:
    """A frozen dataclass bypasses __setattr__, so its fields are boxed after __post_init__."""

    @functools.wraps(post_init)
    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> None:
        by_fsdp = called_from(REBUILD_DATACLASS, depth=2)  # the caller of __init__
        given = fields.values_of(self) if by_fsdp else {}
        post_init(self, *args, **kwargs)
        for name, value in given.items():
            if getattr(self, name) is not value and boxes.holds_tensors(value):
                raise StructureError(
                    f"FSDP rebuilds a {type(self).__name__} by calling the class, so __post_init__ "
                    f"would change the field {name!r} a second time. Compute the value before you "
                    "call the class, or keep the result in another attribute."
                )
        fields.record_fields(self)

    __post_init__._notes = True  # type: ignore[attr-defined]
    return __post_init__
