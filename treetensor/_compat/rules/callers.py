"""The functions of torch that need a call to mean something else on mapped or plated values.

Some of torch's own code branches on values or patches its temporaries. No argument tells those
calls from a user's, so here, and nowhere else, we look at who made a call. Only the functions in
these tables count, by exact name. Any other caller gets the ordinary meaning, or an error.
`tests/compat/test_callers.py` checks the tables against the source of the installed torch.
"""

import sys
from types import FrameType

from torch.compiler import is_compiling

Table = dict[str, list[str]]  # the qualified names of functions, by module


def _distributions(**functions: str) -> Table:
    return {f"torch.distributions.{module}": names.split() for module, names in functions.items()}


# These go on to branch on `x.all()`, `.any()`, `.max()` or `.min()`, and so need one answer.
BRANCH_ON_VALUES = _distributions(
    binomial="Binomial.entropy Binomial.enumerate_support",
    constraints="_Symmetric.check _PositiveSemidefinite.check _PositiveDefinite.check",
    continuous_bernoulli="ContinuousBernoulli.__init__",
    geometric="Geometric.__init__",
    kl="_kl_binomial_binomial",
    transforms="AffineTransform.__eq__ PowerTransform.__eq__",
    von_mises="_rejection_sample",
    wishart="_mvdigamma Wishart.__init__",
)
# This asks whether to draw the singular samples again, which would take dynamic shapes.
REDRAW_SINGULAR = _distributions(wishart="Wishart.rsample")
# These read `x[mask]` only to write it back under the same mask, or to word an error.
READ_THROUGH_MASK = _distributions(
    dirichlet="Dirichlet.mode",
    geometric="Geometric.__init__",
    kl="_kl_binomial_binomial",
    studentT="StudentT.variance",
)
# These patch a tensor that they have just computed, as in `kl[p == 0] = 0`.
WRITE_THROUGH_MASK = _distributions(
    bernoulli="Bernoulli.mode",
    dirichlet="Dirichlet.mode",
    fishersnedecor="FisherSnedecor.mean FisherSnedecor.mode FisherSnedecor.variance",
    geometric="Geometric.log_prob",
    kl="_kl_bernoulli_bernoulli _kl_beta_uniform _kl_binomial_binomial _kl_categorical_categorical "
    "_kl_pareto_exponential _kl_pareto_gamma _kl_pareto_normal _kl_pareto_pareto _kl_uniform_beta "
    "_kl_uniform_exponetial _kl_uniform_gamma _kl_uniform_pareto _kl_uniform_uniform",
    kumaraswamy="Kumaraswamy.mode",
    multinomial="Multinomial.log_prob",
    studentT="StudentT.mean StudentT.variance",
    wishart="Wishart.mode",
)
# These fill a tensor that they have just made, as in `zeros_like(mask).masked_fill_(...)`.
FILL_NEW_TENSOR: Table = {
    "torch.nn.functional": ["_canonical_mask"],
    "torch.nn.modules.adaptive": ["AdaptiveLogSoftmaxWithLoss.forward"],
}
# This writes a vector into the lower triangle of the zeros that it has just made.
FILL_TRIANGLE = _distributions(utils="vec_to_tril_matrix")
# This asks whether a mask is causal, in order to drop it. For a mapped mask, it is told no.
DETECT_CAUSAL_MASK: Table = {"torch.nn.modules.transformer": ["_detect_is_causal_mask"]}
# These ask whether a padding mask is all true, in order to drop it.
DROP_FULL_MASK: Table = {
    "transformers.masking_utils": ["_ignore_bidirectional_mask_sdpa", "_ignore_causal_mask_sdpa"]
}
# This turns Python numbers into tensors of the default dtype when it finds no tensor to copy.
CONVERT_NUMBERS = _distributions(utils="broadcast_all")
# This adds a distribution's own shapes to the shape that its sampler was given.
EXTEND_SAMPLE_SHAPE = _distributions(distribution="Distribution._extended_shape")
# This is smooth, but is written with `abs(logits)`, whose kink at 0 loses the second derivative.
SMOOTH_THROUGH_ABS = _distributions(binomial="Binomial.log_prob")
# FSDP knows no pytrees. These rebuild a node by `dataclasses.replace`, which calls its class.
REBUILD_DATACLASS: Table = {
    "torch.distributed.utils": ["_apply_to_tensors.<locals>.apply"],
    "torch.distributed.fsdp._common_utils": ["_replace_grad_tensors"],
}

# Functions that only pass a call on, whose stack frames are skipped.
_DISPATCHERS = ("__torch_function__", "handle_torch_function")
_LIBRARIES = ("torch.", "treetensor.")
_RELAYS: Table = {"torch.functional": ["broadcast_tensors"], "dataclasses": ["replace", "_replace"]}


def called_from(table: Table, depth: int = 1) -> bool:
    """Whether the function `depth` calls above the one that asks is in `table`.

    It is false in compiled code, which has no stack frames. It raises `RuntimeError` if the
    caller's module has lost a function that the table names, as the caller may be its successor.
    """
    if is_compiling():
        return False
    frame = sys._getframe(depth).f_back
    while frame is not None and (frame.f_code.co_name in _DISPATCHERS or _is_in(_RELAYS, frame)):
        frame = frame.f_back
    if frame is None or _is_in(table, frame):
        return frame is not None
    for name in table.get(frame.f_globals.get("__name__", ""), ()):
        owner, *members = name.split(".<locals>")[0].split(".")
        if owner not in frame.f_globals or not all(
            hasattr(frame.f_globals[owner], m) for m in members
        ):
            raise RuntimeError(
                f"treetensor's table of torch's functions is out of date: this torch has no {name} "
                f"in {frame.f_globals['__name__']}. Upgrade treetensor, or use a tested torch."
            )
    return False


def called_within(table: Table) -> bool:
    """Whether a function in `table` is running, however many calls above."""
    frame = None if is_compiling() else sys._getframe(1)
    while frame is not None and not _is_in(table, frame):
        frame = frame.f_back
    return frame is not None


def called_by_user(depth: int = 1) -> bool:
    """Like `called_from`, for any function outside torch and treetensor."""
    if is_compiling():
        return False
    frame = sys._getframe(depth).f_back
    while frame is not None and frame.f_code.co_name in _DISPATCHERS:
        frame = frame.f_back
    return frame is not None and not frame.f_globals.get("__name__", "").startswith(_LIBRARIES)


def _is_in(table: Table, frame: FrameType) -> bool:
    return frame.f_code.co_qualname in table.get(frame.f_globals.get("__name__", ""), ())
