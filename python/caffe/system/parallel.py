"""Ordered parallel maps with bounded buffering, on threads or forked processes."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from caffe.errors import CaffeError

MIN_CORE_COUNT = 4  # with fewer cores, threads are as fast and avoid pickling
MIN_ITEM_COUNT = 1000  # fewer items do not amortise the process start-up time
CHUNK_SIZE = 16

_worker_function: Callable[[Any], Any]


def count_available_cores() -> int:
    return os.process_cpu_count() or 1


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], buffer_size: int = 256) -> Generator[R]:
    """Yield `function(item)` for each of `items`, in order, computed in a thread pool.

    At most `buffer_size` calls are pending. Calls run in parallel only while `function` releases the GIL.
    """
    pool = ThreadPoolExecutor(count_available_cores())
    try:
        yield from pool.map(function, items, buffersize=buffer_size)
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_processes[T, R](function: Callable[[T], R], items: Iterable[T], buffer_size: int = 256) -> Generator[R]:
    """Yield `function(item)` for `items` in order, using forked processes, for a `function` that holds the GIL.

    Parameters
    ----------
    function : callable
        May be a closure, as the workers inherit it. Its side effects on memory are lost.
    items : iterable
        The arguments. Items and results must be picklable.
    buffer_size : int
        Passed to `map_in_threads`, the fallback for few cores, few items and non-Linux systems, where fork is unsafe.

    Raises
    ------
    CaffeError
        If a worker process is killed, for example by the out-of-memory killer.
    """
    import cv2  # slow to import

    iterator = iter(items)
    core_count = count_available_cores()
    first_items = list(itertools.islice(iterator, MIN_ITEM_COUNT))
    all_items = itertools.chain(first_items, iterator)
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if not can_fork or core_count < MIN_CORE_COUNT or len(first_items) < MIN_ITEM_COUNT:
        yield from map_in_threads(function, all_items, buffer_size)
        return
    pool = ProcessPoolExecutor(core_count, multiprocessing.get_context("fork"), _initialize_worker, (function,))
    opencv_thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)  # a worker that inherited OpenCV's thread pool would crash when it resized it
    try:
        with warnings.catch_warnings():  # the other threads are idle library pools, which workers do not use
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            chunks = itertools.batched(all_items, CHUNK_SIZE, strict=False)
            results = Executor.map(pool, _process_chunk, chunks, buffersize=4 * core_count)
        yield from itertools.chain.from_iterable(results)
    except BrokenProcessPool:
        raise CaffeError(
            f"a worker process was killed ({core_count} were running), probably for lack of memory"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
        cv2.setNumThreads(opencv_thread_count)


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    gc.freeze()  # collecting an inherited CUDA tensor would abort the worker
    for number in (signal.SIGINT, signal.SIGHUP):  # a terminal sends these to the parent too, which stops the workers
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _process_chunk(chunk: tuple[Any, ...]) -> list[Any]:
    return [_worker_function(item) for item in chunk]
