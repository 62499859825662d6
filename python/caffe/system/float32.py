"""A context manager that enforces IEEE float32 arithmetic, regardless of the host program's PyTorch settings."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

_IEEE_VALUES = ("none", "ieee")


class _PrecisionOverride:
    """A reference-counted override of PyTorch's process-wide `fp32_precision` settings."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._block_count = 0
        self._previous_values: list[tuple[Any, str]] = []

    def acquire(self, device: torch.device) -> None:
        backends: Any = torch.backends
        if device.type == "cuda":
            parents, operators = [backends, backends.cudnn], [backends.cudnn.conv, backends.cuda.matmul]
        else:
            parents, operators = [backends], [backends.mkldnn.conv, backends.mkldnn.matmul]
        with self._lock:
            self._block_count += 1
            if all(setting.fp32_precision in _IEEE_VALUES for setting in operators):
                return
            # Parents are set first: a setting that still differs afterwards has its own value, not an inherited one.
            for setting in parents + operators:
                if setting.fp32_precision != "ieee":
                    self._previous_values.append((setting, setting.fp32_precision))
                    setting.fp32_precision = "ieee"

    def release(self) -> None:
        with self._lock:
            self._block_count -= 1
            while self._previous_values and not self._block_count:
                setting, value = self._previous_values.pop()
                setting.fp32_precision = value


_override = _PrecisionOverride()


@contextmanager
def use_ieee_float32(device: torch.device) -> Iterator[None]:
    """Compute float32 convolutions and matrix products on `device` without TF32, bfloat16 or autocast.

    The caller's settings are restored on exit. Blocks may nest, and may overlap in several threads.
    """
    is_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    _override.acquire(device)
    try:
        with torch.autocast(device.type, enabled=False) if is_autocast else nullcontext():
            yield
    finally:
        _override.release()
