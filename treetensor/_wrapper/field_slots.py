"""A TensorWrapper seen along its batch or its sequence: the slots that cuts and joins act on."""

from collections.abc import Sequence
from typing import Any

from torch.compiler import is_compiling

from treetensor._axes.rows import Rows
from treetensor._axes.slots import (
    ADD,
    DROP,
    HIDE,
    JOIN,
    REVEAL,
    Slot,
    Slots,
    common_size,
    concat_slots,
    first_value,
    leaf_columns,
    slots_along_batch,
)
from treetensor._errors import StructureError
from treetensor._tree.leaves import (
    ARRAYS,
    expand_keys,
    has_own_axes,
    hides_tensors,
    show_path,
    unregistered_error,
)
from treetensor._tree.pairing import check_keys
from treetensor._tree.registry import NODES
from treetensor._tree.walk import Path, is_node, tree_leaves
from treetensor._wrapper import boxes, fields, tuple_checks
from treetensor._wrapper.dataclass_setup import schema_of
from treetensor._wrapper.fields import WrapperBase
from treetensor._wrapper.roles import (
    AUTO,
    BATCH,
    EXCLUDED,
    NAMES,
    SEQUENCE,
    UNDECLARED,
    Declared,
    LostAxes,
    Role,
    infer,
    position,
)


def along_dim(column: Sequence[Any], dim: int, change: str, path: Path) -> Slots:
    """`along` for wrappers: `dim` counts those of the batch and the sequence that are left."""
    frame = _shared_frame(column, path)
    if frame is None:
        choices = {BATCH: BATCH, SEQUENCE: SEQUENCE}
    elif change in (ADD, REVEAL):
        lost = frame.gone if change == ADD else frame.hidden[-1:] or frame.gone
        choices = {len([a for a in frame.live() if a < axis]): axis for axis in lost}
    else:
        choices = dict(enumerate(frame.live()))
    if dim not in choices:
        offers = " or ".join([f"dim={d} for the {NAMES[axis]}" for d, axis in choices.items()])
        raise StructureError(
            f"The {type(column[0]).__name__} at {show_path(path)} has no dim={dim} to "
            f"{'add' if change in (ADD, REVEAL) else 'act on'}. "
            + (f"Use {offers}." if offers else "Work on its tensors, or on the whole batch.")
        )
    return along_axis(column, choices[dim], change, path)


def along_axis(
    column: Sequence[Any], axis: int, change: str, path: Path = (), flat: bool | None = None
) -> Slots:
    """The slots of wrappers along their batch or their sequence. `flat` overrides `_is_flat`."""
    slots, rebuild = _wrapper_slots(column, axis, change, path, flat, UNDECLARED)
    for slot in slots:
        slot.owner = path
    if change in (HIDE, REVEAL):
        lists = [slot for slot in slots if type(slot.values[0]) is Rows]
        if change == HIDE and not is_compiling():
            common_size(slots)
        for slot in lists:
            slot.axis = None
    return slots, rebuild


def _shared_frame(column: Sequence[Any], path: Path) -> LostAxes | None:
    """Rows that were built by hand take the frame of those that were cut from a batch."""
    cls, shared = type(column[0]), None
    for wrapper in column:
        if type(wrapper) is not cls:
            raise _differ(path, column[0], wrapper)
        frame = wrapper._blueprint.frame
        if shared is None:
            shared = frame
        elif frame is not None and (frame.live(), frame.hidden) != (shared.live(), shared.hidden):
            raise StructureError(
                f"The {cls.__name__} wrappers at {show_path(path)} have lost different axes, as a row "
                "and a step of one batch have. Cut them all in the same way."
            )
    return shared


