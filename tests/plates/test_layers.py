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
