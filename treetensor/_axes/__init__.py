"""Cut and join trees along an axis, whatever each node means by an axis number."""

from treetensor._axes import collate  # noqa: F401 (it registers itself with the DataLoader)
