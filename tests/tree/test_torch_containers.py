"""torch's own containers, export's dataclasses, and the nodes of unknown libraries."""

import dataclasses
import re

import pytest
import torch
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils import _pytree

import treetensor as tt
from tests.wrappers import Pair
from treetensor import func


def packed(lengths=(1, 3, 2)):
    return rnn.pack_sequence([torch.arange(n) + 10.0 * n for n in lengths], enforce_sorted=False)


CUTS = {
    "index": lambda p: tt.tree_index({"p": p}, slice(2)),
    "struct": lambda p: tt.TensorStruct({"p": p})[:2],
    "cat": lambda p: tt.cat([p, p]),
    "stack": lambda p: tt.stack([p, p]),
    "unstack": tt.unstack,
    "where": lambda p: tt.tree_where([True, False, True], p, p._replace(data=-p.data)),
    "vmap": func.vmap(lambda p: p.data),
    "scan": lambda p: func.scan(lambda c, x: (c, x), None, p),
    "tag": lambda p: tt.tag(p, "row"),
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_packed_sequence_is_refused_with_code_that_works(cut):
    with pytest.raises(tt.StructureError, match="no batch axis") as caught:
        CUTS[cut](packed())
    unpack, pack = re.findall("`(.*?)`", str(caught.value))
    names = {"torch": torch, "packed": packed()}
    exec(unpack, names)
    names["padded"], names["lengths"] = tt.tree_index((names["padded"], names["lengths"]), slice(2))
    assert [x.tolist() for x in rnn.unpack_sequence(eval(pack, names))] == [[10], [30, 31, 32]]


def test_only_the_data_of_a_packed_sequence_is_content():
    p = packed()
    assert tt.tree_sum(p) == p.data.sum()
    assert_close(tt.tree_norm(p), p.data.norm())
    assert_close(tt.tree_dot(p, p), p.data @ p.data)
    assert_close(tt.tree_zeros_like(p), p._replace(data=0 * p.data))
    assert_close(tt.tree_to(p, torch.int32), p.to(torch.int32))
    assert_close(tt.apply_updates(p, p), p._replace(data=2 * p.data))
    assert_close(tt.combine(*tt.partition(p)), p)
    assert_close(tt.tree_where(False, tt.tree_zeros_like(p), p), p)
    assert [x.device for x in tt.tree_to(p, "meta")] == [x.device for x in p.to("meta")]
    for pair in (tt.apply_updates, tt.tree_dot):
        with pytest.raises(tt.StructureError, match="packed differently"):
            pair(p, packed((3, 1, 2)))


def test_the_derivative_of_a_packed_sequence_is_packed_alike():
    p = packed()
    gradient = func.grad(lambda p: p.data.square().sum())(p)
    assert_close(gradient, p._replace(data=2 * p.data))
    assert_close(func.jvp(lambda p: p._replace(data=2 * p.data), (p,), (p,))[1], gradient)
    assert_close(func.jacrev(lambda p: p.data)(p).data, torch.eye(6))


@pytest.mark.parametrize("size", [torch.Size([2, 3]), torch.Size()])
def test_a_size_stays_a_size(size):
    tree = {"x": torch.ones(2), "size": size}
    results = [
        tt.tree_map(lambda x: x, tree),
        tt.tree_index(tree, 0),
        tt.stack([tree, tree]),
        tt.tree_to(tree, torch.half),
        func.vmap(lambda x: x)(tree),
        tt.apply_updates(tree, func.grad(lambda p: p["x"].sum())(tree)),
    ]
    assert [(type(x["size"]), x["size"]) for x in results] == [(torch.Size, size)] * len(results)
    assert tt.tree_map(str, size) == tuple(map(str, size))


def test_return_types():
    best = torch.arange(6.0).view(3, 2).max(1)
    picked = tt.cat([tt.tree_index(best, [2]), best])
    assert (type(picked), picked.values.tolist()) == (type(best), [5, 1, 3, 5])
    gradient = func.grad(lambda m: m.values.sum())(best)
    assert tt.apply_updates(best, gradient).values.tolist() == [2, 4, 6]


def exported():
    @dataclasses.dataclass
    class State:
        w: torch.Tensor
        step: torch.Tensor
        unset: object = None

    torch.export.register_dataclass(State, serialized_type_name=f"State{id(State)}")
    return State(torch.arange(3.0), torch.arange(3))


def test_an_export_dataclass_is_a_node():
    state = exported()
    assert tt.tree_paths(state) == [("w",), ("step",)]
    assert tt.tree_index(state, [2]).step.tolist() == [2]
    gradient = func.grad(lambda s: s.w.sum())(state)
    assert gradient.step is None
    assert tt.apply_updates(state, gradient).w.tolist() == [1, 2, 3]


def test_an_export_dataclass_is_a_node_at_first_sight_in_compiled_code(compiled):
    assert compiled(lambda s: tt.tree_map(torch.neg, s).w)(exported()).tolist() == [0, -1, -2]


@pytest.mark.parametrize("walk_first", [False, True])
def test_an_export_dataclass_can_be_registered_once(walk_first):
    state = exported()
    if walk_first:
        tt.tree_leaves(state)
    tt.register_dataclass(type(state))
    assert tt.from_json(tt.to_json(state)).w.tolist() == [0, 1, 2]
    with pytest.raises(tt.StructureError, match="already"):
        tt.register_dataclass(type(state))


class Labelled:
    def __init__(self, x, names):
        self.x, self.names = x, names


class Sliceable(Labelled):
    def __getitem__(self, index):
        return Sliceable(self.x[index], self.names[index])


class Items:
    def __init__(self, items):
        self.items = items

    def __getitem__(self, index):
        return Items(self.items[index])


for _cls in (Labelled, Sliceable):
    _pytree.register_pytree_node(
        _cls, lambda n: ([n.x], n.names), lambda xs, names, cls=_cls: cls(*xs, names)
    )
_pytree.register_pytree_node(Items, lambda n: (n.items, None), lambda xs, _: Items(list(xs)))


def test_an_unknown_node_is_cut_by_its_own_index():
    node = Sliceable(torch.arange(3), ("a", "b", "c"))
    assert tt.tree_index(node, slice(1, 3)).names == ("b", "c")
    for refused in (tt.unstack, lambda n: tt.cat([n, n])):
        with pytest.raises(tt.StructureError, match=r"node\[i : i \+ 1\]"):
            refused(node)
    assert [node[i : i + 1].names for i in range(3)] == [("a",), ("b",), ("c",)]


def test_static_strings_as_many_as_the_rows_are_refused():
    with pytest.raises(tt.StructureError, match="3 strings"):
        tt.tree_index(Labelled(torch.arange(3), ("a", "b", "c")), [2, 0])
    columns = Labelled(torch.eye(3), ("a", "b", "c"))
    assert tt.tree_index(columns, [2]).x.tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("count", [1, 3])
def test_an_unknown_container_is_cut_leaf_by_leaf(count):
    node = Items([torch.arange(3)] * count)
    assert [x.tolist() for x in tt.tree_index(node, slice(1, 5)).items] == [[1, 2]] * count
    assert tt.cat([node, node]).items[0].shape == (6,)


def test_wrappers_and_structs_refuse_to_cut_a_packed_sequence():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(1)])
    for call in (
        lambda: Pair(torch.ones(2, 2), packed).slice_batch([1]),
        lambda: tt.TensorStruct({"b": packed}).flip(0),
        lambda: tt.TensorStruct({"b": packed}).at[:].set({"b": packed}),
    ):
        with pytest.raises(tt.StructureError, match=r"Cannot cut.*'b'"):
            call()


def test_a_vector_that_is_packed_differently_is_refused():
    primal, other = packed((1, 3, 2)), packed((2, 2, 2))
    with pytest.raises(tt.StructureError, match="packed differently"):
        func.jvp(lambda x: x, (primal,), (other,))
    with pytest.raises(tt.StructureError, match="packed differently"):
        func.vjp(lambda x: x, primal)[1](other)
    assert_close(func.jvp(lambda x: x, (primal,), (primal,))[1].data, primal.data)
