import functools
import json
import pathlib
import subprocess
import sys

import pytest

from tests.peers import require_pyro


@functools.cache
def behaviour(*imports):
    command = [sys.executable, "-m", "tests.distributions.behaviour", *imports]
    run = subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], capture_output=True)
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
