"""One corpus of awkward trees, for every test that should hold for any tree.

`CORPUS` maps a name to a function that builds the tree anew. Each tensor has `ROWS` rows, and all
leaves are tensors, so that a test can map, cut or join any of them along axis 0.
"""

import collections
import dataclasses

import torch
from torch import distributions

import treetensor as tt
from treetensor.estimators import Pathwise

ROWS = 3

Pair = collections.namedtuple("Pair", ["left", "right"])


@tt.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: torch.Tensor
    bias: torch.Tensor | None
    name: str = dataclasses.field(default="dense", metadata={"static": True})


class Box:
    def __init__(self, label, *items):
        self.label, self.items = label, items


tt.register_node(Box, lambda box: (box.items, box.label), lambda label, items: Box(label, *items))


class Batch(tt.TensorWrapper):
    embeddings: torch.Tensor
    label: torch.Tensor
    tokens: list
    extra: object = None
    split: str = "train"


def rows(*shape, dtype=torch.float64):
    return torch.randn(ROWS, *shape, dtype=dtype)


def _batch(extra=None):
    return Batch(rows(2, 1), rows(), [[f"a{i}", f"b{i}"] for i in range(ROWS)], extra)


def _normal():
    return distributions.Normal(rows(2), rows(2).exp())


def _plated():
    return tt.tag(torch.randn(2, 1, ROWS, dtype=torch.float64), "model", "lone")


def _deep():
    tree = rows(2)
    for level in range(12):
        tree = [{"down": tree}, (tree,), [tree, None]][level % 3]
    return tree


def _tied():
    shared = rows(2)
    return {"a": shared, "other": rows(2), "b": [shared]}


def _mixed_dtypes():
    return {
        "double": rows(2),
        "single": rows(dtype=torch.float32),
        "brain": rows(2, dtype=torch.bfloat16),
        "ids": torch.arange(ROWS) + 2**24,
        "mask": rows() > 0,
    }


CORPUS = {
    "tensor": lambda: rows(2),
    "none": lambda: None,
    "empty": lambda: {"dict": {}, "list": [], "tuple": ()},
    "no_entries": lambda: [rows(0), rows(2)],
    "deep": _deep,
    "tied": _tied,
    "mixed_dtypes": _mixed_dtypes,
    "complex": lambda: {"z": rows(2, dtype=torch.complex128), "x": rows()},
    "holes": lambda: {"a": None, "b": [rows(2), None]},
    "strided": lambda: [torch.randn(2, ROWS, dtype=torch.float64).T, rows(4)[:, ::2]],
    "namedtuple": lambda: Pair(rows(2), Pair(rows(), [rows(1)])),
    "odd_keys": lambda: {"z": rows(), 3: rows(2), ("a", 1): rows(), "": rows(), "a.b": rows(1)},
    "ordered_dict": lambda: collections.OrderedDict(b=rows(2), a=rows()),
    "dataclass": lambda: Layer(rows(2), rows(), "first"),
    "custom_node": lambda: Box("label", rows(2), {"a": rows()}),
    "struct": lambda: tt.TensorStruct({"z": rows(), "obs": {"b": rows(2), "a": rows(ROWS)}}),
    "struct_bare": lambda: tt.TensorStruct(rows(2)),
    "struct_empty": lambda: tt.TensorStruct({}),
    "struct_odd_keys": lambda: tt.TensorStruct({"": rows(), "a.b": {"keys": rows(2)}, "no": {}}),
    "struct_mixed_dtypes": lambda: tt.TensorStruct(_mixed_dtypes()),
    "struct_tied": lambda: tt.TensorStruct(_tied()),
    "struct_view": lambda: tt.TensorStruct({"a": rows(), "b": {"c": rows(2)}, "d": rows()})["b"],
    "wrapper": _batch,
    "wrapper_nested": lambda: _batch({"inner": _batch()}),
    "normal": _normal,
    "categorical": lambda: distributions.Categorical(logits=rows(4)),
    "independent": lambda: distributions.Independent(_normal(), 1),
    "plated": _plated,
    "plated_normal": lambda: distributions.Normal(_plated(), _plated().exp()),
    "struct_of_plated": lambda: tt.TensorStruct({"x": _plated(), "in": {"y": rows(2)}}),
    "multi_frame": lambda: tt.MultiFrameTensor(_plated(), rows()),
    "draws": lambda: tt.stack([tt.sample("z", _normal(), Pathwise(2)) for _ in range(ROWS)]),
    "struct_of_nodes": lambda: tt.TensorStruct({"policy": _normal(), "in": {"batch": _batch()}}),
    "wrapper_of_nodes": lambda: _batch(tt.TensorStruct({"policy": _normal(), "x": rows(2)})),
    "nodes_in_nodes": lambda: Pair(
        tt.TensorStruct({"layer": Layer(rows(2), rows()), "in": {"pair": Pair(rows(), rows(1))}}),
        Box(7, Layer(tt.TensorStruct({"w": rows(2)}), rows())),
    ),
}
