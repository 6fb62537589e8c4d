"""Containers: TensorStruct and TensorWrapper."""