def _wrapper_slots(
    column: Sequence[Any], axis: int, change: str, path: Path, flat: bool | None, outer: Declared
) -> Slots:
    cls, frame = type(column[0]), _shared_frame(column, path)
    opened = [fields.boxed_fields(wrapper) for wrapper in column]
    for wrapper, boxed in zip(column, opened):
        check_keys(opened[0], boxed, path)
        if fields.under_stock_vmap(wrapper, boxed):
            raise StructureError(
                f"The {cls.__name__} at {show_path(path)} is inside torch.func.vmap, which does not say "
                "which axis it took. Map with treetensor.func.vmap to cut or join it there."
            )
    if frame is None and change in (ADD, REVEAL):
        frame = LostAxes(
            {}, (axis,) if change == ADD else (), () if change == ADD else (axis,), False
        )
    elif frame is None:
        frame = LostAxes({}, (), (), _are_flat(cls, opened[0], outer) if flat is None else flat)
    walk = _Walk(cls, frame, BATCH if frame.flat else axis, change, path)
    declared, names = schema_of(cls).axes, list(opened[0])
    parts = []
    for name in names:
        own = declared.get(name, UNDECLARED)
        values = [boxed[name] for boxed in opened]
        parts.append(walk.value(values, (name,), outer if own == UNDECLARED else own))
    after = walk.frame_after()

    def rebuild(values: list[Any]) -> Any:
        boxed = dict(zip(names, values))
        blueprint = fields.blueprint_of(boxed, after, column[0]._blueprint)
        blueprint.ranks = None
        # Where all is 1-D, a join may as well have made one longer row.
        if change in (ADD, JOIN, REVEAL) and not walk.frame.flat:
            blueprint.batched = True
        return fields.build(cls, boxed, blueprint)

    return concat_slots(parts, rebuild)


def _is_flat(wrapper: Any, outer: Declared) -> bool:
    """Whether nothing in a wrapper, nested ones included, has more than one axis."""
    frame = wrapper._blueprint.frame
    return (
        frame.flat
        if frame is not None
        else _are_flat(type(wrapper), fields.boxed_fields(wrapper), outer)
    )


def _are_flat(cls: type, boxed: dict[str, Any], outer: Declared) -> bool:
    declared = schema_of(cls).axes
    for name, value in boxed.items():
        own = declared.get(name, UNDECLARED)
        if own != EXCLUDED and not _is_flat_value(value, outer if own == UNDECLARED else own):
            return False
    return True


def _is_flat_value(value: Any, declared: Declared) -> bool:
    if isinstance(value, WrapperBase):
        return _is_flat(value, declared)
    rank = _rank(value)
    if rank is None:
        parts = tree_leaves(value, _is_unit) if is_node(value) else []
        return all(_is_flat_value(part, declared) for part in parts)
    return rank == 0 or (rank == 1 and declared[SEQUENCE] == AUTO)


def _rank(value: Any) -> int | None:
    """The number of axes of a value that has a role, and None for any other."""
    if isinstance(value, ARRAYS):
        return value.ndim
    if type(value) is Rows or type(value) is list:
        return _as_rows(value).depth
    node = NODES.get(type(value))
    return None if node is None or node.rank is None else node.rank(value)


def _is_unit(value: Any) -> bool:
    return type(value) is list or has_own_axes(value)


def _as_rows(value: Any) -> Rows:
    return value if type(value) is Rows else Rows(boxes.unbox(value))


def _reboxed(values: Sequence[Any]) -> Any:
    return values[0] if values[0].sealed else boxes.box(values[0].value)


def _differ(path: Path, expected: Any, found: Any) -> StructureError:
    kinds = [type(boxes.unbox(value)).__name__ for value in (expected, found)]
    return StructureError(
        f"The wrappers differ at {show_path(path)}: expected a {kinds[0]}, found a {kinds[1]}. "
        "Give them all the same structure."
    )


