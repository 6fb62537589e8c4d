"""Signatures, results, writes, draws and memory."""

import concurrent.futures
import gc
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import treetensor as tt
from benchmarks.timing import peak_bytes
from tests.jit.support import assert_same, check, counted, normals
from treetensor import func


def test_each_part_of_the_signature_gets_a_record_of_its_own():
    def fn(x, factor=1):
        return x.reshape(-1) * factor, (x @ x).dtype, torch.is_grad_enabled()

    jitted, x = counted(fn), torch.arange(4.0).view(2, 2)
    calls = [(x,), (x.T,), (x.double(),), (torch.ones(3, 3),), (x, 1.0), (x, True), (x, -0.0)]
    for args in calls * 2:
        assert_same(jitted(*args), fn(*args), rtol=0, atol=0)
    for mode in [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")] * 2:
        with mode():
            assert_same(jitted(x), fn(x))
    assert len(jitted.runs) == len(calls) + 3


def test_rows_of_one_tensor_share_a_record():
    table = torch.randn(5, 3, 4)
    jitted = counted(
        lambda x: x[1:, 2].exp() + x.view(torch.int32)[2, 1] + x.view(torch.uint8)[1, 1]
    )
    for row in (*table[1:], table[0], table[2].clone()):
        expected = row[1:, 2].exp() + row.view(torch.int32)[2, 1] + row.view(torch.uint8)[1, 1]
        assert_same(jitted(row), expected)
    assert len(jitted.runs) == 1


def test_arguments_that_overlap_in_one_call_need_not_in_the_next():
    jitted, x = counted(lambda a, b: a[1:] - b), torch.tensor([1.0, 2.0, 4.0])
    assert jitted(x, x[1:]).tolist() == [0, 0]
    assert jitted(x, torch.ones(2)).tolist() == [1, 3]
    assert len(jitted.runs) == 1


def test_one_tensor_at_two_places_is_another_signature():
    jitted, x = func.jit(lambda a, b: a * (a is b) + b), torch.ones(())
    assert [jitted(x, x), jitted(x, 3 * x), jitted(2 * x, 3 * x), jitted(x, x)] == [2, 3, 3, 2]


def test_a_write_shows_through_an_argument_that_overlaps():
    def fn(a, b):
        before = b.sum()
        a.add_(1)
        return b.sum() - before

    jitted, x = func.jit(fn), torch.zeros(3)
    assert [jitted(x, torch.zeros(2)), jitted(x, x[1:]), jitted(x, x[1:])] == [0, 2, 2]


def test_results_are_ordinary_and_their_own():
    constant = torch.ones(2)
    jitted = counted(lambda x: (torch.zeros(2), torch.tensor([1.0]), x * 2, x * 2, constant + 1))
    for _ in range(3):
        results = jitted(torch.ones(2))
        assert [x.sum().item() for x in results] == [0, 1, 4, 4, 4]
        assert len({x.data_ptr() for x in results}) == 5
        for result in results:
            result.add_(1).requires_grad_().sum().backward()
    assert len(jitted.runs) == 1


def test_results_that_are_inputs_or_views_stay_so():
    w = torch.zeros(3)
    jitted = counted(lambda x: (x, x[1:], x.detach(), w, w[1:], (y := x + 1), y, y[1:]))
    for _ in range(2):
        x = torch.zeros(3)
        same, part, detached, closed, closed_part, y, again, y_part = jitted(x)
        assert (same is x, detached is x, closed is w, y is again) == (True, False, True, True)
        for whole, view in [(x, part), (w, closed_part), (y, y_part)]:
            assert view.data_ptr() == whole[1:].data_ptr()
    assert len(jitted.runs) == 1


def test_autograd_learns_of_a_write():
    jitted = func.jit(lambda x: x.mul_(2))
    for _ in range(2):
        x, w = torch.ones(2), torch.ones(2, requires_grad=True)
        loss = (x * w).sum()
        jitted(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_module_that_is_closed_over_updates_its_statistics():
    models = [nn.BatchNorm1d(2).requires_grad_(False) for _ in range(2)]
    jitted = counted(models[0])
    for (x,) in normals((4, 2)):
        assert_same(jitted(x), models[1](x))
    assert_same(dict(models[0].state_dict()), dict(models[1].state_dict()))
    assert len(jitted.runs) == 1


def with_out(x):
    result = torch.empty(0)
    torch.add(x, 1, out=result)
    return result.unsqueeze_(0).t_() * 2


def forked(x):
    with torch.random.fork_rng(devices=[]):
        noise = torch.rand(3)
    return x + noise - 2 * torch.rand(3)


def stock_checkpoint(x):
    def loss(x):
        y = torch.utils.checkpoint.checkpoint(F.dropout, x.exp(), use_reentrant=False)
        return (y * torch.rand(3)).sum()

    return func.grad(loss)(x)


PROGRAMS = {
    "dropout": lambda x: F.dropout(x.expand(50, 3)),
    "an unused draw": lambda x: (torch.rand(5), x + torch.rand(3))[1],
    "equal draws": lambda x: torch.rand(3) - torch.rand(3),
    "fork_rng": forked,
    "checkpoint": func.grad(lambda x: func.checkpoint(F.dropout)(x.exp()) @ torch.rand(3)),
    "stock checkpoint": stock_checkpoint,
    "write to a literal": lambda x: torch.tensor([1.0, 2.0, 3.0]).mul_(x),
    "write between equal calls": lambda x: ((y := x + 1).exp(), y.mul_(2).exp()),
    "out": with_out,
    "large operands that are used again": lambda x: (
        ((y := x.repeat(9000).exp()) * y + y.flip(0)).tanh() - y[:1]
    ),
    "a large operand and its transpose": lambda x: (
        (y := x.repeat(99, 33).cumsum(0).exp().log()) + y.T
    ),
    "complex views": lambda x: (z := torch.complex(x, x * x)).conj().imag * z.conj() + z.real,
    "equal but for type": lambda x: (x.long() * 2 + 1, x.long() * 2.0 + 1),
    "forward mode": lambda x: func.hessian(lambda x: x.prod().sin())(x),
    "no tensors": lambda x: {"name": "a\n'", "none": None},
    "text as an argument": lambda x: F.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_replayed(name):
    check(PROGRAMS[name], normals(3))


@torch.no_grad()
def test_attention_keeps_its_fused_path():
    """For a row that is all masked, its two paths give different values."""
    layer, mask = (
        nn.MultiheadAttention(4, 2, batch_first=True).eval(),
        torch.tensor([[False], [True]]),
    )
    check(lambda x: layer(x, x, x, mask.expand(2, 3), need_weights=False)[0], normals((2, 3, 4)))


def test_a_generator_from_outside_moves_on():
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    jitted = counted(lambda: torch.rand(2, generator=ours))
    for _ in range(3):
        assert_same(jitted(), torch.rand(2, generator=theirs))
    assert len(jitted.runs) == 1


def test_autocast_reads_the_present_weights():
    layer = nn.Linear(2, 2)
    jitted, x = counted(layer), torch.ones(1, 2)
    for _ in range(3):
        with torch.no_grad():
            layer.weight.add_(1)
            with torch.autocast("cpu"):
                expected = layer(x)
                assert_same(jitted(x), expected)
    assert len(jitted.runs) == 1


def test_a_result_that_needs_a_graph_has_one():
    jitted, w = func.jit(lambda x, w: (x * w).sum()), torch.ones(2, requires_grad=True)
    for _ in range(3):
        jitted(torch.ones(2), w).backward()
    assert w.grad.tolist() == [3, 3]


def test_a_gradient_by_plain_autograd_is_replayed():
    jitted = counted(lambda w: torch.autograd.grad(w.square().sum(), w)[0])
    for (w,) in normals(2):
        assert_same(jitted(w.requires_grad_()), 2 * w.detach())
    assert len(jitted.runs) == 1


def test_inside_a_transform_the_function_is_called(compiled):
    jitted, x = func.jit(lambda x: x.sin() * torch.ones(())), torch.tensor([1.0, 2.0])
    jitted(x[0]), jitted(x)
    assert_same(func.vmap(func.grad(jitted))(x), x.cos())
    assert_same(func.grad(jitted)(x[0]), x[0].cos())
    assert_same(func.jvp(jitted, (x,), (torch.ones(2),))[1], x.cos())
    assert_same(compiled(jitted)(x), x.sin())
    check(lambda x: jitted(x) * 2, normals(2))
    drop, key = func.jit(F.dropout), tt.random.key(0)
    drop(x)
    assert_same(tt.random.seeded(drop)(key, x), tt.random.seeded(F.dropout)(key, x))


def test_a_compiled_function_inside_is_recorded(compiled):
    inner = compiled(lambda x: x.sin() + 1)
    inner(torch.ones(2))
    check(lambda x: inner(x) * 2, normals(2))


@pytest.mark.parametrize(
    "change", [lambda d: d.update(y=1), lambda d: d.update(x=-d["x"]), lambda d: d["x"].t_()]
)
def test_a_change_to_the_arguments_that_would_be_lost_is_refused(change):
    with pytest.raises(tt.StructureError, match="Change a copy, and return it"):
        func.jit(change)({"x": torch.ones(1, 2)})


def test_a_number_that_keeps_changing_warns_once_with_its_path():
    jitted = func.jit(lambda x, options: x * options["step"])
    with pytest.warns(UserWarning, match=r"argument 1 at .*'step'.* is no tensor") as caught:
        assert [jitted(torch.tensor(1), {"step": i}).item() for i in range(50)] == [*range(50)]
    assert len(caught) == 1


def test_a_function_past_the_size_limit_is_called(monkeypatch):
    monkeypatch.setattr("treetensor._compat.recording.recorder.MAX_STEPS", 50)
    jitted = func.jit(lambda x: sum(x * i for i in range(50)))
    with pytest.warns(UserWarning, match="more than 50 operators"):
        assert [jitted(torch.tensor(i)) for i in (1, 2)] == [1225, 2450]


def test_records_hold_no_arguments_and_go_with_the_function():
    seen, w = [], torch.ones(100)

    def fn(x, w=w):
        seen.append(StorageWeakRef((y := x.exp()).untyped_storage()))
        return y * w

    gc.disable()
    try:
        jitted, x = func.jit(fn), torch.ones(100)
        seen += [StorageWeakRef(t.untyped_storage()) for t in (x, jitted(x), jitted(x))]
        del x
        assert [ref.expired() for ref in seen] == [True] * 4
        closed_over = weakref.ref(w)
        del jitted, fn, w
        assert closed_over() is None
    finally:
        gc.enable()


def test_a_replay_keeps_the_saving_of_a_checkpoint():
    def block(x):
        for _ in range(8):
            x = x.sin()
        return x

    def gradient(wrap):
        return func.grad(
            lambda x: func.scan(lambda x, _: (wrap(block)(x), None), x, None, 8)[0].sum()
        )

    x, eager = torch.randn(50_000), gradient(func.checkpoint)
    jitted = check(eager, normals(50_000))
    assert peak_bytes(lambda: jitted(x)) < 1.1 * peak_bytes(lambda: eager(x))
    assert peak_bytes(lambda: jitted(x)) < 0.4 * peak_bytes(lambda: gradient(lambda f: f)(x))


def test_threads_share_a_function():
    jitted = func.jit(lambda x: x.exp().sum() * x.shape[0] + x[:1].long().tolist()[0])

    def work(i):
        x = torch.rand(1 + i % 3)
        return jitted(x), x.exp().sum() * len(x)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for found, expected in pool.map(work, range(60)):
            assert_same(found, expected)
    assert "tolist" not in vars(torch.Tensor)


@pytest.mark.slow
def test_the_compiler_is_not_imported():
    program = (
        "import sys, torch, treetensor as tt\n"
        "step = tt.func.jit(tt.func.grad(lambda x: x.sin().sum()))\n"
        "step(step(torch.ones(2)))\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="jit needs a function"):
        func.jit(3)
    with pytest.raises(ValueError, match='None or "inductor"'):
        func.jit(abs, backend="tvm")
