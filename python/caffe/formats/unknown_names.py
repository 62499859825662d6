"""Finding all unknown layer types, fields and enumerated values of a prototxt, and reporting them in one message."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from caffe.formats.spelling import format_typo_hint

MAX_LISTED_NAMES = 200
MAX_NAME_LENGTH = 80
LAYER_TYPE = "layer type"
PYTHON_LAYER_REMEDY = (
    "To run a layer from a fork of Caffe, write it as a subclass of caffe.Layer, and replace its type and fields with "
    '`type: "Python" python_param { module: "MODULE" layer: "CLASS" param_str: "SETTINGS" }`. '
    "See docs/caffe/cli.md#unsupported-nets."
)

_LAYER_MESSAGES = ("LayerParameter", "V1LayerParameter")
_TOKEN = re.compile(r"""\n|#[^\n]*|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|[\w.+-]+|\S""")


@dataclass(frozen=True)
class UnknownName:
    kind: str  # LAYER_TYPE, "field", or the name of an enumerated field followed by "value"
    name: str
    known_names: Collection[str]
    line_number: int | None
    layer_name: str | None = None  # None outside a layer
    parent_field: str = ""  # the enclosing block, unless that is the layer or the file


@dataclass
class _Block:
    """An open pair of braces."""

    descriptor: Any  # None inside an unknown field
    name: str = ""  # of its field
    layer: _Block | None = None  # the enclosing layer, which may be this block
    current_field: str | None = None  # the field whose value comes next
    is_in_list: bool = False
    strings: dict[str, str] = field(default_factory=dict)  # the string values by field


class _Scanner:
    """Follows the blocks of a protobuf text. Unlike protobuf's parser, it continues after an unknown name."""

    def __init__(self, descriptor: Any, layer_types: Collection[str] | None) -> None:
        self._layer_types = layer_types
        self.blocks = [_Block(descriptor)]
        self.findings: list[tuple[str, str, Collection[str], int, _Block]] = []
        self._line_number = 1

    def consume_token(self, token: str) -> None:
        block = self.blocks[-1]
        if token == "\n":
            self._line_number += 1
        elif token in ("{", "<"):
            self._open_block(block)
        elif token in ("}", ">"):
            self.blocks.pop()
            if self.blocks and not self.blocks[-1].is_in_list:
                self.blocks[-1].current_field = None
        elif token == "[":
            block.is_in_list = True
        elif token == "]":
            block.is_in_list = False
            block.current_field = None
        elif block.current_field and token[0] not in "#:,;":
            self._consume_value(block, block.current_field, token)
        elif token.isidentifier():
            block.current_field = token
            if block.descriptor and token not in block.descriptor.fields_by_name:
                self._add_finding("field", token, block.descriptor.fields_by_name)

    def _open_block(self, parent: _Block) -> None:
        definition = parent.descriptor and parent.descriptor.fields_by_name.get(parent.current_field or "")
        block = _Block(definition and definition.message_type, parent.current_field or "", parent.layer)
        if block.descriptor and block.descriptor.name in _LAYER_MESSAGES:
            block.layer = block
        self.blocks.append(block)

    def _consume_value(self, block: _Block, field_name: str, token: str) -> None:
        if not block.is_in_list:
            block.current_field = None
        definition = block.descriptor and block.descriptor.fields_by_name.get(field_name)
        is_layer_type = block.layer is block and field_name == "type"
        if definition and definition.enum_type:
            if token.isidentifier() and token not in (values := definition.enum_type.values_by_name):
                self._add_finding(LAYER_TYPE if is_layer_type else f"{field_name} value", token, values)
        elif token[0] in "\"'":
            value = block.strings[field_name] = token.strip(token[0])
            if is_layer_type and self._layer_types is not None and value not in self._layer_types:
                self._add_finding(LAYER_TYPE, value, self._layer_types)

    def _add_finding(self, kind: str, name: str, known_names: Collection[str]) -> None:
        self.findings.append((kind, name, known_names, self._line_number, self.blocks[-1]))


def find_unknown_names(text: str, descriptor: Any, layer_types: Collection[str] | None) -> list[UnknownName]:
    """Return every name in the protobuf `text` that the message type `descriptor` does not define.

    If `layer_types` is set, other layer types are included. The result is empty if the braces are unbalanced, because
    the names are then probably only misplaced.
    """
    scanner = _Scanner(descriptor, layer_types)
    for token in _TOKEN.finditer(text):
        scanner.consume_token(token[0])
        if not scanner.blocks:
            break
    if len(scanner.blocks) != 1:
        return []
    return [
        UnknownName(
            kind,
            name,
            known_names,
            line_number,
            layer_name=block.layer.strings.get("name", "") if block.layer else None,
            parent_field="" if block.layer is block else block.name,
        )
        for kind, name, known_names, line_number, block in scanner.findings
    ]


def format_unknown_names(path: object, unknown_names: Sequence[UnknownName]) -> str:
    """Return the error message for the `unknown_names` of the prototxt `path`, with one line per distinct name."""
    groups = defaultdict(list)
    for unknown in unknown_names:
        groups[unknown.kind, unknown.name, unknown.parent_field].append(unknown)
    lines = []
    needs_remedy = False
    for first, *others in list(groups.values())[:MAX_LISTED_NAMES]:
        hint = format_typo_hint(first.name, first.known_names)
        needs_remedy |= first.layer_name is not None and not hint
        lines.append(_describe_name(first, len(others)) + hint)
    if len(groups) > MAX_LISTED_NAMES:
        lines.append(f"{len(groups) - MAX_LISTED_NAMES:,} more are omitted.")
    remedy = [PYTHON_LAYER_REMEDY] if needs_remedy else []
    if len(lines) == 1:
        return " ".join([f"{path}{',' if unknown_names[0].line_number else ':'}", *lines, *remedy])
    heading = f"{path} has {len(groups):,} unknown layer types, fields or values:"
    return "\n".join([heading, *(f"  {line}" for line in lines), *remedy])


def _describe_name(unknown: UnknownName, repetition_count: int) -> str:
    location = f"line {unknown.line_number}: " if unknown.line_number else ""
    text = f'{location}unknown {unknown.kind} "{unknown.name[:MAX_NAME_LENGTH]}"'
    if unknown.parent_field:
        text += f" in {unknown.parent_field}"
    if unknown.layer_name:
        text += f' in layer "{unknown.layer_name[:MAX_NAME_LENGTH]}"'
    return f"{text} (and {repetition_count:,} more)." if repetition_count else f"{text}."
