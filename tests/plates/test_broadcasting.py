"""deterministic, make_left_broadcastable and reduce."""

import collections

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

import treetensor as tt
from tests.plates.oracle import arg, assert_agrees, assert_same, sample_plate

SIZES = {"a": 3, "b": 3, "u": 1}
Pair = collections.namedtuple("Pair", ["left", "right"])


def shapes_seen(*args, **options):
    return tt.deterministic(lambda *xs: [tuple(x.shape) for x in xs], wrap=False, **options)(*args)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(2, 3, 1, 5, 6), (1, 3, 1, 5, 1), (7,)]),
        ({"l_broadcast": False}, [(2, 3, 1, 5, 6), (1, 3, 1, 1, 5), (7,)]),
        ({"expand_plates": True}, [(2, 3, 1, 5, 6), (2, 3, 1, 5, 1), (7,)]),
        ({"flatten_plates": True}, [(6, 5, 6), (6, 5, 1), (7,)]),
        ({"align_tensors": False}, [(2, 3, 5, 6), (3, 1, 5), (7,)]),
        ({"align_tensors": False, "flatten_plates": True}, [(6, 5, 6), (6, 5), (7,)]),
        ({"unwrap": False}, [(5, 6), (5,), (7,)]),
    ],
)
def test_what_the_function_sees(options, expected):
    x, y = tt.tag(torch.ones(3, 2, 5, 6), "b", "a"), tt.tag(torch.ones(1, 3, 5), "u", "b")
    assert shapes_seen(x, y, torch.ones(7), **options) == expected


@given(
    st.sampled_from([("a", ""), ("ba", ""), ("u", ""), ("ua", "b"), ("", "a")]),
    st.sampled_from([("a", ""), ("b", ""), ("u", "b"), ("bu", "")]),
    st.sampled_from([(), (3,), (3, 3)]),
    st.fixed_dictionaries(
        dict.fromkeys(["l_broadcast", "expand_plates", "flatten_plates", "unwrap"], st.booleans())
    ),
)
def test_every_option_agrees_with_a_loop(first, second, shape, options):
    x, y = arg(SIZES, first[0], (3, 3), constant=first[1]), arg(SIZES, second[0], shape)
    pad = (1,) * (2 - len(shape)) if options["l_broadcast"] and options["unwrap"] else ()

    def fn(x, y):
        return {"sum": x + y, "pair": Pair((x * y).sum(-1), [x > y])}

    lifted = tt.deterministic(**options)(fn)
    args = [x, y._replace(constant=second[1])]
    assert_agrees(lambda x, y: fn(x, y.reshape(shape + pad)), args, SIZES, lifted)


def test_a_result_of_size_one_is_constant_along_the_plate():
    args = [arg(SIZES, "a", (3,)), arg(SIZES, "b", (3,))]
    assert_agrees(lambda x, y: -x, args, SIZES, tt.deterministic(lambda x, y: -x))


def test_parameters_and_data_of_one_plate_give_one_term_each():
    parameters, data = tt.tag(torch.ones(3), "data"), tt.tag(torch.ones(3, 1), "data")
    assert tt.untag(tt.deterministic(torch.mul)(parameters, data)).numel() == 3


def test_with_no_plates_the_function_is_just_called():
    x = torch.ones(2)
    for lift in (tt.deterministic, tt.make_left_broadcastable):
        assert lift(lambda x, *, label: (x, label))(x, label="a") == (x, "a")


def test_unaligned_results_get_the_plates_back():
    def fn(x, y):
        return x[:, None] * y.sum(-1)

    lifted = tt.deterministic(fn, align_tensors=False)
    assert_agrees(lambda x, y: x * y.sum(), [arg(SIZES, "a"), arg(SIZES, "b", (3,))], SIZES, lifted)


