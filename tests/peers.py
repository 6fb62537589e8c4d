"""Pyro, for the tests that compare with it. It cannot be imported on torch 2.16."""

import importlib

import pytest
import torch


def require_pyro():
    if not hasattr(torch.jit, "script"):
        pytest.skip("Pyro needs torch.jit.script, which this torch lacks", allow_module_level=True)


def import_pyro():
    require_pyro()
    return importlib.import_module("pyro")
