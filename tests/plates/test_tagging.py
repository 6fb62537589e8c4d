"""Plate, tag, untag and plates_of."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

import treetensor as tt
from tests.corpus import CORPUS, ROWS, Batch
from tests.plates.oracle import sample_plate


@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.permutations("abc"), st.data())
def test_untag_is_a_permutation_of_what_was_tagged(shape, names, data):
    tensor = torch.randn(shape)
    x = tt.tag(tensor, *names)
    assert x.plates == tuple(tt.Plate(name, shape[names.index(name)]) for name in "abc")
    assert (x.shape, x.ndim) == ((shape[3],), 1)
    order = data.draw(st.permutations("abc"))
    expected = tensor.permute(*[names.index(name) for name in order], 3)
    assert torch.equal(tt.untag(x, *order), expected)
    assert torch.equal(tt.untag(tt.untag(x, order[2]), *order[:2]), expected)
    assert torch.equal(tt.untag(x), tt.untag(x, "a", "b", "c"))


def test_tag_and_untag_copy_nothing():
    tensor = torch.randn(2, 3, 4)
    back = tt.untag(tt.tag(tensor, "b", "a"), "b", "a")
    assert (back.data_ptr(), back.stride()) == (tensor.data_ptr(), tensor.stride())


@pytest.mark.parametrize("name", sorted(set(CORPUS) - {"none", "empty", "struct_empty", "draws"}))
def test_any_tree_goes_there_and_back(name):
    tree = CORPUS[name]()
    tagged = tt.tag(tree, "rows")
    assert tt.Plate("rows", ROWS) in tt.plates_of(tagged)
    assert all(tt.is_plated(leaf) for leaf in tt.tree_leaves(tagged, tt.is_plated))
    for back in (
        tagged,
        tt.vmap(lambda x: x, "rows")(tagged),
        tt.loop(lambda x: x, "rows")(tagged),
    ):
        back = tt.untag(back, "rows")
        assert tt.tree_paths(back) == tt.tree_paths(tree)
        assert tt.tree_allclose(back, tree)


def test_constants_pass_and_numpy_is_converted():
    tagged = tt.tag({"x": np.arange(3), "name": "train", "none": None}, "a")
    assert (tagged["name"], tagged["none"]) == ("train", None)
    assert tt.untag(tagged)["x"].tolist() == [0, 1, 2]


def test_a_distribution_gives_up_batch_axes_only():
    dist = distributions.Independent(distributions.Normal(torch.randn(3, 4, 2), 1.0), 1)
    tagged = tt.tag(dist, "a")
    assert (tagged.batch_shape, tagged.event_shape) == ((4,), (2,))
    back = tt.untag(tt.tag(tagged, "b"), "b", "a")
    assert (back.batch_shape, back.event_shape) == ((4, 3), (2,))
    assert torch.equal(back.mean, dist.mean.transpose(0, 1))
    with pytest.raises(tt.PlateError, match="no leading axis"):
        tt.tag(dist, "a", "b", "c")


def test_untag_expands_the_plain_parameters_of_a_distribution():
    loc, scale = torch.randn(3), torch.rand(3) + 1
    back = tt.untag(distributions.Normal(tt.tag(loc, "a"), scale))
    assert torch.equal(back.loc, loc[:, None].expand(3, 3))
    assert torch.equal(back.scale, scale.expand(3, 3))


def test_a_wrapper_is_tagged_along_each_fields_batch_axis():
    class Cache(tt.TensorWrapper):
        ids: torch.Tensor
        keys: torch.Tensor = tt.field(batch=1, sequence=2)
        positions: torch.Tensor = tt.field(batch=None, sequence=0)

    cache = Cache(torch.randn(3, 4), torch.randn(2, 3, 4), torch.arange(4))
    tagged = tt.tag(cache, "a")
    assert (tagged.ids.shape, tagged.keys.shape) == ((4,), (2, 4))
    assert tagged.positions is cache.positions
    assert torch.equal(tt.untag(tagged[1:3].keys), cache.keys[:, :, 1:3].transpose(0, 1))
    assert tt.untag(tagged) == cache


def test_token_lists_come_back():
    batch = CORPUS["wrapper"]()
    back = tt.untag(tt.tag(batch, "a"))
    assert isinstance(back, Batch)
    assert back.slice_batch(slice(1, 2)).tokens == [["a1", "b1"]]


def test_untag_leaves_other_values_alone_and_expands_partial_ones():
    plain, other = torch.ones(2), tt.tag(torch.ones(5), "c")
    tree = [tt.tag(torch.arange(3), "a"), tt.tag(torch.arange(4), "b"), plain, other]
    a, b, *rest = tt.untag(tree, "b", "a")
    assert a.tolist() == [[0, 1, 2]] * 4
    assert b.T.tolist() == [[0, 1, 2, 3]] * 3
    assert rest[0] is plain and rest[1] is other
    assert tt.untag(plain) is plain


def test_a_plate_without_a_total_takes_its_namesakes():
    x, y = tt.tag(torch.ones(3), "a"), tt.tag(torch.ones(3), tt.Plate("a", 3, total=9))
    assert (x + y).plates == (y + x).plates == tt.plates_of([x, y]) == y.plates
    assert tt.plates_of({"plain": torch.ones(2)}) == ()


def test_a_plate_is_a_value():
    plate = tt.Plate("a", np.int64(3), np.float32(9))
    assert {plate: 1}[tt.Plate("a", 3, 9)] == 1
    assert (type(plate.size), type(plate.total)) == (int, float)
    assert repr(plate) == "Plate('a', 3, total=9.0)"
    assert (plate.kind, sample_plate("z", 2).kind) == ("data", "sample")


def test_repr_shows_one_element_and_is_safe_anywhere():
    x = tt.tag(torch.ones(3, 1, 2), "a", "u")
    text = "Plated(float32[2], plates={'a': 3, 'u': 1}, values=[[1, 1], [1, 1], [1, 1]])"
    assert repr(x) == f"{x}" == text
    assert tt.vmap(repr, "u")(x) == "Plated(float32[2], plates={'a': 3})"
    assert (
        repr(torch.utils._pytree.tree_map(lambda _: 0, x))
        == "Plated(leaf=0, plates={'a': 3, 'u': 1})"
    )


def test_repr_lists_a_few_numbers_in_the_order_of_its_plates():
    x = tt.tag(torch.tensor([[0.5, 1 / 3, -2e9], [1.0, torch.nan, 3.0]]), "b", "a")
    assert str(x).endswith("values=[[0.5, 1], [0.33333, nan], [-2e+09, 3]])")
    assert str(tt.tag(torch.tensor([True]), "u")).endswith("values=True)")
    assert str(tt.tag(torch.tensor([1234567, 0]), "a")).endswith("values=[1234567, 0])")


def test_repr_reads_no_numbers_that_are_many_or_hidden_nor_for_a_message():
    x = tt.tag(torch.ones(3), "a")
    texts = [repr(tt.tag(y, "a")) for y in (torch.ones(13), torch.ones(3, device="meta"))]
    for transform in (tt.func.grad, torch.func.grad):
        transform(lambda x: texts.append(repr(x)) or x.sum("a"))(x)
    with pytest.raises(tt.PlateError, match="Plated") as caught:
        tt.func.grad(torch.neg)(x)
    assert not any("values=" in text for text in [*texts, str(caught.value)])


def test_a_thousand_plates_of_size_one():
    step = torch.full((1, 2), 0.5, requires_grad=True)
    names = [f"t{i:04}" for i in range(1000)]
    x = tt.tag(torch.zeros(3, 2), "data")
    for name in names:
        x = x + tt.tag(step, name)
    assert [plate.name for plate in x.plates] == ["data", *names]
    assert len(repr(x)) < 200
    flat = tt.make_left_broadcastable(torch.clone)
    for y in (x, x.flip(0), x[:], tt.vmap(torch.clone)(x), tt.loop(torch.clone)(x), flat(x)):
        assert tt.untag(y.sum(names)).tolist() == [[500.0, 500.0]] * 3
    total = tt.MultiFrameTensor(x.sum(0)).sum_to([])
    assert torch.autograd.grad(total, step)[0].tolist() == [[3000.0, 3000.0]]
    for too_many in (tt.untag, tt.deterministic(torch.clone), tt.reduce(torch.clone, names)):
        with pytest.raises(tt.PlateError, match="1001 plates"):
            too_many(x)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40), st.booleans()), max_size=30))
def test_values_that_share_size_one_plates_keep_their_own_sets(steps):
    values = [(tt.tag(torch.ones(1), f"p{i}"), {f"p{i}"}) for i in range(6)]
    many = [f"q{i}" for i in range(10)]
    values += [(tt.tag(torch.ones([1] * 10), *many), set(many))] * 3
    for i, j, drop in steps:
        (x, ours), (y, theirs) = values[i % len(values)], values[j % len(values)]
        gone = sorted(ours)[:drop]
        total = x.sum(gone) + y if gone else x + y
        values.append((total, (ours - set(gone)) | theirs))
    for value, names in values:
        assert [plate.name for plate in value.plates] == sorted(names)
