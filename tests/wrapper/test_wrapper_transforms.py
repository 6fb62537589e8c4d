import dataclasses
import pickle

import pytest
import torch

import treetensor as tt
from tests.wrappers import Batch, Pair, Text, batch, spell, text
from treetensor import func
from treetensor._axes import rows
from treetensor._wrapper import fields


def doubled(w):
    return w.replace(x=2 * w.x)


STEPS = {
    "replace": doubled,
    "tree_map": lambda w: tt.tree_map(torch.add, w, doubled(w)),
    "to": lambda w: w.to(torch.float64).detach().clone(),
    "shift": lambda w: (w[:-1], w[1:]),
    "row": lambda w: w.slice_batch(1)[1:],
    "sort": lambda w: w.slice_batch(w.labels.argsort(descending=True)),
    "select_active": lambda w: w.select_active(w.labels % 2),
    "cat": lambda w: tt.cat([w, doubled(w)]),
    "restack": lambda w: tt.stack(tt.unstack(w)[::-1]),
    "where": lambda w: tt.tree_where(w.labels % 2 == 0, w, w.slice_batch([2, 1, 0])),
    "pad": lambda w: tt.pad([tt.cat([Text(w.ids, w.tokens)])[i:] for i in (0, 1)]),
    "construct": lambda w: Text(w.ids + 0, w.tokens),
    "construct_unannotated": lambda w: Pair(w.ids + 0, w.tokens),
    "dataclasses_replace": lambda w: dataclasses.replace(w, x=2 * w.x),
    "stock_vmap": lambda w: torch.func.vmap(doubled)(w),
    "func_vmap": lambda w: func.vmap(lambda row: doubled(row)[1:])(w),
    "func_grad": lambda w: func.grad(lambda w: w[1:].x.square().sum())(w),
}


@pytest.mark.parametrize("name", STEPS)
def test_new_strings_come_out_with_no_recompile(name, compiled, request):
    step = compiled(STEPS[name])
    for start in (0, 101):
        assert step(batch(start=start)) == STEPS[name](batch(start=start))
    if name in ("construct_unannotated", "dataclasses_replace"):
        reason = "torch 2.11 compiles again for each string whose type it has looked at"
        request.applymarker(pytest.mark.xfail(torch.__version__ < "2.12", reason=reason))
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("step", [lambda w: w[1:], lambda w: Text(w.ids + 0, w.tokens)])
def test_new_lengths_recompile_only_as_tensors_do(step, compiled):
    fast = compiled(step)
    for length in range(4, 9):
        assert fast(text(3, length)) == step(text(3, length))
    assert len(compiled.graphs) == 2


def test_an_output_may_be_fed_back_for_long(compiled):
    step = compiled(lambda w: w.slice_batch(torch.arange(3).roll(1)))
    w = batch()
    for _ in range(1201):
        w = step(w)
    assert pickle.loads(pickle.dumps(w)) == batch().slice_batch([2, 0, 1])
    assert len(compiled.graphs) <= 2


def test_an_output_is_an_ordinary_wrapper(compiled):
    step = compiled(doubled)
    w = step(batch())
    w.names = ["p", "q", "r"]
    w.extra["weights"] = torch.zeros(3)
    assert dataclasses.asdict(w)["tokens"] == spell(w.ids)
    assert step(w).names == ["p", "q", "r"] and not step(w).extra["weights"].any()


def test_a_later_write_to_the_index_does_not_reach_the_lists(compiled):
    index = torch.tensor([2, 0])
    w = compiled(Batch.slice_batch)(batch(), index)
    index.zero_()
    assert w.names == ["t2", "t0"]


def edit(w):
    w.tokens[0][0], w.names[0], w.extra["sources"], w.extra["version"] = "x", "y", list("pqr"), 3
    return w


def cut(w):
    return w[:2].slice_batch(slice(2))


def edit_between_cuts(w):
    first = cut(w)
    return first, cut(edit(w))


def edit_a_cut(w):
    first = w.slice_batch(slice(3))[:3]
    return first[:1].slice_batch(slice(1)), edit(first)[:1], first.extra["version"]


def test_edits_around_a_compiled_cut(compiled):
    step, w = compiled(cut), batch()
    before = step(w)
    after = step(edit(w))
    assert before == cut(batch()) and after == cut(edit(batch()))
    once = step(batch())
    twice = step(once)
    once.tokens[0][0] = "x"
    assert twice == cut(batch())


@pytest.mark.parametrize("step", [edit_between_cuts, edit_a_cut])
def test_edits_within_compiled_code(step, compiled):
    given, expected = batch(), batch()
    assert compiled(step)(given) == step(expected) and given == expected


def test_compiled_code_cannot_read_a_cut_of_what_it_has_edited_since(compiled):
    with pytest.raises(Exception, match="Read the cut first"):
        compiled(lambda w: edit_between_cuts(w)[0].names)(batch())


@pytest.mark.parametrize("start", [[], [None, None]])
def test_a_list_that_is_filled_later(start, compiled):
    w = Pair(text(2, 3).ids, list(start))
    w.b[:] = spell(w.a)
    assert w[1:].b == compiled(lambda w: w[1:])(w).b == spell(w.a[:, 1:])
    w.b[:] = [torch.ones(1), torch.ones(1)]
    assert w.to(torch.float64).b[1].dtype == torch.float64


DEFERRED = {
    **STEPS,
    "longer": lambda w: tt.cat([w, w[1:]], dim=1),
    "flatten": lambda w: tt.tree_unflatten(*tt.tree_flatten(w)[::-1]),
}


