"""Execution of compiled callbacks on PyTorch's OpenMP threads.

numba's own thread pool is not used: its threads would compete with those of PyTorch, which spin between operators.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from caffe.system.cpu_features import has_cpu_feature

_is_suspended = False


@functools.cache
def _find_parallel_function() -> Any:
    """Return `GOMP_parallel` of the OpenMP runtime that PyTorch links to, or None if there is no such function."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function:
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        function.restype = None
    return function


def can_run_kernels() -> bool:
    """Return whether `run_on_threads` is available, on a CPU for whose vector registers the kernels are tuned."""
    return not _is_suspended and has_cpu_feature("avx2") and _find_parallel_function() is not None


@contextmanager
def suspend_kernels() -> Iterator[None]:
    """Make `can_run_kernels` false in all threads, for a job that is too short to repay the import of numba."""
    global _is_suspended
    was_suspended, _is_suspended = _is_suspended, True
    try:
        yield
    finally:
        _is_suspended = was_suspended


def run_on_threads(callback: Any, *arguments: int) -> None:
    """Call `callback`, a result of `compile_callback`, on each of PyTorch's threads, and wait for all calls to return.

    The calls share one array: the counter of `simd.claim_task`, followed by `arguments`.
    """
    shared_array = (ctypes.c_int64 * (len(arguments) + 1))(0, *arguments)
    _find_parallel_function()(callback.address, shared_array, torch.get_num_threads(), 0)
