"""A call means the same in any module, and the tables of exceptions fit the installed torch."""

import ast
import importlib
import inspect
import pkgutil

import pytest
import torch
from torch import distributions as D
from torch.nn import functional as F

import treetensor as tt
from treetensor import func
from treetensor._compat.rules import callers

X = torch.tensor([[1.0, -2.0, 3.0], [-4.0, 5.0, 6.0]])
MODULES = ["user", "torch.distributions.mine", "torch.distributions.kl", "torch.nn.modules.mine"]


def defined_in(module, body):
    """A function of `x` among the globals of a real or made-up module."""
    names = {**vars(D.kl)} if module == D.kl.__name__ else {"__name__": module, "torch": torch}
    exec(f"def mine(x):\n    {body}", names)
    return names["mine"]


@pytest.mark.parametrize("module", MODULES)
def test_reads_mean_the_same_in_any_module(module):
    x = tt.tag(X, "data")
    assert tt.untag(defined_in(module, "return x[x > 0].sum()")(x)).tolist() == [4, 11]
    for body in ("(x > -3).all()", "(x > 4).any()", "x.max()", "x.min()"):
        fn = defined_in(module, f"return {body}")
        expected = [fn(row).item() for row in X]
        assert tt.untag(fn(x)).tolist() == func.vmap(fn)(X).tolist() == expected
    with pytest.raises(RuntimeError, match="dynamic shape"):
        func.vmap(defined_in(module, "return x[x > 0].sum()"))(X)


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("body", ["x[x > 0] = 0", "x.add_(1)"])
def test_writes_are_refused_in_any_module(module, body):
    with pytest.raises(tt.PlateError, match="in place"):
        defined_in(module, body)(tt.tag(X, "data"))


def test_a_new_tensor_takes_the_mapped_axes_only_when_they_are_written_to_it():
    shared = torch.ones(3)

    def element(x):
        constant, noise, copy = torch.empty(1).fill_(2), torch.empty(3), shared.clone()
        noise.normal_()
        copy[x > 0] = 0
        return constant.item() * copy, noise

    copies, noise = func.vmap(element, randomness="different")(X)
    assert copies.tolist() == [[0, 2, 0], [2, 0, 0]]
    assert len(noise.unique()) == 6 and shared.tolist() == [1, 1, 1]


def test_a_new_tensor_with_a_view_or_from_outside_is_not_swapped():
    def viewed(x):
        buffer = torch.zeros(3).clone()
        view = buffer[:2]
        buffer.copy_(x)
        return view

    def outside(x):
        buffer = torch.empty(())
        func.vmap(lambda entry: buffer.copy_(entry))(x)
        return x

    for fn in (viewed, outside):
        with pytest.raises(RuntimeError, match="inplace"):
            func.vmap(fn)(X)


def test_rewritten_calls_agree_with_a_loop():
    a = torch.tensor([[1.0, torch.inf, torch.nan, 0.0], [1e9, -torch.inf, 1.0, 1e-9]])
    b = torch.tensor([1.000001, torch.inf, torch.nan, 0.0])
    assert torch.equal(func.vmap(lambda a: torch.isclose(a, b))(a), torch.isclose(a, b))
    labels = torch.tensor([2, 0])
    assert torch.equal(func.vmap(lambda i: F.one_hot(i, 3))(labels), F.one_hot(labels, 3))
    with pytest.raises(RuntimeError, match="class values"):
        func.vmap(lambda i: F.one_hot(i, 2))(labels)


def test_a_table_that_is_out_of_date_raises(monkeypatch):
    monkeypatch.setitem(callers.READ_THROUGH_MASK, D.studentT.__name__, ["StudentT.old_name"])
    with pytest.raises(RuntimeError, match=r"out of date.*StudentT\.old_name"):
        _ = D.StudentT(tt.tag(X.abs(), "data")).variance


def functions(node, prefix=""):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child
            yield from functions(child, f"{prefix}{child.name}.<locals>.")
        elif isinstance(child, ast.ClassDef):
            yield from functions(child, f"{prefix}{child.name}.")


def source_of(module):
    return dict(functions(ast.parse(inspect.getsource(importlib.import_module(module)))))


def rows(*tables):
    return {(module, name) for table in tables for module in table for name in table[module]}


@pytest.fixture(scope="module")
def torchs():
    modules = [info.name for info in pkgutil.iter_modules(D.__path__, "torch.distributions.")]
    return {(m, name): node for m in modules for name, node in source_of(m).items()}


def masked(node, context):
    """The subscripts in a function that may be masks: comparisons, or names of masks."""
    names = ("mask", "inf_idxs", "valid")
    return [
        x
        for x in ast.walk(node)
        if isinstance(x, ast.Subscript) and isinstance(x.ctx, context)
        if any(
            isinstance(y, ast.Compare) or getattr(y, "id", "") in names for y in ast.walk(x.slice)
        )
    ]


def test_the_tables_of_masks_are_those_of_this_torch(torchs):
    reads = {key for key, node in torchs.items() if masked(node, ast.Load)}
    writes = {key for key, node in torchs.items() if masked(node, ast.Store)}
    assert (reads, writes) == (rows(callers.READ_THROUGH_MASK), rows(callers.WRITE_THROUGH_MASK))


def test_a_listed_read_through_a_mask_is_only_written_back_or_reported(torchs):
    for key in rows(callers.READ_THROUGH_MASK):
        statements = [x for x in ast.walk(torchs[key]) if isinstance(x, ast.Assign)]
        accounted = []
        for statement in statements:
            target = statement.targets[0]
            for read in masked(statement.value, ast.Load):
                same = ast.unparse(getattr(target, "slice", target)) == ast.unparse(read.slice)
                accounted += [read] if same or ast.unparse(target) == "invalid_value" else []
        assert len(accounted) == len(masked(torchs[key], ast.Load)), key


def test_the_table_of_branches_is_that_of_this_torch(torchs):
    def reduces_all(x):
        called = isinstance(x, ast.Call) and not x.args and not x.keywords
        return called and getattr(x.func, "attr", "") in ("all", "any", "max", "min")

    found = {key for key, node in torchs.items() if any(map(reduces_all, ast.walk(node)))}
    assert found == rows(callers.BRANCH_ON_VALUES, callers.REDRAW_SINGULAR)


def test_the_other_tables_name_functions_of_this_torch():
    for module, name in rows(
        callers.FILL_NEW_TENSOR,
        callers.CONVERT_NUMBERS,
        callers.DETECT_CAUSAL_MASK,
        callers.DROP_FULL_MASK,
    ):
        assert name in source_of(module)
    rebuilding = {
        (module, name)
        for module in callers.REBUILD_DATACLASS
        for name, node in source_of(module).items()
        for x in ast.walk(node)
        if isinstance(x, ast.Call) and ast.unparse(x.func) == "dataclasses.replace"
    }
    enclosing = {("torch.distributed.utils", "_apply_to_tensors")}
    assert set() < rebuilding - enclosing <= rows(callers.REBUILD_DATACLASS)
