"""The manual's examples with their data on the meta device, and their 0-D tensors on the CPU.

The meta device holds no values, so assertions are left out, and a statement that reads a value may
fail, as may those that need its result. No statement may fail because two devices meet.
"""

import ast
import contextlib
import doctest
import re
import sys
import types
import warnings

import pytest
import torch

import treetensor as tt
from tests.test_docs import PAGES, PUBLIC, blocks
from treetensor import func

MAKES_DATA = re.compile(
    r"(torch|tt\.TensorStruct)\.(tensor|rand|randn|randint|zeros|ones|full|eye|arange|linspace)"
    r"|(torch\.)?nn\.[A-Z]\w+|random\.(normal|uniform)"
)
DEVICES_MEET = re.compile(r"expected device|same device|different devices", re.IGNORECASE)


def on_meta(value):
    if isinstance(value, (torch.Tensor, torch.nn.Module, tt.TensorStruct)):
        return value if getattr(value, "ndim", 1) == 0 else value.to("meta")
    return value


class MoveData(ast.NodeTransformer):
    def visit_Call(self, node):
        self.generic_visit(node)
        if not MAKES_DATA.fullmatch(ast.unparse(node.func)):
            return node
        return ast.Call(ast.Name("on_meta", ast.Load()), [node], [])

    def visit_Assert(self, node):
        return ast.Expr(self.visit(node.test))


def device_faults(sources, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    vars(module).update(tt=tt, torch=torch, func=func, on_meta=on_meta)
    torch.distributions.Distribution.set_default_validate_args(False)  # it reads values
    faults, ran = [], 0
    for source in [x for x in sources if "torch.compile" not in x and "torch.export" not in x]:
        for statement in ast.parse(source).body:
            text = ast.unparse(MoveData().visit(statement))
            if re.search("hessian|jac(fwd|rev)", text):  # torch maps no CPU scalar beside a device
                text = re.sub(r"\(weight\b", "(weight.to('meta')", text)
            try:
                with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
                    exec(re.sub(r"range\(\d{2,}\)", "range(2)", text), vars(module))
                ran += 1
            except Exception as error:
                faults += [f"{text}: {error}"] if DEVICES_MEET.search(str(error)) else []
    return faults, ran


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda x: x.name)
def test_a_page(page, monkeypatch, tmp_path):
    faults, ran = device_faults(["pass", *blocks(page)], monkeypatch, tmp_path)
    assert faults == [] and (ran > 1 or all("torch.compile" in x for x in blocks(page)))


@pytest.mark.parametrize("name", [name for name in PUBLIC if ".distributed." not in name])
def test_a_docstring(name, monkeypatch, tmp_path):
    examples = doctest.DocTestParser().get_examples(PUBLIC[name].__doc__)
    assert device_faults([x.source for x in examples], monkeypatch, tmp_path)[0] == []
