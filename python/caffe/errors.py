"""The exception for invalid user input, and error reporting for commands."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class CaffeError(RuntimeError):
    """An invalid net, solver, model or data file. Commands print its message without a traceback."""


def summarize_error(error: Exception) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"


@contextmanager
def add_error_location(
    location: object, error_type: type[Exception] = CaffeError, *, caught_type: type[Exception] | None = None
) -> Iterator[None]:
    """Prefix the message of an exception raised in the block with `location`, such as a path or a layer name.

    Exceptions of `caught_type`, which defaults to `error_type`, are re-raised as `error_type`.
    """
    caught_type = caught_type or error_type
    try:
        yield
    except caught_type as error:
        raise error_type(f"{location}: {error}") from None


@contextmanager
def exit_on_error(program: str, error_type: type[Exception] = CaffeError) -> Iterator[None]:
    """Exit `program` with a one-line message on a CaffeError, `error_type`, OSError, MemoryError or interrupt.

    Any other exception is a bug, and propagates with its traceback.
    """
    try:
        yield
    except BrokenPipeError:
        os._exit(141)  # the reader, such as `head`, closed the pipe, so even flushing would fail
    except OSError as error:
        sys.exit(f"{program}: error: " + (f"{error.filename}: {error.strerror}" if error.filename else str(error)))
    except MemoryError as error:
        sys.exit(f"{program}: error: out of memory. {error}")
    except (CaffeError, error_type) as error:
        sys.exit(f"{program}: error: {error}")
    except KeyboardInterrupt:
        print(f"{program}: interrupted", file=sys.stderr)
        sys.exit(130)
