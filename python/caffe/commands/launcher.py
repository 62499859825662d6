"""Device selection for the `caffe` command, and launching one training process per device."""

import argparse
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from caffe.errors import CaffeError, exit_on_error
from caffe.system import runtime
from caffe.system.log import configure_log, init_log, logger
from caffe.system.memory import translate_allocation_errors
from caffe.system.signals import get_signals, handle_signals

type Job = Callable[[argparse.Namespace], None]

PROCESS_GROUP_TIMEOUT = timedelta(hours=12)  # the other ranks wait while rank 0 tests and writes snapshots


def get_gpu_ids(requested: list[int] | str | None) -> list[int]:
    """Return the validated GPU indices for `requested`, the value of -gpu.

    The list is empty if `requested` is None, or, with a warning, if PyTorch detects no GPU.
    """
    if requested is None or not runtime.has_gpu(warn=True):
        return []
    gpu_ids = list(range(torch.cuda.device_count())) if isinstance(requested, str) else requested
    for gpu_id in gpu_ids:
        runtime.require_gpu(gpu_id)
    return gpu_ids


def select_device(gpu_ids: list[int]) -> None:
    """Make the first of `gpu_ids` the current device, or the CPU if the list is empty."""
    if gpu_ids:
        runtime.set_device(gpu_ids[0])
        runtime.set_mode_gpu()
        logger.info(f"Use GPU {gpu_ids[0]}: {torch.cuda.get_device_name(gpu_ids[0])}")
    else:
        logger.info("Use CPU.")
        runtime.set_mode_cpu()


def run_on_devices(job: Job, args: argparse.Namespace) -> None:
    """Call `job(args)` in this process, or in a process group under torchrun or if -gpu names several GPUs."""
    gpu_ids = get_gpu_ids(args.gpu)
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun has already created the processes
        process_count = int(os.environ["LOCAL_WORLD_SIZE"])
        if 0 < len(gpu_ids) < process_count:
            raise CaffeError(f"-gpu lists {len(gpu_ids)} GPU(s); expected at least {process_count} (LOCAL_WORLD_SIZE)")
        gpu_id = gpu_ids[int(os.environ["LOCAL_RANK"])] if gpu_ids else None
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        _run_in_process_group(job, args, gpu_id, init_method="env://", rank=rank, world_size=world_size)
    elif len(gpu_ids) > 1:
        spawn_process_group(job, args, list(gpu_ids))
    else:
        select_device(gpu_ids)
        job(args)


def spawn_process_group(job: Job, args: argparse.Namespace, gpu_ids: list[int | None]) -> None:
    """Call `job(args)` in one new process per element of `gpu_ids`, where None means the CPU."""
    with tempfile.TemporaryDirectory() as directory:
        init_method = Path(directory, "rendezvous").as_uri()
        context = torch.multiprocessing.spawn(_run_worker, (job, args, gpu_ids, init_method), len(gpu_ids), join=False)

        def forward_signal(signal_number: int) -> None:
            with suppress(ProcessLookupError):  # rank 0 has exited
                os.kill(context.pids()[0], signal_number)

        try:
            with handle_signals(get_signals("SIGINT", "SIGHUP", "SIGTERM"), forward_signal):
                while not context.join():
                    pass
        except torch.multiprocessing.ProcessExitedException as error:
            raise CaffeError(f"a training process exited abnormally: {error}") from None


def _run_worker(rank: int, job: Job, args: argparse.Namespace, gpu_ids: list[int | None], init_method: str) -> None:
    with exit_on_error("caffe train"), translate_allocation_errors():
        runtime.configure_process()
        configure_log(args.minloglevel, args.log_dir if rank == 0 else None)
        _run_in_process_group(job, args, gpu_ids[rank], init_method=init_method, rank=rank, world_size=len(gpu_ids))


def _run_in_process_group(
    job: Job, args: argparse.Namespace, gpu_id: int | None, *, init_method: str, rank: int, world_size: int
) -> None:
    if rank:
        init_log(level=2)
    select_device([] if gpu_id is None else [gpu_id])
    backend = "gloo" if gpu_id is None else "nccl"
    dist.init_process_group(backend, init_method, timeout=PROCESS_GROUP_TIMEOUT, world_size=world_size, rank=rank)
    logger.info(f"Training in {world_size} processes, with one batch per process.")
    job(args)
    dist.destroy_process_group()
