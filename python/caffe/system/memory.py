"""Memory limits, so that an oversized net is rejected before the out-of-memory killer ends the process."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from caffe.errors import CaffeError

UNKNOWN_LIMIT = sys.maxsize
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_REMEDY = "Lower batch_size (iter_size preserves the effective batch size), or use a smaller net."


def get_memory_limit(device: torch.device) -> int:
    """Return the memory of `device` in bytes, or UNKNOWN_LIMIT where the system does not report it (Windows)."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else UNKNOWN_LIMIT
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limit = min(limit, int(Path(path).read_text()))
    return limit


def require_memory(min_bytes: int, device: torch.device, purpose: str) -> None:
    """Raise CaffeError if `min_bytes`, a lower bound on the memory needed for `purpose`, exceeds that of `device`."""
    if min_bytes > (limit := get_memory_limit(device)):
        raise CaffeError(
            f"the net needs at least {min_bytes / 2**30:,.1f} GiB of memory for {purpose}, and the "
            f"{'GPU' if device.type == 'cuda' else 'machine'} has {limit / 2**30:,.1f} GiB. {_REMEDY}"
        )


@contextmanager
def translate_allocation_errors() -> Iterator[None]:
    """Re-raise PyTorch's CPU and GPU allocation errors as MemoryError."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError(f"{_REMEDY} PyTorch reported: {' '.join(str(error).split())[:250]}") from None
        raise
