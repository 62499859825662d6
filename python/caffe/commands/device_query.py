"""The `caffe device_query` command."""

import argparse

import torch

from caffe.commands.launcher import get_gpu_ids
from caffe.errors import CaffeError
from caffe.system import runtime
from caffe.system.log import logger
from caffe.system.memory import UNKNOWN_LIMIT, get_memory_limit


def run(args: argparse.Namespace) -> None:
    """Log the properties of the GPUs in `args.gpu`; by default, of every GPU and the CPU."""
    if args.gpu is not None and not torch.cuda.is_available():
        raise CaffeError(f"-gpu is {args.gpu}, but PyTorch {torch.__version__} detects no GPU")
    gpu_ids = get_gpu_ids(args.gpu or "all") if torch.cuda.is_available() else []
    logger.info(f"Querying GPUs {','.join(map(str, gpu_ids)) or '(none found)'}")
    for gpu_id in gpu_ids:
        gpu = torch.cuda.get_device_properties(gpu_id)
        properties = {
            "Device id": gpu_id,
            "Major revision number": gpu.major,
            "Minor revision number": gpu.minor,
            "Name": gpu.name,
            "Number of multiprocessors": gpu.multi_processor_count,
        }
        _log_device(torch.device("cuda", gpu_id), properties)
    if args.gpu is None:
        _log_device(runtime.CPU, {"CPU": torch.backends.cpu.get_cpu_capability(), "Threads": torch.get_num_threads()})


def _log_device(device: torch.device, properties: dict[str, object]) -> None:
    if (memory_bytes := get_memory_limit(device)) != UNKNOWN_LIMIT:
        properties["Total global memory"] = memory_bytes
    properties["Precision auto"] = runtime.resolve_precision("auto", device)
    for name, value in properties.items():
        logger.info(f"{name + ':':31}{value}")
