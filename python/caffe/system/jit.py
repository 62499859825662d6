"""Compilation of inner loops with numba. Every kernel of `caffe` and `faceverify` is compiled through this module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba

type Kernel = Callable[..., Any]


def compile_kernel(**options: Any) -> Callable[[Kernel], Kernel]:
    """Return a decorator that compiles a function on its first call. The compiled function releases the GIL.

    The machine code is cached in `NUMBA_CACHE_DIR`, beside the source or in the user's cache directory. If none of
    them is writable, each process compiles its own copy.

    Parameters
    ----------
    **options
        Further arguments of `numba.njit`.

    Returns
    -------
    callable
        A decorator for functions in numba's nopython subset.
    """
    return partial(_compile_with_cache, partial(numba.njit, nogil=True, **options))


def compile_callback(function: Kernel) -> Any:
    """Compile `function` now into a C function of type `void(int64_t *)`, cached as by `compile_kernel`.

    The result's `address` is the function pointer. A division by zero is not checked.
    """
    signature = numba.void(numba.types.CPointer(numba.int64))
    return _compile_with_cache(partial(numba.cfunc, signature, error_model="numpy"), function)


def _compile_with_cache(create_decorator: Callable[..., Callable[[Kernel], Kernel]], function: Kernel) -> Kernel:
    try:
        return create_decorator(cache=True)(function)
    except RuntimeError:  # no writable cache directory
        return create_decorator()(function)
