"""TensorWrapper: a dataclass of tensors and Python data whose rows stay together."""
