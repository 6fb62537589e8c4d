"""torch's samples of its operators and modules, as functions of their differentiable tensors."""

import itertools
import warnings

import torch
from torch.utils import _pytree as pytree

with warnings.catch_warnings(), torch.backends.__allow_nonbracketed_mutation():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

MAX_ENTRIES = 700  # of all the inputs of a sample
MAX_READ = 60  # samples of one operator to choose from
COUNT = 4  # samples that are chosen

OPERATORS = {
    ".".join(filter(None, [op.name, op.variant_test_name])): op
    for op in op_db
    if op.supports_autograd and torch.float64 in op.supported_dtypes("cpu")
}
MODULES = {info.name: info for info in module_db}
# torch defines a draw of `normal` to be a constant, though it follows its mean under a fixed seed.
NAMES = [name for name in (*OPERATORS, *MODULES) if name.split(".")[0] != "normal"]
# The other outputs of these are statistics, which torch defines to be constants too.
FIRST_OUTPUT_ONLY = """native_layer_norm native_batch_norm _native_batch_norm_legit
    _batch_norm_with_update""".split()


def _as_function(call, tree):
    """`call(tree)` as a function of the tensors in `tree` that need a gradient, and those."""
    leaves, spec = pytree.tree_flatten(tree, is_leaf=lambda x: isinstance(x, torch.Size))
    places = [i for i, x in enumerate(leaves) if _is_variable(x)]

    def fn(*inputs):
        new = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in leaves]
        for place, x in zip(places, inputs):
            new[place] = x
        torch.default_generator.manual_seed(0)
        return call(*spec.unflatten(new))

    return fn, [leaves[i].detach() for i in places]


def _is_variable(x):
    if not isinstance(x, torch.Tensor):
        return False
    return x.requires_grad and x.dtype == torch.float64 and x.layout is torch.strided


def _operator_calls(op):
    for sample in op.sample_inputs("cpu", torch.float64, requires_grad=True, set_seed=False):
        if op.name == "linalg.cholesky_ex":  # or it would return garbage outside its domain
            sample.kwargs["check_errors"] = True

        def call(first, args, kwargs, fold=sample.output_process_fn_grad):
            # These two remove what is arbitrary, such as the signs of eigenvectors.
            output = fold(op.gradcheck_wrapper(op.op, first, *args, **kwargs))
            return output[0] if op.name in FIRST_OUTPUT_ONLY else output

        yield _as_function(call, (sample.input, sample.args, sample.kwargs))


def _module_calls(info):
    modes = [True, False] if info.train_and_eval_differ else [False]
    options = {"device": "cpu", "dtype": torch.float64, "requires_grad": True}
    for training in modes:
        for sample in info.module_inputs_func(info, training=training, **options):
            made, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).double().train(training)
            if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
                module(*given.args, **given.kwargs)

            def call(args, kwargs, parameters, buffers, module=module):
                return torch.func.functional_call(module, (parameters, buffers), args, kwargs)

            state = dict(module.named_parameters()), dict(module.named_buffers())
            yield _as_function(call, (given.args, given.kwargs, *state))


def _spread(items, count):
    """At most `count` of the items, evenly spaced, with the first and the last among them."""
    if len(items) <= count:
        return items
    return [items[round(i * (len(items) - 1) / (count - 1))] for i in range(count)]


def _degenerate_points(inputs):
    first, *rest = inputs
    yield "zeros", [torch.zeros_like(first), *rest]
    yield "ones", [torch.ones_like(first), *rest]
    if rest:
        yield "other zeros", [first, *map(torch.zeros_like, rest)]
    if first.ndim >= 2:
        eye = torch.eye(*first.shape[-2:], dtype=first.dtype)
        yield "identity", [eye.expand_as(first).clone(), *rest]
    if first.ndim >= 2 and first.shape[-2] == first.shape[-1] > 1:
        yield "a repeated row", [torch.cat([first[..., 1:2, :], first[..., 1:, :]], -2), *rest]


def points_of(name):
    """(label, function, inputs) for a few samples, and degenerate points of the largest."""
    torch.manual_seed(0)
    calls = _operator_calls(OPERATORS[name]) if name in OPERATORS else _module_calls(MODULES[name])
    usable = (call for call in calls if call[1] and all(x.numel() for x in call[1]))
    calls = list(itertools.islice(usable, MAX_READ))
    sizes = [sum(x.numel() for x in inputs) for _, inputs in calls]
    limit = max(MAX_ENTRIES, min(sizes, default=0))
    calls = [(i, *call) for i, call in enumerate(calls) if sizes[i] <= limit]
    chosen = _spread(calls, COUNT)
    for i, fn, inputs in chosen:
        yield f"sample {i}", fn, inputs
    for i, fn, inputs in sorted(chosen, key=lambda call: -sizes[call[0]])[:1]:
        for label, point in _degenerate_points(inputs):
            yield f"sample {i} at {label}", fn, point
