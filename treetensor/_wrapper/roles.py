"""Which axis of a field is the batch, and which the sequence.

A `Declared` pair is what a field says about its batch and its sequence axis: each is an int, None
or `AUTO`. A `Role` is what follows for one value: those two axes and its number of axes, which is
None for a list. All are counted in the batched form.

A wrapper that has lost an axis cannot tell the roles from its shapes: one step of `ids` looks like
`labels`. So it carries a `LostAxes` with the roles that it had.
"""

import dataclasses
from typing import Any

from treetensor._errors import StructureError
from treetensor._tree.walk import Path

BATCH, SEQUENCE, RANK = 0, 1, 2  # positions in a `Role`; the first two also name the axes
NAMES = ("batch", "sequence")
AUTO = "auto"

Declared = tuple[Any, Any]
UNDECLARED: Declared = (AUTO, AUTO)
EXCLUDED: Declared = (None, None)
Role = tuple[Any, Any, int | None]


def field(
    *,
    batch: int | str | None = AUTO,
    sequence: int | str | None = AUTO,
    sequence_name: str | None = None,
    static: bool = False,
    **options: Any,
) -> Any:
    """Declare the axes of a `TensorWrapper` field.

    Args:
        batch: The batch axis in the batched form, or None if all rows share the value. With
            `batch=0`, a Python value that differs between rows is stacked into a list.
        sequence: The sequence axis in the batched form, or None. By default it is the first axis
            beside the batch, and a field with no batch axis has none.
        sequence_name: Gives the field a sequence of its own, such as a source beside a target. The
            fields of one name share a length, which `pad` finds for each name. Cuts and joins of
            the wrapper's sequence, such as `w[1:]`, leave these fields whole.
        static: Whether the value is part of the structure. If so, it is never cut, and holds no
            tensor.
        **options: Passed to `dataclasses.field`, such as `default`.

    Returns:
        A dataclass field, to assign in the body of the class.

    Raises:
        TypeError: If an axis is not an int or None, or `sequence_name` is not a str.
        StructureError: If the batch and the sequence are one axis, a static field has an axis, or a
            field with no sequence has a `sequence_name`.

    >>> class Step(tt.TensorWrapper):
    ...     attention: torch.Tensor = tt.field(batch=0, sequence=2)
    ...     positions: torch.Tensor = tt.field(batch=None, sequence=0)
    ...     classes: list = tt.field(static=True, default_factory=list)
    >>> Step(torch.ones(2, 8, 5), torch.arange(5))[:3]
    Step(attention=float32[2, 8, 3], positions=int64[3], classes=[])
    """
    for name, axis in zip(NAMES, (batch, sequence)):
        if not (axis is None or axis == AUTO or type(axis) is int):
            fix = f" To name a sequence, use sequence_name={axis!r}." * isinstance(axis, str)
            raise TypeError(f"{name} must be an axis number or None, not {axis!r}.{fix}")
    if static and (type(batch) is int or type(sequence) is int):
        raise StructureError("A static field has no axes. Remove static=True, or the axes.")
    if type(sequence) is int and sequence == (0 if batch == AUTO else batch):
        raise StructureError(
            f"Axis {sequence} cannot be both the batch and the sequence. Say where the batch is, "
            f"as in tt.field(batch=None, sequence={sequence})."
        )
    if static or (batch is None and sequence == AUTO):
        batch, sequence = EXCLUDED
    if not (sequence_name is None or isinstance(sequence_name, str)):
        raise TypeError(f"sequence_name must be a str, not {sequence_name!r}.")
    if sequence_name is not None and sequence is None:
        raise StructureError(
            f"The field has no sequence to name {sequence_name!r}. Give it one, as in "
            "tt.field(batch=None, sequence=0, ...), or remove sequence_name."
        )
    declared = {"axes": (batch, sequence), "sequence_name": sequence_name, "static": static}
    metadata = {**(options.pop("metadata", None) or {}), **declared}
    return dataclasses.field(metadata=metadata, **options)


class LostAxes:
    """What a wrapper remembers after an int index, `unstack` or on entering `func.vmap`.

    Attributes:
        roles: The role of each value, by its path within the wrapper.
        gone: The axes that were indexed away, in that order.
        hidden: The axes that vmap took from the tensors. Lists still have them.
        flat: Whether all tensors were 1-D, so that the batch served as the sequence too.
    """

    __slots__ = ("flat", "gone", "hidden", "roles")

    def __init__(
        self, roles: dict[Path, Role], gone: tuple[int, ...], hidden: tuple[int, ...], flat: bool
    ) -> None:
        self.roles, self.gone, self.hidden, self.flat = roles, gone, hidden, flat

    def live(self) -> list[int]:
        """The axes that are left, in the order that `dim` counts them."""
        missing = self.gone + self.hidden
        return [] if self.flat and missing else [a for a in (BATCH, SEQUENCE) if a not in missing]


def infer(declared: Declared, ndim: int, missing: tuple[int, ...]) -> tuple[Any, Any, int]:
    """The role of a value that has `ndim` axes now, and lacks the `missing` ones."""
    batch, sequence = declared
    rank = ndim + (1 if BATCH in missing and batch is not None else 0)
    if SEQUENCE in missing and sequence is not None and (rank > 0 or sequence != AUTO):
        rank += 1
    if batch == AUTO:
        batch = 0 if rank > 0 else None
    if batch is not None and -rank <= batch < 0:
        batch += rank
    if sequence == AUTO:
        sequence = None if rank < 2 else 1 if batch == 0 else 0
    if sequence is not None and -rank <= sequence < 0:
        sequence += rank
    return batch, sequence, rank


def position(role: Role, axis: int, missing: tuple[int, ...]) -> int | None:
    """Where the batch or sequence axis stands, or would stand, in a value that lacks `missing`."""
    own, other = role[axis], role[1 - axis]
    if own is None:
        return None
    return int(own - 1 if 1 - axis in missing and other is not None and other < own else own)
