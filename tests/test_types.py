"""What a type checker sees of the package, tried on the user's program in typed_program.py."""

import runpy
import subprocess
import sys
import typing
from pathlib import Path

PROGRAM = Path(__file__).with_name("typed_program.py")


def test_mypy_infers_the_stated_types_and_finds_each_mistake():
    # In the project's root, mypy reuses the settings and the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", str(PROGRAM)]
    result = subprocess.run(command, cwd=PROGRAM.parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_stated_classes_are_those_of_the_running_program(monkeypatch):
    checked = []

    def assert_class(value, expected):
        if expected is not typing.Any:
            assert isinstance(value, typing.get_origin(expected) or expected)
            checked.append(expected)
        return value

    monkeypatch.setattr(typing, "assert_type", assert_class)
    runpy.run_path(str(PROGRAM), run_name="__main__")
    assert checked
