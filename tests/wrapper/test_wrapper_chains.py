"""After any chain of cuts and joins, a wrapper agrees with NumPy on a plain array of ids."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import treetensor as tt
from tests.wrappers import Text, spell


class Chain(tt.TensorWrapper):
    text: Text
    extra: dict
    time_major: torch.Tensor = tt.field(batch=1, sequence=0)
    heads: torch.Tensor = tt.field(batch=0, sequence=2)


def wrap(ids, labels):
    ids, labels = torch.tensor(ids.copy()), torch.tensor(labels.copy())
    extra = {"labels": labels, "both": (spell(labels), ids.numpy()), "split": "train"}
    return Chain(Text(ids, spell(ids)), extra, ids.T, torch.stack([ids, -ids], 1))


def index_for(size):
    bounds = st.none() | st.integers(-size - 1, size + 1)
    positions = st.lists(st.integers(-size, size - 1), max_size=4) if size else st.just([])
    masks = st.lists(st.booleans(), min_size=size, max_size=size)
    return (
        st.builds(slice, bounds, bounds, st.sampled_from([None, 2, -1]))
        | positions.map(lambda p: np.array(p, dtype=np.int64))
        | masks.map(lambda m: np.array(m, dtype=bool))
    )


def cut(draw, w, ids, labels):
    dim = draw(st.integers(0, 1))
    index = given = draw(index_for(ids.shape[dim]))
    if not isinstance(index, slice):
        given = draw(st.sampled_from([np.array, torch.tensor, np.ndarray.tolist]))(index)
    if dim == 0:
        return w.slice_batch(given), ids[index], labels[index]
    return w[given], ids[:, index], labels


def mask(draw, w, ids, labels):
    keep = np.array([draw(st.integers(0, 3)) > 0 for _ in ids], dtype=bool)
    return w.select_active(torch.tensor(keep).long()[:, None]), ids[keep], labels[keep]


def restack(draw, w, ids, labels):
    dim = draw(st.integers(0, 1))
    if not ids.shape[dim]:
        return w, ids, labels
    order = draw(st.permutations(range(ids.shape[dim])))
    parts = tt.unstack(w, dim)
    # Each part is turned round on its own, where only its memory of the roles can guide the cut.
    parts = [parts[i][::-1] if dim == 0 else parts[i].slice_batch(np.s_[::-1]) for i in order]
    ids = np.flip(ids.take(order, dim), 1 - dim)
    return tt.stack(parts, dim), ids, labels[order] if dim == 0 else labels[::-1]


def join(draw, w, ids, labels):
    dim = draw(st.integers(0, 1))
    more = labels + 1000 * (1 - dim)
    joined = tt.cat([w, wrap(ids + 1000, more)], dim)
    return joined, np.concatenate([ids, ids + 1000], dim), labels if dim else np.r_[labels, more]


def choose(draw, w, ids, labels):
    keep = np.array([draw(st.booleans()) for _ in ids], dtype=bool)
    chosen = tt.tree_where(torch.tensor(keep), w, wrap(ids + 77, labels + 77))
    return chosen, ids + 77 * ~keep[:, None], labels + 77 * ~keep


def remap(draw, w, ids, labels):
    return tt.tree_map(lambda x: x + 0, w), ids, labels


@settings(max_examples=200)
@given(st.data(), st.integers(1, 4), st.none() | st.integers(1, 4))
def test_each_token_stays_beside_its_id(data, rows, length):
    ids, labels = np.arange(rows * (length or rows)).reshape(rows, -1), np.arange(rows)
    w = wrap(ids, labels)
    steps = st.lists(st.sampled_from([cut, mask, restack, join, choose, remap]), max_size=6)
    for step in data.draw(steps):
        w, ids, labels = step(data.draw, w, ids, labels)
        assert w.text.ids.tolist() == ids.tolist()
        assert w.text.tokens == spell(ids)
        assert w == wrap(ids, labels)
