"""Compare lifted calls and tt.vmap with a plain loop, on torch's own samples of its calls.

The elements of a plate are the same sample, drawn under different seeds.
"""

import contextlib
import functools
import itertools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

import treetensor as tt

SIZE = 3  # of the plate. Many samples have an axis of this size too, so a mix-up need not raise
SAMPLES, LOOKED_AT, MAX_ENTRIES = 10, 80, 3000
AGREES, RAISES, WRONG = "agrees", "raises", "silently wrong"


class Case(NamedTuple):
    """A function, the tensors that each element passes to it, and what else it differentiates."""

    fn: object
    rows: list
    parameters: tuple = ()


def _is_dense(leaf):
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided


def _case(fn, draws, parameters=()):
    """`draws` holds `(args, kwargs)` for each element. The first one gives all but the tensors."""
    leaves, treedef = _pytree.tree_flatten(draws[0], lambda x: isinstance(x, torch.Size))
    places = [i for i, leaf in enumerate(leaves) if _is_dense(leaf)]
    first = [leaves[i] for i in places]
    if not first or sum(x.numel() for x in first) > MAX_ENTRIES:
        return None
    rows = [[x for x in _pytree.tree_leaves(draw) if _is_dense(x)] for draw in draws]
    kinds = [(x.shape, x.dtype) for x in first]
    rows = [row if [(x.shape, x.dtype) for x in row] == kinds else first for row in rows]

    def call(*tensors):
        filled = dict(zip(places, tensors))
        args, kwargs = treedef.unflatten([filled.get(i, x) for i, x in enumerate(leaves)])
        return fn(*args, **kwargs)

    return Case(call, rows, parameters)


def _draws(make):
    """For a few samples, spread over the first that `make()` gives, one draw for each element."""
    columns = []
    for seed in range(SIZE):
        torch.manual_seed(seed)
        columns.append(list(itertools.islice(make(), LOOKED_AT)))
    rows = list(zip(*columns))
    # Samples come in products of options, so an even stride would always meet the same option.
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [rows[i] for i in order.tolist()]


def _as_written(op):
    """A method as users call it. `Tensor.method(x)` itself takes nothing but a tensor."""
    if getattr(op, "__objclass__", None) is None:
        return op

    def method(self, *args, **kwargs):
        if isinstance(self, Tensor) and op.__name__.startswith("__r") and tt.is_plated(args[0]):
            return getattr(args[0], op.__name__.replace("__r", "__"))(self)
        return getattr(self, op.__name__)(*args, **kwargs)

    return method


def operator_cases(op, dtype):
    supported = op.supported_dtypes("cpu")
    choices = [dtype, torch.float32, torch.complex64, torch.int64, torch.bool]
    dtype = next((choice for choice in choices if choice in supported), None)
    if dtype is None:
        return
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for draws in _draws(lambda: op.sample_inputs("cpu", dtype, grad, set_seed=False)):
        yield _case(_as_written(op.op), [((x.input, *x.args), x.kwargs) for x in draws])


def module_cases(info, dtype):
    """In evaluation mode, where modules draw no noise and keep their statistics."""
    make = functools.partial(info.module_inputs_func, info, "cpu", dtype, True, False)
    for draws in _draws(make):
        if draws[0].forward_input is not None:
            given = draws[0].constructor_input
            module = info.module_cls(*given.args, **given.kwargs).to(dtype).eval()
            inputs = [(x.forward_input.args, x.forward_input.kwargs) for x in draws]
            yield _case(module, inputs, tuple(module.parameters()))


def _mixes(count):
    """Which operands are plated: all, the first alone, all but the first, and the last alone."""
    every = tuple(range(count))
    return [mix for mix in dict.fromkeys([every, every[:1], every[1:], every[-1:]]) if mix]


def _gradients(outputs, wanted, inputs):
    """The gradients of a fixed random sum of the outputs at the positions `wanted`."""
    generator = torch.Generator().manual_seed(0)
    weights = {i: torch.rand(outputs[i].shape, generator=generator) for i in wanted}
    pairs = [(outputs[i], weights[i].to(outputs[i].dtype)) for i in wanted]
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    if not pairs or not inputs:
        return [torch.zeros_like(x) for x in inputs]
    tensors, weights = zip(*pairs)
    found = torch.autograd.grad(tensors, inputs, weights, materialize_grads=True)
    return [x.to_dense() for x in found]


def _stacked(leaf):
    """A leaf of our result with the plate first. One without the plate holds for all elements."""
    if tt.is_plated(leaf):
        return tt.untag(leaf)
    leaf = torch.as_tensor(leaf)
    return leaf.expand(SIZE, *leaf.shape)


def _is_random(case):
    """Whether stock vmap objects to the call's noise."""
    try:
        torch.func.vmap(lambda _: case.fn(*[x.detach().clone() for x in case.rows[0]]))(
            torch.ones(1)
        )
    except Exception as error:
        return "random" in str(error) or "rrelu" in str(error)
    return False