def test_plain_results_of_plated_arguments_are_wrapped():
    lifted = tt.deterministic(lambda x: -tt.untag(x), unwrap=False)
    assert_agrees(torch.neg, [arg(SIZES, "ba", (3,))], SIZES, lifted)


def test_it_decorates_a_method():
    class Scale:
        factor = 2

        @tt.deterministic
        def apply(self, x, offset=0):
            return self.factor * x + offset

    x = tt.tag(torch.ones(3), "a")
    assert tt.untag(Scale().apply(x, offset=x)).tolist() == [3, 3, 3]


@pytest.mark.parametrize("names", [["a", "b"], ["b", "u"], ["u"]])
def test_dims_become_axis_numbers(names):
    def centre(x, dims):
        assert dims == tuple("abu".index(name) for name in names)
        return {"centred": x - x.mean(dims, keepdim=True), "pair": Pair(x.sum(dims, True), "sum")}

    x = arg(SIZES, "abu", (3,))
    result = tt.untag(tt.deterministic(centre, dims=names)(x.plated(SIZES)))
    expected = centre(x.data, tuple("abu".index(name) for name in names))
    assert result["pair"].right == "sum"
    assert_same(
        [result["centred"], result["pair"].left],
        [expected["centred"], expected["pair"].left.expand(3, 3, 1, 3)],
        [x.data],
    )


def test_dim_sees_a_constant_plate_at_full_size():
    x = arg(SIZES, "a", constant="b")
    result = tt.deterministic(torch.cumsum, dim="b")(x.plated(SIZES))
    assert_same([tt.untag(result)], [x.data[:, None] * torch.arange(1, 4)], [x.data])


@pytest.mark.parametrize("options", [{}, {"expand_plates": True}, {"flatten_plates": True}])
def test_distributions_go_in_and_come_out(options):
    def make(loc, scale):
        return distributions.Independent(distributions.Normal(loc, scale), 1)

    def lifted(loc, scale, value):
        dist = tt.deterministic(make, **options)(loc, scale)
        assert (dist.batch_shape, dist.event_shape) == ((), (3,))
        return tt.deterministic(lambda d, x: d.log_prob(x), **options)(dist, value)

    args = [arg(SIZES, "a", (3,)), arg(SIZES, "u", (3,)), arg(SIZES, "b", (3,))]
    assert_agrees(lambda loc, scale, x: make(loc, scale).log_prob(x), args, SIZES, lifted)


@pytest.mark.parametrize("names", ["a", "ba", "u", "ua"])
def test_make_left_broadcastable_runs_a_convolution(names):
    conv = torch.nn.Conv2d(3, 3, 2).double()
    lifted = tt.make_left_broadcastable(conv)
    assert_agrees(conv, [arg(SIZES, names, (3, 3, 3))], SIZES, lifted, conv.parameters())


def test_reduce_puts_its_plates_first_in_the_order_given():
    x, y = arg(SIZES, "abu", (3,)), arg(SIZES, "b")
    plated = x.plated(SIZES), y.plated(SIZES)
    result = tt.reduce(lambda x, y: (x * y)[0, 2], ["u", "b"])(*plated)
    assert result.plates == (tt.Plate("a", 3),)
    assert_same([tt.untag(result)], [x.data[:, 2, 0] * y.data[2]], [x.data, y.data])
    assert torch.equal(tt.reduce(lambda x: x[1, 2, 0], list("bau"))(plated[0]), x.data[2, 1, 0])


