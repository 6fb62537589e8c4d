"""Run the checks on the stand-in, and write the traceback of each, or None, to `report.json`.

To run only those whose names hold some word: `python -m tests.stand_in.run WORD ...`
"""

import json
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch

from tests.stand_in import containers, device, examples, inference, keys, steps  # noqa: F401
from tests.stand_in.support import CHECKS


def main(words):
    torch.set_num_threads(1)
    stand_in, report = device.install(), {}
    for name, check in CHECKS.items():
        if words and not any(word in name for word in words):
            continue
        torch.distributions.Distribution.set_default_validate_args(False)  # it waits, as in torch
        try:
            with warnings.catch_warnings(action="error"):
                warnings.filterwarnings("ignore", "`torch.jit.script")
                check(stand_in)
            report[name] = None
        except (Exception, pytest.fail.Exception):
            report[name] = traceback.format_exc()
        print(name, report[name] or "passed", flush=True)
        Path("report.json").write_text(json.dumps(report))  # a crash then spares the earlier ones


if __name__ == "__main__":
    main(sys.argv[1:])
