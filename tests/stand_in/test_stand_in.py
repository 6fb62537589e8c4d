"""The public calls on a stand-in accelerator. One child process runs all the checks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.stand_in.device import CAN_INSTALL
from tests.stand_in.run import CHECKS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CAN_INSTALL, reason="this torch cannot define a device in Python"),
]


def run_checks(folder):
    paths = [str(Path(__file__).parents[2]), *sys.path]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.stand_in.run"]
    with open(folder / "output.txt", "w") as output:
        subprocess.run(
            command, cwd=folder, env=environment, stdout=output, stderr=output, timeout=900
        )


@pytest.fixture(scope="session")
def folder(tmp_path_factory, pytestconfig):
    """Where the child has run. The workers of xdist share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if hasattr(pytestconfig, "workerinput") else base) / "stand_in"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            (folder / "report.json").write_text("{}")
            run_checks(folder)
    return folder


@pytest.mark.parametrize("name", CHECKS)
def test_on_the_stand_in(name, folder):
    report = json.loads((folder / "report.json").read_text())
    if name not in report:
        output = (folder / "output.txt").read_text()
        pytest.fail(f"The process ended before this check:\n{output[-3000:]}", pytrace=False)
    if report[name] is not None:
        pytest.fail(report[name], pytrace=False)
