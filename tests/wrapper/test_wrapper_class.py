import copy
import dataclasses
import functools
import io
import pickle
import threading
import typing

import numpy as np
import optree
import pytest
import torch
from torch.distributed.utils import _apply_to_tensors
from torch.distributions import Normal

import treetensor as tt
from tests.wrappers import Batch, Pair, batch
from treetensor._tree.registry import NODES

OPTIONS = [
    None,
    {},
    {"eq": False},
    {"repr": False},
    {"slots": True},
    {"frozen": True},
    {"frozen": True, "slots": True},
    {"kw_only": True},
]


def define(options):
    class Sample(tt.TensorWrapper):
        x: torch.Tensor
        names: list | None = None
        notes: list = tt.field(static=True, default_factory=list)

    return Sample if options is None else dataclasses.dataclass(**options)(Sample)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_subclass_is_a_dataclass_and_a_node(options):
    cls = define(options)
    assert [field.name for field in dataclasses.fields(cls)] == ["x", "names", "notes"]
    w = cls(x=torch.ones(2, 3), names=["p", "q"])
    assert repr(w) == "Sample(x=float32[2, 3], names=['p', 'q'], notes=[])"
    assert w == cls(x=torch.ones(2, 3), names=["p", "q"]) == copy.deepcopy(w)
    assert dataclasses.replace(w, names=["r", "s"]).slice_batch([1]).names == ["s"]
    assert torch.func.vmap(lambda row: row)(w) == w
    assert optree.tree_leaves(w, namespace=tt.NAMESPACE) == [w.x]
    assert cls(x=w.x).names is None


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_subclass_compiles(options, compiled):
    cls = define(options)
    step = compiled(lambda w: tt.tree_map(torch.neg, w))
    for names in (["p", "q"], ["r", "s"]):
        assert step(cls(x=torch.ones(2), names=names)) == cls(x=-torch.ones(2), names=names)
    assert len(compiled.graphs) == 1


def test_a_child_of_a_frozen_class_is_frozen():
    class Child(define({"frozen": True})):
        y: int = 1

    with pytest.raises(dataclasses.FrozenInstanceError):
        Child(torch.ones(1)).y = 2


def test_a_decorated_child_inherits_the_fields_of_a_bare_parent():
    @dataclasses.dataclass
    class Child(define(None)):
        y: int = 1

    assert list(Child(torch.ones(1)).to_dict()) == ["x", "names", "notes", "y"]


