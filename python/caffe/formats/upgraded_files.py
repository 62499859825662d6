"""Rewriting net, solver and caffemodel files in the current format. A file that has it already is copied."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import Message

from caffe.errors import CaffeError, add_error_location
from caffe.formats.binary import open_message
from caffe.formats.prototxt import parse_prototxt, read_prototxt_text
from caffe.formats.upgrade import upgrade_net, upgrade_solver
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import StrPath, atomic_path
from caffe.system.log import logger
from caffe.system.output_guard import check_output


def upgrade_net_text(input_path: StrPath, output_path: StrPath) -> None:
    """Write the net prototxt `input_path` to `output_path` in the current format."""
    _upgrade_text(input_path, output_path, pb.NetParameter(), upgrade_net)


def upgrade_solver_text(input_path: StrPath, output_path: StrPath) -> None:
    """Write the solver prototxt `input_path` to `output_path` in the current format."""
    _upgrade_text(input_path, output_path, pb.SolverParameter(), upgrade_solver)


def upgrade_net_binary(input_path: StrPath, output_path: StrPath) -> None:
    """Write the caffemodel `input_path` to `output_path` in the current format."""
    with open_message(input_path, "a binary caffemodel") as view:
        content = bytes(view)
        net = pb.NetParameter.FromString(content)
    if not (net.layer or net.layers):
        raise CaffeError(f"{input_path} has no layers; expected a binary caffemodel")
    if _apply_upgrade(input_path, net, upgrade_net):
        content = net.SerializeToString()
    _write_output(output_path, content)


def _upgrade_text[M: Message](input_path: StrPath, output_path: StrPath, message: M, upgrade: Callable[[M], M]) -> None:
    text = read_prototxt_text(input_path)
    if _apply_upgrade(input_path, parse_prototxt(text, input_path, message), upgrade):
        text = _extract_directives(text) + text_format.MessageToString(message)
    _write_output(output_path, text.encode())


def _apply_upgrade[M: Message](path: StrPath, message: M, upgrade: Callable[[M], M]) -> bool:
    """Apply `upgrade` to `message`, which was read from `path`, and return whether it changed."""
    original = message.SerializeToString()
    with add_error_location(path):
        is_changed = upgrade(message).SerializeToString() != original
    if not is_changed:
        logger.info(f"File already in latest proto format: {path}")
    return is_changed


def _extract_directives(text: str) -> str:
    """Return the lines `# name: value` of `text`, except for fields that were commented out."""
    descriptors = pb.DESCRIPTOR.message_types_by_name.values()
    text_descriptors = [descriptor for descriptor in descriptors if descriptor is not pb.Continuation.DESCRIPTOR]
    field_names = {name for descriptor in text_descriptors for name in descriptor.fields_by_name}
    matches = re.finditer(r"^[ \t]*#[ \t]*(\w+)[ \t]*:.*$", text, re.MULTILINE)
    return "".join(f"{match[0].strip()}\n" for match in matches if match[1] not in field_names)


def _write_output(path: StrPath, content: bytes) -> None:
    """Write `content` to `path`. An existing file is replaced only if it has the same content."""
    check_output(path, partial(_has_content, content))
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)
    logger.info(f"Wrote {path}")


def _has_content(content: bytes, path: Path) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
