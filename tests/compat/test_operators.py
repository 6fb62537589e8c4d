"""The order of operands in compiled code is learnt by a probe, and never guessed."""

import operator

import pytest
import torch
from torch._dynamo.variables import builtin

import treetensor as tt

A, B = torch.arange(4.0).view(2, 2), torch.tensor([[0.0, 1.0], [5.0, 2.0]])


@pytest.fixture
def stock_table(monkeypatch):
    """The compiler's table of reflected operators, as it is in a fresh process."""
    builtin.populate_builtin_to_tensor_fn_map()
    products = operator.matmul, operator.imatmul
    table = {k: v for k, v in builtin.BUILTIN_TO_TENSOR_RFN_MAP.items() if k not in products}
    monkeypatch.setattr(builtin, "BUILTIN_TO_TENSOR_RFN_MAP", table)
    return table


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("node_first", [True, False])
def test_the_first_product_of_a_process_is_right(stock_table, fullgraph, node_first):
    def product(s, b):
        b = b + 0
        if not fullgraph:
            torch._dynamo.graph_break()
        return s @ b if node_first else b @ s

    torch.compiler.reset()
    fast = torch.compile(product, fullgraph=fullgraph, backend="eager")
    assert torch.equal(fast(tt.TensorStruct({"a": A}), B)["a"], A @ B if node_first else B @ A)
    assert operator.matmul in stock_table, "torch has mended this, so the workaround can go."


def test_other_operators_leave_the_compiler_alone(stock_table, compiled):
    assert torch.equal(compiled(lambda s: s - B)(tt.TensorStruct({"a": A}))["a"], A - B)
    assert operator.matmul not in stock_table


def test_a_compiler_that_swaps_regardless_is_refused(stock_table, compiled):
    stock_table[operator.matmul] = torch.Tensor.matmul
    with pytest.raises(RuntimeError, match="swaps the operands"):
        compiled(lambda s: s @ B)(tt.TensorStruct({"a": A}))


def test_an_explicit_write_is_not_mistaken_for_an_assignment(compiled):
    with pytest.raises(RuntimeError, match="writes in place"):
        compiled(lambda x, plain: plain.add_(x))(tt.tag(A, "data"), torch.ones(2))
