"""What both renderers say about a tree."""

import dataclasses

import numpy as np
import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as D

import treetensor as tt
from tests.corpus import CORPUS, Box, Layer, Pair
from tests.display.support import folding, plain
from tests.distributions.table import EVERYTHING, raw
from treetensor import func
from treetensor._tree.describe import describe

MARKUP = "</script><img src=x>&amp;<!--"


class Holder(tt.TensorWrapper):
    held: object


def nodes():
    x = tt.tag(torch.randn(5, 3), "data")
    return [
        tt.TensorStruct({"a": torch.randn(3), "q": D.Normal(torch.randn(3), 1.0)}),
        Holder({"x": torch.randn(3), "tokens": ["a", "b", "c"]}),
        x,
        tt.MultiFrameTensor(x, torch.randn(3)),
        tt.stack([tt.sample("z", D.Normal(x, 1.0))] * 3),
    ]


@pytest.mark.parametrize("name", CORPUS)
def test_each_array_of_the_corpus_is_described(render, name):
    tree = CORPUS[name]()
    text = render(Holder(tree)).text
    leaves = tt.tree_leaves([tree.value] if name == "draws" else tree, tt.is_plated)
    assert "Holder(" in text
    assert all(describe(leaf) in text for leaf in leaves)


@pytest.mark.parametrize("name", EVERYTHING)
def test_each_distribution_shows_its_parameters(name):
    q = EVERYTHING[name](raw(2))
    for shown in (q, tt.tree_map(torch.clone, q)):
        text = plain(Holder(shown)).text
        assert f"{type(q).__name__}(" in text
        assert f"{tt.tree_paths(q)[0][0]}=" in text
        assert "tensor(" not in text


def test_nodes_show_their_keys_and_constants(render):
    policy = D.Independent(D.Normal(torch.zeros(2), torch.ones(2)), 1)
    tree = [Layer(torch.ones(2), None, "first"), Pair(policy, Box("b", torch.tensor(7))), {3: 4.5}]
    text = render(Holder(tree)).text
    for part in ("weight=float32[2]", "bias=None", "name='first'", "left=Independent(", "3: 4.5"):
        assert part in text
    assert "reinterpreted_batch_ndims=1" in text
    assert "right=Box(" in text


def test_a_draw_and_a_subsample_show_their_plates(render):
    x = tt.tag(torch.zeros(5), tt.Plate("data", 5, total=1797))
    text = render(tt.sample("z", D.Normal(x, 1.0))).text
    assert "plate=Plate('z', 1, kind='sample')" in text
    assert "'data' has total=1797" in text


def test_a_field_without_repr_is_left_out(render):
    class Login(tt.TensorWrapper):
        ids: torch.Tensor
        secret: str = dataclasses.field(default="hunter2", repr=False)

    text = render(Login(torch.ones(2))).text
    assert "ids=" in text
    assert "hunter2" not in text


def _with_field():
    holder = Holder(torch.ones(2))
    setattr(holder, MARKUP, torch.ones(2))
    return holder


MARKED = {
    "key": lambda: tt.TensorStruct({MARKUP: {MARKUP: torch.ones(9)}}),
    "field": _with_field,
    "class": lambda: type(MARKUP, (Holder,), {})(torch.ones(2)),
    "plate": lambda: tt.tag(torch.ones(9, 2), MARKUP),
    "draw": lambda: tt.sample(MARKUP, D.Normal(torch.zeros(9), 1.0), tt.estimators.Pathwise(2)),
    "token": lambda: Holder([[MARKUP, "b"]]),
    "constant": lambda: Holder(MARKUP),
}


@pytest.mark.parametrize("place", MARKED)
def test_markup_stays_text(render, place):
    node = MARKED[place]()
    page = render(node)
    assert MARKUP in page.text
    assert "img" not in page.tags
    assert "<img" not in node._repr_html_()


@given(st.text("<>&\"'/{}\\ a\né", min_size=1, max_size=12))
def test_any_name_stays_text(name):
    node = tt.TensorStruct({name: tt.tag(torch.ones(9), name)})
    for render in (folding, plain):
        assert render(node).text.count(repr(name)) == 2
    assert len(folding(node).pictures) == 1


@pytest.mark.parametrize(
    ("array", "summary"),
    [
        (torch.tensor(2.5), "2.5"),
        (torch.tensor([1, 2**60]), f"[1, {2**60}]"),
        (torch.arange(9.0, dtype=torch.bfloat16), "0 to 8"),
        (torch.arange(9.0).to(torch.float8_e4m3fn), "0 to 8"),
        (torch.arange(9.0, requires_grad=True) * 2, "0 to 16"),
        (torch.nn.Parameter(torch.arange(9.0)), "0 to 8"),
        (torch.arange(9) > 5, "3 true"),
        (torch.full((9,), 3 + 4j).conj(), "abs 5 to 5"),
        (torch.tensor([1, 2, torch.nan, torch.inf, -torch.inf]), "1 to 2, 1 nan, 2 inf"),
        (torch.full((9,), torch.nan), "9 nan"),
        (torch.full((9,), 1e300, dtype=torch.float64), "1e+300 to 1e+300"),
        (torch.full((9,), 1e38), "1e+38 to 1e+38"),
        (torch.arange(10**6), "0 to 63 in the first 64"),
        (np.arange(9), "0 to 8"),
        (np.array(1.5), "1.5"),
    ],
)
def test_summaries(render, array, summary):
    assert summary in render(Holder(array)).text


@pytest.mark.parametrize(
    "array",
    [
        torch.ones(0, 3),
        torch.ones(9, device="meta"),
        torch.eye(9).to_sparse(),
        torch.ones([2] * 12),
        np.array(["a", "b"] * 5),
        torch.ones(9).as_subclass(type("Other", (torch.Tensor,), {})),
    ],
)
def test_arrays_that_are_not_read_are_described(render, array):
    page = render(Holder(array))
    assert describe(array) in page.text
    assert not page.pictures


@pytest.mark.parametrize("placeholder", [None, 0, "leaf", {"a": [1]}, torch.ones(7)])
@pytest.mark.parametrize("index", range(5))
def test_placeholders_and_holes(render, index, placeholder):
    if index == 1 and torch.is_tensor(placeholder):  # a wrapper refuses rows that its list lacks
        placeholder = torch.ones(3, 7)
    node = optree.tree_map(lambda _: placeholder, nodes()[index], namespace=tt.NAMESPACE)
    page = render(node)
    assert type(node).__name__ in page.text
    assert not any("data" in label for picture in page.pictures for label in picture.labels)
    assert len(repr(node)) < 200


TRANSFORMS = {
    "vmap": lambda fn, node: torch.func.vmap(fn)(node),
    "grad": lambda fn, node: func.grad(fn)(node),
    "hessian": lambda fn, node: func.hessian(fn)(node),
    "plates": lambda fn, node: tt.vmap(lambda node, _: fn(node), "k")(
        node, tt.tag(torch.ones(2), "k")
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("index", range(5))
def test_inside_transforms(render, index, transform):
    outer, seen = nodes()[index], []

    def fn(inner):
        seen.extend([(inner, render(inner), repr(inner)), (outer, render(outer), repr(outer))])
        return tt.tree_leaves(inner)[0].sum()

    TRANSFORMS[transform](fn, outer)
    for node, page, text in seen:
        assert "float32[" in page.text
        assert "float32[" in text
        assert len(text) < 200
        assert not page.pictures
        assert "float32[" in render(node).text  # its tensors have outlived their transform
