import dataclasses
import json
import sys

import numpy as np
import pytest
import torch

import treetensor as tt
from tests.corpus import Box, Layer, Pair
from tests.io.support import assert_same, through_file, through_json

both_ways = pytest.mark.parametrize("trip", [through_file, through_json])


@dataclasses.dataclass
class Config:
    weight: object


class Unregistered(torch.distributions.Normal):
    pass


class Tagged(torch.Tensor):
    pass


def freed(size):
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(size)
    return tensor


UNSAVABLE = {
    "without memory": lambda: freed(0),
    "storage was freed": lambda: freed(8),
    r"Config.*register_dataclass\(Config\)": lambda: Config(1),
    r"register_dataclass\(Config\)": lambda: Config(torch.ones(1)),
    r"register_distribution\(Unregistered\)": lambda: Unregistered(0.0, 1.0),
    r"Linear.*state_dict": lambda: torch.nn.Linear(1, 1),
    "Box.*function.*no code": lambda: Box(lambda: 0),
    "static data": lambda: Box((torch.ones(1),)),
    "dtype object": lambda: np.array([None]),
    "NumPy array of dtype": lambda: np.zeros(1, [("a", "i4")]),
    "MaskedArray": lambda: np.ma.array([1]),
    "to_dense": lambda: torch.eye(2).to_sparse(),
    "meta tensor": lambda: torch.ones(1, device="meta"),
    "nested tensor": lambda: torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged),
    "Tagged": lambda: torch.ones(1).as_subclass(Tagged),
}


@both_ways
@pytest.mark.parametrize("message", UNSAVABLE)
def test_unsavable_values_are_named_with_their_path(trip, message):
    with pytest.raises(tt.FormatError, match=message) as error:
        trip({"a": [UNSAVABLE[message]()]})
    assert "('a', 0)" in str(error.value)


def test_tensors_inside_a_transform():
    with pytest.raises(tt.FormatError, match="transform"):
        torch.func.vmap(tt.to_json)(torch.ones(2))


def nested(depth):
    tree = torch.ones(1)
    for _ in range(depth):
        tree = [tree]
    return tree


@both_ways
def test_depth_limit(trip):
    assert_same(trip(nested(200)), nested(200))
    loop = []
    loop.append(loop)
    for tree in (nested(201), nested(5000), loop):
        with pytest.raises(tt.FormatError, match="200 levels"):
            trip(tree)


@pytest.mark.parametrize("depth", [202, 100_000])
def test_text_that_is_too_deep(depth):
    with pytest.raises(tt.FormatError, match="200 levels"):
        tt.from_json(document(None).replace("null", '["list",' * depth + "0" + "]" * depth))


@both_ways
def test_size_limit(trip):
    vast = ["leaf"]
    for _ in range(100):
        vast = [vast, vast]
    for tree in (vast, ["x" * 10**6] * 101):
        with pytest.raises(tt.FormatError, match="100,000,000"):
            trip(tree)


def test_size_limits_of_one_form_only():
    with pytest.raises(tt.FormatError, match=r"100,000,000.*tt\.save"):
        tt.to_json(torch.empty(80_000_000, dtype=torch.uint8))
    with pytest.raises(tt.FormatError, match="100,000,000"):
        tt.from_json(bytes(100_000_001))
    with pytest.raises(tt.FormatError, match="100,000,000"):
        through_file('"' * 26_000_000)  # the header escapes it a second time


def document(tree, **array):
    record = {"dtype": "uint8", "shape": [3], "block": "x"} | array
    return json.dumps({"treetensor": 1, "tree": tree, "arrays": [record], "blocks": {"x": "AQID"}})


@pytest.mark.parametrize(
    "tree",
    [
        ["node", "colorsys.Thing", None],
        ["type", "colorsys.Thing"],
        ["namedtuple", "colorsys.Thing", ["tuple"]],
        ["enum", "colorsys.Thing", "A"],
    ],
)
def test_unknown_class_is_named_and_not_imported(tree, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with pytest.raises(tt.FormatError, match=r"'colorsys\.Thing'.*import the module"):
        tt.from_json(document(tree))
    assert "colorsys" not in sys.modules


def test_namedtuple_whose_fields_changed():
    with pytest.raises(tt.FormatError, match=r"Pair.*'left', 'other'"):
        tt.from_json(tt.to_json(Pair(1, 2)).replace("right", "other"))


def test_dataclass_whose_fields_changed():
    with pytest.raises(tt.FormatError, match="Layer"):
        tt.from_json(tt.to_json(Layer(1, 2)).replace('"bias"', '"shift"'))


VAST = {"shape": [10**12], "strides": [0], "offset": 0}
MALFORMED = {
    "no known tag": document(["pickle", "..."]),
    "one key twice": document(["dict", "a", 1, "a", 2]),
    "shorter": document(["dict", "a"]),
    "no array -1": document(["array", -1]),
    "JSON object": document(["list", {}]),
    "longer than its maxlen": document(["deque", 1, "a", "b"]),
    "not strict JSON": document(float("nan")),
    "invalid for input of size 3": document(None, shape=[10**12]),
    "outside the block": document(None, strides=[2], offset=0),
    "not made of sizes": document(None, shape=[-1]),
    "no dtype 'float3'": document(None, dtype="float3"),
    "quantized": document(None, dtype="qint8"),
    "not a NumPy dtype": document(None, numpy="|O"),
    "static data": document(["node", "tests.corpus.Layer", ["array", 0]], **VAST),
    "children": document(json.loads(tt.to_json(Layer(1, 2)))["tree"] + [3]),
    "version 3.*Upgrade": '{"treetensor": 3}',
    "version is '1'": '{"treetensor": "1"}',
    "json.loads": '{"a": 1}',
    "cut short.*line 1": document(None)[:-5],
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_text_names_the_cause(message):
    with pytest.raises(tt.FormatError, match=message):
        tt.from_json(MALFORMED[message])


def test_a_path_is_not_text(tmp_path):
    with pytest.raises(TypeError, match="read_bytes"):
        tt.from_json(tmp_path)


def test_text_as_editors_save_it():
    tree = {"b": torch.arange(3), "a": ["naïve", 1.0]}
    text = json.dumps(json.loads(tt.to_json(tree)), indent=2, sort_keys=True, ensure_ascii=False)
    text = text.replace("\n", "\r\n") + "\r\n"
    for saved in (text, "\ufeff" + text, *map(text.encode, ["utf-8", "utf-8-sig", "utf-16"])):
        assert_same(tt.from_json(saved), tree)
    with pytest.raises(tt.FormatError, match="utf-8"):
        tt.from_json(text.encode("cp1252"))
