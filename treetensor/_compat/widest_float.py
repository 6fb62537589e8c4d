"""Which devices lack float64. torch has no call that tells for all of them."""

import torch


def widest_float(device: torch.device) -> torch.dtype:
    """float64 if `device` has it, and otherwise float32."""
    if device.type in ("cpu", "cuda", "meta"):
        return torch.float64
    if device.type == "xpu":
        return torch.float64 if torch.xpu.get_device_properties(device).has_fp64 else torch.float32
    if device.type == "mps":
        return torch.float32
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def float64_device(device: torch.device) -> torch.device:
    """`device` if it has float64, and otherwise the CPU."""
    return device if widest_float(device) == torch.float64 else torch.device("cpu")
