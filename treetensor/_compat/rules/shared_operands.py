"""Products, solves and look-ups, without a copy of an operand for each element that shares it.

torch's batching rules expand such an operand along the other's mapped axes. A solve then factors
each copy, and a look-up allocates a gradient for each. Here those axes become more rows of the
other operand. The rules have the form of those in `vmap_rules`. Compiled code cannot reach beneath
a vmap, and keeps torch's rules.
https://github.com/pytorch/functorch/issues/16
"""

import functools
import string
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as F

from treetensor._compat.levels import is_batched
from treetensor._compat.nested_vmap import beneath_vmaps, mapped_alike

Binary = Callable[[Tensor, Tensor], Tensor]


def _is_shared(operand: Any, other: Any) -> bool:
    """Whether `other` is mapped along an axis that `operand` is not."""
    if is_compiling() or not (isinstance(operand, Tensor) and isinstance(other, Tensor)):
        return False
    is_dense = operand.layout == other.layout == torch.strided
    return is_dense and is_batched(other) and not mapped_alike(operand, other)


def _as_rows(op: Binary, shared: Tensor, rows: Tensor, batch: int) -> Tensor:
    """Call `op(shared, rows)`, whose result has a row for each of `rows`.

    Of the first `batch` axes, those along which only `rows` varies are merged into its next axis.
    """
    axes = [i for i in range(batch) if shared.shape[i] == 1 and rows.shape[i] != 1]
    if not axes:
        return op(shared, rows)
    start = batch - len(axes)
    places = list(range(start, batch))
    moved = rows.movedim(axes, places)
    result = op(shared.squeeze(axes), moved.flatten(start, batch))
    return result.unflatten(start, moved.shape[start : batch + 1]).movedim(places, axes)


def _on_matrices(op: Binary, first: Tensor, second: Tensor) -> Any:
    """Call `op` beneath the vmaps, on two batches of matrices that have equally many axes."""
    rank = max(first.ndim, second.ndim)
    return beneath_vmaps(op, *[x[(None,) * (rank - x.ndim)] for x in (first, second)])


def _batches_fit(first: Tensor, second: Tensor) -> bool:
    """If not, torch is left to raise its error, which speaks of the shapes of one element."""
    pairs = zip(reversed(first.shape[:-2]), reversed(second.shape[:-2]))
    return all([a == b or 1 in (a, b) for a, b in pairs])


def _product(left: Tensor, right: Tensor) -> Tensor:
    def sharing_left(right: Tensor, left: Tensor) -> Tensor:
        return _as_rows(lambda a, rows: rows @ a.mT, left, right.mT, left.ndim - 2).mT

    # A product is contiguous, and callers may rely on that for a view.
    return _as_rows(sharing_left, right, left, left.ndim - 2).contiguous()


def _matmul(func: Any, input: Any = None, other: Any = None, **kwargs: Any) -> Any:
    """torch's rule is as good where one plain matrix is on the right."""
    if kwargs or not isinstance(other, Tensor) or (other.ndim <= 2 and not is_batched(other)):
        return NotImplemented
    if not (_is_shared(input, other) or _is_shared(other, input)) or 0 in (input.ndim, other.ndim):
        return NotImplemented
    left = input[None] if input.ndim == 1 else input
    right = other[:, None] if other.ndim == 1 else other
    if left.shape[-1] != right.shape[-2] or not _batches_fit(left, right):
        return NotImplemented
    result = _on_matrices(_product, left, right)
    result = result.squeeze(-2) if input.ndim == 1 else result
    return result.squeeze(-1) if other.ndim == 1 else result


def _reflected_matmul(func: Any, input: Any, other: Any) -> Any:
    return _matmul(func, other, input)


def _matmul_of_ranks(ranks: tuple[int, int], func: Any, *args: Any, **kwargs: Any) -> Any:
    """`mm` and its kin, which are `matmul` for operands of given ranks, without broadcasting."""
    if kwargs or tuple([getattr(x, "ndim", None) for x in args]) != ranks:
        return NotImplemented
    return _matmul(func, *args) if args[0].shape[:-2] == args[1].shape[:-2] else NotImplemented


