"""Containers: TensorStruct and TensorWrapper."""

from treetensor._containers import collate  # noqa: F401 (it registers itself with the DataLoader)
