"""The commands `upgrade_net_proto_text`, `upgrade_net_proto_binary` and `upgrade_solver_proto_text`."""

from collections.abc import Iterator
from contextlib import contextmanager

from caffe.commands.flags import create_tool_parser
from caffe.errors import exit_on_error
from caffe.system.output_guard import guard_outputs
from caffe.system.signals import interrupt_on_signals


def upgrade_net_proto_text(argv: list[str] | None = None) -> None:
    """Upgrade a net prototxt. `argv` is the argument list, and defaults to `sys.argv[1:]`."""
    with _guard_command("upgrade_net_proto_text", "a net prototxt", argv) as paths:
        from caffe.formats.upgraded_files import upgrade_net_text

        upgrade_net_text(*paths)


def upgrade_net_proto_binary(argv: list[str] | None = None) -> None:
    """Upgrade a caffemodel. `argv` is the argument list, and defaults to `sys.argv[1:]`."""
    with _guard_command("upgrade_net_proto_binary", "a binary caffemodel", argv) as paths:
        from caffe.formats.upgraded_files import upgrade_net_binary

        upgrade_net_binary(*paths)


def upgrade_solver_proto_text(argv: list[str] | None = None) -> None:
    """Upgrade a solver prototxt. `argv` is the argument list, and defaults to `sys.argv[1:]`."""
    with _guard_command("upgrade_solver_proto_text", "a solver prototxt", argv) as paths:
        from caffe.formats.upgraded_files import upgrade_solver_text

        upgrade_solver_text(*paths)


@contextmanager
def _guard_command(program: str, file_type: str, argv: list[str] | None) -> Iterator[tuple[str, str]]:
    """Yield the input and output paths in `argv`; protect the input, and report the block's errors as `program`."""
    parser = create_tool_parser(program, f"Rewrite {file_type} in Caffe's current format.")
    parser.add_argument("input", metavar="INPUT", help=file_type)
    parser.add_argument("output", metavar="OUTPUT", help="the file to create")
    args = parser.parse_flags(argv)
    with interrupt_on_signals(), exit_on_error(program), guard_outputs([args.input], [args.output]):
        yield args.input, args.output