class _Walk:
    """One pass over the fields of a wrapper, which notes the role of each value as it goes."""

    def __init__(self, cls: type, frame: LostAxes, axis: int, change: str, path: Path) -> None:
        self.frame, self.axis, self.change, self.path = frame, axis, change, path
        self.missing = frame.gone + frame.hidden
        self.roles: dict[Path, Role] = {}
        if change == ADD and axis not in frame.gone:
            problem = "has its {} axis already. Join it with tt.cat"
        elif change == REVEAL and axis not in self.missing:
            problem = "has its {} axis already. Return its tensors instead"
        elif change in (ADD, REVEAL) or axis not in self.missing:
            return
        elif axis in frame.hidden:
            problem = "has no {} axis inside vmap, which maps over it. Cut it outside"
        else:
            problem = "has no {} axis left. Cut with a slice, as in i : i + 1, to keep one"
        raise StructureError(
            f"The {cls.__name__} at {show_path(path)} {problem.format(NAMES[axis])}."
        )

    def frame_after(self) -> LostAxes | None:
        gone = tuple([axis for axis in self.frame.gone if axis != self.axis])
        hidden = tuple([axis for axis in self.frame.hidden if axis != self.axis])
        if self.change == DROP:
            gone += (self.axis,)
        if self.change == HIDE:
            hidden += (self.axis,)
        return LostAxes(self.roles, gone, hidden, self.frame.flat) if gone + hidden else None

    def value(self, column: Sequence[Any], at: Path, declared: Declared) -> Slots:
        first, path = column[0], self.path + at
        known = self.frame.roles.get(at)
        if known is not None and known[2] is None:
            return self.doubted(first, self.entries(column, at, known), at, declared)
        if type(first) is Rows or type(first) is list:
            return self.doubted(first, self.data(column, at, declared), at, declared)
        rank = _rank(first)
        if rank is not None:
            return self.array(column, at, declared, rank)
        if isinstance(first, WrapperBase):
            if declared == EXCLUDED:
                return slots_along_batch(column, None, path)
            return _wrapper_slots(column, self.axis, self.change, path, self.frame.flat, declared)
        if boxes.is_branch(first):
            return self.branch(column, at, declared)
        if first is None or not is_node(first):
            if hides_tensors(first):
                raise unregistered_error(first, path)
            return [Slot(path, [boxes.unbox(value) for value in column], None)], first_value
        found, paths, treedef = leaf_columns(column, _is_unit, path)
        start = len(expand_keys(self.path))
        parts = [self.value(c, expand_keys(p)[start:], declared) for c, p in zip(found, paths)]
        return concat_slots(
            parts, lambda values: treedef.unflatten([boxes.unbox(v) for v in values])
        )

    def branch(self, column: Sequence[Any], at: Path, declared: Declared) -> Slots:
        first = column[0]
        for other in column:
            if type(other) is not type(first):
                raise _differ(self.path + at, first, other)
            check_keys(boxes.entries(first), boxes.entries(other), self.path + at)
        keys = boxes.entries(first)
        parts = [self.value([other[key] for other in column], (*at, key), declared) for key in keys]
        slots, rebuild = concat_slots(parts, lambda values: boxes.like(first, values))
        missed = type(declared[self.axis]) is int and all(slot.axis is None for slot in slots)
        if declared == UNDECLARED or missed:
            tuple_checks.check_tuple_on_cut(first, slots, self.path + at, at[0])
        return slots, rebuild

    def doubted(self, value: Any, found: Slots, at: Path, declared: Declared) -> Slots:
        if self.axis == SEQUENCE and declared == UNDECLARED and at in self.roles:
            tuple_checks.check_entries_on_cut(value, found[0], self.path + at, at[0])
        return found

    def array(self, column: Sequence[Any], at: Path, declared: Declared, ndim: int) -> Slots:
        for other in column[1:]:
            if type(other) is Rows or _rank(other) is None:
                raise _differ(self.path + at, column[0], other)
            if _rank(other) != ndim:
                raise StructureError(
                    f"The values at {show_path(self.path + at)} have {ndim} and {_rank(other)} axes. "
                    "To join a row to a batch, make it a batch first, with tt.stack([row])."
                )
        role = self.frame.roles.get(at)
        if role is None or role[2] != ndim + sum([role[a] is not None for a in self.missing]):
            role = infer(declared, ndim, self.missing)
        if role[2] == 0 and declared == UNDECLARED:
            if self.axis == BATCH and self.change in (DROP, HIDE):
                self.roles[at] = (0, None, 1)  # to `stack`, it is one value of a row
        else:
            self.roles[at] = role
        axis = None
        if role[self.axis] is not None and not (self.frame.flat and role[2] == 0):
            self.check(at, role, role[2] or 0)
            axis = position(role, self.axis, self.missing)
        if isinstance(column[0], ARRAYS):
            return [Slot(self.path + at, column, axis, self.hint(at, axis))], first_value
        return slots_along_batch(column, axis, self.path + at, self.hint(at, axis))

    def data(self, column: Sequence[Any], at: Path, declared: Declared) -> Slots:
        rows = [_as_rows(value) for value in column]
        depth, gone = max([box.depth for box in rows]), self.frame.gone
        if depth == 0:
            named = [axis for axis in (BATCH, SEQUENCE) if type(declared[axis]) is int]
            per_row = len(named) > 0 and all(axis in gone for axis in named)
            if not per_row or all(box.value is None for box in rows):
                return self.passed(rows, at)
        batch, sequence, rank = infer(declared, depth, gone)
        role = (batch, sequence, None)
        if role[self.axis] is not None and role[self.axis] != 0:
            # An empty list does not show how deep it is.
            self.check(at, role, min(rank, 2) if rank > 1 or rows[0].value else 2)
        return self.entries(rows, at, role)

    def entries(self, column: Sequence[Any], at: Path, role: Role) -> Slots:
        """The slot of a list, or of what an int index has left of one."""
        self.roles[at] = role
        rows = [_as_rows(value) for value in column]
        axis = position(role, self.axis, self.frame.gone)
        if axis is None:
            return self.passed(rows, at)
        if self.change == REVEAL and self.axis in self.frame.gone:
            raise StructureError(
                f"vmap cannot add a {NAMES[self.axis]} axis to the Python data at "
                f"{show_path(self.path + at)}. Map over the whole batch, or set that field to None."
            )
        if self.change != ADD or axis > 0:
            for box in rows:
                if box.depth == 0:
                    raise _differ(self.path + at, [], box)
        return [Slot(self.path + at, rows, axis, self.hint(at, axis))], _reboxed

    def passed(self, rows: list[Rows], at: Path) -> Slots:
        if rows[0].sealed:
            return [Slot(self.path + at, rows, None, self.hint(at, None))], _reboxed
        # A list of tensors is compared tensor by tensor.
        return slots_along_batch(
            [box.value for box in rows], None, self.path + at, self.hint(at, None)
        )

    def check(self, at: Path, role: Role, rank: int) -> None:
        own: Any = role[self.axis]
        if not 0 <= own < rank or role[BATCH] == role[SEQUENCE]:
            raise StructureError(
                f"The value at {show_path(self.path + at)} has {rank} axes when batched, which does not "
                f"fit batch={role[BATCH]}, sequence={role[SEQUENCE]}. Declare its axes, "
                f"as in `{at[0]} = tt.field({NAMES[self.axis]}=None)`, or stack rows first."
            )

    def hint(self, at: Path, axis: int | None) -> str:
        name = NAMES[self.axis]
        if axis is not None:
            return (
                f"If that is not its {name} axis, declare `{at[0]} = tt.field({name}=None)`, "
                "or give the right axis there."
            )
        if self.axis == BATCH:
            return f"If it belongs to each row, declare `{at[0]} = tt.field(batch=0)`."
        return "It has no sequence axis, so give each wrapper the same."
