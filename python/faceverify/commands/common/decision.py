"""The exit status and the start-up of the commands whose status is a decision: `verify` and `identify`."""

import gc
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from caffe.errors import exit_on_error
from faceverify.commands.common.options import print_text
from faceverify.errors import InputError

EXIT_MATCH, EXIT_NO_MATCH, EXIT_ERROR = 0, 1, 2


def get_error_prefix(command: str) -> str:
    return f"faceverify {command}: error: "


def exit_with_decision(command: str, decide: Callable[[], int], as_json: bool) -> None:
    """Call `decide`, and exit with the status that it returns unless that is EXIT_MATCH.

    Any exception gives EXIT_ERROR, so that a script never takes an error for a decision. With `as_json`, its message
    is also printed as a JSON object.
    """
    status = EXIT_ERROR
    cause = None
    try:
        with exit_on_error(f"faceverify {command}", InputError):
            status = decide()
    except SystemExit as system_exit:
        if not isinstance(system_exit.code, str):
            raise
        print(system_exit.code, file=sys.stderr)
        cause = system_exit.code.removeprefix(get_error_prefix(command))
    except Exception as error:
        traceback.print_exc()
        cause = repr(error)
    if cause and as_json:
        print_text(json.dumps({"error": cause}))
    if status != EXIT_MATCH:
        sys.exit(status)


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable garbage collection inside the context, and freeze the tracked objects on exit.

    Imports and compilation create a million permanent objects, and scanning them slows start-up and exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
