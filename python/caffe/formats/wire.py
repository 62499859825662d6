"""Locating fields in a serialised protobuf message without parsing it, which would copy gigabytes of weights."""

from contextlib import suppress

_VARINT, _LENGTH_DELIMITED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}  # wire type -> bytes
MAX_FIELDS = 1 << 14  # protobuf's parser is faster on a message with more


def split_field(message: memoryview, field_number: int) -> tuple[list[memoryview], memoryview]:
    """Return the values of the length-delimited field `field_number`, and `message` without that field.

    A malformed message, or one with over MAX_FIELDS fields, is returned unchanged for protobuf to parse or reject.
    """
    values, other_fields = [], []
    start = 0
    with suppress(LookupError):
        for _ in range(MAX_FIELDS):
            if start >= len(message):
                break
            tag, value_start, end = _locate_field(message, start)
            if tag == field_number << 3 | _LENGTH_DELIMITED:
                values.append(message[value_start:end])
            else:
                other_fields.append(message[start:end])
            start = end
    return (values, memoryview(b"".join(other_fields))) if values and start == len(message) else ([], message)


def find_field(message: memoryview, field_number: int) -> list[memoryview]:
    """Return the values of the length-delimited field `field_number` in `message`, up to the first malformed field."""
    values = []
    offset = 0
    with suppress(LookupError):
        while offset < len(message):
            tag, value_start, offset = _locate_field(message, offset)
            if tag == field_number << 3 | _LENGTH_DELIMITED:
                values.append(message[value_start:offset])
    return values


def _locate_field(message: memoryview, offset: int) -> tuple[int, int, int]:
    """Return the tag of the field at `offset` in `message`, and the start and end offsets of its value."""
    tag, tag_end = _read_varint(message, offset)
    if tag & 7 not in (_VARINT, _LENGTH_DELIMITED):
        return tag, tag_end, tag_end + _FIXED_SIZES[tag & 7]
    length, varint_end = _read_varint(message, tag_end)
    return (tag, tag_end, varint_end) if tag & 7 == _VARINT else (tag, varint_end, varint_end + length)


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the value and the end offset of the varint at `offset` in `message`."""
    value = 0
    for index, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise IndexError(f"the varint at offset {offset} is not terminated within 10 bytes")
