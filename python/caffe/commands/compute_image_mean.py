"""The `compute_image_mean` command."""

from caffe.commands.flags import create_database_parser
from caffe.errors import exit_on_error
from caffe.system.output_guard import guard_outputs
from caffe.system.signals import interrupt_on_signals

DESCRIPTION = "Average the images of a database, for `mean_file`, and log each channel's mean, for `mean_value`."


def main(argv: list[str] | None = None) -> None:
    """Compute the mean image of a database. `argv` is the argument list, and defaults to `sys.argv[1:]`."""
    parser = create_database_parser("compute_image_mean", DESCRIPTION)
    parser.add_argument("database", metavar="INPUT_DB")
    parser.add_argument("output", metavar="OUTPUT_FILE", nargs="?", help="the .binaryproto to write")
    args = parser.parse_flags(argv)
    with interrupt_on_signals(), exit_on_error(parser.prog), guard_outputs([args.database]):
        from caffe.formats.image_database import write_mean_image

        write_mean_image(args.database, args.output)


if __name__ == "__main__":
    main()