def test_threads_may_race_for_the_first_instance():
    cls, gate, found = define(None), threading.Barrier(8), []

    def build():
        gate.wait()
        found.append(cls(torch.ones(1), ["p"]).names)

    threads = [threading.Thread(target=build) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [["p"]] * 8


class Doubled(tt.TensorWrapper):
    x: torch.Tensor
    factor: dataclasses.InitVar[int] = 2

    def __post_init__(self, factor):
        super().__post_init__()
        self.x = self.x * factor
        self.total = self.x.sum(-1)
        self.note = "made"

    @functools.cached_property
    def peak(self):
        return self.x.max()

    @property
    def broken(self):
        return self.x.no_such_method()


def test_rebuilding_does_not_run_post_init():
    w = Doubled(torch.ones(2, 3))
    copies = [tt.tree_map(lambda x: x, w), w.clone(), w.replace(), pickle.loads(pickle.dumps(w))]
    for other in copies:
        assert other.x.tolist() == [[2.0] * 3] * 2
        assert (other.total.tolist(), other.note) == ([6.0, 6.0], "made")
    assert w.slice_batch([0]).total.shape == (1,)


def test_fsdp_cannot_run_post_init_twice_in_silence():
    class Derived(tt.TensorWrapper):
        x: torch.Tensor

        def __post_init__(self):
            self.twice = 2 * self.x

    assert _apply_to_tensors(torch.neg, Derived(torch.ones(1))).twice == -2
    with pytest.raises(tt.StructureError, match="'x' a second time"):
        _apply_to_tensors(torch.neg, Doubled(torch.ones(1)))
    assert dataclasses.replace(Doubled(torch.ones(1))).x == 4


def test_a_cached_property_is_not_carried_along():
    w = Doubled(torch.ones(2, 3))
    before = tt.tree_structure(w)
    assert w.peak == 2
    assert tt.tree_structure(w) == before
    assert tt.tree_map(lambda x: x + 1, w[:1]).peak == 3


def test_a_generic_class_has_the_same_structure_with_a_parameter():
    class Holder(tt.TensorWrapper, typing.Generic[typing.AnyStr]):
        x: torch.Tensor

    assert Holder[str](torch.ones(1)) == Holder(torch.ones(1))


def test_missing_attributes_give_the_usual_errors():
    with pytest.raises(AttributeError, match="no_such_method"):
        _ = Doubled(torch.ones(1)).broken
    with pytest.raises(AttributeError, match="'Doubled' object has no attribute 'y'"):
        _ = Doubled(torch.ones(1)).y


def test_a_class_may_write_its_own_init():
    class Own(tt.TensorWrapper):
        x: torch.Tensor
        names: list

        def __init__(self, names):
            self.x, self.names = torch.arange(len(names)), names

    assert Own(["p", "q"]).slice_batch([1]).to_dict() == {"x": 1, "names": ["q"]}


def test_assignments_and_changes_in_place_are_seen():
    w = tt.tree_map(lambda x: x, Pair(torch.ones(2), []))
    w.b += [torch.ones(1), torch.ones(3)]
    w.a, w.c = ["p", "q"], {}
    w.c["scores"] = torch.arange(2)
    assert tt.tree_paths(w) == [("b", 0), ("b", 1), ("c", "scores")]
    w.a[1] = "r"
    assert w.slice_batch([1]).a == ["r"]
    del w.c
    assert list(w.to_dict()) == ["a", "b"]


def test_mixed_fields_keep_their_paths_and_pass_stock_transforms():
    w = Pair({"name": "p", "x": torch.ones(2), "in": {"n": 1}}, ("q", None, torch.ones(2)))
    assert tt.tree_paths(w) == [("a", "x"), ("b", 2)]
    grads = torch.func.grad(lambda w: (2 * w.a["x"] + 3 * w.b[2]).sum())(w)
    assert grads == Pair({**w.a, "x": torch.full((2,), 2.0)}, ("q", None, torch.full((2,), 3.0)))
    assert tt.tree_at(w, ("b", 2), torch.zeros(1)).b[:2] == ("q", None)
    assert tt.tree_at(w, "a", {"other": 1}).a == {"other": 1}


def test_dict_fields_pair_by_key():
    one, two = torch.ones(1), torch.full((1,), 2.0)
    a, b = Pair({"x": one, "y": two, "s": "p"}), Pair({"s": "p", "y": 10 * two, "x": 10 * one})
    assert tt.tree_map(torch.add, a, b) == Pair({"x": 11 * one, "y": 11 * two, "s": "p"})


def test_mapping_over_other_tokens_is_refused():
    with pytest.raises(tt.StructureError, match=r"static data.*'p'.*'q'"):
        tt.tree_map(torch.add, Pair(torch.ones(1), ["p"]), Pair(torch.ones(1), ["q"]))


def test_holes_keep_their_place():
    w = batch().replace(extra={"counts": torch.arange(3), "version": 2})
    floats, rest = tt.partition(w)
    assert floats.ids is None and floats.tokens == w.tokens
    assert tt.combine(copy.deepcopy(floats), rest) == w
    assert tt.apply_updates(w[:2], floats[:2]).x.equal(2 * w.x[:, :2])


@pytest.mark.parametrize("value", [torch.ones(1), np.ones(1), {"a": [None, torch.ones(1)]}])
def test_a_static_field_refuses_tensors(value):
    with pytest.raises(tt.StructureError, match=r"static field 'notes'.*batch=None"):
        define(None)(torch.ones(1), notes=value)


def test_bad_declarations_and_calls_are_refused():
    with pytest.raises(tt.StructureError, match="batch=None, sequence=0"):
        tt.field(sequence=0)
    with pytest.raises(tt.StructureError, match="no axes"):
        tt.field(static=True, batch=0)
    with pytest.raises(TypeError, match="axis number"):
        tt.field(batch=True)
    with pytest.raises(TypeError, match="Subclass"):
        tt.TensorWrapper()
    with pytest.raises(TypeError, match="no field 'idz'"):
        batch().replace(idz=1)
    with pytest.raises(TypeError, match="not iterable"):
        list(batch())


def test_a_list_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(tt.StructureError, match="contains itself"):
        Pair(loop)


def test_an_unregistered_holder_of_tensors_is_refused():
    @dataclasses.dataclass
    class Hidden:
        x: torch.Tensor

    w = Pair(torch.ones(2), Hidden(torch.ones(2)))
    for call in (lambda: w.slice_batch(0), w.detach):
        with pytest.raises(tt.StructureError, match="register_dataclass"):
            call()


def test_to_and_detach_return_new_objects():
    w = batch()
    w.x.requires_grad_()
    moved = w.to(torch.bfloat16).detach()
    assert (moved.x.dtype, moved.ids.dtype) == (torch.bfloat16, torch.int64)
    assert not moved.x.requires_grad and moved.tokens == w.tokens
    assert w.x.dtype == torch.float32 and w.x.requires_grad
    assert w.to("meta").extra["weights"].is_meta


def test_numpy_and_back():
    w = batch()
    arrays = w.numpy()
    assert all(isinstance(leaf, np.ndarray) for leaf in tt.tree_leaves(arrays))
    assert isinstance(w.x, torch.Tensor) and arrays.torch() == w
    assert arrays.slice_batch(torch.tensor([2, 0]))[1].torch() == w.slice_batch([2, 0])[1]
    assert tt.stack(tt.unstack(arrays)) == arrays
    odd = Pair(np.arange(3)[::-1], np.array(["p", "q", "r"])).torch()
    assert odd.a.tolist() == [2, 1, 0] and odd.b.dtype.kind == "U"
    kept = Pair(torch.ones(1, dtype=torch.bfloat16), Normal(torch.zeros(1), 1.0)).numpy()
    assert kept.a.dtype == np.float32 and kept.b.sample().shape == (1,)


def test_clone_shares_nothing():
    x = torch.ones(2, requires_grad=True)
    w = Pair({"x": x, "y": x, "n": np.ones(2)}, Pair([["p"], ["q"]]))
    other = w.clone()
    other.b.a[0][0], other.a["n"][0] = "changed", 5
    assert w.b.a == [["p"], ["q"]] and w.a["n"][0] == 1
    assert len({other.a["x"].data_ptr(), other.a["y"].data_ptr(), x.data_ptr()}) == 3
    assert torch.autograd.grad(other.a["x"].sum(), x)[0].tolist() == [1, 1]


def test_underscored_fields():
    class Scores(tt.TensorWrapper):
        scores: torch.Tensor
        _method: str
        notes: list = tt.field(default_factory=list)

    w = Scores(torch.ones(2), "saliency", ["p", "q"])
    assert w.clone_empty() == Scores(None, "saliency")
    assert list(w.to_dict()) == ["scores", "notes"]


def test_equality():
    nan = torch.tensor([1.0, torch.nan])
    assert Pair(nan, float("nan")) == Pair(nan + 5e-6, float("nan"))
    assert Pair(nan.numpy()) == Pair((nan + 5e-6).numpy())
    ones = torch.ones(2)
    different = [
        Pair(ones + 1e-4),
        Pair(ones[:1]),
        Pair(ones[None]),
        Pair(ones.numpy()),
        Pair(ones.to("meta")),
        Pair(ones, ["p"]),
        Pair([ones]),
        Pair({"x": ones}),
        Pair("ones"),
        Pair(None),
        Pair(Pair(ones)),
        Pair(Normal(ones, ones)),
        Pair(torch.tensor([2**24, 1])),
        Pair(torch.tensor([2**24 + 1, 1])),
        Pair(ones),
        batch(),
    ]
    for i, a in enumerate(different):
        assert [a == b for b in different] == [j == i for j in range(len(different))]
        assert a != 1 and a != None  # noqa: E711


def through_torch_save(w):
    file = io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "trip",
    [
        copy.copy,
        copy.deepcopy,
        lambda w: pickle.loads(pickle.dumps(w)),
        through_torch_save,
        lambda w: tt.from_json(tt.to_json(w)),
    ],
)
def test_copies_and_files_keep_values_and_roles(trip):
    w = Pair(batch(), ("mixed", torch.ones(3, 4)))
    assert trip(w) == w and type(trip(w).a) is Batch
    assert tt.stack([trip(row) for row in tt.unstack(w)]) == w
    assert tt.stack([trip(step) for step in tt.unstack(w, 1)], 1) == w


@pytest.mark.parametrize(
    "data",
    [
        None,
        ({"b": None}, None),
        ({"a": None, "b": None, "replace": None}, None),
        ({"a": None, "b": None, "_held": None}, None),
        ({"a": None, "b": ("other", 1)}, None),
        ({"a": None, "b": None}, ([], (0, 0), (), False)),
        ({"a": None, "b": None}, ([(("a",), "x", 1, 2)], (0,), (), False)),
    ],
)
def test_damaged_static_data_is_refused(data):
    with pytest.raises(tt.FormatError):
        NODES[Pair].load(data)


def test_the_static_data_in_files_is_stable():
    row = Pair(torch.ones(1, 2), {"n": ["p"], "t": (1, torch.ones(1))}).slice_batch(0)
    node = NODES[Pair]
    assert node.dump(node.flatten(row)[1]) == (
        {"a": None, "b": ("dict", {"n": ("data", "p"), "t": ("tuple", [("data", 1), None])})},
        (
            [(("a",), 0, 1, 2), (("b", "n"), 0, None, None), (("b", "t", 1), 0, None, 1)],
            (0,),
            (),
            False,
        ),
        [],
    )
