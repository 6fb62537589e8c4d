import collections
import enum
import json
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree

import treetensor as tt
from tests.corpus import CORPUS, Box
from tests.io.support import assert_same, through_file, through_json

pytestmark = pytest.mark.parametrize("trip", [through_file, through_json])


class Split(enum.StrEnum):
    TRAIN = "train"


class Step(NamedTuple):
    reward: float
    done: bool = False


class Foreign:
    def __init__(self, value, unit):
        self.value, self.unit = value, unit


_pytree.register_pytree_node(
    Foreign, lambda x: ([x.value], {"unit": x.unit}), lambda xs, aux: Foreign(*xs, **aux)
)

VALUES = {
    "plain": [None, True, False, 0, -7, 1.0, -0.0, 5e-324, "", "naïve 🌳", '\0"\\\n'],
    "big_ints": [2**53, 2**53 + 1, -(2**64), 10**5000],
    "non_finite": [math.nan, math.inf, -math.inf, complex(math.nan, -0.0), 1 + 2j],
    "surrogates": ["\ud800", "\ud83c" + "\udf33", {"\udc80": torch.ones(1)}],
    "bytes": [b"", bytes(range(256))],
    "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), torch.Size()],
    "markup": [["array", 0], ["list"], {"treetensor": 2}, "float", ("node", "x")],
    "odd_keys": {1: 0, 2.5: 1, None: 2, (1, ("a",)): 3, b"k": 4, frozenset([1]): 5, False: 6},
    "clashing_names": {
        "a.b": torch.ones(1),
        "a": {"b": torch.ones(2)},
        "__metadata__": torch.ones(3),
        "treetensor.checksums": torch.ones(4),
        '"treetensor.checksums":"': torch.ones(5),
    },
    "collections": [
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.defaultdict(None),
        collections.deque([1, 2], maxlen=3),
        {3, "a"},
    ],
    "indices": (slice(1, None, 2), ...),
    "named": [Step(1.0), Split.TRAIN, torch.arange(6.0).view(2, 3).max(0)],
    "static_data": Box((Split.TRAIN, torch.int8, Box, b"x"), torch.ones(1)),
    "tokens": [["The", "Ġcat"], [], ["猫"]],
    "numpy": [
        np.arange(6).reshape(2, 3).T,
        np.broadcast_to(np.float16(2), (2, 2)),
        np.array(1 + 2j),
        np.zeros((0, 3), bool),
        np.array(["a", "bcd"]),
        np.array([b"x"]),
        np.arange(3, dtype=">i4"),
        np.array(["2020-01-01"], "datetime64[D]"),
    ],
    "numpy_scalars": [np.float64("nan"), np.int8(-3), np.bool_(True), np.str_("ab")],
    "empty": [torch.zeros(0), torch.zeros(2, 0, 3).mT, torch.zeros(0, dtype=torch.complex128)],
    "lazy_bits": [torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j, 3j]).conj().imag],
    "gradients": [
        torch.ones(2, requires_grad=True) * 2,
        torch.nn.Parameter(torch.ones(2)),
        torch.nn.Parameter(torch.ones(2), requires_grad=False),
    ],
}
DTYPES = {x for x in vars(torch).values() if isinstance(x, torch.dtype) and "torch.q" not in str(x)}


@pytest.mark.parametrize("name", CORPUS)
def test_corpus(trip, name):
    tree = CORPUS[name]()
    assert_same(trip(tree), tree)


@pytest.mark.parametrize("name", VALUES)
def test_values(trip, name):
    assert_same(trip(VALUES[name]), VALUES[name])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_every_bit(trip):
    raw = torch.randint(256, (2, 16), dtype=torch.uint8)
    tree = {dtype: (raw % 2 if dtype is torch.bool else raw).view(dtype) for dtype in DTYPES}
    for dtype, tensor in trip(tree).items():
        assert (tensor.dtype, tensor.shape) == (dtype, tree[dtype].shape)
        assert torch.equal(tensor.view(torch.uint8), tree[dtype].view(torch.uint8))


