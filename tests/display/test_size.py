"""A display reads and writes a bounded amount, whatever the size of the tree."""

import pytest
import torch
from torch import distributions as D
from torch.utils._python_dispatch import TorchDispatchMode

import treetensor as tt
from tests.corpus import Batch
from tests.display.support import folding

MAX_BYTES = 200_000


class Work(TorchDispatchMode):
    """The most entries that any operation has read or written. Views touch none."""

    most = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [x for x in tt.tree_leaves([args, result]) if isinstance(x, torch.Tensor)]
        if not op.is_view:
            self.most = max([self.most, *[tensor.numel() for tensor in tensors]])
        return result


def test_a_gigabyte_is_neither_read_nor_copied(render):
    big = torch.empty(2**7, 2**10, 2**10, dtype=torch.bfloat16)
    tree = {
        "plain": big,
        "strided": big.transpose(0, 2),
        "complex": torch.empty(2**13, 2**13, dtype=torch.complex64).conj(),
        "plated": tt.tag(torch.empty(2**13, 2**13), "data"),
        "broadcast": D.Normal(big, 1.0, validate_args=False),
    }
    batch = Batch(big, big, [])
    object.__setattr__(batch, "extra", tree)  # the wrapper itself would flatten the distribution
    with Work() as work:
        text = render(batch).text
    assert 0 < work.most <= 1024
    assert "scale=bfloat16[128, 1024, 1024]" in text
    assert len(batch._repr_html_()) < MAX_BYTES


@pytest.mark.parametrize("widths", [(10_000,), (100, 100), (10, 10, 10, 10)])
def test_ten_thousand_leaves(render, widths):
    data = torch.randn(40, 40)
    for width in widths:
        data = {f"key{i}": data for i in range(width)}
    struct = tt.TensorStruct(data)
    assert render(struct).text.count("'key") == min(199, 30 ** len(widths))
    assert len(struct._repr_html_()) < MAX_BYTES


def test_what_is_left_out_is_counted(render):
    struct = tt.TensorStruct({f"key{i}": torch.randn(9) for i in range(1030)})
    assert "... 1,000 more" in render(struct).text
    assert len(folding(struct).pictures) == 16


def test_long_tokens_and_many_of_them(render):
    batch = Batch(torch.ones(1008, 1000), torch.ones(1008), [["token" * 1000] * 1000] * 1008)
    text = render(batch).text
    assert "... 1,000 more" in text
    assert len(text) < 2000


def test_a_deep_tree_is_cut_short(render):
    data = torch.ones(2)
    for _ in range(90):
        data = {"down": data}
    assert render(tt.TensorStruct(data)).text.count("'down'") == 16


def test_a_thousand_plates(render):
    x = tt.tag(torch.ones(9), "data")
    for i in range(1000):
        x = tt.tag(x[None], f"lone{i}")
    assert len(render(x).text) < 300
