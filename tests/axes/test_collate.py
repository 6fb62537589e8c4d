import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal
from torch.utils.data import DataLoader, default_collate

import treetensor as tt
from tests.wrappers import Pair, Text, batch, spell, text
from treetensor import _compat


@tt.register_dataclass
@dataclasses.dataclass
class Example:
    x: object
    label: object = None


def whole():
    x = torch.arange(8.0).reshape(4, 2)
    return {
        "wrapper": batch(4, 3),
        "struct": tt.TensorStruct({"x": x, "in": {"policy": Categorical(logits=x)}}),
        "normal": Normal(x, x + 1),
        "plated": tt.tag(x.T, "model"),
        "registered": Example(x, Example(text(4, 2))),
    }


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_loader_collates_every_node(workers):
    tree = whole()
    batches = list(DataLoader(tt.unstack(tree), batch_size=3, num_workers=workers))
    assert Pair(batches[0]) == Pair(tt.tree_index(tree, slice(3)))
    assert Pair(batches[1]) == Pair(tt.tree_index(tree, slice(3, 4)))
    assert batches[0]["normal"].batch_shape == (3, 2)


def test_pad_serves_as_a_collate_fn():
    rows = [Text(torch.arange(n), spell(torch.arange(n))) for n in (1, 2)]
    (w,) = DataLoader(rows, batch_size=2, collate_fn=tt.pad, num_workers=1)
    assert w.tokens == [["t0", ""], ["t0", "t1"]]


def test_other_leaves_are_collated_as_in_a_dict():
    found = default_collate([Example(np.ones(2), (i, str(i))) for i in range(2)])
    assert found.x.equal(torch.ones(2, 2).double())
    assert found.label[0].tolist() == [0, 1] and found.label[1] == ["0", "1"]
    assert default_collate([Pair(np.ones(2))] * 3).a.equal(torch.ones(3, 2).double())


def test_what_the_loader_handled_before_is_left_to_it(monkeypatch):
    class Record(collections.UserDict):
        pass

    class Base:
        pass

    class Derived(Base):
        pass

    tt.register_node(Record, lambda r: ((), None), lambda aux, children: Record())
    tt.register_node(Derived, lambda d: ((), None), lambda aux, children: Derived())
    monkeypatch.setitem(_compat.COLLATE_FUNCTIONS, Base, lambda samples, collate_fn_map: "theirs")
    assert default_collate([Record(n=1), Record(n=2)])["n"].tolist() == [1, 2]
    assert default_collate([Derived()]) == "theirs"
    with pytest.raises(TypeError, match="default_collate"):
        default_collate([object()])


def test_every_node_offers_the_loader_its_tensors_to_pin(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor + 1)
    (collated,) = DataLoader(tt.unstack(whole()), batch_size=4, num_workers=1)
    for node in collated.values():
        assert Pair(node.pin_memory()) == Pair(tt.tree_map(lambda x: x + 1, node))


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_loader_pins_every_node(workers):
    (found,) = DataLoader(tt.unstack(whole()), batch_size=4, num_workers=workers, pin_memory=True)
    assert all(leaf.is_pinned() for leaf in tt.tree_leaves(found))
    assert Pair(found) == Pair(whole())


@pytest.mark.cuda
def test_masks_and_tensors_may_lie_on_different_devices():
    w, mask = batch(), torch.tensor([True, False, True])
    expected = w.select_active(mask)
    assert w.to("cuda").select_active(mask).to("cpu") == expected
    assert w.to("cuda").select_active(mask.cuda()).numpy() == expected.numpy()
    assert w.select_active(mask.cuda()) == expected
