"""pycaffe's Timer."""

import time

import torch

from caffe.system import runtime


class Timer:
    """A wall-clock timer that waits for queued GPU kernels.

    Attributes
    ----------
    ms : float
        The milliseconds between `start` and `stop`. Reading it stops a running timer.
    """

    def __init__(self) -> None:
        self._start_time: float | None = None
        self._elapsed_seconds = 0.0

    def start(self) -> None:
        """Start or restart the timer."""
        self._start_time = _get_synchronized_time()

    def stop(self) -> None:
        """Stop the timer if it is running."""
        if self._start_time is not None:
            self._elapsed_seconds = _get_synchronized_time() - self._start_time
            self._start_time = None

    @property
    def ms(self) -> float:
        self.stop()
        return 1000 * self._elapsed_seconds


def _get_synchronized_time() -> float:
    if (device := runtime.get_current_device()).type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
