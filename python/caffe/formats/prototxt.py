"""Parsing protobuf text files and their directives: comment lines with settings that BVLC Caffe ignores."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import Message

from caffe.errors import CaffeError
from caffe.formats.unknown_names import find_unknown_names, format_unknown_names
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import StrPath
from caffe.system.input_files import read_input

MAX_BYTES = 8 << 20  # ResNet-1001's prototxt has under 1 MiB, and the parser reads about 2 MiB/s

_MISSING_BRACE_HINT = " It belongs to an enclosing block: a closing brace is probably missing before it."
_NUMBER_HINT = "Write a decimal point (0.004), no thousands separator, and several values as [1, 2]"

# Patterns for the text before and after the column of a parser error, and the cause that they indicate.
_SYNTAX_ERRORS = [
    (r"[0-9]\s*,\s*$", r"[-+]?\.?[0-9]", f"a comma inside a number. {_NUMBER_HINT}"),
    ("", "[\u2018\u2019\u201c\u201d\u201e]", 'a typographic quotation mark. Use " instead'),
    ("", r"//|/\*", "a comment must start with #"),
    ("", "=", "a field and its value are separated by a colon, not by ="),
]


def read_prototxt[M: Message](
    path: StrPath, message: M, *, allow_unknown_fields: bool = False, layer_types: Collection[str] | None = None
) -> M:
    """Parse the text file `path` into `message`, and return `message`.

    Unknown fields are skipped if `allow_unknown_fields` is true. Raises CaffeError, with the line and column, if the
    text is invalid. The error for an unknown field lists all of them, and the layer types not in `layer_types`, if set.
    """
    text = read_prototxt_text(path)
    return parse_prototxt(text, path, message, allow_unknown_fields=allow_unknown_fields, layer_types=layer_types)


def parse_prototxt[M: Message](
    text: str,
    path: StrPath,
    message: M,
    *,
    allow_unknown_fields: bool = False,
    layer_types: Collection[str] | None = None,
) -> M:
    """Parse `text`, the content of the file `path`, as `read_prototxt` does."""
    try:
        return text_format.Parse(text, message, allow_unknown_field=allow_unknown_fields)
    except text_format.ParseError as error:
        cause = re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error), flags=re.DOTALL)
        explanation = _explain_syntax_error(text, error) or _explain_file_type(cause)
        is_unknown_name = not explanation and re.search("has no (field|value) named", cause)
        if is_unknown_name and (unknown_names := find_unknown_names(text, message.DESCRIPTOR, layer_types)):
            raise CaffeError(format_unknown_names(path, unknown_names)) from None
        explanation = explanation or f"{cause[:300]}{_format_brace_hint(cause)}"
        location = f"{path}, line {error.GetLine()}, column {error.GetColumn()}" if error.GetLine() else path
        raise CaffeError(f"{location}: {explanation}") from None
    except (ValueError, RecursionError) as error:  # a value that its field rejects, or deeply nested unknown fields
        raise CaffeError(f"{path}: {str(error)[:300]}") from None


def read_directive(path: StrPath, name: str) -> str | None:
    """Return the value of the comment line `# name: value` in the prototxt `path`, or None if there is none."""
    match = re.search(rf"^[ \t]*#[ \t]*{name}[ \t]*:(.*)$", read_prototxt_text(path), re.MULTILINE)
    return match[1].strip() if match else None


def find_layer_lines(path: StrPath) -> dict[str, list[int]]:
    """Return a dict from each `name` value in the prototxt `path` to its line numbers, for use in error messages."""
    lines = defaultdict(list)
    text = read_prototxt_text(path) if Path(path).is_file() else ""  # a pipe cannot be read again
    for line_number, line in enumerate(text.split("\n"), 1):
        for name in re.findall(r"""\bname\s*:\s*["']([^"']*)""", line.partition("#")[0]):
            lines[name].append(line_number)
    return lines


def format_suggestion(name: str, candidates: list[str]) -> str:
    """Return a "Did you mean" sentence with the closest match to `name` in `candidates`, or "" if none is close.

    It suits names that users choose, such as those of blobs. `format_typo_hint` is for the names that Caffe defines.
    """
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.75)
    return f' Did you mean "{by_lower_case[matches[0]]}"?' if matches else ""


def read_prototxt_text(path: StrPath) -> str:
    """Return the text of the prototxt `path`. Raises CaffeError if it is binary or exceeds MAX_BYTES."""
    content = read_input(path, MAX_BYTES, "a prototxt, which is a text file")
    if b"\0" in content:
        raise CaffeError(f"{path} is not a prototxt: it contains null bytes (binary or UTF-16); expected UTF-8 text")
    if content.count(b"\r") > 2 * content.count(b"\n"):  # CR line ends; in any other file, a comment may contain a CR
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content.decode("utf-8-sig", errors="replace")  # Caffe allows any bytes in a comment


def _explain_syntax_error(text: str, error: text_format.ParseError) -> str | None:
    """Return an explanation if the parser's `error` in `text` matches one of _SYNTAX_ERRORS, and otherwise None.

    The parser's own message for these errors does not identify the cause.
    """
    line_number, column = error.GetLine(), error.GetColumn()
    if not line_number or not column:
        return None
    line = "".join(text.split("\n")[line_number - 1 : line_number])
    before, after = line[: column - 1][-80:], line[column - 1 :]
    for before_pattern, after_pattern, cause in _SYNTAX_ERRORS:
        if re.search(before_pattern, before) and re.match(after_pattern, after):
            return f"{cause}: {(before + after[:40]).strip()}"
    return None


def _parse_unknown_field(cause: str) -> tuple[str, str]:
    """Return the message type and the field that the parser's error `cause` names, or two empty strings."""
    match = re.search(r'Message type "caffe\.(\w+)" has no field named "(\w+)"', cause)
    return (match[1], match[2]) if match else ("", "")


def _explain_file_type(cause: str) -> str | None:
    """Return an explanation if the parser's error `cause` indicates that a net and a solver were confused."""
    message, field = _parse_unknown_field(cause)
    if message == "SolverParameter" and field in pb.NetParameter.DESCRIPTOR.fields_by_name:
        return f"{cause} This looks like a net, not a solver."
    if message == "NetParameter" and field in pb.SolverParameter.DESCRIPTOR.fields_by_name:
        return f"{cause} This looks like a solver, not a net."
    return None


def _format_brace_hint(cause: str) -> str:
    message, field = _parse_unknown_field(cause)
    enclosing_fields = [*pb.NetParameter.DESCRIPTOR.fields_by_name, *pb.LayerParameter.DESCRIPTOR.fields_by_name]
    return (
        _MISSING_BRACE_HINT if message not in ("NetParameter", "SolverParameter") and field in enclosing_fields else ""
    )
