"""Temporary signal handlers, and graceful termination of a command."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

CLEANUP_TIMEOUT = 5.0  # seconds after the first signal during which further ones are ignored


def get_signals(*names: str) -> list[signal.Signals]:
    """Return the signals in `names` that this platform defines. Windows has no SIGHUP or SIGKILL."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


@contextmanager
def handle_signals(signals: Iterable[signal.Signals], handler: Callable[[signal.Signals], object]) -> Iterator[None]:
    """Call `handler` with each signal in `signals` that arrives inside the block, then restore the old handlers."""
    previous = {number: signal.signal(number, lambda number, _: handler(signal.Signals(number))) for number in signals}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)


class _DelayedInterrupt:
    """A SIGINT handler that ignores the signal for CLEANUP_TIMEOUT seconds, and then raises KeyboardInterrupt."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + CLEANUP_TIMEOUT

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if time.monotonic() > self._deadline:
            signal.default_int_handler(signal_number, frame)


def _is_default_handler(handler: object) -> bool:
    return handler in (signal.SIG_DFL, signal.default_int_handler) or isinstance(handler, _DelayedInterrupt)


@contextmanager
def interrupt_on_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGINT, SIGTERM or SIGHUP, then exit with status 128 plus the signal's number.

    A signal that is ignored (as SIGHUP is under `nohup`) or already has a handler is not handled. A further signal
    after CLEANUP_TIMEOUT ends the process immediately.
    """
    received: list[tuple[int, float]] = []
    process_id = os.getpid()

    def handle_signal(signal_number: int, _frame: FrameType | None) -> None:
        if os.getpid() != process_id:  # a forked worker inherits the handler, and must not run its parent's cleanup
            os._exit(128 + signal_number)
        if not received:
            received.append((signal_number, time.monotonic()))
            raise KeyboardInterrupt
        if time.monotonic() - received[0][1] > CLEANUP_TIMEOUT:
            os._exit(128 + signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, handle_signal)
        for number in get_signals("SIGINT", "SIGTERM", "SIGHUP")
        if is_main_thread and _is_default_handler(signal.getsignal(number))
    }
    try:
        yield
    except KeyboardInterrupt, SystemExit:
        if received:
            sys.exit(128 + received[0][0])
        raise
    finally:
        if received:  # a repeated Ctrl-C must not raise inside the interpreter's exit handlers
            atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)
            if signal.SIGINT in previous_handlers:  # nor before them
                previous_handlers[signal.SIGINT] = _DelayedInterrupt()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
