"""Expectations over random draws. No trace is kept: a value's plates name its draws."""

# ruff: noqa: F401
from treetensor._inference.chains import chain
from treetensor._inference.decoding import most_likely, posterior_sample
from treetensor._inference.draw import Draw
from treetensor._inference.elimination import marginalize, marginals
from treetensor._inference.expectations import Dice, expectation
from treetensor._inference.observations import observe
from treetensor._inference.sampling import sample
from treetensor._inference.taking import segment_sum, take
from treetensor.estimators._protocol import magic_box
