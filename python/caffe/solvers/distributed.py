"""Data-parallel training. As in Caffe, the effective batch size is `batch_size` times the number of processes."""

import torch
import torch.distributed as dist
from torch import Tensor

from caffe.blob import Blob, Memory
from caffe.core.parameters import LearnableParameter

BUCKET_BYTES = 25 << 20  # as in PyTorch's DistributedDataParallel


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def solver_rank() -> int:
    """Return the rank of this process among the training processes; 0 without distributed training."""
    return dist.get_rank() if _is_distributed() else 0


def solver_count() -> int:
    """Return the number of training processes; 1 without distributed training."""
    return dist.get_world_size() if _is_distributed() else 1


def broadcast_tensor(tensor: Tensor) -> Tensor:
    """Return the value of `tensor` on rank 0."""
    if solver_count() > 1:
        tensor = tensor.contiguous()
        dist.broadcast(tensor, 0)
    return tensor


def all_reduce_sum(tensor: Tensor) -> Tensor:
    if solver_count() > 1:
        dist.all_reduce(tensor)
    return tensor


def average_loss(loss: Tensor) -> float:
    """Return the mean of `loss` over all processes."""
    return all_reduce_sum(loss).item() / solver_count()


class GradientReducer:
    """Replaces one iteration's diffs of `learnables`, which are on `device`, with their means over all processes.

    The diffs are reduced in buckets of about BUCKET_BYTES, from the last parameter to the first, which is the order of
    the backward pass. Each bucket's all-reduce runs in the background while that pass continues. Every process must
    issue the same sequence of collective operations, so a complete bucket waits for those before it.
    """

    def __init__(self, learnables: list[LearnableParameter], device: torch.device) -> None:
        self._device = device
        self._buckets: list[list[Blob]] = []
        free_bytes = 0
        for blob in (learnable.blob for learnable in reversed(learnables) if learnable.spec.lr_mult):
            if free_bytes <= 0:
                self._buckets.append([])
                free_bytes = BUCKET_BYTES
            self._buckets[-1].append(blob)
            free_bytes -= blob.count * torch.float32.itemsize
        self._final_gradients: set[Memory] = set()
        self._reductions: list[tuple[Tensor, dist.Work]] = []  # of the first buckets

    def mark_gradient_final(self, gradient: Memory) -> None:
        """Record that this iteration adds nothing more to `gradient`, and start the reductions that were waiting."""
        self._final_gradients.add(gradient)
        for bucket in self._buckets[len(self._reductions) :]:
            if not all(blob.gradient in self._final_gradients for blob in bucket):
                break
            self._start_reduction(bucket)

    def finish_reductions(self) -> None:
        """Reduce the remaining buckets, wait for all of them, and write the means to the diffs."""
        for bucket in self._buckets[len(self._reductions) :]:
            self._start_reduction(bucket)
        for bucket, (sums, work) in zip(self._buckets, self._reductions, strict=True):
            work.wait()  # with NCCL, only the current CUDA stream waits
            means = sums.div_(solver_count()).split([blob.count for blob in bucket])
            for blob, mean in zip(bucket, means, strict=True):
                blob.gradient.write(mean.view(blob.shape))

    def _start_reduction(self, bucket: list[Blob]) -> None:
        sums = torch.empty(sum(blob.count for blob in bucket), device=self._device)
        for blob, target in zip(bucket, sums.split([blob.count for blob in bucket]), strict=True):
            target.view(blob.shape).copy_(blob.read_diff(self._device))
        self._reductions.append((sums, dist.all_reduce(sums, async_op=True)))
