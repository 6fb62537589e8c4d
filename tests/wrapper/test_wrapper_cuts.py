from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal, Normal

import treetensor as tt
from tests.wrappers import Batch, Pair, Text, batch, spell, text

INDICES = [
    0,
    -1,
    np.int64(1),
    torch.tensor(2),
    slice(1, None),
    slice(None, None, 2),
    slice(None, None, -1),
    slice(0, 0),
    [2, 0, 0, -1],
    [],
    range(2),
    [True, False, True],
    np.array([2, 1]),
    np.array([False, True, True]),
    torch.tensor([2, 0, 1]),
    torch.tensor([True, False, False]),
]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_lists_follow_every_index(index):
    w = batch(3, 3)
    chosen = torch.tensor(np.arange(3)[index.numpy() if torch.is_tensor(index) else index].copy())
    rows, steps = w.slice_batch(index), w[index]
    assert rows.ids.equal(w.ids[chosen]) and rows.x.equal(w.x[chosen])
    assert rows.labels.equal(chosen) and rows.names == rows.extra["sources"] == spell(chosen)
    assert steps.ids.equal(w.ids[:, chosen]) and steps.labels.equal(w.labels)
    assert steps.names == w.names
    for result in (rows, steps):
        assert result.tokens == spell(result.ids)
        assert (result.split, result.extra["version"]) == ("train", 2)
    assert tt.tree_index(w, index) == rows and tt.tree_index(w, (slice(None), index)) == steps


def test_rows_are_reordered_kept_and_emptied():
    w = Pair(torch.arange(3), ["p", "q", "r"])
    assert w.slice_batch(torch.tensor([2, 0, 1])).b == ["r", "p", "q"]
    assert w.slice_batch(torch.tensor([0])).b == ["p"]
    assert w.slice_batch([]).b == []
    assert text(2, 3).slice_batch([])[1:].ids.shape == (0, 2)
    assert tt.cat([text(2, 3).slice_batch([]), text(2, 3)]) == text(2, 3)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_select_active(dtype, shape):
    w = Pair(batch(), torch.tensor(0.5))
    kept = w.select_active(torch.tensor([1, 0, 1], dtype=dtype).reshape(shape))
    assert kept.a.labels.tolist() == [0, 2] and kept.b is w.b
    assert kept.a.tokens == [w.a.tokens[0], w.a.tokens[2]]


