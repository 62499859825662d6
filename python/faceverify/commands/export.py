"""Write a verifier as one ONNX file, and as a prototxt and caffemodel of stock layers.

Both map a cropped face's pixels to its embedding, including mean subtraction, mirroring, fusion and projection.
The thresholds are in the prototxt's comments and the ONNX file's metadata. For a verifier that aligns faces, the ONNX
format adds the detector, the quality model and verify.py, which decides with only ONNX Runtime, NumPy and OpenCV.
"""

import argparse
import shlex
from pathlib import Path

from faceverify.commands.common.options import add_verifier_argument

FORMATS = ("caffe", "onnx")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_verifier_argument(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="directory for verifier.onnx, .prototxt and .caffemodel")
    add("--format", choices=FORMATS, help="write only this format (default: both)")


def run(args: argparse.Namespace) -> None:
    from faceverify.verifier import Verifier
    from faceverify.verifier.export import export_verifier
    from faceverify.verifier.pipeline_export import PROGRAM_FILE
    from faceverify.verifier.results import format_percent

    verifier = Verifier.load(args.verifier, device="cpu")
    paths = export_verifier(verifier, args.out, [args.format] if args.format else FORMATS)
    point = verifier.operating_point()
    rate = format_percent(point.far) + ("" if point.confirmed else ", which is not confirmed")
    print(f"Wrote {', '.join(map(str, paths))}, checked against the verifier.")
    print(f"Accept a pair of good faces from a score of {point.threshold:.4f}, for a false-accept rate of {rate}.")
    if args.out / PROGRAM_FILE in paths:
        print(f"Next: {shlex.join(['python', str(args.out / PROGRAM_FILE), 'A.jpg', 'B.jpg'])}")
    else:
        print("The detector and the quality check are not exported; that needs ONNX and a verifier that aligns faces.")
