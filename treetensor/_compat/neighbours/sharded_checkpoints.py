"""`torch.distributed.checkpoint` opens only dicts and lists.

It pickles any other object on one rank, and loads that on all. So each rank would get the first
one's shard of a `DTensor` in a node.
"""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from treetensor._errors import StructureError

_PACKAGE = "torch.distributed.checkpoint"


def refuse_pickled_shards(node: Any, leaves_of: Callable[[Any], list[Any]]) -> None:
    """Refuse to let that package pickle or unpickle a node that holds shards."""
    if _PACKAGE not in sys.modules:
        return
    spread = [x for x in leaves_of(node) if hasattr(x, "placements") and x.device_mesh.size() > 1]
    if all(placement.is_replicate() for x in spread for placement in x.placements):
        return
    callers = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)]
    if any(name.startswith(_PACKAGE) for name in callers):
        raise StructureError(
            f"{_PACKAGE} does not look inside a {type(node).__name__}, and keeps only one rank's "
            "shards of it. Save and load its .to_dict(), which shares the tensors."
        )
