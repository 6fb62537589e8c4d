"""Every distribution and transform of torch as a node that samples under every transform."""

from treetensor._distributions.registration import (
    is_distribution,
    register_distribution,
    register_torch,
)

__all__ = ["is_distribution", "register_distribution"]

register_torch()
