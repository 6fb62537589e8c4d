import functools
import json
import pathlib
import subprocess
import sys

import pytest

from tests.distributions import stock_programs
from tests.peers import require_pyro


@functools.cache
def run_with(*imports):
    command = [sys.executable, "-m", "tests.distributions.behaviour", *imports]
    return subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], capture_output=True)


def behaviour(*imports):
    run = run_with(*imports)
    assert run.returncode == 0, run.stderr.decode()
    return json.loads(run.stdout)


@pytest.mark.parametrize(
    "imports",
    ["treetensor", "treetensor pyro tensordict", "pyro tensordict treetensor"],
)
def test_torchs_own_distributions_behave_as_without_us(imports):
    if "pyro" in imports:
        require_pyro()
    found = behaviour(*imports.split())
    expected = behaviour(*imports.replace("treetensor", "").split())
    assert "Expected parameter loc" in str(expected["Normal"])
    assert found == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", [*stock_programs.EAGER, *stock_programs.COMPILED])
def test_a_stock_program_runs_and_gives_the_same(name):
    found, expected = behaviour("treetensor")[name][0], behaviour()[name][0]
    assert found == expected
    assert not any(word in found for word in ("Error", "Unsupported", "nan", "inf", "False"))