def _add_product(ranks: tuple[int, int], func: Any, *args: Any, **kwargs: Any) -> Any:
    """`addmm` and its kin."""
    if len(args) != 3 or kwargs.keys() - {"alpha", "beta"} or not kwargs.get("beta", 1):
        return NotImplemented
    product = _matmul_of_ranks(ranks, func, *args[1:])
    if product is NotImplemented or product.dtype != getattr(args[0], "dtype", None):
        return NotImplemented
    start = args[0].expand_as(product) * kwargs.get("beta", 1)
    return start.add(product, alpha=kwargs.get("alpha", 1))


def _linear(func: Any, input: Tensor, weight: Tensor, bias: Any = None) -> Any:
    if not isinstance(weight, Tensor) or not is_batched(weight):
        return NotImplemented
    fits = bias is None or (bias.shape == weight.shape[:1] and bias.dtype == weight.dtype)
    result = _matmul(func, input, weight.mT) if fits and weight.ndim == 2 else NotImplemented
    return result if result is NotImplemented or bias is None else result + bias


def _tensordot(func: Any, input: Tensor, b: Tensor, dims: Any = 2) -> Any:
    if type(dims) is int and dims >= 0:
        dims = range(-dims, 0), range(dims)
    if not isinstance(dims, (list, tuple)) or not is_batched(b) or len(dims) != 2:
        return NotImplemented
    if not all([isinstance(axes, (list, tuple, range)) for axes in dims]):
        return NotImplemented
    count = len(dims[0])
    if not 0 < count == len(dims[1]) <= min(input.ndim, b.ndim):
        return NotImplemented
    left = input.movedim(list(dims[0]), list(range(-count, 0)))
    right = b.movedim(list(dims[1]), list(range(count)))
    if left.shape[-count:] != right.shape[:count]:
        return NotImplemented
    columns = right.flatten(0, count - 1)[..., None].flatten(1)
    result = _matmul(func, left.flatten(-count), columns)
    shape = [*left.shape[:-count], *right.shape[count:]]
    return result if result is NotImplemented else result.reshape(shape)


def _inner(func: Any, input: Tensor, other: Tensor) -> Any:
    return _tensordot(func, input, other, ([-1], [-1]))


