"""The `faceverify` command line: argument parsing, console logging and error reporting."""

import argparse
import importlib
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

from caffe.errors import exit_on_error
from caffe.system.output_guard import check_output, guard_outputs
from caffe.system.signals import interrupt_on_signals
from faceverify.commands import list_command_names
from faceverify.errors import InputError


class _ConsoleHandler(logging.Handler):
    """Handler that prints to the current `sys.stdout` or `sys.stderr`, and propagates errors such as a broken pipe."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr if record.levelno >= logging.WARNING else sys.stdout, flush=True)


_console_handler = _ConsoleHandler()


@contextmanager
def log_to_console() -> Iterator[None]:
    """Print the messages of the `faceverify` logger inside the block: INFO to stdout, WARNING and above to stderr."""
    logger = logging.getLogger("faceverify")
    previous_level, previous_handlers = logger.level, logger.handlers.copy()
    logger.setLevel(logging.INFO)
    logger.addHandler(_console_handler)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.handlers = previous_handlers


def build_parser() -> argparse.ArgumentParser:
    """Return the argument parser, with one subparser per module of `faceverify.commands`."""
    description = "Verify and identify faces at a known error rate, and train and evaluate the nets that do so."
    parser = argparse.ArgumentParser(prog="faceverify", description=description)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in list_command_names():
        command = importlib.import_module(f"faceverify.commands.{name}")
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(name, help=description.partition("\n")[0], description=description)
        command.add_arguments(subparser)
        subparser.set_defaults(run=partial(run_command, command))
    return parser


def run_command(command: ModuleType, args: argparse.Namespace) -> None:
    """Call `command.run(args)` with the input paths in `args` write-protected; see `faceverify.commands`."""
    output_names = getattr(command, "OUTPUT_ARGUMENTS", ("out",))
    inputs = _collect_paths([value for name, value in vars(args).items() if name not in output_names])
    outputs = _collect_paths([getattr(args, name, None) for name in output_names])
    is_replaceable = partial(command.is_replaceable, args) if hasattr(command, "is_replaceable") else None
    with guard_outputs(inputs, outputs):
        for path in outputs:
            if not path.is_dir():
                check_output(path, is_replaceable)
        command.run(args)


def _collect_paths(argument_value: object) -> list[Path]:
    if isinstance(argument_value, list | tuple):
        return [path for item in argument_value for path in _collect_paths(item)]
    return [argument_value] if isinstance(argument_value, Path) else []


def main(argv: Sequence[str] | None = None) -> None:
    """Run a `faceverify` command.

    Parameters
    ----------
    argv : sequence of str, optional
        The command name and its arguments. The default is `sys.argv[1:]`.

    Raises
    ------
    SystemExit
        With status 2 for a usage error, with a message for invalid input, or with 128 plus the number of a signal.
    """
    with interrupt_on_signals():
        args = build_parser().parse_args(argv)
        with exit_on_error(f"faceverify {args.command}", InputError), log_to_console():
            args.run(args)
