"""The truth for plated values: a plain Python loop over plain tensors."""

import itertools
from typing import NamedTuple

import torch
from torch.utils import _pytree

import treetensor as tt

F64 = torch.float64


class Arg(NamedTuple):
    """A plain tensor whose leading axes are `names`. Its value repeats along `constant`."""

    data: torch.Tensor
    names: str = ""
    constant: str = ""

    def plated(self, sizes):
        value = tt.tag(self.data, *self.names)
        for name in self.constant:
            value = tt.vmap(lambda x, _: x, name)(value, tt.tag(torch.zeros(sizes[name]), name))
        return value

    def at(self, index):
        return self.data[tuple(index[name] for name in self.names)]


def draw(shape, dtype=F64):
    """Values inside the domain of nearly every function. Integers are 1 or 2."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.randint(1, 3, shape, dtype=dtype)
    return (0.1 + 0.8 * torch.rand(shape, dtype=dtype)).requires_grad_()


def arg(sizes, names, shape=(), dtype=F64, constant=""):
    return Arg(draw((*[sizes[name] for name in names], *shape), dtype), names, constant)


def names_of(args):
    return sorted({name for x in args for name in x.names + x.constant})


def by_hand(fn, args, sizes):
    """The leaves of `fn`'s result, with the plates as leading axes in name order."""
    names = names_of(args)
    shape = [sizes[name] for name in names]
    indices = [dict(zip(names, index)) for index in itertools.product(*map(range, shape))]
    rows = [_pytree.tree_leaves(fn(*[x.at(index) for x in args])) for index in indices]
    return [torch.stack(column).reshape([*shape, *column[0].shape]) for column in zip(*rows)]


def assert_agrees(fn, args, sizes, lifted=None, parameters=()):
    """`lifted` (by default `fn`) on plated values equals a loop of `fn`, in gradient too."""
    expected = by_hand(fn, args, sizes)
    result = (lifted or fn)(*[x.plated(sizes) for x in args])
    plates = tuple(tt.Plate(name, sizes[name]) for name in names_of(args))
    leaves = tt.tree_leaves(result, tt.is_plated)
    assert [leaf.plates for leaf in leaves] == [plates] * len(expected)
    assert [leaf.shape for leaf in leaves] == [x.shape[len(plates) :] for x in expected]
    inputs = [x.data for x in args if x.data.requires_grad] + list(parameters)
    assert_same([tt.untag(leaf) for leaf in leaves], expected, inputs)


def assert_same(found, expected, inputs):
    coarse = {torch.float32} & {x.dtype for x in [*inputs, *expected]}
    tolerance = {"rtol": 1e-4, "atol": 1e-4} if coarse else {}
    if {torch.float16, torch.bfloat16} & {x.dtype for x in expected}:
        tolerance = {"rtol": 2e-2, "atol": 2e-2}
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerance)
    assert [x.requires_grad for x in found] == [x.requires_grad for x in expected]
    pairs = [pair for pair in zip(found, expected) if pair[0].requires_grad]
    if pairs:
        weights = [torch.rand(x.shape, dtype=x.dtype) for x, _ in pairs]
        ours, theirs = (
            torch.autograd.grad(side, inputs, weights, retain_graph=True, materialize_grads=True)
            for side in zip(*pairs)
        )
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)


def sample_plate(name, size, *homes):
    """The plate of a draw that lives in the data plates `homes`."""
    return tt.Plate(name, size, _sample=True, _links=homes)
