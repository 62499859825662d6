"""A gflags-compatible argument parser: one or two dashes, `=` or a space, and flags before or after the operands."""

import argparse
import re
import sys
from typing import Any

DATABASE_BACKENDS = ("lmdb", "leveldb")
_TRUE_VALUES = ("1", "t", "true", "y", "yes")
_FALSE_VALUES = ("0", "f", "false", "n", "no")


class FlagParser(argparse.ArgumentParser):
    """An ArgumentParser with gflags syntax. Use `add_flag`, `add_switch` and `parse_flags`."""

    def __init__(self, prog: str, description: str) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, formatter_class=formatter, add_help=False, allow_abbrev=False)
        self.add_argument("-h", "-help", "--help", action="help", help="show this help")
        self._flag_names = {"h", "help"}
        self._switch_names: set[str] = set()

    def add_flag(self, name: str, **options: Any) -> None:
        """Add `-name` and `--name`, passing `options` to `add_argument`."""
        self._flag_names.add(name)
        self.add_argument(f"-{name}", **options)
        self.add_argument(f"--{name}", **{**options, "help": argparse.SUPPRESS})

    def add_switch(self, name: str, help: str = argparse.SUPPRESS) -> None:
        """Add the boolean flag `name`, with the text `help`.

        It is written `-name`, `-name=false` or `-noname`, and never consumes the next argument.
        """
        self._switch_names.add(name)
        self.add_flag(name, action="store_true", help=help)

    def parse_flags(self, argv: list[str] | None) -> argparse.Namespace:
        """Return the namespace parsed from `argv`, or from `sys.argv[1:]` if `argv` is None.

        If a switch is repeated, its last occurrence takes effect.
        """
        arguments = []
        switch_values: dict[str, bool] = {}
        for argument in sys.argv[1:] if argv is None else argv:
            name, _, value = argument.lstrip("-").partition("=")
            positive_name = name.removeprefix("no")
            if re.match(r"-+[a-zA-Z]", argument) and self._flag_names.isdisjoint([name, positive_name]):
                self.error(f"unknown flag -{name}")  # argparse would accept a prefix, such as -v for -version
            if not argument.startswith("-") or self._switch_names.isdisjoint([name, positive_name]):
                arguments.append(argument)
            elif value.lower() not in ("", *_TRUE_VALUES, *_FALSE_VALUES):
                self.error(f"-{name} is {value!r}; expected true or false")
            elif name in self._switch_names:
                switch_values[name] = value.lower() not in _FALSE_VALUES
            elif value:
                self.error(f"-{name} takes no value; write -{positive_name}={value}")
            else:
                switch_values[positive_name] = False
        return self.parse_intermixed_args([f"-{name}" for name, is_on in switch_values.items() if is_on] + arguments)


def create_tool_parser(program: str, description: str) -> FlagParser:
    """Return a parser for `program`, with the help text `description` and the logging flags of Caffe's tools."""
    parser = FlagParser(program, description)
    parser.add_switch("logtostderr")  # glog's flags have no effect, as the log is always written to stderr
    parser.add_switch("alsologtostderr")
    return parser


def create_database_parser(program: str, description: str) -> FlagParser:
    """Return the parser of `create_tool_parser` with the flag -backend."""
    parser = create_tool_parser(program, description)
    parser.add_flag("backend", choices=DATABASE_BACKENDS, default="lmdb", help="the database type (default: lmdb)")
    return parser


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)
