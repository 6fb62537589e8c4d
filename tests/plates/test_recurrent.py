"""Recurrent layers on plated and mapped values, against a loop over torch's own kernels."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import treetensor as tt
from tests.plates.oracle import F64, arg, assert_agrees
from treetensor import func
from treetensor._plates.ops import lifted_calls

SIZES = {"a": 2, "b": 3}
DEEP = {"num_layers": 2, "bidirectional": True, "dtype": F64}
# A module, and the shape of one element's input.
LAYERS = {
    "GRU": (lambda: nn.GRU(3, 4, dtype=F64), (5, 3)),
    "deep GRU": (lambda: nn.GRU(3, 4, batch_first=True, **DEEP), (2, 3, 3)),
    "LSTM": (lambda: nn.LSTM(3, 4, bias=False, dtype=F64), (5, 2, 3)),
    "projected LSTM": (lambda: nn.LSTM(3, 4, proj_size=2, **DEEP), (3, 3)),
    "RNN": (lambda: nn.RNN(3, 4, **DEEP), (3, 3)),
    "relu RNN": (lambda: nn.RNN(3, 4, nonlinearity="relu", dtype=F64), (5, 3)),
    "GRUCell": (lambda: nn.GRUCell(3, 4, dtype=F64), (3,)),
    "LSTMCell": (lambda: nn.LSTMCell(3, 4, dtype=F64), (2, 3)),
    "RNNCell": (lambda: nn.RNNCell(3, 4, bias=False, dtype=F64), (3,)),
}


@pytest.fixture(autouse=True)
def _no_loop_over_elements(monkeypatch):
    monkeypatch.setattr(lifted_calls, "loop_leaves", lambda *_: pytest.fail("it loops"))


@pytest.mark.parametrize("name", LAYERS)
def test_a_plated_input(name):
    layer, shape = LAYERS[name][0](), LAYERS[name][1]
    assert_agrees(layer, [arg(SIZES, "ab", shape)], SIZES, parameters=layer.parameters())


@pytest.mark.parametrize("how", ["tt.vmap", "func.vmap"])
@pytest.mark.parametrize("name", LAYERS)
def test_per_row_gradients(name, how):
    layer, rows = LAYERS[name][0](), torch.randn(3, *LAYERS[name][1], dtype=F64)
    params = dict(layer.named_parameters())

    def loss(params, row):
        outputs = torch.func.functional_call(layer, params, (row,))
        return sum(x.square().sum() for x in tt.tree_leaves(outputs))

    if how == "tt.vmap":
        found = tt.untag(tt.vmap(func.grad(loss))(params, tt.tag(rows, "data")))
    else:
        found = func.vmap(func.grad(loss), (None, 0))(params, rows)
    for i, row in enumerate(rows):
        expected = torch.autograd.grad(loss(params, row), list(params.values()))
        torch.testing.assert_close([found[key][i] for key in params], list(expected))


def test_a_plated_state_and_plated_weights():
    layer = nn.LSTM(3, 4, dtype=F64)

    def run(x, hidden, weight):
        state = (hidden, hidden.cos())
        return torch.func.functional_call(layer, {"weight_hh_l0": weight}, (x, state))

    args = [arg(SIZES, "", (5, 3)), arg(SIZES, "a", (1, 4)), arg(SIZES, "b", (16, 4))]
    assert_agrees(run, args, SIZES, tt.vmap(run))
    assert_agrees(lambda x, hidden: layer(x, (hidden, hidden.cos())), args[:2], SIZES)


@pytest.mark.parametrize("cls", [nn.GRU, nn.LSTM])
def test_packed_sequences(cls):
    layer = cls(3, 4, **DEEP)
    packed = pack_padded_sequence(torch.ones(4, 3, 3), [2, 4, 1], enforce_sorted=False)

    def run(rows):
        output, state = layer(PackedSequence(rows, *packed[1:]))
        return output.data, state

    assert_agrees(run, [arg(SIZES, "a", (7, 3))], SIZES, tt.vmap(run), layer.parameters())


def test_dropout_between_layers_differs_by_element():
    layer, x = nn.GRU(3, 16, 2, dropout=0.5), tt.tag(torch.ones(2, 5, 3), "data")
    assert not torch.allclose(*tt.untag(layer(x)[0]))
    assert torch.allclose(*tt.untag(layer.eval()(x)[0]))


def test_a_state_of_another_batch_is_refused():
    with pytest.raises(RuntimeError, match="state of this cell"):
        tt.vmap(nn.GRUCell(3, 4))(tt.tag(torch.ones(2, 5, 3), "data"), torch.ones(1, 4))
