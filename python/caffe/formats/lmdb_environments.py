"""Read-only LMDB environments, shared within the process.

py-lmdb refuses to open a database twice in one process, because closing either copy would release the other's fcntl
locks on lock.mdb. These environments never open lock.mdb, so they are exempt from that check: a script can call
`lmdb.open` on the database that its net reads. The exemption needs a private py-lmdb function. Without it, sharing
still lets any number of nets read one database.
"""

from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from weakref import WeakValueDictionary

import lmdb

# An open environment holds its file open, so no inode in a live key can be reused.
_environments: WeakValueDictionary[tuple[int, ...], lmdb.Environment] = WeakValueDictionary()
_is_opening_without_lock = ContextVar("is_opening_without_lock", default=False)


def get_read_environment(directory: Path) -> lmdb.Environment:
    """Return the shared read-only environment of the LMDB in `directory`, in the LMDB 0.9 or 1.0 data format.

    The environment closes with its last reference, so callers must not close it. A data.mdb that was modified
    since it was opened gets a new environment. Raises `lmdb.Error` if `directory` is not a readable LMDB.
    """
    status = (directory / "data.mdb").stat()
    key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
    environment = _environments.get(key)
    if environment is None:
        token = _is_opening_without_lock.set(True)
        try:
            environment = lmdb.open(str(directory), readonly=True, lock=False)
        finally:
            _is_opening_without_lock.reset(token)
        _environments[key] = environment
    return environment


with suppress(ImportError, AttributeError):  # exempt lock-free readers from py-lmdb's check
    from lmdb import _envid

    _get_file_keys = _envid.env_keys
    _envid.env_keys = lambda *arguments: () if _is_opening_without_lock.get() else _get_file_keys(*arguments)
