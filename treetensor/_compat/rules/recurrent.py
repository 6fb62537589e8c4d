"""Recurrent layers and their cells, written in calls that vmap can batch.

torch's fused kernels have no batching rule, and the others add in place to a state that may not be
mapped. These take the arguments of `torch.lstm` and its kin. Where all elements share the weights,
they become more sequences of one fused call. Otherwise there is a loop, over time alone.
https://github.com/pytorch/pytorch/issues/134606
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as F

from treetensor._compat.levels import in_dual_level, is_mapped, is_wrapped, physical
from treetensor._compat.nested_vmap import beneath_vmaps, only_vmaps
from treetensor._compat.rules.vmap_autocast import any_autocast, call_with_casts, tensors_in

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


def _as_one_batch(run: Callable[..., Any], axes: list[int], *tensors: Tensor) -> Any:
    """Call `run` with the mapped axes merged into the batch, which is axis `axes[i]` of tensor i.

    They go behind it, so that packed sequences stay in the order of their lengths. `run` gets the
    number of elements first, and its results have their batch where its arguments do.
    """

    def merged(*plain: Tensor) -> tuple[Tensor, ...]:
        count = plain[0].ndim - tensors[0].ndim
        sizes = torch.broadcast_shapes(*[x.shape[:count] for x in plain])
        front, inputs = list(range(count)), []
        places = [list(range(axis + 1, axis + 1 + count)) for axis in axes]
        for x, axis, place in zip(plain, axes, places):
            x = x.expand(*sizes, *x.shape[count:]).movedim(front, place)
            inputs.append(x.flatten(axis, axis + count).contiguous())
        outputs = zip(run(math.prod(sizes), *inputs), axes, places)
        return tuple([x.unflatten(i, (-1, *sizes)).movedim(at, front) for x, i, at in outputs])

    return beneath_vmaps(merged, *tensors)


def layer_by_layer(run: Any, drop: Any, input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Call `run` as `torch.lstm` is called, once for each layer, with `drop(x, p)` in between."""
    is_packed = isinstance(rest[2], (list, tuple))
    hx, params, has_biases, layers, p, _, bidirectional, *batch_first = rest[is_packed:]
    options = has_biases, 1, 0.0, True, bidirectional, *batch_first
    count, directions, last = len(params) // layers, 2 if bidirectional else 1, []
    time = int(any(batch_first))  # this axis comes first for the mask, as in torch's kernel
    for i in range(layers):
        input = drop(input.transpose(0, time), p).transpose(0, time) if i else input
        rows = slice(i * directions, (i + 1) * directions)
        first = hx[rows] if isinstance(hx, Tensor) else [part[rows] for part in hx]
        own = params[i * count : (i + 1) * count]
        input, *state = run(input, *rest[:is_packed], first, own, *options)
        last.append(state)
    return input, *[torch.cat(parts) for parts in zip(*last)]


def _fused(func: Any, input: Tensor, *rest: Any) -> Any:
    """Run torch's own kernel once. Dropout is left to vmap, so with it each layer has a call."""
    is_packed = isinstance(rest[2], (list, tuple))
    hx, params, has_biases, layers, dropout, train, bidirectional = rest[is_packed:][:7]
    if dropout and train:
        return layer_by_layer(functools.partial(_fused, func), F.dropout, input, *rest)
    first = [hx] if isinstance(hx, Tensor) else list(hx)
    # cuDNN has a backward pass only in training mode, which changes nothing without dropout.
    options = has_biases, layers, 0.0, train or torch.is_grad_enabled(), bidirectional

    def run(elements: int, x: Tensor, *state: Tensor) -> Any:
        given = state[0] if isinstance(hx, Tensor) else state
        if is_packed:
            return func(x, rest[0] * elements, given, params, *options)
        return func(x, given, params, *options, rest[-1])

    return _as_one_batch(run, [0 if is_packed or rest[-1] else 1, *[1] * len(first)], input, *first)


def _can_fuse(args: Any) -> bool:
    """The fused kernels take one set of weights, and lack some of the rules of torch.func."""
    if is_compiling() or in_dual_level() or not only_vmaps() or not physical(args[0]).numel():
        return False
    params = args[3] if isinstance(args[3], (list, tuple)) else args[2]
    return not any([is_mapped(x) for x in params])


def _rewrite(func: Any, args: Any, kwargs: Any) -> Any:
    tensors = tensors_in(args)
    if kwargs or not all([isinstance(x, Tensor) for x in tensors]):
        return NotImplemented  # a Plated comes back here once it has been mapped
    # cuDNN needs its weights' addresses, which a tensor lacks under any transform.
    if not any([is_mapped(x) or (is_wrapped(x) and not x.is_cpu) for x in tensors]):
        return NotImplemented
    spelled = SPELLED[func]
    return _fused(func, *args) if spelled.func is _sequence and _can_fuse(args) else spelled(*args)


_STEPS = {"gru": _gru_step, "lstm": _lstm_step, "rnn_relu": _relu_step, "rnn_tanh": _tanh_step}
SPELLED = {
    getattr(torch, name + suffix): functools.partial(run, step)
    for name, step in _STEPS.items()
    for suffix, run in (("", _sequence), ("_cell", _cell))
}
RECURRENT = dict.fromkeys(SPELLED, _rewrite)