def test_node_that_another_library_registered_with_torch(trip):
    found = trip(Foreign(torch.arange(2), "m"))
    assert (type(found), found.value.tolist(), found.unit) == (Foreign, [0, 1], "m")


def test_ties_come_back_as_one_object(trip):
    x, array = torch.randn(2, 3), np.ones(2)
    a, b, view, equal, c, d = trip([x, x, x.view(2, 3), x.clone(), array, array])
    assert a is b is view and c is d
    assert equal.data_ptr() != a.data_ptr()


def test_parameter_and_detached_twin_share_memory_but_not_gradients(trip):
    weight = torch.nn.Parameter(torch.ones(2))
    parameter, twin = trip([weight, weight.detach()])
    assert parameter.is_leaf and not twin.requires_grad
    assert parameter.data_ptr() == twin.data_ptr()
    parameter.sum().backward()
    assert parameter.grad.tolist() == [1, 1]


def test_overlapping_views_still_overlap(trip):
    x = torch.arange(12.0).view(3, 4)
    tree = [x[:2], x[1:], x[1:].T, x[1, 1]]
    found = trip(tree)
    for views in (tree, found):
        views[0].neg_()
    assert_same(found, tree)


def test_memory_order_is_kept(trip):
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    tree = [image, torch.randn(3, 1).expand(3, 10**12), torch.arange(9).unfold(0, 4, 1)]
    for found, expected in zip(trip(tree), tree):
        assert (found.shape, found.stride()) == (expected.shape, expected.stride())
        assert torch.equal(found[..., -2:], expected[..., -2:])


def test_a_small_view_leaves_the_rest_of_its_storage_behind(trip):
    big = torch.randn(100, 100)
    tree = [big[3], big[50:, :1].expand(50, 7)]
    found = trip(tree)
    assert_same(found, tree)
    assert [x.untyped_storage().nbytes() for x in found] == [400, 200]


def test_result_is_writable_and_independent(trip):
    tree = [torch.zeros(2), np.zeros(2)]
    for array in trip(tree):
        array += 1
    assert not tree[0].any() and not tree[1].any()


def test_tied_model_goes_on_as_before(trip):
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    first, second, ids = build(), build(), torch.arange(5)
    state = trip(first.state_dict())
    second.load_state_dict(state)
    assert state["0.weight"] is state["1.weight"]
    assert torch.equal(second(ids), first(ids))


AXES = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6)), max_size=3)


@given(views=st.lists(st.tuples(AXES, st.integers(0, 20)), max_size=4))
def test_any_views_of_one_storage(trip, views):
    base = torch.arange(64.0)
    tree = [base.as_strided([n for n, _ in axes], [s for _, s in axes], at) for axes, at in views]
    assert_same(trip(tree), tree)


TEXT = st.text(st.characters(exclude_categories=()), max_size=4)
KEYS = st.none() | st.booleans() | st.integers() | TEXT | st.binary(max_size=4)
LEAVES = KEYS | st.floats() | st.complex_numbers() | st.integers(0, 3).map(torch.randn)
TREES = st.recursive(
    LEAVES,
    lambda trees: st.lists(trees) | st.tuples(trees, trees) | st.dictionaries(KEYS, trees),
    max_leaves=12,
)


@given(tree=TREES)
def test_any_builtin_tree(trip, tree):
    assert_same(trip(tree), tree)
    assert json.loads(tt.to_json(tree).encode("ascii"), parse_constant=pytest.fail)


def test_ten_thousand_leaves(trip):
    found = trip(list(torch.arange(10_000).unbind()))
    assert torch.equal(torch.stack(found), torch.arange(10_000))


@pytest.mark.cuda
def test_gpu_tensors_come_back_on_the_cpu(trip):
    x = torch.randn(3, 4, device="cuda")
    assert_same(trip([x, x.T, x[:, 0]]), [x.cpu(), x.cpu().T, x.cpu()[:, 0]])
