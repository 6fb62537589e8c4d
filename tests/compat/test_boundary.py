"""Only `treetensor._compat` knows torch's private names, its version, or the stack."""

import ast
import collections
import re
from pathlib import Path

import pytest

import treetensor

ROOT = Path(treetensor.__file__).parent
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in ROOT.rglob("*.py")
    if ROOT / "_compat" not in path.parents and path.name != "_old_pickles.py"
}
PRIVATE = re.compile(r"(?<![\w}])_[A-Za-z]\w*")
# Python's own, and those that notebooks ask for.
NOT_TORCHS = {"_fields", "_replace", "_asdict", "_field_defaults", "_repr_html_"}
FORBIDDEN = {"_getframe", "currentframe", "walk_stack", "extract_stack", "f_back", "tb_frame"}
FORBIDDEN_PATHS = {"inspect.stack", "sys.modules", "torch.__version__", "torch.version"}


def our_names(tree):
    """The names that a module defines: of functions, classes, slots and attributes of `self`."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) in ("self", "cls", "cls.__post_init__", "__post_init__"):
                yield node.attr
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__slots__":
            yield from ast.literal_eval(node.value)


def used_names(tree):
    """Attributes, imports from torch, and strings that are lists of names, as for `getattr`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield from (node.attr, ast.unparse(node))
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                yield from (path, alias.name) if not path.startswith("treetensor") else ()
                yield from path.split(".") if path.startswith("torch") else ()
                yield from [alias.name] if alias.name.startswith("TORCH_") else ()
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w ]+", str(node.value)):
            yield from str(node.value).split()


OURS = {name for text in SOURCES.values() for name in our_names(ast.parse(text))}
OURS |= NOT_TORCHS | {path.stem for path in ROOT.rglob("*")} | {"_from_left"}


def trespasses(text):
    return sorted(
        name
        for name in set(used_names(ast.parse(text)))
        if name in FORBIDDEN | FORBIDDEN_PATHS
        or name.startswith("TORCH_")
        or re.match(r"torch(\.\w+)*\._[a-zA-Z]", name)
        or (PRIVATE.fullmatch(name) and name not in OURS and not name.startswith("_tt_"))
    )


def test_no_other_package_knows_torchs_insides():
    assert {path: found for path, text in SOURCES.items() if (found := trespasses(text))} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from torch.utils import _pytree",
        "import torch._dynamo.config",
        "torch._foreach_add(a, b)",
        "dist._validate_args = False",
        "state['_cached_x_y']",
        "sys._getframe(1)",
        "inspect.stack()",
        "torch.__version__ < '3'",
        "from treetensor._compat.dynamo.compiler import TORCH_2_11",
    ],
)
def test_the_check_notices(line):
    assert trespasses(line)


def test_no_class_name_is_used_twice():
    trees = [ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")]
    names = [x.name for tree in trees for x in tree.body if isinstance(x, ast.ClassDef)]
    # A refused write is a subclass of PlateError, which shows users the name that they catch.
    assert [name for name, n in collections.Counter(names).items() if n > 1] == ["PlateError"]
