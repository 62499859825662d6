"""Early stopping on the test loss, with restoration of the best weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from caffe.blob import Blob
from caffe.core.weights import to_array
from caffe.formats.arrays import blob_to_array, fill_blob
from caffe.proto import caffe_pb2 as pb


class EarlyStopping:
    """Tracks the lowest test loss, with its iteration and weights, in `best`, which the solverstate stores."""

    def __init__(self, patience: int, test_interval: int, blobs: list[Blob]) -> None:
        self._patience_iterations = patience * test_interval
        self._blobs = blobs
        self.best: pb.BestTest | None = None

    def record_loss(self, loss: float, iteration: int) -> None:
        if math.isfinite(loss) and (self.best is None or loss < self.best.loss):
            self.best = pb.BestTest(iter=iteration, loss=loss)
            for blob in self._blobs:
                fill_blob(self.best.weights.add(), to_array(blob.read()))

    def should_stop(self, iteration: int) -> bool:
        return self.best is not None and iteration - self.best.iter >= self._patience_iterations

    @contextmanager
    def use_best_weights(self) -> Iterator[None]:
        """Load the best weights for the duration of the context."""
        current_weights = [blob.read().clone() for blob in self._blobs]
        self.restore_best_weights()
        try:
            yield
        finally:
            for blob, values in zip(self._blobs, current_weights, strict=True):
                blob.write(values)

    def restore_best_weights(self) -> None:
        if self.best:
            for blob, stored_blob in zip(self._blobs, self.best.weights, strict=True):
                blob.write(torch.from_numpy(blob_to_array(stored_blob).reshape(blob.shape)))
