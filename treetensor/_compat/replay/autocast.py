"""Note the settings of autocast, and enter them again for code that runs later."""

import contextlib
from collections.abc import Iterator

import torch

Autocasts = tuple[tuple[str, torch.dtype, bool], ...]  # a type of device, its dtype, and if it's on


def current_autocasts() -> Autocasts:
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return tuple([(x, torch.get_autocast_dtype(x), torch.is_autocast_enabled(x)) for x in devices])


@contextlib.contextmanager
def with_autocasts(autocasts: Autocasts) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, dtype, enabled in autocasts:
            if enabled or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
        yield
