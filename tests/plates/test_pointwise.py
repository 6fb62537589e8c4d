"""Each entry of the table of pointwise functions, against a loop."""

import itertools
import operator

import numpy as np
import pytest
import torch
from torch.nn import functional

import treetensor as tt
from tests.plates.oracle import F64, arg, assert_agrees
from treetensor._plates.ops.lifted_calls import _POINTWISE

SIZES = {"a": 3, "b": 3, "u": 1}
BINARY = set(
    "add atan2 clamp clamp_max clamp_min clip div eq ge gt isclose le logaddexp logical_and "
    "logical_or lt maximum minimum mul ne pow sub xlogy".split()
)
UNARY_OPERATORS = {"__neg__", "__pos__", "__abs__", "__invert__"}
INTEGRAL = ("and__", "or__", "shift__", "invert__")
NAMES = sorted(_POINTWISE - {"cuda", "pin_memory"})
PAIRS = [n for n in NAMES if n in BINARY or (n[0] == "_" and n not in UNARY_OPERATORS)]
# The plates, element shape and constant plates of two operands.
LAYOUTS = [
    (("a", (3,), ""), ("b", (3,), "")),
    (("ba", (), ""), ("a", (3, 3), "")),
    (("a", (), ""), ("", (3,), "")),
    (("", (3, 1), ""), ("ua", (3,), "")),
    (("u", (), ""), ("", (), "")),
    (("a", (), "b"), ("", (3,), "a")),
]


def spellings(name):
    found = [getattr(torch, name, None), getattr(functional, name.replace("log_s", "logs"), None)]
    found = [fn for fn in found if callable(fn) and name[0] != "_"]
    if hasattr(torch.Tensor, name):
        found.append(lambda x, *rest: getattr(x, name)(*rest))
    assert found
    return found


def usual_dtype(name):
    return torch.int64 if name.endswith(INTEGRAL) else F64


def without_gradient(x):
    return x._replace(data=x.data.detach())


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(PAIRS)))
def test_functions_of_one_value(name):
    for fn, (names, shape, constant) in itertools.product(
        spellings(name), [("ba", (3,), ""), ("a", (), "b"), ("u", (), ""), ("ua", (1, 3), "")]
    ):
        assert_agrees(fn, [arg(SIZES, names, shape, usual_dtype(name), constant)], SIZES)


@pytest.mark.parametrize("name", PAIRS)
def test_functions_of_two_values(name):
    for fn, layout in itertools.product(spellings(name), LAYOUTS):
        args = [arg(SIZES, names, shape, usual_dtype(name), same) for names, shape, same in layout]
        assert_agrees(fn, [without_gradient(x) if "floordiv" in name else x for x in args], SIZES)


@pytest.mark.parametrize("name", sorted(set(PAIRS) - {"isclose"}))
def test_dtypes_promote_as_for_one_element(name):
    dtypes = [(torch.int32, torch.int64), (torch.int64, torch.int16)]
    if not name.endswith(INTEGRAL):
        dtypes += [(torch.float32, F64), (F64, torch.float32), (torch.int64, torch.float32)]
    for pair, layout in itertools.product(dtypes[name == "logaddexp" and 2 :], LAYOUTS):
        args = [
            without_gradient(arg(SIZES, names, shape, dtype, same))
            for (names, shape, same), dtype in zip(layout, pair)
        ]
        assert_agrees(spellings(name)[-1], args, SIZES)


@pytest.mark.parametrize(
    "name", "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt ge".split()
)
@pytest.mark.parametrize("other", [2, np.int64(2), torch.tensor(2), torch.tensor([1, 2, 3])])
def test_operators_take_plain_values_on_either_side(name, other):
    op, x = getattr(operator, name), arg(SIZES, "a", (), torch.int64)
    plain = int(other) if isinstance(other, np.generic) else other
    assert_agrees(lambda x: op(x, plain), [x], SIZES, lambda x: op(x, other))
    assert_agrees(lambda x: op(plain, x), [x], SIZES, lambda x: op(other, x))


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod pow and or xor lshift".split())
def test_augmented_assignment_rebinds(name):
    args = [arg(SIZES, "a", (3,), torch.int64), arg(SIZES, "b", (3,), torch.int64)]
    op, augmented = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    for pair in (args, [arg(SIZES, "", (3,), torch.int64), args[1]]):
        before = pair[0].data.clone()
        assert_agrees(op, pair, SIZES, augmented)
        assert torch.equal(pair[0].data, before)


def test_parameters_and_data_of_one_plate_give_one_term_each():
    parameters, data = tt.tag(torch.ones(3), "data"), tt.tag(torch.ones(3, 1), "data")
    assert tt.untag(parameters * data).numel() == 3


def test_a_shape_mismatch_shows_the_shapes_of_elements():
    with pytest.raises(RuntimeError, match=r"\(2\) must match .* \(5\)"):
        tt.tag(torch.ones(3, 2), "a") + torch.ones(5)


@pytest.mark.cuda
def test_moves_between_devices():
    x = tt.tag(torch.randn(3, 2), "a")
    assert tt.untag(x.pin_memory()).is_pinned()
    assert x.cuda().is_cuda
    assert torch.equal(tt.untag(x.cuda().cpu()), tt.untag(x))
    y = x.cuda() * tt.tag(torch.ones(4, device="cuda"), "b") + torch.tensor(1.0)
    torch.testing.assert_close(tt.untag(y.mean("b")).cpu(), tt.untag(x) + 1)
