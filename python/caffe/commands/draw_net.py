"""The `draw_net` command."""

from caffe.commands.flags import FlagParser
from caffe.errors import exit_on_error
from caffe.system.output_guard import guard_outputs
from caffe.system.signals import interrupt_on_signals


def main(argv: list[str] | None = None) -> None:
    """Draw a net prototxt to an image file. `argv` is the argument list, and defaults to `sys.argv[1:]`."""
    parser = FlagParser("draw_net", "Draw a net's layers and blobs. Requires Graphviz.")
    parser.add_argument("net", metavar="NET", help="the net prototxt")
    parser.add_argument("output", metavar="OUTPUT_FILE", help="the image to write: .png, .svg, .pdf, ...")
    parser.add_flag("rankdir", choices=["LR", "RL", "TB", "BT"], default="LR", help="the layout (default: LR)")
    parser.add_flag("phase", choices=["TRAIN", "TEST", "ALL"], default="ALL", help="the phase to draw (default: ALL)")
    args = parser.parse_flags(argv)
    with interrupt_on_signals(), exit_on_error(parser.prog), guard_outputs([args.net], [args.output]):
        from caffe.draw import draw_net_to_file
        from caffe.formats.upgrade import read_net
        from caffe.proto import caffe_pb2 as pb

        phase = None if args.phase == "ALL" else pb.Phase.Value(args.phase)
        draw_net_to_file(read_net(args.net), args.output, args.rankdir, phase)
        print(f"Wrote the graph of {args.net} to {args.output}")


if __name__ == "__main__":
    main()
