"""A pickle parser that executes no code and bounds its memory use.

`pickle` can run code and, even with restricted imports, allocates whatever a length or a memo index requests. This
parser imports and calls nothing: it represents each call in the file as a `Call`.
"""

import codecs
import mmap
import pickletools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faceverify.errors import InputError

# Apart from its strings, a file may allocate BASE_MEMORY_BYTES plus MEMORY_PER_FILE_BYTE times its size.
BASE_MEMORY_BYTES = 16 << 20
MEMORY_PER_FILE_BYTE = 4
OBJECT_BYTES, REFERENCE_BYTES = 100, 24  # the approximate allocation of one opcode

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_ALLOWED_GLOBALS = {
    "_codecs": {"encode"},
    "builtins": {"bytes", "bytearray"},
    "__builtin__": {"bytes", "bytearray"},
    "numpy": {"dtype", "ndarray"},
    **{f"numpy.{core}.multiarray": {"_reconstruct", "scalar"} for core in ("core", "_core")},
    **{f"numpy.{core}.numeric": {"_frombuffer"} for core in ("core", "_core")},
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_MEMO_READS = {"GET", "BINGET", "LONG_BINGET"}
_REFERENCES = {*_MEMO_READS, *_CONSTANTS, "BININT1", "APPEND", "APPENDS"}


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """An unevaluated call of `function` with `arguments`, and the `state` that the pickle sets on its result."""

    function: Any
    arguments: Any
    state: Any = None


def read_pickle(path: Path) -> Any:
    """Return the content of the pickle at `path` as lists, tuples, numbers, strings, bytes and `Call` objects.

    Python 2 strings are returned as bytes or decoded as Latin-1.
    """
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
            return _interpret_opcodes(stream)  # `mmap.read`, unlike `file.read`, never allocates beyond the end
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"it is truncated, or is not a pickle ({type(error).__name__} while parsing it)") from None


def _interpret_opcodes(stream: Any) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    remaining_bytes = max_bytes = BASE_MEMORY_BYTES + MEMORY_PER_FILE_BYTE * len(stream)

    def pop_items(start_index: int) -> list[Any]:
        items = stack[start_index:]
        del stack[start_index:]
        return items

    while (opcode := _OPCODES[stream.read(1)]).name != "STOP":
        name = opcode.name
        value: Any
        if name == "STRING":  # pickletools reads only ASCII ones
            value = codecs.escape_decode(stream.readline().rstrip()[1:-1])[0]
        else:
            value = opcode.arg.reader(stream) if opcode.arg else None
        remaining_bytes -= REFERENCE_BYTES if name in _REFERENCES else OBJECT_BYTES
        if remaining_bytes < 0:
            raise InputError(f"its objects need over {max_bytes:,} bytes, the limit for a {len(stream):,}-byte file")
        match name:
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, value))
            case _ if name in _MEMO_READS:
                stack.append(memo[value])
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if value is None else value] = stack[-1]
            case "MARK":
                marks.append(len(stack))
            case "EMPTY_LIST" | "LIST":
                stack.append(pop_items(marks.pop()) if name == "LIST" else [])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop_items(marks.pop() if name == "TUPLE" else -int(name[-1]))))
            case "APPEND" | "APPENDS":
                items = pop_items(marks.pop() if name == "APPENDS" else -1)
                list.extend(stack[-1], items)
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_check_global(*(value.split(" ") if value else pop_items(-2))))
            case "REDUCE":
                stack.append(Call(*pop_items(-2)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "PROTO" | "FRAME":
                pass
            case _:
                raise InputError(f"it is not a pickle of lists, bytes and arrays (it has the opcode {name})")
    return stack.pop()


def _check_global(module: Any, name: Any) -> str:
    if not isinstance(module, str) or not isinstance(name, str):
        raise TypeError(f"module and name must be str, not {type(module).__name__} and {type(name).__name__}")
    if name not in _ALLOWED_GLOBALS.get(module, ()):
        raise InputError(f"it references {f'{module[:60]}.{name[:60]}'!r}, which is not allowed; no code was executed")
    return name
