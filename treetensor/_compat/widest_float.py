"""Which devices lack float64. torch has no call that tells for all of them."""

import torch


def widest_float(device: torch.device) -> torch.dtype:
    """float64 if `device` has it, and otherwise float32."""
    if device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
        return torch.float32
    return torch.float32 if device.type == "mps" else torch.float64
