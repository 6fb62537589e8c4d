import argparse
import importlib
import platform

import pyro  # noqa: F401 (it replaces HalfCauchy.log_prob, so it must come before treetensor)
import torch

from benchmarks.timing import compare

JOBS = [
    "structs",
    "packing",
    "plates",
    "wrappers",
    "chains",
    "inference",
    "estimators",
    "training",
    "keys",
]
REPORTS = [
    "models",
    "jit",
    "checkpoint",
    "compiling",
    "scaling",
    "files",
    "large_files",
    "collectives",
]


def main():
    parser = argparse.ArgumentParser(description="Time treetensor against hand-written torch.")
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(JOBS + REPORTS)}")
    parser.add_argument("--device", default="cpu", help=f"for {', '.join(JOBS)}")
    options = parser.parse_args()
    groups = options.groups or JOBS + REPORTS
    if set(groups) - {*JOBS, *REPORTS}:
        parser.error(f"the groups are {', '.join(JOBS + REPORTS)}")

    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {options.device}\n")
    if set(groups) & set(JOBS):
        print("| Job | By hand | treetensor | Target | Peers |\n|---|---|---|---|---|")
    for group in [name for name in JOBS + REPORTS if name in groups]:
        module = importlib.import_module(f"benchmarks.{group}")
        torch.manual_seed(0)
        # torch's compiler turns validation off for the rest of the process.
        torch.distributions.Distribution.set_default_validate_args(True)
        if group in JOBS:
            for job in module.jobs(torch.device(options.device)):
                print(compare(job), flush=True)
        else:
            print()
            module.main()


if __name__ == "__main__":
    main()
