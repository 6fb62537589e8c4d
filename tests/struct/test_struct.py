"""Building structs, and reaching their values by key and by index."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn
from torch.testing import assert_close

import treetensor as tt
from treetensor import TensorStruct
from treetensor._struct.key_layout import load_layout

SHAPES = {"obs": {"image": (3, 2), "deep": {"state": 3}}, "reward": [3], "none": {}}


def make(rows=4):
    return TensorStruct.randn(SHAPES, (rows,))


def test_keys_values_and_items_agree():
    s = make()
    assert s.keys() == [("obs", "image"), ("obs", "deep", "state"), "reward"]
    assert [x.shape for x in s.tensors()] == [(4, 3, 2), (4, 3), (4, 3)]
    assert all(s[key] is value for key, value in s.items())
    assert s["obs"]["deep"]["state"] is s["obs", "deep", "state"] is s.values()[1]
    assert s.data()["none"] == {} and type(s.data()["obs"]) is dict
    assert "obs" in s and ("obs", "deep") in s and "none" in s
    assert not any(key in s for key in ("image", ("reward", "x"), 0, (), None))
    assert (len(s), s.common_size(1), s.common_size(-1)) == (4, 3, 2)


def test_factories():
    assert_close(TensorStruct.ones(2, (3,)), torch.ones(3, 2))
    assert_close(TensorStruct.zeros({"a": ()}, dtype=torch.long)["a"], torch.tensor(0))
    assert TensorStruct.empty({"a": 2}, device="meta")["a"].is_meta
    sevens = TensorStruct.build(lambda shape, **kw: torch.full(shape, 7, **kw), {"a": 1}, (2,))
    assert_close(sevens["a"], torch.full((2, 1), 7.0))
    with pytest.raises(TypeError, match=r"\('a', 'b'\)"):
        TensorStruct.zeros({"a": {"b": 1.5}})


@pytest.mark.parametrize("value", [1, "text", None, np.ones(2), [torch.ones(1), 2]])
def test_other_values_are_refused_by_key(value):
    with pytest.raises(TypeError, match=r"\('a', 'bad'\)"):
        TensorStruct({"a": {"good": torch.ones(1), "bad": value}})


@pytest.mark.parametrize("data", [None, 3, [torch.ones(1)], {1: torch.ones(1)}])
def test_other_data_is_refused(data):
    with pytest.raises(TypeError, match="TensorStruct"):
        TensorStruct(data)


def test_cycles_and_great_depth_are_refused():
    cycle = {}
    cycle["self"] = cycle
    with pytest.raises(tt.StructureError, match="contains itself"):
        TensorStruct(cycle)
    s = TensorStruct(torch.ones(1))
    for _ in range(100):
        s = TensorStruct({"a": s})
    assert tt.tree_allclose(pickle.loads(pickle.dumps(s)), s)
    with pytest.raises(tt.StructureError, match="100 levels"):
        TensorStruct({"a": s})


def test_nested_structs_are_spliced():
    s = make()
    nested = TensorStruct({"obs": s["obs"], "reward": TensorStruct(s["reward"]), "none": {}})
    assert tt.tree_structure(nested) == tt.tree_structure(s)


def test_an_unknown_key_lists_the_near_ones():
    with pytest.raises(KeyError, match=r"'imgae' at path \('obs',\).*\['image'\]"):
        make()["obs", "imgae"]
    with pytest.raises(KeyError, match=r"\['obs', 'reward', 'none'\]"):
        make()["zzz"]
    with pytest.raises(KeyError, match="reward"):
        make()["reward", "x"]
    with pytest.raises(TypeError, match="not both"):
        make()["reward", 0]
    with pytest.raises(ValueError, match="float"):
        make()[1.0]


def forward(index):
    parts = index if isinstance(index, tuple) else (index,)
    return all((part.step or 1) > 0 for part in parts if isinstance(part, slice))


POSITIONS = st.lists(st.integers(-4, 3), max_size=5)


@given(
    arrays.basic_indices((4, 3), allow_newaxis=True).filter(forward).filter(lambda i: i != ())
    | POSITIONS
    | POSITIONS.map(lambda rows: np.array(rows, dtype=np.int32))
    | POSITIONS.map(lambda rows: torch.tensor(rows, dtype=torch.long))
    | st.lists(st.booleans(), min_size=4, max_size=4)
    | arrays.arrays(bool, st.sampled_from([(4,), (4, 3)]))
    | st.just((torch.tensor([[0], [3]]), [2, 0]))
    | st.sampled_from([np.int64(2), [[0, 1], [1, 2]]])
)
def test_an_index_applies_to_each_tensor(index):
    s = TensorStruct.randn({"a": 3, "b": {"c": 3}}, (4,))
    found, plain = s[index], index.numpy() if torch.is_tensor(index) else index
    for key, tensor in s.items():
        np.testing.assert_array_equal(found[key].numpy(), tensor.numpy()[plain], strict=True)


@pytest.mark.parametrize("index", [3, [0, 3], torch.tensor([-3, 0]), torch.ones(4) > 0])
def test_an_index_error_names_the_key(index):
    with pytest.raises(IndexError, match="'short'"):
        TensorStruct({"long": torch.ones(4), "short": torch.ones(2)})[index]


def test_rows():
    s = make()
    assert_close([row.data() for row in s], [s[i].data() for i in range(4)])
    assert list(s[:0]) == list(TensorStruct({})) == []
    with pytest.raises(tt.StructureError, match="truth value"):
        bool(s)
    with pytest.raises(tt.StructureError, match=r"'b'.*size 3.*'a'.*has 2"):
        len(TensorStruct({"a": torch.ones(2), "b": torch.ones(3)}))
    scalar = TensorStruct({"a": torch.ones(())})
    with pytest.raises(tt.StructureError, match="0-D"):
        list(scalar)
    with pytest.raises(IndexError, match="'a'"):
        scalar[[0]]


def test_a_bare_struct():
    x = torch.randn(3, 2)
    s = TensorStruct(x)
    assert s.data() is x and s.shape == (3, 2) and "a" not in s
    assert_close(s[1].data(), x[1])
    assert_close([s.sum(0), s + 1, torch.neg(s), s.apply(torch.neg)], [x.sum(0), x + 1, -x, -x])
    assert_close(s.sum(0, keep_struct=True).data(), x.sum(0))
    assert_close(s.apply(torch.neg, keep_struct=True).data(), -x)
    assert_close(tt.cat([s, s]).data(), torch.cat([x, x]))


def test_a_property_needs_a_bare_struct():
    with pytest.raises(ValueError, match=r"own \.shape"):
        _ = make().shape
    assert not hasattr(make(), "shape") and not hasattr(make(), "nothing")


@pytest.mark.parametrize("join", [tt.stack, tt.cat, torch.stack, torch.cat])
def test_joins_pair_by_key_at_any_depth(join):
    s, t = make(), make()
    reordered = TensorStruct({"none": {}, "reward": t["reward"], "obs": t["obs"]})
    for other in (t, reordered):
        joined = join([s, other], dim=1)
        assert joined.keys() == s.keys()
        assert_close(joined.values(), [join([s[key], t[key]], dim=1) for key in dict(s)])
    extra = TensorStruct({**t.data(), "obs": {**t["obs"].data(), "more": torch.ones(4)}})
    with pytest.raises(tt.StructureError, match=r"\('obs',\).*'more'"):
        join([s, extra])
    with pytest.raises(tt.StructureError, match=r"\('obs', 'image'\)"):
        join([s, make(5)], 1)


def test_holes_and_jacobians_are_reached_by_key():
    s = TensorStruct({"w": torch.ones(2), "in": {"n": torch.tensor([1, 2])}})
    floats, _ = tt.partition(s)
    assert floats["in", "n"] is None and (floats * 2)[0].data() == {"w": 2, "in": {"n": None}}
    assert pickle.loads(pickle.dumps(floats))["in", "n"] is None
    with pytest.raises(tt.StructureError, match="apply_updates"):
        s - floats
    jacobian = torch.func.jacrev(lambda t: t * 3)(s.float())
    assert_close(jacobian["in", "n", "in", "n"], 3 * torch.eye(2))


def test_tree_at_splices_a_dict():
    s = tt.tree_at(make(), "reward", {"low": torch.ones(4)})
    assert s.keys()[-1] == ("reward", "low")


def test_modules():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)).eval()
    model[2].weight = model[0].weight
    s = TensorStruct.from_module(model)
    assert s["0", "weight"] is model[0].weight and ("2", "weight") not in s
    assert ("1", "running_mean") in s and s.to_dict(flat=False).keys() == {"0", "1", "2"}
    other, x = copy.deepcopy(model), torch.randn(3, 2)
    with torch.no_grad():
        TensorStruct.from_module(other).mul_(2)
    assert_close(torch.func.functional_call(model, (s * 2).to_dict(flat=True), x), other(x))
    with pytest.raises(tt.StructureError, match=r"'a\.b'"):
        TensorStruct({"a.b": x, "a": {"b": x}}).to_dict()


def test_dataclass_tools_reach_every_tensor():
    s = make()
    changes = {
        field.name: tt.tree_map(lambda x: -x if torch.is_tensor(x) else x, getattr(s, field.name))
        for field in dataclasses.fields(s)
    }
    assert_close(dataclasses.replace(s, **changes).data(), (-s).data())


def test_a_subclass_is_a_node():
    class Batch(TensorStruct):
        pass

    batch = Batch.ones({"a": {"b": 2}})
    assert {type(x) for x in (batch[0], batch + 1, torch.vmap(lambda s: s)(batch))} == {Batch}


def test_repr_is_short():
    s = TensorStruct({"a": {"b": torch.ones(9, 9)}, "c": torch.ones(2, device="meta").long()})
    assert repr(s) == "TensorStruct({'a': {'b': float32[9, 9]}, 'c': int64[2]@meta})"
    assert repr(TensorStruct.ones({str(i): 1 for i in range(1000)})).endswith("... 988 more})")


@pytest.mark.parametrize(
    "outline", [3, "ab", (("a",),), ((1, None),), (("a", None), ("a", None)), (("a", [None]),)]
)
def test_a_malformed_outline_is_refused(outline):
    with pytest.raises(tt.StructureError):
        load_layout(outline)
