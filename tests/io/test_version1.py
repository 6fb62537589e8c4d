"""Files that version 1 of the format wrote. They must load for ever: never write them again."""

import collections
import dataclasses
import enum
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributions as D

import treetensor as tt
from tests.io.support import assert_same, through_file, through_json
from treetensor import estimators

DATA = Path(__file__).parent / "data"

Point = collections.namedtuple("Point", ["x", "y"])


class Split(enum.Enum):
    TRAIN = 0


class Batch(tt.TensorWrapper):
    ids: torch.Tensor
    tokens: list
    extras: dict
    language: str = tt.field(static=True, default="fr")


@tt.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: torch.Tensor
    name: str = tt.field(static=True, default="dense")


def grid(*shape, dtype=torch.float32):
    return torch.arange(1, math.prod(shape) + 1).view(shape).to(dtype)


def version1_tree():
    """The saved tree. Its numbers are exact, so that every machine builds the same bits."""
    weight, matrix = torch.nn.Parameter(grid(2, 2)), grid(3, 4)
    extras = {"scores": grid(2), "both": (grid(2), ["p", "q"])}
    batch = Batch(grid(2, 2, dtype=torch.int64), [["Le", "thé"], ["猫", "!"]], extras)
    plated = tt.tag(grid(2, 3, 4), tt.Plate("data", 2, total=10), "model")
    normal = D.Normal(grid(2), grid(2))
    return {
        "struct": tt.TensorStruct({"embed": weight, "head": {"w": weight, "prior": normal}}),
        "bare_struct": tt.TensorStruct(grid(2)),
        "wrapper": batch,
        "wrapper_row": batch.slice_batch(1),
        "dataclass": Layer(grid(2)),
        "distributions": [
            D.Independent(normal, 1),
            D.Categorical(probs=torch.tensor([0.25, 0.75])),
            D.MultivariateNormal(grid(2), scale_tril=torch.eye(2)),
            D.TransformedDistribution(normal, [D.ExpTransform()]),
        ],
        "transforms": [D.AffineTransform(grid(2), 2.0), D.SigmoidTransform().inv],
        "plated": plated,
        "terms": tt.MultiFrameTensor(plated.sum(), 5.0),
        "draws": draws(),
        "views": [matrix, matrix.T, matrix[1:, ::2], grid(1).expand(3), torch.zeros(0, 2)],
        "dtypes": [grid(2, dtype=d) for d in (torch.bool, torch.bfloat16, torch.complex128)],
        "pages": grid(1100),
        "numpy": [np.arange(2, dtype=np.int32), np.array(["a", "bc"]), np.float32(0.5)],
        "containers": [
            {1: (), None: {2}, (3,): frozenset()},
            collections.OrderedDict(b=1, a=2),
            collections.defaultdict(list, a=[1]),
            collections.deque([1], maxlen=2),
            Point(1, torch.Size([2])),
            matrix.max(0),
        ],
        "constants": [True, -(2**70), -0.0, math.nan, -math.inf, 1j, "\ud800", b"\xff"],
        "more_constants": [torch.int8, torch.device("cuda:0"), slice(1), ..., Split.TRAIN],
    }


def draws():
    certain = D.Categorical(logits=torch.tensor([-math.inf, 0.0]))
    rows = [tt.Plate("data", 2)]
    return [
        tt.sample("a", certain, estimators.Enumerate(), plates=rows),
        tt.sample("b", certain, estimators.ScoreFunction(2, baseline=3.0)),
        tt.sample("c", certain, estimators.ScoreFunction(2, baseline=estimators.LeaveOneOut())),
    ]


MODES = ["file", "mapped", "parts", "mapped parts", "json"]


def read(name, mode, keys):
    path, mmap = DATA / f"{name}.safetensors", "mapped" in mode
    if mode == "json":
        return tt.from_json((DATA / f"{name}.json").read_bytes())
    if "parts" in mode:
        return {key: tt.load(path, at=key, mmap=mmap) for key in keys}
    return tt.load(path, mmap=mmap)


@pytest.fixture(params=MODES)
def saved(request):
    return read("version1", request.param, version1_tree())


def test_its_checksums_are_still_verified(tmp_path):
    content = (DATA / "version1.safetensors").read_bytes()
    (tmp_path / "tree").write_bytes(content.replace(grid(9).numpy().tobytes(), bytes(36)))
    with pytest.raises(tt.FormatError, match="checksum of the tensor 'pages'"):
        tt.load(tmp_path / "tree", at="pages")


def test_contents(saved):
    assert_same(saved, version1_tree())


def test_sharing_and_views(saved):
    assert saved["struct"]["embed"] is saved["struct"]["head", "w"]
    matrix, transpose, corner, expanded, _ = saved["views"]
    matrix.zero_()
    assert not transpose.any() and not corner.any() and expanded.stride() == (0,)


def test_the_nodes_work(saved):
    assert saved["wrapper"].slice_batch([1])[:1].tokens == [["猫"]]
    assert saved["wrapper_row"][1:].tokens == ["!"]
    assert saved["distributions"][0].event_shape == (2,)
    assert saved["transforms"][0](torch.ones(2)).tolist() == [3, 4]
    assert tt.expectation(saved["terms"]).item() == 300 * 10 / 2 + 5
    assert [tt.expectation(7.0 * z.value, z).item() for z in saved["draws"]] == [14, 7, 7]


@pytest.mark.parametrize("trip", [through_file, through_json])
def test_the_same_tree_written_today(trip):
    assert_same(trip(version1_tree()), version1_tree())
