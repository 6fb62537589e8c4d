"""Recurrent layers and their cells, written in calls that vmap can batch.

torch's fused kernels have no batching rule, and the others add in place to a state that may not be
mapped. These take the arguments of `torch.lstm` and its kin, and loop over time alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from treetensor._compat.levels import is_mapped
from treetensor._compat.vmap_autocast import any_autocast, call_with_casts, tensors_in

State = Sequence[Tensor]  # the hidden state, and for an LSTM the cell state too
# From the input's and the hidden state's share of the gates, and the state, to the next state.
Step = Callable[[Tensor, Tensor, State], State]


def _tanh_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return [(from_input + from_hidden).tanh()]


def _relu_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return [(from_input + from_hidden).relu()]


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    inputs, hiddens = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, keep = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    new = (inputs[2] + reset * hiddens[2]).tanh()
    return [new + keep * (state[0] - new)]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    write, keep, new, read = (from_input + from_hidden).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return [read.sigmoid() * cell.tanh(), cell]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not any_autocast():
        return F.linear(x, weight, bias)
    return call_with_casts(lambda func, args, _: func(*args), F.linear, (x, weight, bias), {})


def _cell(
    step: Step,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Any:
    state = [hx] if isinstance(hx, Tensor) else hx
    if any([x.shape != (input.shape[0], w_hh.shape[1]) for x in state]):
        raise RuntimeError(  # the gates would broadcast, where torch's cells refuse
            f"The state of this cell must have the shape {(input.shape[0], w_hh.shape[1])}, for "
            f"its batch and its hidden size, but has {[tuple(x.shape) for x in state]}."
        )
    state = step(_linear(input, w_ih, b_ih), _linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else tuple(state)


def _one_direction(
    step: Step, rows: Tensor, sizes: list[int], state: State, weights: Sequence[Any], reverse: bool
) -> tuple[Tensor, State]:
    """Run one layer one way. For each time `t`, `rows` has the first `sizes[t]` sequences."""
    w_ih, w_hh, b_ih, b_hh, projection = weights
    inputs = _linear(rows, w_ih, b_ih).split(sizes)
    outputs = []
    for from_input in inputs[::-1] if reverse else inputs:
        count, is_full = from_input.shape[0], from_input.shape[0] == state[0].shape[0]
        running = state if is_full else [x[:count] for x in state]
        new = step(from_input, _linear(running[0], w_hh, b_hh), running)
        if projection is not None:
            new = [_linear(new[0], projection), new[1]]
        outputs.append(new[0])
        state = new if is_full else [torch.cat([x, old[count:]]) for x, old in zip(new, state)]
    return torch.cat(outputs[::-1] if reverse else outputs), state


def _all_layers(
    step: Step, rows: Tensor, sizes: list[int], hx: Any, params: Sequence[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    has_biases, layers, dropout, train, bidirectional = options
    first = [hx] if isinstance(hx, Tensor) else hx
    directions = 2 if bidirectional else 1
    count = len(params) // (layers * directions)
    last = []
    for layer in range(layers):
        if layer and dropout and train:
            rows = F.dropout(rows, dropout)
        outputs = []
        for direction in range(directions):
            i = layer * directions + direction
            own = params[i * count : (i + 1) * count]
            biases = own[2:4] if has_biases else [None, None]
            weights = [*own[:2], *biases, own[-1] if count % 2 else None]
            state: State = [x[i] for x in first]
            output, state = _one_direction(step, rows, sizes, state, weights, direction == 1)
            outputs.append(output)
            last.append(state)
        rows = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return rows, *[torch.stack(parts) for parts in zip(*last)]


def _sequence(step: Step, input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    if isinstance(rest[2], (list, tuple)):  # a PackedSequence: batch sizes, state and parameters
        return _all_layers(step, input, rest[0].tolist(), *rest[1:])
    *rest_but_last, batch_first = rest
    input = input.transpose(0, 1) if batch_first else input
    steps, batch = input.shape[:2]
    rows, *state = _all_layers(step, input.flatten(0, 1), [batch] * steps, *rest_but_last)
    output = rows.reshape(steps, batch, rows.shape[-1])
    return output.transpose(0, 1) if batch_first else output, *state


def _rewrite(run: Callable[..., Any], step: Step) -> Callable[[Any, Any, Any], Any]:
    def rewrite(func: Any, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in(args)
        if kwargs or not all([isinstance(x, Tensor) for x in tensors]):
            return NotImplemented  # a Plated comes back here once it has been mapped
        return run(step, *args) if any([is_mapped(x) for x in tensors]) else NotImplemented

    return rewrite


_STEPS = {"gru": _gru_step, "lstm": _lstm_step, "rnn_relu": _relu_step, "rnn_tanh": _tanh_step}
RECURRENT = {
    getattr(torch, name + suffix): _rewrite(run, step)
    for name, step in _STEPS.items()
    for suffix, run in (("", _sequence), ("_cell", _cell))
}