X = tt.tag(torch.ones(2, 4, 5), "a", "b")
REFUSALS = {
    "must begin with (8,)": lambda: tt.make_left_broadcastable(torch.sum)(X),
    "has shape (1, 5)": lambda: tt.make_left_broadcastable(lambda x: x.sum(0, True))(X),
    "path ('out',) has shape (4, 5)": lambda: tt.deterministic(lambda x: {"out": x[0]})(X),
    "tt.reduce": lambda: tt.deterministic(torch.sum, dim="a")(X),
    "must begin with (4,)": lambda: tt.reduce(torch.clone, "a")(X),
    "no plate 'c'": lambda: tt.deterministic(torch.sum, dims=["a", "c"])(X),
    "no plate 'd'": lambda: tt.reduce(torch.sum, "d")(X),
    "Drop one": lambda: tt.deterministic(torch.sum, dim="a", flatten_plates=True),
    "several as dims": lambda: tt.deterministic(torch.sum, dim=["a", "b"]),
    "closure": lambda: tt.deterministic(lambda x: X)(X),
    "axis 0 of one argument and axis 1": lambda: tt.deterministic(
        torch.add, dim="b", align_tensors=False
    )(X, X.sum("a")),
}


@pytest.mark.parametrize("text", REFUSALS)
def test_refusals(text):
    with pytest.raises(tt.PlateError) as caught:
        REFUSALS[text]()
    assert text in str(caught.value)


@pytest.mark.parametrize(
    "lifted",
    [
        tt.deterministic(torch.mul),
        tt.deterministic(lambda x, v: x[:, None] - v.exp()[:, None]),
        tt.deterministic(lambda x, v: distributions.Normal(x, 1.0).log_prob(v)),
        tt.make_left_broadcastable(lambda x, v: torch.where(v > 0, x, 0)),
        lambda x, v: tt.reduce(lambda x, v: (x * v).sum(0), "b")(x + tt.tag(v, "b"), v),
    ],
)
def test_a_plain_argument_may_not_line_up_with_a_plate(lifted):
    with pytest.raises(tt.PlateError, match=r"plain argument.*tag it.*tt\.vmap"):
        lifted(tt.tag(torch.ones(3), "a"), torch.arange(3.0))


def test_plain_arguments_that_only_have_the_size_of_a_plate():
    rows, v, w = torch.randn(3, 3), torch.randn(3), torch.randn(3, 3)

    def fn(x, v, w):
        return torch.nn.functional.linear(x * v, w * v, v) + v

    found = tt.deterministic(fn)(tt.tag(rows, "a"), v, w)
    assert torch.allclose(tt.untag(found), torch.stack([fn(x, v, w) for x in rows]), atol=1e-5)
    # Along a plate that is named, the function is meant to see all elements.
    x = tt.tag(rows[0], "a")
    assert torch.allclose(tt.reduce(lambda x, v: (x * v).sum(0), "a")(x, v), rows[0] @ v)
    weighted = tt.deterministic(lambda x, v, dim: (x * v).cumsum(dim), dim="a")(x, v)
    assert torch.allclose(tt.untag(weighted), (rows[0] * v).cumsum(0))


@pytest.mark.parametrize("lift", [tt.make_left_broadcastable, tt.deterministic])
def test_a_training_batch_norm_may_not_mix_a_draw(lift):
    norm, values = torch.nn.BatchNorm1d(2), torch.randn(4, 2)
    outcomes = tt.tag(values, sample_plate("z", 4))
    with pytest.raises(tt.PlateError, match=r"batch norm.*eval.*outcomes of the draw 'z'"):
        lift(lambda x: norm(x).relu())(outcomes)
    assert not norm.running_mean.any()
    assert torch.equal(tt.untag(lift(norm)(tt.tag(values, "data"))), norm(values))
    assert torch.equal(tt.untag(lift(norm.eval())(outcomes)), norm(values))


def test_mixing_is_refused_in_compiled_code(compiled):
    x, v = tt.tag(torch.ones(3, 3), sample_plate("z", 3)), torch.arange(3.0)
    scale = compiled(lambda x, v: tt.deterministic(lambda x, v: (x * v).unflatten(1, (1, 3)))(x, v))
    assert torch.equal(tt.untag(scale(x, v)), v.expand(3, 1, 3))
    with pytest.raises(Exception, match="plain argument"):
        compiled(lambda x, v: tt.deterministic(torch.mul)(x.sum(), v))(x, v)