def _compare(case, mix, context, tolerance, has_values):
    """Yield the way of calling, the verdict and a detail. Nothing if the loop itself fails."""
    operands = [
        torch.stack([x.detach() for x in column]) if i in mix else column[0].detach().clone()
        for i, column in enumerate(zip(*case.rows))
    ]
    for operand, original in zip(operands, case.rows[0]):
        operand.requires_grad_(original.requires_grad)
    inputs = [x for x in (*operands, *case.parameters) if x.requires_grad]
    try:
        with context():
            rows = [
                case.fn(*[x[k].clone() if i in mix else x.clone() for i, x in enumerate(operands)])
                for k in range(SIZE)
            ]
        columns = zip(*[[x for x in _pytree.tree_leaves(row) if x is not None] for row in rows])
        expected = [torch.stack([torch.as_tensor(x) for x in column]) for column in columns]
        wanted = [i for i, x in enumerate(expected) if x.requires_grad]
        gradients = _gradients(expected, wanted, inputs)
    except Exception:
        return
    for way, fn in (("lifted", case.fn), ("tt.vmap", tt.vmap(case.fn, randomness="different"))):
        args = [tt.tag(x.clone(), "p") if i in mix else x.clone() for i, x in enumerate(operands)]
        try:
            with context():
                leaves = tt.tree_leaves(fn(*args), tt.is_plated)
            found = [_stacked(x) for x in leaves if x is not None]
            ours = _gradients(found, wanted, inputs) if len(found) == len(expected) else None
        except Exception as error:
            yield way, RAISES, f"{type(error).__name__}: {error}"
            continue
        try:
            close = {"equal_nan": True, "check_layout": False, "rtol": tolerance, "atol": tolerance}
            if not has_values:
                found, expected = ([x.new_zeros(x.shape) for x in xs] for xs in (found, expected))
            torch.testing.assert_close(found, expected, **close)
            if (
                has_values and tolerance < 0.01
            ):  # the gradients of narrow floats are mostly rounding
                torch.testing.assert_close(ours, gradients, **close, msg="gradient: {}".format)
            yield way, AGREES, ""
        except AssertionError as error:
            yield way, WRONG, str(error)


def _with_wide_scalars(case):
    """The case with float64 in its 0-D operands, which must not widen the result. Or None."""
    ranks = {x.ndim > 0 for x in case.rows[0] if x.dtype == torch.float32}
    if ranks != {False, True}:
        return None
    wide = [x.dtype == torch.float32 and not x.ndim for x in case.rows[0]]
    rows = [[x.double() if cast else x for x, cast in zip(row, wide)] for row in case.rows]
    return case._replace(rows=rows)


def _trials(make_cases):
    """Each case to run, with its label, its mixes, its context and its tolerance."""
    plain = contextlib.nullcontext
    autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16, cache_enabled=False)
    for case in itertools.islice(filter(None, make_cases(torch.float64)), SAMPLES):
        exact = all(x.dtype not in (torch.float32, torch.complex64) for x in case.rows[0])
        yield "", case, _mixes(len(case.rows[0])), plain, 1e-6 if exact else 1e-3
    cases = list(itertools.islice(filter(None, make_cases(torch.float32)), LOOKED_AT // 4))
    for case in itertools.islice(filter(None, map(_with_wide_scalars, cases)), 2):
        yield "float64 scalars", case, _mixes(len(case.rows[0])), plain, 1e-3
    for case in cases[:4]:
        mixes = _mixes(len(case.rows[0]))
        yield "autocast", case, mixes[:2], autocast, _narrow_tolerance(case)
        # The operands may come from a layer that autocast has narrowed.
        rows = [[_narrow(x) for x in row] for row in case.rows]
        yield "bfloat16", case._replace(rows=rows), mixes[:1], autocast, _narrow_tolerance(case)


def _narrow(x):
    return x.bfloat16() if x.dtype == torch.float32 else x


def _narrow_tolerance(case):
    """bfloat16 has 8 bits, and a sum of products may cancel down from the size of its terms."""
    sizes = [
        x.detach().abs().nan_to_num(0, 0).max()
        for x in case.rows[0]
        if x.numel() and x.is_floating_point()
    ]
    return 0.05 * max([1.0, *map(float, sizes)])


def findings(make_cases, is_uninitialised=False):
    """For each way of calling and each verdict that occurs, the details of where it does.

    Random and uninitialised results are compared in shape and dtype alone.
    """
    found = {}
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore"
        )  # samples use deprecated calls, and vmap says where it loops
        for label, case, mixes, context, tolerance in _trials(make_cases):
            has_values = not (is_uninitialised or _is_random(case))
            for mix in mixes:
                for way, verdict, detail in _compare(case, mix, context, tolerance, has_values):
                    shapes = [list(x.shape) for x in case.rows[0]]
                    found.setdefault((way, verdict), []).append(f"{label} {shapes} {mix}: {detail}")
    return found
