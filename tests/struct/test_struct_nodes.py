"""Structs that hold distributions, wrappers and plated tensors, which have axes of their own."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Independent, MultivariateNormal, Normal
from torch.testing import assert_close

import treetensor as tt
from treetensor import TensorStruct


class Text(tt.TensorWrapper):
    ids: torch.Tensor
    tokens: list
    split: str = "train"


def text(ids):
    spell = lambda x: [spell(y) for y in x] if isinstance(x, list) else f"t{x}"  # noqa: E731
    return Text(ids, spell(ids.tolist()))


def test_an_index_counts_batch_axes():
    logits = torch.randn(4, 2, 5)
    s = TensorStruct({"n": Normal(torch.randn(4, 2), 1.0), "c": Categorical(logits=logits)})
    assert s[1:3]["n"].batch_shape == (2, 2)
    assert TensorStruct({"n": Normal(torch.zeros(4), 1.0)})[1:3]["n"].batch_shape == (2,)
    assert_close(s[..., 1]["c"].probs, logits[:, 1].softmax(-1))
    assert (len(s), s.common_size(-1), len(list(s))) == (4, 2, 4)
    assert torch.stack([s, s, s], -1)["c"].batch_shape == (4, 2, 3)
    with pytest.raises(tt.StructureError, match="2 batch axes"):
        TensorStruct({"c": s["c"]})[0, 0, 0]


def test_methods_may_change_batch_axes_only():
    s = TensorStruct({"c": Categorical(logits=torch.randn(4, 2, 5))})
    assert_close(s.flatten(0, 1)["c"].probs, s["c"].probs.flatten(0, 1))
    assert s.double()["c"].probs.dtype == torch.float64
    with pytest.raises(tt.StructureError, match=r"\('c', 'logits'\).*2 batch axes"):
        s.unsqueeze(-1)


FAMILIES = {
    "normal": lambda *rows: Independent(Normal(torch.randn(*rows, 3), torch.rand(()) + 1), 1),
    "categorical": lambda *rows: Categorical(logits=torch.randn(*rows, 3)),
    "multivariate": lambda *rows: MultivariateNormal(
        torch.randn(*rows, 3), torch.eye(3) * (torch.rand(()) + 1)
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("index", [2, [3, 0], slice(1, 3), (..., 1)])
def test_rows_of_distributions_are_written(family, index):
    old = FAMILIES[family](4)
    value = old.sample()
    expected = old.log_prob(value)
    new = FAMILIES[family](*expected[index].shape)
    s = TensorStruct({"policy": old})
    assert_close(s["policy"].log_prob(value), expected)  # whatever this derived must not stay
    expected[index] = new.log_prob(value[torch.arange(4)[index]])
    pure = s.at[index].set({"policy": new})
    s[index] = {"policy": new}
    for struct in (pure, s):
        assert_close(struct["policy"].log_prob(value), expected)


def test_a_write_through_a_slice_shows_in_the_distribution():
    s = TensorStruct({"c": Categorical(logits=torch.zeros(3, 2))})
    assert s["c"].probs[1, 0] == 0.5
    s[1:][0] = {"c": Categorical(logits=torch.tensor([0.0, -100.0]))}
    assert s["c"].probs[1, 0] == 1


@pytest.mark.parametrize(
    "row",
    [
        Categorical(probs=torch.ones(3)),
        Categorical(logits=torch.ones(1)),
        Normal(0.0, 1.0),
        torch.ones(3),
    ],
    ids=["parameterisation", "events", "family", "tensor"],
)
def test_another_distribution_is_refused(row):
    s = TensorStruct({"x": torch.zeros(2), "c": Categorical(logits=torch.zeros(2, 3))})
    with pytest.raises(tt.StructureError, match="'c'"):
        s[0] = {"x": 1.0, "c": row}
    assert not s["x"].any()


def test_an_unregistered_distribution_names_the_fix():
    class Custom(torch.distributions.Distribution):
        arg_constraints = {}  # noqa: RUF012

    with pytest.raises(TypeError, match=r"\('a',\).*register_distribution"):
        TensorStruct({"a": Custom()})


def test_dataclass_tools_see_the_parameters():
    s = TensorStruct({"n": Normal(torch.zeros(2), torch.ones(2))})
    fields = [getattr(s, field.name) for field in dataclasses.fields(s)]
    assert [x.tolist() for x in tt.tree_leaves(fields) if torch.is_tensor(x)] == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    "index",
    [-1, torch.tensor(1), slice(1, None), [2, 0], torch.tensor([True, False, True]), ...],
)
def test_tokens_follow_cuts_and_writes(index):
    ids = torch.arange(9).view(3, 3)
    s = TensorStruct({"in": {"text": text(ids.clone())}, "n": torch.arange(3)})
    assert s[index]["in", "text"] == text(ids[index])
    rows = TensorStruct({"in": {"text": text(ids + 10)}, "n": torch.arange(3)})[index]
    pure, twin = s.at[index].set(rows), s.clone()
    s["in"][index] = rows["in"]
    assert twin["in", "text"] == text(ids)
    ids[index] += 10
    assert s["in", "text"] == pure["in", "text"] == text(ids)


def test_tokens_follow_a_compiled_write(compiled):
    def put(s, positions, rows):
        s[positions] = rows

    fast = compiled(put)
    for start in (10, 20):
        s = TensorStruct({"text": text(torch.arange(6).view(3, 2))})
        new = torch.arange(start, start + 4).view(2, 2)
        fast(s, torch.tensor([2, 0]), TensorStruct({"text": text(new)}))
        assert s["text"] == text(torch.stack([new[1], torch.tensor([2, 3]), new[0]]))
    assert len(compiled.graphs) == 1


def test_numpy_fields_follow_like_lists():
    s = TensorStruct({"text": Text(torch.arange(3), np.arange(3))})
    twin = s.clone()
    twin[0] = s[2]
    assert (twin["text"].tokens.tolist(), s["text"].tokens.tolist()) == ([2, 1, 2], [0, 1, 2])
    with pytest.raises(tt.StructureError, match="tokens"):
        s.flip(0)


def test_tokens_never_drift_from_their_rows():
    ids = torch.arange(6).view(3, 2)
    s = TensorStruct({"text": text(ids.clone())})
    with pytest.raises(tt.StructureError, match=r"tokens.*flip"):
        s.flip(0)
    with pytest.raises(tt.StructureError, match="tokens"):
        s[:2] = s[2:]
    with pytest.raises(tt.StructureError, match="each row once"):
        s[[0, 0]] = s[1:]
    with pytest.raises(tt.StructureError, match="split"):
        s[0] = {"text": text(ids[1]).replace(split="test")}
    with pytest.raises(tt.StructureError, match="whole rows"):
        s[0, 0] = s[1, 1]
    with pytest.raises(tt.StructureError, match="part of a larger"):
        s[1:][0] = s[0]
    with pytest.raises(IndexError):
        s[3] = s[0]
    assert s["text"] == s.cpu()["text"] == text(ids)
    assert torch.cat([s, s])["text"] == text(torch.cat([ids, ids]))


def plated(raw, name="model"):
    return TensorStruct({"x": tt.tag(raw, name)})


def test_calls_count_the_element_axes_of_a_plated_value():
    raw = torch.randn(3, 3, 3)
    s = plated(raw)
    for found, expected in [
        (s[..., 1], raw[..., 1]),
        (s[torch.tensor([2, 0])], raw[:, [2, 0]]),
        (s.sum(-1), raw.sum(-1)),
        (s.apply(lambda x: x.flip(0)), raw.flip(1)),
        (s * s + 1, raw * raw + 1),
        (torch.stack([s, s], -1), torch.stack([raw, raw], -1)),
        (next(iter(s)), raw[:, 0]),
        (TensorStruct({"x": torch.ones(3)}) + tt.tag(raw, "model"), raw + 1),
    ]:
        assert_close(tt.untag(found["x"], "model"), expected)
    assert len(plated(torch.ones(2, 5))) == 5


@pytest.mark.parametrize("index", [(1,), (..., 2), ([2, 0],)])
@pytest.mark.parametrize("shared", [False, True])
def test_rows_of_a_plated_value_are_written(index, shared):
    raw = torch.randn(3, 3, 3)
    s, where = plated(raw.clone()), (slice(None), *index)
    new = torch.randn(raw[where].shape)
    rows = {"x": new[0] if shared else tt.tag(new, "model")}
    pure = s.at[index].set(rows)
    s[index] = rows
    raw[where] = new[0] if shared else new
    assert_close([tt.untag(t["x"], "model") for t in (s, pure)], [raw, raw])


def test_only_a_pure_write_adds_plates():
    rows = plated(torch.tensor([1.0, 2.0]), "other")
    for s in (TensorStruct({"x": torch.zeros(2)}), plated(torch.zeros(2, 2))):
        with pytest.raises(tt.PlateError, match="'x'"):
            s[0] = rows
        assert tt.tree_sum(s, keep=()) == 0
    s = TensorStruct({"x": torch.zeros(2)})
    assert tt.untag(s.at[0].set(rows)["x"], "other").tolist() == [[1, 0], [2, 0]]
    each = tt.tag(torch.tensor([1, 0]), "other")
    assert tt.untag(s.at[each].set(rows)["x"], "other").tolist() == [[0, 1], [2, 0]]
    assert tt.untag(TensorStruct({"x": torch.arange(2)})[each]["x"], "other").tolist() == [1, 0]


def test_a_plated_value_on_the_left_defers_to_the_struct():
    s, x = TensorStruct({"a": torch.ones(2)}), tt.tag(torch.tensor([1.0, 2.0]), "model")
    for found in (x - s, torch.sub(x, s)):
        assert tt.untag(found["a"], "model").tolist() == [[0, 0], [1, 1]]
