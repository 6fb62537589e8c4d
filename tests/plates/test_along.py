"""The calls that cut, join, rename, group and scan along a plate, against plain torch."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import distributions as D
from torch.testing import assert_close as close

import treetensor as tt
from tests.jit.support import check, normals
from tests.wrappers import text
from treetensor import func
from treetensor.estimators import Enumerate, Pathwise

GROUP, OF_ROW = tt.Plate("a", 4), torch.tensor([3, 0, 3, 1, 0])
MASK = torch.tensor([True, False, True, True, False])
MEMBERS = torch.eye(4)[OF_ROW].T


def running(tree, reverse=False):
    return tt.scan(lambda count, x: (count + 1, x), torch.tensor(0), tree, "row", reverse)[1]


# Each call on a tree with the plates row and model; its result's plates; and the same on axes.
CALLS = {
    "rename": (lambda t: tt.rename(t, row="a"), "a model", lambda x: x),
    "swap": (lambda t: tt.rename(t, row="model", model="row"), "model row", lambda x: x),
    "int": (lambda t: tt.take(t, "row", -2), "model", lambda x: x[-2]),
    "slice": (lambda t: tt.take(t, "row", slice(1, None, 2)), "row model", lambda x: x[1::2]),
    "one": (lambda t: tt.take(t, "row", slice(4, 9)), "row model", lambda x: x[4:]),
    "back": (lambda t: tt.take(t, "row", slice(None, None, -1)), "row model", lambda x: x.flip(0)),
    "list": (lambda t: tt.take(t, "row", [4, -1, 0]), "row model", lambda x: x[[4, 4, 0]]),
    "mask": (lambda t: tt.take(t, "row", MASK), "row model", lambda x: x[MASK]),
    "stack": (lambda t: tt.stack([t, t], "a"), "a row model", lambda x: torch.stack([x, x])),
    "cat": (
        lambda t: tt.cat([t, tt.take(t, "row", [1])], "row"),
        "row model",
        lambda x: torch.cat([x, x[1:2]]),
    ),
    "unstack": (lambda t: tt.unstack(t, "model")[1], "row", lambda x: x[:, 1]),
    "merge": (
        lambda t: tt.merge_plates(t, ("row", "model"), "a"),
        "a",
        lambda x: x.flatten(0, 1),
    ),
    "segment_sum": (
        lambda t: tt.segment_sum(t, "row", tt.tag(OF_ROW, "row"), GROUP),
        "a model",
        lambda x: torch.einsum("gr,rme->gme", MEMBERS, x),
    ),
    "scan": (running, "row model", lambda x: x),
}
each_call = pytest.mark.parametrize(("call", "names", "plain"), CALLS.values(), ids=CALLS)


class Pair(tt.TensorWrapper):
    x: torch.Tensor
    y: torch.Tensor


@each_call
def test_calls_match_torch_on_each_kind_of_node(call, names, plain):
    x = torch.randn(5, 2, 3)
    for make, read in [
        (lambda x: {"x": x, "name": "a"}, lambda t: t["x"]),
        (lambda x: tt.TensorStruct({"x": x}), lambda t: t["x"]),
        (lambda x: Pair(x, x + 1), lambda t: t.x),
        (lambda x: D.Normal(x, 1.0, validate_args=False), lambda t: t.mean),
    ]:
        found = read(call(tt.tag(make(x), "row", "model")))
        close(tt.untag(found, *names.split()), plain(x))


@each_call
def test_calls_under_transforms(call, names, plain):
    def ours(x):
        return tt.untag(call(tt.tag(x, "row", "model")), *names.split())

    xs = torch.randn(2, 5, 2, 3)
    close(*[func.grad(lambda x, f=f: f(x).sin().sum())(xs[0]) for f in (ours, plain)])
    close(func.vmap(ours)(xs), torch.stack([plain(x) for x in xs]))
    check(ours, normals((5, 2, 3)))


@each_call
def test_calls_on_a_value_that_is_constant_along_the_plate(call, names, plain):
    x = torch.randn(1, 2, 3)
    value = tt.deterministic(lambda rows, x: x)(tt.tag(torch.ones(5), "row"), tt.tag(x[0], "model"))
    close(tt.untag(call(value), *names.split()), plain(x.expand(5, 2, 3)))


@each_call
def test_calls_keep_nothing_alive(call, names, plain):
    x = torch.randn(5, 2, 3, requires_grad=True)
    reference = weakref.ref(x)
    gc.disable()
    try:
        call(tt.tag(x, "row", "model"))
        del x
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["rename", "swap", "int", "slice", "one", "unstack", "merge"])
def test_views(name):
    x = torch.randn(5, 2, 3)
    (leaf,) = tt.tree_leaves(CALLS[name][0](tt.tag(x, "row", "model")))
    assert leaf.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()


@each_call
def test_no_call_hides_a_draw_from_its_weights(call, names, plain):
    plates = [tt.Plate("row", 5), tt.Plate("model", 2)]
    z = tt.sample("z", D.Bernoulli(0.25), Enumerate(), plates=plates)
    if names == "a row model":
        assert tt.expectation(call(z.value), z) == 5
    else:
        with pytest.raises(tt.PlateError, match=r"draw 'z'|stands for two plates"):
            tt.expectation(call(z.value), z)
    shared = tt.sample("z", D.Bernoulli(0.25), Enumerate(), plates=())
    x = torch.rand(5, 2, 1)
    cost = call(tt.tag(x, *plates) * shared.value).sum()
    close(tt.expectation(cost, shared), plain(x).sum() / 4)


def test_a_renamed_slice_of_a_pathwise_draw():
    z = tt.sample("z", D.Normal(0.0, 1.0), Pathwise(3), plates=[tt.Plate("row", 5)])
    steps = tt.take(z.value, "row", slice(1, None)) * tt.take(z.value, "row", slice(-1))
    steps = tt.rename(steps, row="step")
    x = tt.untag(z.value, "z", "row")
    close(tt.expectation(steps, z), (x[:, 1:] * x[:, :-1]).sum(1).mean())


def test_other_spellings_of_an_index():
    x = torch.randn(5)
    rows = tt.tag(x, "row")
    for index in (MASK.tolist(), MASK.numpy(), tt.tag(MASK, "row"), list(np.array([0, 2, 3]))):
        close(tt.untag(tt.take(rows, "row", index)), x[MASK])
    for index in ([], slice(3, 1), MASK & False):
        assert tt.take(rows, "row", index).plates == (tt.Plate("row", 0),)
    assert tt.take(rows, "row", np.int64(1)) == x[1]


def test_segment_sum_with_an_index_for_each_model():
    index, x = torch.randint(4, (5, 2)), torch.randn(5, 3)
    tree = tt.tag({"x": x, "count": MASK}, "row")
    found = tt.segment_sum(tree, "row", tt.tag(index, "row", "model"), GROUP)
    found, members = tt.untag(found, "a", "model"), torch.eye(4)[index]
    close(found["x"], torch.einsum("rmg,re->gme", members, x))
    close(found["count"], members[MASK].sum(0).T.long())
    ones = tt.tag(torch.ones(1024, dtype=torch.bfloat16), "row")
    assert tt.untag(tt.segment_sum(ones, "row", ones.long() - 1, tt.Plate("row", 1))) == 1024


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_is_a_loop(reverse):
    x, rate = torch.randn(5, 2), torch.rand(2)
    xs = {"x": tt.tag(x, "row", "model"), "rate": tt.tag(rate, "model")}
    init = tt.tag(torch.zeros(2), "model")
    last, ys = tt.scan(lambda c, t: (c * t["rate"] + t["x"], c), init, xs, "row", reverse)
    carry, expected = torch.zeros(2), torch.zeros(5, 2)
    for i in reversed(range(5)) if reverse else range(5):
        carry, expected[i] = carry * rate + x[i], carry
    close((tt.untag(last), tt.untag(ys, "row", "model")), (carry, expected))
    _, counts = tt.scan(lambda c, _: (c + 1, c), torch.tensor(0), None, GROUP)
    close(tt.untag(counts, "a"), torch.arange(4))
    assert tt.scan(lambda c, _: (c + 1, None), torch.tensor(0), None, GROUP) == (4, None)
    assert tt.scan(lambda c, _: (c + 1, "a"), torch.tensor(0), None, GROUP) == (4, "a")


@pytest.mark.parametrize("name", ["rename", "slice", "list", "cat", "merge", "segment_sum", "scan"])
def test_calls_compile(name, compiled):
    (call, names, plain), x = CALLS[name], torch.randn(5, 2, 3)
    ours = compiled(lambda x: tt.untag(call(tt.tag(x, "row", "model")), *names.split()))
    close(ours(x), plain(x))


def test_totals_are_kept_or_asked_for():
    x = tt.tag(torch.ones(5, 2), tt.Plate("row", 5, total=50), "model")
    for name in ("rename", "swap", "back", "merge", "scan"):
        assert tt.expectation(CALLS[name][0](x)) == 100
    assert tt.expectation(tt.take(x, "row", tt.tag(OF_ROW, "row"))) == 100
    for name in ("slice", "list", "mask", "segment_sum"):
        with pytest.raises(tt.PlateError, match="would lose the total"):
            CALLS[name][0](x)
    with pytest.raises(tt.PlateError, match=r"Plate\('row', 10, total="):
        tt.cat([x, x], "row")
    assert tt.expectation(tt.cat([x, x], tt.Plate("row", 10, total=50))) == 100
    groups = tt.Plate("a", 4, total=40)
    assert tt.expectation(tt.segment_sum(x, "row", tt.tag(OF_ROW, "row"), groups)) == 100


@each_call
def test_a_wrong_name_lists_the_plates(call, names, plain):
    with pytest.raises(tt.PlateError, match=r"the plates are \{'a': 5, 'b': 2\}"):
        call(tt.tag(torch.ones(5, 2), "a", "b"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tt.rename(x, row="model"), "second plate 'model'"),
        (lambda x: tt.rename(x, row="a", model="a"), "named twice"),
        (lambda x: tt.merge_plates(x, ["row"], "model"), "second plate 'model'"),
        (lambda x: tt.merge_plates(x, [], "a"), "no names"),
        (lambda x: tt.stack([x, x], GROUP), "of size 2"),
        (lambda x: tt.take(x, "row", 5), "from -5 to 4"),
        (lambda x: tt.take(x, "row", [0, -6]), "from -5 to 4"),
        (lambda x: tt.take(x, "row", MASK[1:]), "each of the 5 elements"),
        (lambda x: tt.take(x, "row", x > 0), "no other plate"),
        (lambda x: tt.segment_sum(x, "row", OF_ROW, GROUP), "tagged index"),
        (lambda x: tt.segment_sum(x, "row", tt.tag(OF_ROW, "row"), "a"), "with its size"),
        (lambda x: tt.segment_sum(x, "row", tt.tag(OF_ROW + 1, "row"), GROUP), "outside"),
        (lambda x: tt.segment_sum(x, "row", x.long(), tt.Plate("model", 2)), "second plate"),
        (lambda x: tt.unstack(tt.tag(text(3, 2), "row"), "row"), "only its tensors"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tt.PlateError, match=message):
        call(tt.tag(torch.ones(5, 2), "row", "model"))


def test_calls_match_xarray():
    x = tt.tag(torch.randn(5, 2), "row", "model")
    array = tt.to_xarray(x)
    groups = array.assign_coords(a=("row", OF_ROW.numpy())).groupby("a").sum()
    for found, expected in [
        (tt.take(x, "row", slice(-3, None)), array.isel(row=slice(-3, None))),
        (tt.take(x, "row", [-1, 2]), array.isel(row=[-1, 2])),
        (x - tt.rename(x, row="a"), array - array.rename(row="a")),
        (tt.merge_plates(x, ("model", "row"), "a"), array.stack(a=("model", "row"))),
        (CALLS["segment_sum"][0](x), groups.reindex(a=range(4), fill_value=0)),
    ]:
        close(tt.untag(found, *expected.dims), torch.tensor(expected.values))


def test_cat_passes_on_only_what_agrees():
    x = tt.tag(torch.ones(2), "row")
    assert tt.cat([(x, torch.tensor(1))] * 2, "row")[1] == 1
    with pytest.raises(tt.StructureError, match="must agree"):
        tt.cat([(x, torch.tensor(1)), (x, torch.tensor(2))], "row")


def test_pickles_of_the_functions_load():
    assert pickle.loads(pickle.dumps(tt.stack)) is tt.stack
    stack = pickle.loads(b"ctreetensor._tree.join\nstack\n.")
    assert stack is tt.stack


def test_marginals_sum_to_expected_counts():
    x = torch.randn(5)
    z = tt.sample("z", D.Bernoulli(0.5), Enumerate(), plates=[tt.Plate("site", 5)])
    posterior = tt.marginals(z.value * tt.tag(x, "site"), z)["z"]
    close(tt.untag(posterior.sum("site")), torch.stack([(-x).sigmoid().sum(), x.sigmoid().sum()]))
    for mixed in (posterior * z.value, z.value * posterior):
        with pytest.raises(tt.PlateError, match="would mix the rows"):
            mixed.sum("site")
