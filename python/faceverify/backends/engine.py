"""Running and training nets on this project's engine."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from caffe.fast import FastNet
from caffe.inference.crops import CropLayout
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.solver import Solver
from caffe.solvers.training import run_solver
from caffe.system.log import logger, suppress_info_logs
from caffe.system.memory import translate_allocation_errors
from caffe.system.runtime import CPU, resolve_device, use_device
from faceverify.backends.base import Blobs, get_input_name_and_size
from faceverify.config import Preprocessing
from faceverify.preprocessing.transforms import compute_crop_origins

type Device = int | torch.device | None  # a GPU index or a device


def load_fast_net(model: Path, weights: Path, outputs: Sequence[str], precision: str, gpu: Device) -> FastNet:
    """Return a FastNet that computes the blobs `outputs` of the prototxt `model` with `weights` in `precision`.

    If `gpu` is None, a GPU is used if one is available. Per-layer log messages are suppressed.
    """
    with suppress_info_logs():
        return FastNet(model, weights, outputs=list(outputs), precision=precision, device=resolve_device(gpu))


def train_on_engine(solver_path: Path, settings: pb.SolverParameter, gpu: Device, **options: Any) -> int | None:
    """Train with the solver `settings`, and return the last iteration, or None if a signal stopped training.

    `solver_path` is the file of `settings`. `gpu` is the device, or None for the CPU. `options` are passed to
    `run_solver`.
    """
    device = CPU if gpu is None else resolve_device(gpu)
    logger.info("Use CPU." if device == CPU else f"Use GPU {device.index}: {torch.cuda.get_device_name(device)}")
    with use_device(device), translate_allocation_errors():
        solver = Solver(solver_path, settings)
        run_solver(solver, solver_path, **options)
    return None if solver.is_stopped or solver.stop_requested else solver.iter


class EngineNetwork:
    """A Network on the engine. The parameters are those of `load_fast_net`."""

    def __init__(self, model: Path, weights: Path, outputs: Sequence[str], precision: str, gpu: Device) -> None:
        self._net = load_fast_net(model, weights, outputs, precision, gpu)
        self._input_name, self.input_size = get_input_name_and_size(model, self._net.input_shapes)
        self.device = str(self._net.device)
        self.precision = str(self._net.precision)

    def __call__(self, crops: np.ndarray) -> Blobs:
        blobs = self._net(**{self._input_name: torch.from_numpy(crops).permute(0, 3, 1, 2)})
        return {name: blob.flatten(1).cpu().numpy() for name, blob in blobs.items()}

    def submit_batch(self, faces: np.ndarray, crop_count: int, preprocessing: Preprocessing) -> Callable[[], Blobs]:
        """Start a forward pass on `crop_count` crops of each of `faces`, and return a function that returns the blobs.

        On a GPU, the uint8 pixels are uploaded, normalised by `preprocessing` and cropped there, without synchronising.
        """
        device = self._net.device
        side = faces.shape[1]
        pixels = torch.from_numpy(faces)
        pixels = (pixels.pin_memory() if device.type == "cuda" else pixels).to(device, non_blocking=True)
        mean_row = _get_mean_row(tuple(preprocessing.mean), side, device)
        values = pixels.flatten(2).float().sub_(mean_row).mul_(preprocessing.scale)
        origins = compute_crop_origins(side - self.input_size, crop_count)
        layout = CropLayout(side, self.input_size, origins, mirror=crop_count > 1)
        blobs = self._net.forward_crops(values.view(faces.shape).permute(0, 3, 1, 2), layout)
        means = {
            name: blob.reshape(len(faces), crop_count, -1).mean(1).to("cpu", non_blocking=True)
            for name, blob in blobs.items()
        }
        device_module = torch.get_device_module(device)
        copy_event = device_module.Event()
        copy_event.record(device_module.current_stream(device))  # `device` need not be this thread's current GPU

        def wait_for_blobs() -> Blobs:
            copy_event.synchronize()
            return {name: rows.numpy() for name, rows in means.items()}

        return wait_for_blobs


@functools.cache
def _get_mean_row(mean: tuple[float, ...], side: int, device: torch.device) -> torch.Tensor:
    """Return the pixel `mean` repeated `side` times, as a float32 tensor on `device`.

    The result is cached, because creating it synchronises a GPU. An image row broadcasts faster than one pixel.
    """
    return torch.tensor(mean * side, dtype=torch.float32, device=device)
