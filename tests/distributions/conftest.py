import pytest
import torch


@pytest.fixture(autouse=True)
def _double():
    """Some of torch's densities make constants of the default dtype, and fail for any other."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
