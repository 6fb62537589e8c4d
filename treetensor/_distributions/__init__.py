"""Make torch's distributions and transforms nodes that work under every function transform."""

# ruff: noqa: F401
from treetensor._distributions.registration import is_distribution, register_distribution
