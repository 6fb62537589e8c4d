"""TensorStruct: a nested dict that acts like one tensor."""
