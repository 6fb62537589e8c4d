"""Every example in the README, the manual and the docstrings runs, and the links lead somewhere."""

import doctest
import inspect
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import treetensor as tt
from docs.make_reference import public_objects, reference
from tests.peers import require_pyro
from treetensor import func

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = dict(public_objects())


def page_id(page):
    return page.name


def blocks(page):
    found = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    # The distributed tests run this one with torchrun.
    return [block for block in found if not block.startswith("# train.py")]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=page_id)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example_" + page.stem.replace("-", "_"))  # compilers cache by name
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, block in enumerate(blocks(page), 1):
        if "torch.compile(" in block:  # torch does this itself, but only once in a process
            torch.distributions.Distribution.set_default_validate_args(False)
        if "from pyro" in block:
            require_pyro()
        exec(compile(block, f"{page.name}, example {number}", "exec"), vars(module))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    obj = PUBLIC[name]
    members = vars(obj).values() if inspect.isclass(obj) else []
    assert ">>>" in obj.__doc__
    report = []
    for text in [obj.__doc__, *[m.__doc__ for m in members if inspect.isfunction(m) and m.__doc__]]:
        names = {"tt": tt, "torch": torch, "func": func, "__name__": "__main__"}
        test = doctest.DocTestParser().get_doctest(inspect.cleandoc(text), names, name, None, 0)
        doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert not report, "".join(report)


def test_the_reference_matches_the_docstrings():
    stored = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert stored == reference(), "Run make reference."


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_to_headings(page):
    links = re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text("utf-8"))
    assert [x for x in links if x[1] not in anchors(page.parent / (x[0] or page.name))] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
