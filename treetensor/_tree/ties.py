"""Old names of what `sharing.py` and `leaves.py` hold."""

# ruff: noqa: F401
from treetensor._tree.leaves import same_values
from treetensor._tree.sharing import map_shared as map_tied
from treetensor._tree.sharing import merge_shared as find_ties
from treetensor._tree.sharing import sharing_key as tie_key
