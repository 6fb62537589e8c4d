"""Work on a value that is constant along a plate is done once, and noise is never shared."""

import functools
import itertools

import pytest
import torch
from torch import linalg, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import treetensor as tt
from tests.plates.oracle import F64, Arg, arg, assert_agrees
from tests.plates.work import Operations, constant_along, largest_allocation
from treetensor._plates.ops.random_calls import may_draw

SIZES = {"a": 2, "b": 3, "c": 2}
pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")

CALLS = {
    "cholesky": lambda x: linalg.cholesky(x @ x.mT + torch.eye(4)),
    "indexing": lambda x: x[1:, 0].clone(),
    "cat": lambda x: torch.cat([x, torch.ones(1, 4)]),
    "broadcast": lambda x: torch.broadcast_tensors(x, x[0])[1].exp(),
    "mixed dtypes": lambda x: x * x[0, 0].double(),
    "layer norm": nn.LayerNorm(4),
    "a loop": lambda x: (x.abs() + 1).nonzero(),
    "dropout that is off": nn.Dropout().eval(),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "attention layer": lambda x, layer=nn.MultiheadAttention(4, 2): layer(x, x, x)[0],  # noqa: B008
    "GRU": lambda x, layer=nn.GRU(4, 3, 2): layer(x)[0],  # noqa: B008
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_constant_plate_adds_no_work(call):
    x, results, work = tt.tag(torch.randn(3, 4, 4), "k"), [], []
    for value in (x, constant_along(x, "data", 50)):
        with Operations() as operations:
            results.append(call(value))
        work.append(operations.entries)
    assert work[1] <= work[0]
    expected = tt.untag(results[0])
    torch.testing.assert_close(tt.untag(results[1]), expected.expand(50, *expected.shape))


def test_a_compiled_call_is_done_once_too():
    shapes = []

    def backend(graph, inputs):
        with Operations() as operations:
            graph(*inputs)
        shapes.extend(size for name, size in operations.calls if "matrix_exp" in name)
        return graph

    x = constant_along(tt.tag(torch.randn(3, 4, 4), "k"), "data", 50)
    torch.compile(lambda x: x.matrix_exp().sum(), backend=backend, fullgraph=True)(x)
    assert shapes == [3 * 4 * 4]


def test_broadcasting_gives_no_operand_the_axes_of_another():
    x, scale = tt.tag(torch.randn(50, 4), "data"), torch.rand(4)
    with Operations() as operations:
        result = torch.broadcast_tensors(x, scale)[1].log()
    assert operations.entries == 4
    torch.testing.assert_close(tt.untag(result, "data"), scale.log().expand(50, 4))


RANDOM = {
    "randn_like": torch.randn_like,
    "bernoulli": torch.bernoulli,
    "poisson": torch.poisson,
    "normal": lambda x: torch.normal(x, 1.0),
    "multinomial": lambda x: x.multinomial(8),
    "dropout": nn.Dropout(),
    "alpha dropout": nn.AlphaDropout(),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gumbel": F.gumbel_softmax,
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "attention layer": lambda x: nn.MultiheadAttention(16, 2, 0.5)(x, x, x)[0],
    "GRU": lambda x: nn.GRU(16, 8, 2, dropout=0.5)(x)[0],
    "low rank": lambda x: torch.svd_lowrank(x, 2, 0)[0],
}


@pytest.mark.parametrize("call", RANDOM.values(), ids=RANDOM)
@pytest.mark.parametrize("others", ["", "k"])
def test_a_constant_plate_still_gets_noise_for_each_element(call, others):
    x = tt.tag(torch.rand(*[2] * len(others), 16, 16), *others)
    first, second = tt.untag(call(constant_along(x, "data", 2)))
    assert not torch.equal(first, second)


def test_each_operator_that_torch_marks_as_random_may_draw():
    names = {name.split("::")[1].split(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    packets = {name: getattr(torch.ops.aten, name, None) for name in names}
    seeded = [
        name
        for name, packet in packets.items()
        if hasattr(packet, "overloads")
        and any(torch.Tag.nondeterministic_seeded in getattr(packet, x).tags for x in packet)
    ]
    assert "bernoulli" in seeded
    missed = {name for name in seeded if not may_draw(name, (), {})}
    assert missed <= {"scaled_dot_product_attention"}  # which needs its dropout_p


def lu_solve(matrix, values, **options):
    return linalg.lu_solve(*linalg.lu_factor(matrix), values, **options)


def transposed(fn, **options):
    return lambda matrix, values: fn(matrix, values.mT, left=False, **options)


triangular = functools.partial(linalg.solve_triangular, upper=False)
# Each takes square matrices, and matrices with as many rows.
ALGEBRA = {
    "solve": linalg.solve,
    "solve a vector": lambda a, b: linalg.solve(a, b[:, 0]),
    "solve from the right": transposed(linalg.solve),
    "solve a batch": lambda a, b: linalg.solve(a, b.mT[..., None]),
    "solve_triangular": triangular,
    "solve_triangular from the right": transposed(triangular, unitriangular=True),
    "cholesky_solve": lambda a, b: b.cholesky_solve(a.tril()),
    "lu_solve": lu_solve,
    "lu_solve from the right": transposed(lu_solve, adjoint=True),
    "matmul": lambda a, b: (a @ b).view(-1),
    "matmul on the right": lambda a, b: torch.matmul(b.mT, a).view(-1),
    "matmul of a vector": lambda a, b: b[:, 0] @ a + a @ b[:, 1],
    "matmul of a batch": lambda a, b: a @ b.mT[..., None],
    "mm": torch.mm,
    "mv": lambda a, b: a.mv(b[:, 0]),
    "bmm": lambda a, b: a[None].bmm(b[None]),
    "addmm": lambda a, b: torch.addmm(b[0], a, b, beta=2, alpha=3),
    "addmv": lambda a, b: torch.addmv(b[:, 1], a, b[:, 0]),
    "baddbmm": lambda a, b: torch.baddbmm(b, a[None], b[None]),
    "linear": lambda a, b: F.linear(b.mT, a, a[0]),
    "einsum": lambda a, b: torch.einsum("ij,jk->ki", a, b),
    "implicit einsum": lambda a, b: torch.einsum("...ij,jA", a, b),
    "tensordot": lambda a, b: torch.tensordot(a, b, 1),
    "inner": lambda a, b: torch.inner(a, b.mT),
    "gather": lambda a, b: a.gather(1, (b > 0.5).long()),
    "take_along_dim": lambda a, b: a.take_along_dim((b > 0.5).long(), -1),
    "index_select": lambda a, b: a.index_select(1, (b[0] > 0.5).long()),
}


@pytest.mark.parametrize("call", ALGEBRA.values(), ids=ALGEBRA)
def test_algebra_with_a_shared_matrix_agrees_with_a_loop(call):
    for own, other in [("", "b"), ("a", "b"), ("b", "a"), ("ab", "bc"), ("ac", "b"), ("a", "")]:
        matrix = arg(SIZES, own, (3, 3)).data.detach() + 3 * torch.eye(3)
        args = [Arg(matrix.requires_grad_(), own), arg(SIZES, other, (3, 2))]
        assert_agrees(call, args, SIZES, tt.vmap(call))
        if own and other:
            assert_agrees(call, args, SIZES)


@pytest.mark.parametrize("call", ALGEBRA.values(), ids=ALGEBRA)
def test_a_shared_matrix_is_not_copied_for_each_row(call):
    size, rows = 32, 40
    matrices = (torch.rand(2, size, size) + size * torch.eye(size)).requires_grad_()
    values = tt.tag(torch.rand(rows, size, 2), "data")

    def run():
        shared = [matrices[0], tt.tag(matrices, "a"), tt.tag(matrices, "z")]
        for matrix, lift in itertools.product(shared, (lambda fn: fn, tt.vmap)):
            tt.untag(lift(call)(matrix, values)).sum().backward()

    assert largest_allocation(run) < rows * size * size * 4 / 2


@pytest.mark.parametrize("call", [torch.matmul, triangular, linalg.solve, torch.mm])
def test_a_wrong_size_is_still_refused(call):
    with pytest.raises(RuntimeError, match=r"Expected size|Incompatible shapes"):
        tt.vmap(call)(tt.tag(torch.ones(2, 3, 3), "a"), tt.tag(torch.ones(3, 4, 2), "b"))


def test_a_shared_table_still_checks_its_indices():
    table, index = tt.tag(torch.ones(2, 3), "a"), tt.tag(torch.tensor([[0], [-1]]), "b")
    with pytest.raises(RuntimeError, match="out of bounds"):
        table.gather(0, index)


def test_shared_logits_get_one_sigmoid():
    loss = functools.partial(F.binary_cross_entropy_with_logits, reduction="none")
    args = [arg(SIZES, "a", (4,)), arg(SIZES, "b", (4,))]
    for lifted in (loss, tt.vmap(loss)):
        assert_agrees(loss, args, SIZES, lifted)
        with Operations() as operations:
            lifted(*[x.plated(SIZES) for x in args])
        assert [name for name, size in operations.calls if size == 2 * 3 * 4] == ["addcmul"]


class Kernels(torch.overrides.TorchFunctionMode):
    """Records the shape of the input of each recurrent kernel that gets plain tensors."""

    def __init__(self):
        super().__init__()
        self.inputs = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.gru, torch.lstm, torch.rnn_tanh):
            self.inputs.append(tuple(args[0].shape))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("cls", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_recurrent_layer_takes_the_plates_as_its_batch(cls):
    x = tt.tag(torch.randn(2, 3, 7, 5, 4), "a", "b")
    packed = pack_padded_sequence(torch.ones(4, 3, 1), [4, 2, 1])
    layer, rows = cls(4, 3, 2, bidirectional=True), tt.tag(torch.randn(6, 7, 4), "a")
    with Kernels() as kernels:
        tt.vmap(layer)(x)
        tt.vmap(cls(4, 3, 2, batch_first=True, dropout=0.5), randomness="different")(x)
        tt.vmap(lambda rows: layer(PackedSequence(rows, *packed[1:]))[1])(rows)
    assert kernels.inputs == [(7, 30, 4), (42, 5, 4), (42, 5, 3), (42, 4)]


def test_a_lifted_recurrent_layer_runs_the_kernels_of_a_plain_batch():
    layer, x = nn.LSTM(4, 3, batch_first=True), torch.randn(6, 20, 4)
    with Operations() as plain:
        layer(x)
    with Operations() as plated:
        layer(tt.tag(x, "data"))
    assert len(plated.calls) < len(plain.calls) + 10


def test_dropout_between_fused_layers_drops_what_torch_does():
    layer = nn.LSTM(3, 4, 3, dropout=1.0, bidirectional=True, dtype=F64)
    assert_agrees(layer, [arg(SIZES, "ab", (5, 3))], SIZES, parameters=layer.parameters())