def test_select_active_on_plain_fields():
    w, mask = batch(3, 3).replace(extra=None), [False, True, True]
    assert w.select_active(mask) == batch(3, 3).slice_batch([1, 2]).replace(extra=None)
    assert declared().select_active(mask).states.shape == (3, 2, 3)
    assert Pair(w.x, torch.tensor(1)).select_active(mask) == Pair(w.x[1:], torch.tensor(1))
    for wrong in (w.replace(names=["p"] * 4), w.replace(x=torch.ones(4))):
        with pytest.raises(tt.StructureError, match="size 4"):
            wrong.select_active(mask)
    with pytest.raises(tt.StructureError, match="no batch axis left"):
        w.slice_batch(0).select_active(mask)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w.select_active([2, 0, 1]), tt.StructureError, "slice_batch"),
        (lambda w: w.select_active([True, False]), tt.StructureError, "2 entries.*has 3"),
        (lambda w: w.select_active(w.ids > 0), tt.StructureError, r"\(3, 4\)"),
        (lambda w: w.slice_batch(3), IndexError, "ids"),
        (lambda w: w[[4]], IndexError, "ids"),
        (lambda w: w[0, 1], tt.StructureError, "one axis at a time"),
        (lambda w: w["ids"], tt.StructureError, "one axis at a time"),
        (lambda w: w[["ids"]], tt.StructureError, "one axis at a time"),
        (lambda w: w[True], tt.StructureError, "one axis at a time"),
        (lambda w: w[torch.ones(2)], tt.StructureError, "float32"),
        (lambda w: w[0][0], tt.StructureError, "no sequence axis left"),
        (lambda w: w.slice_batch(0).slice_batch(0), tt.StructureError, "no batch axis left"),
        (lambda w: tt.unstack(w, 2), tt.StructureError, "dim=1 for the sequence"),
        (lambda w: tt.cat([w, w], -1), tt.StructureError, "no dim=-1"),
        (lambda w: tt.stack([w[0], w[1]]), tt.StructureError, "dim=1 for the sequence"),
        (lambda w: tt.stack([w[0], w.slice_batch(0)]), tt.StructureError, "different axes"),
        (lambda w: tt.cat([w, text(3, 4)]), tt.StructureError, "Batch.*Text"),
        (lambda w: tt.cat([w, w.replace(names=None)]), tt.StructureError, "names"),
        (lambda w: tt.cat([w.replace(names=None), w]), tt.StructureError, "names"),
        (lambda w: tt.cat([w, w.replace(x=None)]), tt.StructureError, "'x'"),
        (lambda w: tt.cat([w, w.replace(names=["p"])]), tt.StructureError, "names.*size 1"),
        (lambda w: tt.cat([w, w.replace(x=w.labels)], 1), tt.StructureError, "3 and 1 axes"),
        (lambda w: tt.cat([w, w[1:]]), tt.StructureError, "tt.pad"),
        (lambda w: tt.cat([w, batch(start=1)], 1), tt.StructureError, "labels.*agree"),
        (lambda w: tt.tree_index(w, ([0, 1], [0, 1])), tt.StructureError, "two steps"),
        (lambda w: w.replace(tokens=[["a"] * 4, ["b"], None])[0], tt.StructureError, "tokens"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(batch())


def test_a_nested_wrapper_is_cut_along_the_same_axis():
    w = Pair(text(3, 3), {"inner": Pair(torch.arange(3), ["p", "q", "r"])})
    assert w.slice_batch(slice(1, None)).a == text(2, 3, start=3)
    # The inner tensors are all 1-D, but they stand beside larger ones.
    assert w[1:].b == w.b and w[1:].a.ids.shape == (3, 2)


def test_axis_0_serves_as_both_where_all_tensors_are_1d():
    w = Pair(Pair(torch.arange(3), torch.tensor(7)), ["p", "q", "r"])
    assert w[1:] == w.slice_batch(slice(1, None))
    assert w[1:] == Pair(Pair(torch.tensor([1, 2]), torch.tensor(7)), ["q", "r"])
    assert tt.stack([w[i] for i in range(3)]).b == w.b
    with pytest.raises(tt.StructureError, match="axis left"):
        w[0].slice_batch(0)


class Declared(tt.TensorWrapper):
    attention: torch.Tensor = tt.field(batch=0, sequence=2)
    states: torch.Tensor = tt.field(batch=1)
    audio: torch.Tensor = tt.field(sequence=-1)
    pooled: torch.Tensor = tt.field(sequence=None)
    positions: torch.Tensor = tt.field(batch=None, sequence=0)
    marks: list = tt.field(batch=None, sequence=0)
    table: torch.Tensor = tt.field(batch=None)
    classes: list = tt.field(static=True)


def declared():
    """Every size is 3, so that a wrong axis raises no error."""
    cube, square = torch.randn(3, 3, 3), torch.randn(3, 3)
    letters = ["p", "q", "r"]
    return Declared(cube, cube + 1, cube + 2, square, torch.arange(3), letters, -square, letters)


def test_declared_axes():
    w = declared()
    assert w[1] == w.replace(
        attention=w.attention[:, :, 1],
        states=w.states[1],
        audio=w.audio[..., 1],
        positions=w.positions[1],
        marks="q",
    )
    assert w.slice_batch(2) == w.replace(
        attention=w.attention[2], states=w.states[:, 2], audio=w.audio[2], pooled=w.pooled[2]
    )
    assert w[1].slice_batch(2) == w.slice_batch(2)[1]
    assert w[1].slice_batch(2).attention.equal(w.attention[2, :, 1])


@pytest.mark.parametrize("dim", [0, 1])
def test_declared_axes_are_joined_again(dim):
    w = declared()
    parts = tt.unstack(w, dim)
    assert tt.stack(parts, dim) == w
    assert tt.stack([tt.stack(tt.unstack(part)) for part in parts], dim) == w
    if dim == 0:
        assert tt.stack([Declared(**part.to_dict()) for part in parts]) == w


def test_a_size_that_contradicts_its_role_shows_the_declaration():
    with pytest.raises(tt.StructureError, match=r"size 5.*`ids = tt.field\(batch=None\)`"):
        batch().replace(ids=torch.ones(5, 4)).slice_batch(0)
    with pytest.raises(tt.StructureError, match=r"`x = tt.field\(sequence=None\)`"):
        batch().replace(x=torch.ones(3, 768))[:2]
    with pytest.raises(tt.StructureError, match=r"2 axes.*sequence=2"):
        declared().replace(attention=torch.ones(3, 3))[0]


def test_a_cut_that_hits_nothing_is_refused():
    class Pooled(tt.TensorWrapper):
        x: torch.Tensor = tt.field(sequence=None)

    with pytest.raises(tt.StructureError, match=r"No field.*sequence"):
        Pooled(torch.ones(2, 3))[0]


def test_constants_must_agree_unless_declared_per_row():
    class Row(tt.TensorWrapper):
        x: torch.Tensor
        title: str | None = tt.field(batch=0)

    with pytest.raises(tt.StructureError, match=r"'p' and 'q'.*`b = tt.field\(batch=0\)`"):
        tt.stack([Pair(torch.ones(2), "p"), Pair(torch.ones(2), "q")])
    for titles, expected in [("pp", ["p", "p"]), ([None, 3], [None, 3]), ([None, None], None)]:
        assert tt.stack([Row(torch.ones(2), title) for title in titles]).title == expected
    assert Row(torch.arange(3), "p")[1:] == Row(torch.tensor([1, 2]), "p")


def test_rows_built_by_hand_stack_with_rows_of_a_batch():
    w = batch()
    first, second, third = tt.unstack(w)
    assert tt.tree_structure(Batch(**first.to_dict())) == tt.tree_structure(first)
    assert tt.stack([Batch(**first.to_dict()), second, Batch(**third.to_dict())]) == w


def test_a_row_keeps_its_roles():
    row = tt.tree_map(lambda x: x + 0, batch(4, 4).slice_batch(1))
    assert row[1:3].x.shape == (2, 2) and row[1:3].tokens == ["t5", "t6"]
    assert row.replace(labels=torch.arange(4))[1:3].labels.tolist() == [1, 2]
    assert tt.cat([row[:1], row[1:]]) == row
    step = batch(4, 4)[1]
    assert step.slice_batch([2]).tokens == ["t9"]


def test_stack_stacks_scalars_only_along_the_batch():
    w = Pair(torch.ones(2, 3), torch.tensor(0.5))
    assert tt.stack(tt.unstack(w)).b.tolist() == [0.5, 0.5]
    assert tt.stack(tt.unstack(w, 1), 1) == w
    assert tt.cat([w, w]).b is w.b


@pytest.mark.parametrize(
    "entries",
    [
        [torch.ones(1), torch.ones(2), None],
        [{"id": 1, "tags": ["a"]}, {"id": 2}, {}],
        [(0, 1), (1, 2), (2, 3)],
        [{"x": torch.ones(1), "s": "p"}, {"x": torch.ones(2)}, "text"],
        [text(1, 2), text(1, 3), text(2, 2)],
    ],
)
def test_a_list_has_one_entry_for_each_row_whatever_it_holds(entries):
    w = Pair(torch.ones(3, 3), entries)
    assert w.slice_batch([2, 0]) == Pair(torch.ones(2, 3), [entries[2], entries[0]])
    assert w.slice_batch(0) == Pair(torch.ones(3), entries[0])
    assert w[:2] == Pair(torch.ones(3, 2), entries)
    assert tt.stack(tt.unstack(w)) == w == tt.cat([w[:1], w.clone()[1:]], 1)
    assert tt.stack([tt.stack(tt.unstack(row)) for row in tt.unstack(w)]) == w
    assert len(tt.tree_leaves(tt.cat([w, w]))) == 2 * len(tt.tree_leaves(w)) - 1


def test_fields_may_hold_other_nodes():
    loc = torch.randn(3, 4)
    nodes = {
        "struct": tt.TensorStruct({"loc": loc, "in": {"n": torch.arange(3)}}),
        "normal": Normal(loc, 1.0),
        "joint": MultivariateNormal(loc, torch.eye(4)),
        "ordered": OrderedDict(loc=loc, names=["p", "q", "r"], version=1),
    }
    w = Pair(text(3, 4), nodes)
    cut = w.slice_batch([2, 0])[1:].b
    for found in (cut["struct"]["loc"], cut["normal"].loc, cut["ordered"]["loc"]):
        assert found.equal(loc[[2, 0], 1:])
    assert cut["joint"].loc.equal(loc[[2, 0]]) and cut["ordered"]["names"] == ["r", "p"]
    assert tt.stack(tt.unstack(w)) == w == tt.stack(tt.unstack(w, 1), 1)


def test_a_plated_field_is_cut_within_its_element():
    x = torch.randn(3, 3, 3)
    w = Pair(tt.tag(x, "model"), spell(torch.arange(9).reshape(3, 3)))
    assert tt.untag(w.slice_batch([2])[1:].a, "model").equal(x[:, [2], 1:])
    inside = tt.vmap(lambda w: w.slice_batch([2])[1:])(w)
    assert inside == w.slice_batch([2])[1:]


def test_tree_where_takes_whole_rows():
    a, b = batch(), batch(start=100)
    mixed = tt.tree_where(torch.tensor([True, False, True]), a, b)
    assert mixed == tt.stack([a.slice_batch(0), b.slice_batch(1), a.slice_batch(2)])
    assert tt.tree_where(False, a, b) == b
    with pytest.raises(tt.StructureError, match="by row"):
        tt.tree_where(a.ids > 1, a, b)


def test_gradients_flow_through_cuts_and_joins():
    def loss(x):
        w = Text(x, spell(torch.arange(6).reshape(2, 3)))
        return tt.cat([w.select_active([0, 1])[1:], w[:2]]).ids.sum()

    assert torch.func.grad(loss)(torch.ones(2, 3)).tolist() == [[1, 1, 0], [1, 2, 1]]
