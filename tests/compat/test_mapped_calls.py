"""Indices, hooks and attention masks under vmap."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import treetensor as tt
from treetensor import func

PAIR, MASK = torch.tensor([0, 2]), torch.eye(3, 4, dtype=torch.bool)
INDEXING = {
    "alone": lambda q, a: q[a],
    "two": lambda q, a: q[a, a - 1],
    "slices": lambda q, a: q[1:, None, a, :2],
    "from the end": lambda q, a: q[0, ..., a],
    "apart from an array": lambda q, a: q[a, :, PAIR],
    "apart from a list": lambda q, a: q[[0, 1], :, a],
    "after a mask": lambda q, a: q[MASK, a],
    "before a mask": lambda q, a: q[..., a, np.arange(5) > 1],
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_mapped_position_acts_as_an_int(name):
    pick, q, a = INDEXING[name], torch.randn(3, 3, 4, 5).requires_grad_(), torch.tensor([2, 0, 1])
    expected = torch.stack([pick(row, int(i)) for row, i in zip(q, a)])
    assert_close(func.vmap(pick)(q, a), expected)
    assert_close(tt.untag(pick(tt.tag(q, "p"), tt.tag(a, "p"))), expected)
    assert_close(tt.untag(pick(q[0], tt.tag(a, "p")))[0], expected[0])
    gradients = func.vmap(func.grad(lambda q, a: pick(q, a).sin().sum()))(q, a)
    assert_close(gradients, torch.autograd.grad(expected.sin().sum(), q)[0])


def test_a_write_at_a_mapped_position_under_grad():
    def total(q, a):
        q = q.clone()
        q[a] = 3 * q[0]
        return q.sum()

    found = func.vmap(func.grad(total))(torch.ones(2, 3), torch.tensor([1, 2]))
    assert found.tolist() == [[4, 0, 1], [4, 1, 0]]


def test_a_mapped_position_in_compiled_code(compiled):
    q, a = torch.randn(3, 4), torch.tensor([2, 0, 1])
    found = compiled(func.vmap(func.grad(lambda q, a: q[a])))(q, a)
    assert_close(found, F.one_hot(a, 4).float())


@pytest.mark.slow
def test_a_mapped_position_is_exported():
    class LookUp(torch.nn.Module):
        def forward(self, table, rows):
            return tt.untag(tt.vmap(lambda row: table[row])(tt.tag(rows, "a")))

    table, rows = torch.randn(4, 2), torch.tensor([1, 3, 0])
    program = torch.export.export(LookUp(), (table, rows)).module()
    assert_close(program(table, rows.flip(0)), table[rows.flip(0)])


def test_stock_vmap_still_mistakes_a_mapped_position():
    q, a = torch.randn(3, 3, 4, 5), torch.tensor([2, 0, 1])
    assert torch.vmap(INDEXING["apart from an array"])(q, a).shape == (3, 2, 4)
    with pytest.raises(RuntimeError, match=r"\.item\(\)"):
        torch.vmap(torch.func.grad(lambda q, a: q[a].sum()))(q, a)


REFUSED = {
    "multinomial": lambda x: x[0].multinomial(4, True),
    "tril": torch.tril,
    "layer_norm": lambda x: F.layer_norm(x[0], (3,)),
    "searchsorted": lambda x: torch.searchsorted(x[0], x[1]),
    "lstsq": lambda x: torch.linalg.lstsq(x[:, None].expand(3, 2), torch.ones(12)).solution,
}


@pytest.mark.filterwarnings("ignore:torch.searchsorted")
@pytest.mark.parametrize("name", REFUSED)
def test_what_a_loop_refuses_is_refused(name):
    fn, x = REFUSED[name], torch.rand(3, 3, 3)
    for lifted in (tt.loop(fn), fn, tt.stochastic(fn)):
        with pytest.raises(RuntimeError):
            lifted(tt.tag(x, "run", "particle"))
    torch.vmap(fn, randomness="different")(x[0])  # stock vmap still takes it


def reverse_gradient(x):
    y = 2 * x
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


def test_a_hook_behind_a_test_of_requires_grad_is_not_skipped():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(tt.PlateError, match=r"register_hook.*tt\.loop"):
        tt.vmap(reverse_gradient)(tt.tag(x, "a"))
    with pytest.raises(tt.PlateError, match="register_hook"):
        func.grad(lambda x: func.vmap(reverse_gradient)(x).sum())(x)
    tt.loop(reverse_gradient)(tt.tag(x, "a")).sum("a").backward()
    assert x.grad.tolist() == func.vmap(func.grad(reverse_gradient))(x).tolist() == [-2] * 3
    assert func.vmap(reverse_gradient)(x.detach()).tolist() == [2] * 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("mask_dim", [None, 0])
@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_attention_with_a_mask(device, mask_dim, kind):
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), mask)

    x = torch.randn(3, 2, 2, 7, 16, device=device, requires_grad=True)
    masks = torch.ones(7, 7, device=device).tril().to(kind).repeat(3, 1, 1)
    expected = torch.stack([attend(*pair) for pair in zip(x, masks)])
    found = func.vmap(attend, (0, mask_dim))(x, masks[0] if mask_dim is None else masks)
    pairs = [(y, *torch.autograd.grad(y.sin().sum(), x)) for y in (found, expected)]
    assert_close(*pairs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("masked", [False, True])
def test_on_a_device_only_a_mask_rules_out_the_fused_kernels(masked):
    allowed = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, fn, types, args=(), kwargs=None):
            if fn is F.scaled_dot_product_attention:
                allowed.append(torch.backends.cuda.mem_efficient_sdp_enabled())
            return fn(*args, **(kwargs or {}))

    x = torch.ones(3, 1, 1, 4, 8, device="meta")
    mask = torch.ones(4, 4, device="meta") if masked else None
    with Spy():
        func.vmap(lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=mask))(x)
    assert allowed == [not masked]
