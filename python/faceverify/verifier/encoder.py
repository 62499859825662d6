"""Computing embeddings from cropped faces."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from faceverify.backends.base import Blobs
from faceverify.errors import InputError
from faceverify.metric_learning.projection import Projection, normalize_rows
from faceverify.models.model_spec import ModelDescription
from faceverify.preprocessing.transforms import extract_test_crops, normalize_pixels

if TYPE_CHECKING:
    import torch

CROP_COUNT = 2  # the centre crop and its mirror image
BATCH_PIXELS = 1 << 19


@dataclass(frozen=True, eq=False)
class Readout:
    """Maps blobs to embeddings: a sum weighted by `blob_weights`, the optional `projection`, and L2 normalisation."""

    blob_weights: Mapping[str, float]
    projection: Projection | None = None

    def fuse_blobs(self, blobs: Blobs) -> np.ndarray:
        return np.sum([np.float32(weight) * blobs[name] for name, weight in self.blob_weights.items()], axis=0)

    def __call__(self, blobs: Blobs) -> np.ndarray:
        fused = self.fuse_blobs(blobs)
        return normalize_rows(self.projection(fused) if self.projection else fused)


class WorkerPool:
    """Runs a verifier's PyTorch calls on `thread_count` private threads of the calling process.

    GNU OpenMP keeps a pool for every thread that has used it, and that thread deadlocks if it uses the pool after a
    fork. Private threads, replaced in every process, create no pool for the application's threads and ignore theirs.
    They persist between calls, because PyTorch's first call on a thread is slow.
    """

    def __init__(self, thread_count: int = 1) -> None:
        self._thread_count = thread_count
        self._executors: dict[int, ThreadPoolExecutor] = {}  # by process ID

    def run_function[**P, R](self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Return the result of `function(*args, **kwargs)`, or raise its exception."""
        return self._get_executor().submit(function, *args, **kwargs).result()

    def map_function[T, R](self, function: Callable[[T], R], items: Iterable[T], buffer_size: int) -> Generator[R]:
        """Yield `function(item)` for each of `items`, in order, with at most `buffer_size` calls pending."""
        yield from self._get_executor().map(function, items, buffersize=buffer_size)

    def _get_executor(self) -> ThreadPoolExecutor:
        return self._executors.setdefault(os.getpid(), ThreadPoolExecutor(self._thread_count, "verifier"))


class Encoder:
    """A thread-safe encoder that computes the blobs `blob_names` of `net` for cropped faces on `device`.

    It always uses float32, so that a threshold is valid on every machine.
    """

    def __init__(self, net: ModelDescription, blob_names: Sequence[str], device: torch.device) -> None:
        from faceverify.backends.engine import EngineNetwork  # slow to load

        self.device = device
        self.input_size = net.input_size
        self.batch_size = max(1, BATCH_PIXELS // (CROP_COUNT * self.input_size**2))
        self._preprocessing = net.preprocessing
        self._process_id = os.getpid()
        self._worker = WorkerPool()
        self._network = self._worker.run_function(EngineNetwork, net.deploy, net.weights, blob_names, "float32", device)

    def __call__(self, faces: Sequence[np.ndarray]) -> Blobs:
        """Return the blobs of one batch of `faces`, averaged over their crops."""
        if self.device.type == "cuda" and os.getpid() != self._process_id:
            cause = f"this verifier was loaded on {self.device} before a fork, and CUDA cannot be used after one"
            raise RuntimeError(f'{cause}; load it with device="cpu", or only in the child process')
        crops = np.concatenate([extract_test_crops(face, self.input_size, CROP_COUNT) for face in faces])
        crop_blobs = self._worker.run_function(self._network, normalize_pixels(crops, self._preprocessing))
        blobs = {name: rows.reshape(len(faces), CROP_COUNT, -1).mean(axis=1) for name, rows in crop_blobs.items()}
        for name, rows in blobs.items():
            if not np.isfinite(rows).all():
                raise InputError(f"the net's blob {name} is NaN or infinite; its weights may be from a diverged run")
        return blobs
