"""torch's layers and losses on plated arguments, where they write in place or count axes."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import treetensor as tt
from tests.plates.oracle import F64, Arg, arg, assert_agrees

SIZES = {"a": 2, "b": 3}
MASKS = Arg(torch.tensor([[0, 0, 0, 1], [0, 1, 0, 1]]).bool(), "a")


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("names", ["", "a", "b"])
@pytest.mark.parametrize("training", [True, False])
def test_attention_with_a_plated_mask(names, training):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True, dtype=F64).train(training)
    for fn in (
        lambda x, mask: layer.self_attn(x, x, x, key_padding_mask=mask),
        lambda x, mask: layer(x, src_key_padding_mask=mask),
        lambda x, mask: layer(x[None], src_key_padding_mask=mask[None]),
    ):
        with torch.set_grad_enabled(training):
            assert_agrees(fn, [arg(SIZES, names, (4, 4)), MASKS], SIZES)


@pytest.mark.parametrize(
    "write", [lambda x: x.add_(1), lambda x: torch.ones(2).add_(x), nn.init.zeros_]
)
def test_other_writes_show_as_a_plate_error(write):
    with pytest.raises(tt.PlateError, match=r"tt\.vmap") as caught:
        write(tt.tag(torch.ones(3, 2), "a"))
    assert caught.typename == "PlateError"
    assert type(pickle.loads(pickle.dumps(caught.value))) is caught.type


def test_labels_keep_their_shape_in_one_batch():
    loss = tt.deterministic(F.cross_entropy, flatten_plates=True, align_tensors=False)
    args = [arg(SIZES, "ab", (3,)), arg(SIZES, "b", (), torch.int64)]
    assert_agrees(F.cross_entropy, args, SIZES, lambda x, y: loss(x, y, reduction="none"))


@pytest.mark.parametrize("data", [torch.ones(3), torch.ones(3, 2), torch.ones(3, 2).long()])
def test_as_tensor_says_what_to_do(data):
    with pytest.raises(TypeError, match=r"as_tensor.*tt\.untag"):
        torch.as_tensor(tt.tag(data, "a"))


CAUSAL = torch.ones(4, 4).triu(1).bool()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("names", ["", "a", "b"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", ["bool", "causal", "learned"])
def test_a_transformer_with_a_plated_src_mask(kind, training, names):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True, dtype=F64).train(training)
    encoder = nn.TransformerEncoder(layer, 2).train(training)
    mask = Arg(torch.stack([CAUSAL, CAUSAL if kind == "causal" else CAUSAL.T]), "a")
    args = [arg(SIZES, names, (1, 4, 4)), arg(SIZES, "a", (4, 4)) if kind == "learned" else mask]
    for fn in (lambda x, mask: layer(x, src_mask=mask), encoder):
        # With no gradients, torch's fused layer would read a float mask as a bool one.
        with torch.set_grad_enabled(training or kind == "learned"):
            assert_agrees(fn, args, SIZES)
            assert_agrees(fn, args, SIZES, tt.vmap(fn))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_an_encoder_in_evaluation_with_a_plated_padding_mask():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, dtype=F64)
    encoder = nn.TransformerEncoder(layer, 1).eval()

    def fn(x, mask):
        return encoder(x[None], src_key_padding_mask=mask[None])

    for lifted in (fn, tt.vmap(fn)):
        assert_agrees(fn, [arg(SIZES, "a", (4, 4)), MASKS], SIZES, lifted)


@pytest.mark.parametrize("lift", [lambda fn: fn, tt.vmap])
def test_each_elements_table_has_its_padding_row(lift):
    weight, ids = torch.ones(3, 2, 1, requires_grad=True), torch.tensor([[0, 1]] * 3)
    rows = lift(F.embedding)(tt.tag(ids, "a"), tt.tag(weight, "a"), padding_idx=0)
    tt.untag(rows).sum().backward()
    assert weight.grad[..., 0].tolist() == [[0, 1]] * 3
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        lift(F.embedding)(tt.tag(torch.tensor([2, 0, 0]), "a"), tt.tag(weight, "a"))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="is new in torch 2.13")
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_chunked_linear_cross_entropy(reduction):
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    target, weight = torch.tensor([0, -100, 2, 1]), torch.rand(3, dtype=F64)

    def fn(x, matrix):
        return F.linear_cross_entropy(
            x, matrix, target, weight=weight, reduction=reduction, options=options
        )

    for lifted in (fn, tt.vmap(fn)):
        assert_agrees(fn, [arg(SIZES, "a", (4, 5)), arg(SIZES, "", (3, 5))], SIZES, lifted)