@pytest.mark.parametrize(
    "name", [x for x in DEFERRED if x != "pad" and "_replace" not in x and "construct" not in x]
)
def test_deferring_in_plain_python_opens_no_box(name, monkeypatch):
    opened = []

    def shut(value):
        if type(value) is dict:
            return {key: shut(part) for key, part in value.items()}
        if type(value) is not rows.Rows or not value.depth:
            return value
        return rows.Rows(
            None, True, (lambda _: opened.append(1) or value.value, [], ()), value.depth
        )

    with monkeypatch.context() as patched:
        patched.setattr(rows.defers_rows, "__code__", (lambda: True).__code__)
        w = fields.with_fields(batch(), shut(fields.boxed_fields(batch())))
        result = DEFERRED[name](w)
        assert not opened
        assert w[1:].tokens == batch()[1:].tokens and opened
    assert result == DEFERRED[name](batch())


def test_compiled_code_that_reads_the_data_sees_the_new_values(compiled):
    step = compiled(lambda w: w.a * len(w[1:].b[0]))
    for word in ("one", "three"):
        assert step(Pair(torch.ones(2), ["p", word])).tolist() == [len(word)] * 2


def test_a_short_list_from_compiled_code_raises_when_read(compiled):
    w = compiled(lambda w: w.slice_batch(slice(1)))(batch().replace(names=["p", "q"]))
    with pytest.raises(tt.StructureError, match=r"names.*size 2.*has 3"):
        _ = w.names


def test_a_list_of_tensors_is_cut_in_compiled_code(compiled):
    def step(x):
        return tt.tree_map(torch.neg, Pair(x, [x[0], x[1, :1]]).slice_batch(slice(1, 2)))

    x = torch.randn(2, 2)
    assert compiled(step)(x) == Pair(-x[1:], [-x[1, :1]])


def test_export():
    class Model(torch.nn.Module):
        def forward(self, w):
            return doubled(w)[1:]

    program = torch.export.export(Model(), (batch(),))
    assert program.module()(doubled(batch())) == doubled(doubled(batch()))[1:]


def test_stock_transforms():
    w = Pair(torch.tensor([1.0, 2.0]), ["p", "q"])

    def cubes(w):
        return w.a.pow(3).sum()

    assert torch.func.grad(cubes)(w) == Pair(3 * w.a**2, w.b)
    assert torch.func.hessian(cubes)(w).a.a.equal(torch.diag(6 * w.a))
    assert torch.func.jacrev(lambda w: w[1:])(w).a.a.tolist() == [[0, 1]]
    assert torch.func.jvp(cubes, (w,), (w,))[1] == 27


@pytest.mark.parametrize(
    "cut",
    [
        lambda w: w[1:],
        lambda w: tt.tree_map(torch.neg, doubled(w)).slice_batch(0),
        lambda w: func.grad(lambda w: w[1:].x.sum())(w),
    ],
)
def test_a_cut_under_stock_vmap_points_to_ours(cut):
    with pytest.raises(tt.StructureError, match=r"treetensor\.func\.vmap"):
        torch.func.vmap(cut)(batch(4, 4))


def test_a_wrapper_that_stock_vmap_returned_or_left_alone_can_be_cut():
    w = batch()
    assert torch.func.vmap(doubled)(w)[1:] == doubled(w)[1:]
    scaled = torch.func.vmap(lambda w, s: w.replace(x=s * w.x)[1:].x, (None, 0))(w, torch.ones(2))
    assert scaled.equal(w.x[:, 1:].expand(2, -1, -1, -1))


@pytest.mark.parametrize("index", [slice(1, 3), 2, [3, 0]], ids=str)
def test_a_cut_inside_our_vmap_hits_the_axis_that_it_names(index):
    w = batch(4, 4)
    assert func.vmap(lambda row: row[index])(w) == w[index]
    steps = func.vmap(lambda step: step.slice_batch(index), 1, 0 if index == 2 else 1)(w)
    assert steps == w.slice_batch(index)
    with pytest.raises(tt.StructureError, match="no batch axis inside vmap"):
        func.vmap(lambda row: row.slice_batch(index))(w)


def test_our_vmap_nests_and_follows_declarations():
    class Scaled(tt.TensorWrapper):
        x: torch.Tensor = tt.field(batch=1, sequence=0)
        scale: torch.Tensor = tt.field(batch=None)

    w = batch(4, 4)
    assert func.vmap(func.vmap(doubled))(w) == doubled(w)
    s = Scaled(torch.randn(3, 3), torch.randn(3))
    assert func.vmap(lambda s: s.replace(x=s.x * s.scale))(s).x.equal(s.x * s.scale[:, None])


def test_per_example_gradients_keep_their_tokens():
    w = batch()
    grads = func.vmap(func.grad(lambda row: row[1:].x.square().sum()))(w)
    assert grads.ids is None and grads.tokens == w.tokens
    assert grads[1:].x.equal(2 * w.x[:, 1:]) and not grads[0].x.any()


def test_lists_cannot_follow_a_mapped_index():
    with pytest.raises(tt.StructureError, match="cannot follow"):
        func.vmap(lambda row, i: row[i])(text(2, 3), torch.tensor([[0], [1]]))


def test_a_list_of_tensors_stays_whole_under_vmap():
    w = Pair(torch.ones(2, 2), [torch.ones(1), torch.ones(3)])
    assert func.vmap(lambda row: row[1:])(w) == w[1:]


def test_vmap_checks_the_lists():
    with pytest.raises(tt.StructureError, match="names"):
        func.vmap(doubled)(batch().replace(names=["p"]))
