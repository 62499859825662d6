"""The base class of the layers that read files. A batch depends only on its pass index, and a thread prefetches it."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from caffe.layer_types.base import Layer, Pass, Tensors

Batch = list[np.ndarray]

PREFETCH_BATCH_COUNT = 3


class PrefetchingDataLayer(Layer):
    """Reads a cyclic stream of samples. As in Caffe, each process reads every `world_size`-th sample."""

    bottom_count_range = (0, 0)
    batch_size: int
    _prefetcher: _Prefetcher | None = None

    def iterate_batches(self, first_pass: Pass) -> Iterator[Batch]:
        """Yield the tops of `first_pass` and of every later pass."""
        raise NotImplementedError

    def iterate_positions(self, first_pass: Pass) -> Iterator[int]:
        """Yield the stream positions of the samples of this process, starting at `first_pass`."""
        start = first_pass.index * self.batch_size * first_pass.world_size + first_pass.rank
        return itertools.count(start, first_pass.world_size)

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return context.get_inputs(self._fetch_batch)

    def _fetch_batch(self, context: Pass) -> Tensors:
        prefetcher = self._prefetcher
        self._prefetcher = None  # discard it if `get_batch` raises, because an error terminates its generator
        if prefetcher is None or context != prefetcher.next_pass:  # the first pass, or a resume from a snapshot
            # The thread reads from a copy of the layer, so that no reference cycle keeps it alive after the net.
            prefetcher = _Prefetcher(copy.copy(self).iterate_batches(context), context)
        batch = prefetcher.get_batch()
        self._prefetcher = prefetcher
        return [top.to(context.device, non_blocking=True) for top in batch]


class _Prefetcher:
    def __init__(self, batches: Iterator[Batch], first_pass: Pass) -> None:
        self.next_pass = first_pass
        self._batches = (_convert_to_tensors(batch, first_pass.device) for batch in batches)
        self._worker = ThreadPoolExecutor(1, "prefetch")
        self._pending: deque[Future[list[Tensor]]] = deque()

    def get_batch(self) -> list[Tensor]:
        while len(self._pending) <= PREFETCH_BATCH_COUNT:
            self._pending.append(self._worker.submit(next, self._batches))
        self.next_pass = replace(self.next_pass, index=self.next_pass.index + 1)
        return self._pending.popleft().result()


def _convert_to_tensors(batch: Batch, device: torch.device) -> list[Tensor]:
    tops = [torch.from_numpy(array) for array in batch]
    if device.type != "cuda":
        return tops
    with torch.cuda.device(device):  # otherwise this thread would open a context on GPU 0
        return [top.pin_memory() for top in tops]


def create_rng(context: Pass, *key: int) -> np.random.Generator:
    """Return a NumPy generator seeded by `context.seed` and `key`.

    Its state is identical in every process and after a resume.
    """
    return np.random.default_rng(context.seed and [*context.seed, *key])
