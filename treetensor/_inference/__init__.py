"""Expectations over random draws. No trace is kept: a value's plates name its draws."""

from treetensor._inference.draw import Draw
from treetensor._inference.elimination import marginalize, marginals
from treetensor._inference.expectations import Dice, expectation
from treetensor._inference.sampling import sample
from treetensor.estimators._protocol import magic_box

__all__ = ["Dice", "Draw", "expectation", "magic_box", "marginalize", "marginals", "sample"]
