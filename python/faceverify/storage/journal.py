"""An append-only log of completed work, from which an interrupted run resumes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Journal:
    """A JSON Lines file whose first line is a cache key.

    Parameters
    ----------
    path : Path
        The journal file. It is created if it is missing.
    key : str
        A hash of every input of the entries. A journal with a different key is emptied.
    """

    def __init__(self, path: Path, key: str) -> None:
        self.path = path
        header = f"{key}\n".encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            if file.readline() != header:
                file.truncate(0)
                file.write(header)

    def read_entries(self) -> Iterator[Any]:
        """Yield the stored entries, then delete a truncated last line from the file.

        The iterator must be exhausted before `append_entry` is called.
        """
        with self.path.open("r+b") as file:
            valid_byte_count = len(file.readline())
            for line in file:
                if not line.endswith(b"\n") or b"\0" in line:  # a power failure can leave null bytes
                    break
                valid_byte_count += len(line)
                yield json.loads(line)
            file.truncate(valid_byte_count)

    def append_entry(self, entry: object) -> None:
        """Append the JSON-serialisable `entry` as one line."""
        with self.path.open("a", encoding="ascii", newline="\n") as file:
            file.write(json.dumps(entry) + "\n")
