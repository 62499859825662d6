"""Concurrent sequences of kernel calls, each of which stays on one thread. Importing this module compiles it.

Data that one call writes and the next reads then stays in that core's cache.
"""

from typing import Any

import numpy as np

from caffe.cpu_kernels.simd import call_callback, claim_task, read_arguments
from caffe.cpu_kernels.thread_pool import run_on_threads
from caffe.system.jit import compile_callback

type Call = tuple[Any, ...]  # the arguments of `run_on_threads`


def run_call_sequences(sequences: list[list[Call]]) -> None:
    """Run the calls of each of `sequences` in order. The calls of a single sequence use all threads."""
    if len(sequences) == 1:
        for call in sequences[0]:
            run_on_threads(*call)
        return
    argument_count = max(len(call) for calls in sequences for call in calls) - 1
    # A record is a callback's address and its shared array. The address 0 ends a sequence.
    records = np.zeros((len(sequences), max(map(len, sequences)) + 1, argument_count + 2), np.int64)
    for calls, sequence_records in zip(sequences, records, strict=True):
        for (callback, *arguments), record in zip(calls, sequence_records, strict=False):
            record[: len(arguments) + 2] = callback.address, 0, *arguments
    run_on_threads(_run_records, records.ctypes.data, len(sequences), *records.strides[:2])


@compile_callback
def _run_records(shared_array: Any) -> None:
    records, sequence_count, sequence_stride, record_stride = read_arguments(shared_array, 4)
    while True:
        sequence = claim_task(shared_array)
        if sequence >= sequence_count:
            return
        record = records + sequence * sequence_stride
        while call_callback(record):
            record += record_stride
