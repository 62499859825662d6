"""The `convert_imageset` command."""

from caffe.commands.flags import create_database_parser
from caffe.errors import exit_on_error
from caffe.system.output_guard import guard_outputs
from caffe.system.signals import interrupt_on_signals

DESCRIPTION = "Store labelled images in a new database, for Data layers. Flags take one dash or two."
MAX_IMAGE_SIDE = 16384  # keeps a record well below protobuf's message limit of 2 GiB


def main(argv: list[str] | None = None) -> None:
    """Store the images of a list file in a new database. `argv`, the argument list, defaults to `sys.argv[1:]`."""
    parser = create_database_parser("convert_imageset", DESCRIPTION)
    parser.add_argument("root", metavar="ROOTFOLDER/", help="the prefix of each listed file name; end it with /")
    parser.add_argument("list", metavar="LISTFILE", help="lines such as `directory/image.jpg 7`")
    parser.add_argument("database", metavar="DB_NAME", help="the database directory to create")
    parser.add_switch("gray", help="store one channel instead of BGR")
    parser.add_switch("shuffle", help="store the images in a random order")
    parser.add_flag("resize_height", type=int, default=0, metavar="N", help="with -resize_width (default: no resizing)")
    parser.add_flag("resize_width", type=int, default=0, metavar="N", help="with -resize_height")
    parser.add_switch("check_size", help="fail unless all images have the same shape")
    parser.add_switch("encoded", help="store encoded images instead of pixels")
    parser.add_flag("encode_type", default="", metavar="TYPE", help="encode as png, jpg, ...; implies -encoded")
    args = parser.parse_flags(argv)
    size_flags = f"-resize_height is {args.resize_height} and -resize_width is {args.resize_width}"
    if (args.resize_height > 0) != (args.resize_width > 0):
        parser.error(f"{size_flags}; set both or neither")
    if max(args.resize_height, args.resize_width) > MAX_IMAGE_SIDE:
        parser.error(f"{size_flags}; expected at most {MAX_IMAGE_SIDE}")
    with interrupt_on_signals(), exit_on_error(parser.prog), guard_outputs([args.list], [args.database]):
        from caffe.formats.image_database import ImageConverter

        height, width = max(args.resize_height, 0), max(args.resize_width, 0)
        options = {name: getattr(args, name) for name in ("root", "encoded", "encode_type", "check_size", "shuffle")}
        converter = ImageConverter(color=not args.gray, height=height, width=width, **options)
        converter.convert_list(args.list, args.database, args.backend)


if __name__ == "__main__":
    main()
