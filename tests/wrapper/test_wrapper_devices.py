"""Each call with its data on the meta device gives what it gives on the CPU, but for values."""

import copy
import pickle

import numpy as np
import pytest
import torch

import treetensor as tt
from treetensor import func


class Batch(tt.TensorWrapper):
    ids: torch.Tensor
    scores: torch.Tensor
    tokens: list | None
    scale: torch.Tensor = tt.field(batch=None)


def batch_on(device):
    ids = torch.arange(12, device=device).view(3, 4)
    tokens = [list("abcd"), list("efgh"), list("ijkl")]
    return Batch(ids, ids.float(), tokens, torch.tensor(2.0))


def uneven_rows(w):
    return [row[: i + 1] for i, row in enumerate(tt.unstack(w))]


def assigned(w):
    w.scores = w.scores * w.scale
    return w


INDICES = {
    "int": 1,
    "slice": slice(1, None),
    "reversed": slice(None, None, -1),
    "list": [2, 0],
    "empty": [],
    "array": np.array([2, 0]),
    "cpu_scalar": torch.tensor(1),
    "cpu_vector": torch.tensor([2, 0]),
    "list_mask": [True, False, True],
    "array_mask": np.array([True, False, True]),
    "cpu_mask": torch.tensor([True, False, True]),
}
MASKS = [[True, False, True], [1, 0, 1], [[1], [0], [1]], np.ones(3), torch.tensor([0, 1, 1])]
CALLS = {
    **{f"batch_{k}": lambda w, i=i: w.slice_batch(i) for k, i in INDICES.items()},
    **{f"sequence_{k}": lambda w, i=i: w[:3][i] for k, i in INDICES.items()},
    **{f"active_{k}": lambda w, m=m: w.select_active(m) for k, m in enumerate(MASKS)},
    "active_in_a_step": lambda w: w[0].select_active([True, False, True]),
    "device_positions": lambda w: w.replace(tokens=None).slice_batch(w.ids[0, :2]),
    "to": lambda w: w.to(torch.float16),
    "detach": lambda w: w.detach(),
    "clone": lambda w: w.clone(),
    "clone_empty": lambda w: w.clone_empty(),
    "torch": lambda w: w.torch(),
    "to_dict": lambda w: w.to_dict(),
    "replace": lambda w: w.replace(scores=w.scores * w.scale),
    "assign": assigned,
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "stack": lambda w: tt.stack(tt.unstack(w)),
    "cat": lambda w: tt.cat([w, w], dim=1),
    "vmap": func.vmap(lambda row: row[1:]),
    "pad": lambda w: tt.pad(uneven_rows(w)),
    "pad_left": lambda w: tt.pad([w[:1].slice_batch(0), tt.cat([w, w])], {"ids": 9}, "left"),
    "pad_with_cpu_scalar": lambda w: tt.pad(uneven_rows(w), {"ids": torch.tensor(7)}),
}


@pytest.mark.parametrize("name", CALLS)
def test_meta_agrees_with_the_cpu(name):
    found, expected = (CALLS[name](batch_on(device)) for device in ("meta", "cpu"))
    assert tt.tree_structure(found) == tt.tree_structure(expected)
    for a, b in zip(tt.tree_leaves(found), tt.tree_leaves(expected), strict=True):
        if isinstance(b, torch.Tensor):
            assert (a.shape, a.dtype, a.is_meta) == (b.shape, b.dtype, b.ndim > 0)


def test_moving_comparing_and_printing():
    batch = batch_on("cpu")
    moved = batch.to("meta")
    assert all(leaf.is_meta for leaf in tt.tree_leaves(moved))
    assert moved == moved.replace() and moved != batch
    assert "int64[3, 4]" in repr(moved)


def test_numpy_raises_as_torch_does():
    with pytest.raises(NotImplementedError, match="meta"):
        batch_on("meta").numpy()


def test_a_list_mask_ignores_the_default_device():
    batch = batch_on("meta")
    with torch.device("meta"):
        kept = batch.select_active([0, 1, 0])
    assert kept.ids.shape == (1, 4) and kept.tokens == [list("efgh")]


def test_a_scalar_tensor_pads_as_its_number():
    rows = uneven_rows(batch_on("cpu"))
    padded = tt.pad(rows, {"ids": torch.tensor(7)})
    assert padded.ids.tolist() == [[0, 7, 7], [4, 5, 7], [8, 9, 10]]