def _einsum(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Each mapped axis gets a letter of its own. A plain `einsum` copies nothing that is shared."""
    if kwargs or len(args) < 2 or not isinstance(args[0], str):
        return NotImplemented
    operands = args[1] if isinstance(args[1], (list, tuple)) else args[1:]
    if not all([isinstance(x, Tensor) for x in operands]):
        return NotImplemented
    if not any([_is_shared(a, b) for a in operands for b in operands]):
        return NotImplemented
    inputs, arrow, output = args[0].replace(" ", "").partition("->")
    if not arrow:
        once = sorted([x for x in inputs if x.isalpha() and inputs.count(x) == 1])
        output = "..." * ("..." in inputs) + "".join(once)
    unused = "".join([x for x in string.ascii_letters if x not in args[0]])

    def contract(*tensors: Tensor) -> Any:
        mapped = unused[: tensors[0].ndim - operands[0].ndim]
        terms = ",".join([mapped + term for term in inputs.split(",")])
        return func(f"{terms}->{mapped}{output}", *tensors)

    try:
        return beneath_vmaps(contract, *operands)
    except RuntimeError:
        return NotImplemented  # torch words the error for one element


def _is_system(matrix: Tensor, values: Tensor, left: bool) -> bool:
    if min(matrix.ndim, values.ndim) < 2:
        return False
    size = values.shape[-2 if left else -1]
    return matrix.shape[-2:] == (size, size) and _batches_fit(matrix, values)


def _solve_rows(op: Binary, left: bool, matrix: Tensor, values: Tensor) -> Tensor:
    if not left:
        return _as_rows(op, matrix, values, matrix.ndim - 2)
    return _as_rows(lambda a, rows: op(a, rows.mT).mT, matrix, values.mT, matrix.ndim - 2).mT


def solve_shared(op: Binary, matrix: Tensor, values: Tensor, left: bool = True) -> Any:
    """`op(matrix, values)`, a solver that treats each column of `values` alike, or each row."""
    if not _is_shared(matrix, values) or not _is_system(matrix, values, left):
        return NotImplemented
    return _on_matrices(functools.partial(_solve_rows, op, left), matrix, values)


def lu_solve_shared(op: Any, factors: Tensor, pivots: Tensor, values: Tensor, left: bool) -> Any:
    """`solve_shared` for LU factors. Their pivots must follow them through each change of axes."""
    if not _is_shared(factors, values) or not mapped_alike(factors, pivots):
        return NotImplemented
    rank = max(factors.ndim, values.ndim)

    def solve(factors: Tensor, pivots: Tensor, values: Tensor) -> Any:
        pivots = pivots.squeeze(-1).expand(factors.shape[:-1])
        return _solve_rows(
            lambda a, b: op(a, pivots.reshape(a.shape[:-1]), b), left, factors, values
        )

    if not _is_system(factors, values, left):
        return NotImplemented
    operands = factors, pivots[..., None], values
    return beneath_vmaps(solve, *[x[(None,) * (rank - x.ndim)] for x in operands])


def _solve_triangular(func: Any, input: Tensor, B: Tensor, **kwargs: Any) -> Any:
    return solve_shared(functools.partial(func, **kwargs), input, B, kwargs.get("left", True))


def _cholesky_solve(func: Any, input: Tensor, input2: Tensor, upper: bool = False) -> Any:
    return solve_shared(lambda factor, values: func(values, factor, upper), input2, input)


def gather_shared(func: Any, input: Tensor, dim: int, index: Tensor, **kwargs: Any) -> Any:
    if any(kwargs.values()) or not _is_shared(input, index) or type(dim) is not int:
        return NotImplemented
    rank = input.ndim
    if rank != index.ndim or not -rank <= dim < rank:
        return NotImplemented
    table, places = input.movedim(dim, 0), index.movedim(dim, 0)
    if any([a < b for a, b in zip(table.shape[1:], places.shape[1:])]):
        return NotImplemented

    def look_up(table: Tensor, places: Tensor) -> Tensor:
        mapped = table.ndim - rank
        return table.gather(mapped, places.expand(*table.shape[:mapped], *places.shape[mapped:]))

    result = beneath_vmaps(lambda a, b: _as_rows(look_up, a, b, a.ndim - rank), table, places)
    return result.movedim(0, dim).contiguous()


def _take_along_dim(func: Any, input: Tensor, indices: Tensor, dim: Any = None) -> Any:
    if not _is_shared(input, indices) or type(dim) is not int or input.ndim != indices.ndim:
        return NotImplemented
    rank = input.ndim
    if not -rank <= dim < rank:
        return NotImplemented

    def look_up(table: Tensor, places: Tensor) -> Any:
        return func(table, places, table.ndim - rank)

    table, places = input.movedim(dim, 0), indices.movedim(dim, 0)
    result = beneath_vmaps(lambda a, b: _as_rows(look_up, a, b, a.ndim - rank), table, places)
    return result.movedim(0, dim).contiguous()


def broadcast_cross_entropy(func: Any, logits: Tensor, target: Tensor) -> Any:
    """`binary_cross_entropy_with_logits` of each entry, for operands that only broadcast together.

    Logits that many targets share get torch's formula in two steps, of which the costly one is
    done once.
    """
    wide = torch.broadcast_tensors(logits, target)
    is_plain = logits.dtype == target.dtype in (torch.float32, torch.float64)
    if is_plain and wide[0].numel() > logits.numel():
        return torch.addcmul(-F.logsigmoid(logits), 1 - target, logits)
    return func(*wide, reduction="none")


_RANKS = {"bmm": (3, 3), "dot": (1, 1), "mm": (2, 2), "mv": (2, 1)}
_ADDING_RANKS = {"addmm": (2, 2), "addmv": (2, 1), "baddbmm": (3, 3)}
_METHODS: dict[str, Callable[..., Any]] = {
    "cholesky_solve": _cholesky_solve,
    "gather": gather_shared,
    "inner": _inner,
    "matmul": _matmul,
    "take_along_dim": _take_along_dim,
    **{name: functools.partial(_matmul_of_ranks, ranks) for name, ranks in _RANKS.items()},
    **{name: functools.partial(_add_product, ranks) for name, ranks in _ADDING_RANKS.items()},
}
SHARING_RULES: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    Tensor.__matmul__: _matmul,
    Tensor.__rmatmul__: _reflected_matmul,
    torch.einsum: _einsum,
    torch.linalg.matmul: _matmul,
    torch.linalg.solve_triangular: _solve_triangular,
    torch.tensordot: _tensordot,
    **{getattr(owner, name): rule for owner in (torch, Tensor) for name, rule in _METHODS.items()},
}
