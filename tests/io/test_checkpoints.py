"""What ordinary checkpoints hold beside tensors."""

import collections
import dataclasses
import pathlib

import pytest
import torch

import treetensor as tt
from tests.wrappers import Pair

WRITTEN = [
    (collections.Counter({3: 2, "a": 0}), '["Counter",3,2,"a",0]'),
    (range(1, 10, 3), '["range",1,10,3]'),
    (pathlib.Path("runs/a"), '["Path","runs/a"]'),
    (pathlib.PurePosixPath("/a"), '["PurePosixPath","/a"]'),
    (pathlib.PureWindowsPath(r"C:\a"), '["PureWindowsPath","C:/a"]'),
]


@pytest.mark.parametrize(("value", "text"), WRITTEN)
def test_the_written_form(value, text):
    written = tt.to_json(value)
    found = tt.from_json(written)
    assert text in written and found == value and type(found) is type(value)


def test_a_scheduler_and_the_version(tmp_path):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    state = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 3, 5]).state_dict()
    tt.save({"scheduler": state, "torch": torch.__version__}, tmp_path / "c")
    assert tt.load(tmp_path / "c") == {"scheduler": state, "torch": str(torch.__version__)}


def test_a_vast_range_is_refused_as_static_data():
    assert tt.from_json(tt.to_json(range(2**70))) == range(2**70)
    text = tt.to_json(Pair(torch.ones(1), range(777)))
    with pytest.raises(tt.FormatError, match="65,536"):
        tt.from_json(text.replace("777", "65537"))
    with pytest.raises(tt.FormatError, match="65,536"):
        tt.to_json(Pair(torch.ones(1), range(2**70)))


def test_register_dataclass_is_suggested_only_for_dataclasses():
    with pytest.raises(tt.FormatError, match="register_dataclass"):
        tt.to_json(dataclasses.make_dataclass("Config", ["n"])(1))
    with pytest.raises(tt.FormatError, match="register_node") as caught:
        tt.to_json(object())
    assert "register_dataclass" not in str(caught.value)


def test_a_loaded_tree_does_not_compile_anew(compiled, tmp_path):
    rows = tt.tag(tt.TensorStruct({"a": torch.randn(3), "in": {"b": torch.randn(3)}}), "model")
    tree = rows, rows + 1, rows["in"] * 2, rows["a"] * tt.tag(torch.randn(2), "data")
    step = compiled(lambda a, b, inner, both: (a + b, a["in"] + inner, both + a["a"]))
    tt.save(tree, tmp_path / "tree")
    assert tt.tree_allclose(step(*tree), step(*tt.load(tmp_path / "tree")))
    assert len(compiled.graphs) == 1
