"""Run some tests in a process whose torch lacked one private name when treetensor came in."""

import operator
import sys

import pytest
import torch


def run(path, arguments):
    assert "treetensor" not in sys.modules
    parents, _, name = path.rpartition(".")
    owner = operator.attrgetter(parents)(torch) if parents else torch
    removed = getattr(owner, name)
    delattr(owner, name)
    __import__("treetensor")
    setattr(owner, name, removed)  # torch's own code may need it, and ours has looked already
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *arguments]))
