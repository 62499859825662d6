"""Process-wide settings: device, precision, random seed and allocator."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch

from caffe.errors import CaffeError
from caffe.system.cpu_features import has_cpu_feature, has_onednn_bfloat16
from caffe.system.log import logger

CPU = torch.device("cpu")
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# cuBLAS and oneDNN read these once, and then reduce float32 precision regardless of PyTorch's settings.
_REDUCED_PRECISION_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from <malloc.h>


@dataclass
class _Mode:
    """The global state that pycaffe's `set_mode_gpu`, `set_device` and `set_random_seed` modify."""

    device: torch.device = CPU
    gpu_id: int = 0
    seed_generator: np.random.Generator = field(default_factory=np.random.default_rng)


_mode = _Mode()


def get_current_device() -> torch.device:
    return _mode.device


def set_mode_cpu() -> None:
    """Run subsequently created nets and solvers on the CPU."""
    _mode.device = CPU


def set_mode_gpu() -> None:
    """Run subsequently created nets and solvers on the GPU of `set_device`; with no GPU, warn and use the CPU.

    Raises
    ------
    CaffeError
        If the GPU index is out of range, or PyTorch cannot run on that GPU.
    """
    _mode.device = resolve_device(_mode.gpu_id)
    if _mode.device != CPU:
        torch.cuda.set_device(_mode.device)


def set_device(device_id: int) -> None:
    """Select the GPU for `set_mode_gpu`.

    Parameters
    ----------
    device_id : int
        The GPU index. In GPU mode it takes effect immediately.
    """
    _mode.gpu_id = device_id
    if _mode.device != CPU:
        set_mode_gpu()


def set_random_seed(seed: int) -> None:
    """Seed the fillers, crops, shuffling and dropout of subsequently created nets.

    Parameters
    ----------
    seed : int
        A non-negative seed.
    """
    _mode.seed_generator = np.random.default_rng(seed)


def generate_seed() -> int:
    """Return the next 63-bit seed from the generator that `set_random_seed` initialises."""
    return int(_mode.seed_generator.integers(1 << 63))


@contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """Make `device` the current device inside the block.

    pycaffe's mode and seed generator, and the current CUDA device, are restored on exit.
    """
    previous_mode = vars(_mode).copy()
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        _mode.device = device
        try:
            yield
        finally:
            vars(_mode).update(previous_mode)


def resolve_device(requested: int | str | torch.device | None) -> torch.device:
    """Return the device that `requested` selects, without changing any process-wide setting.

    Parameters
    ----------
    requested : int, str, torch.device or None
        "cpu", "cuda" or "cuda:N". None or "auto" selects the current CUDA device if it is usable, and otherwise the
        CPU. An integer is a GPU index, as in Caffe's `-gpu`: with no GPU it selects the CPU, with a warning.

    Returns
    -------
    torch.device

    Raises
    ------
    CaffeError
        If `requested` is malformed, or names a GPU that is absent or unusable.
    """
    if requested is None or requested == "auto":
        try:
            return _get_gpu(None) if has_gpu() else CPU
        except CaffeError as error:
            logger.warning(f"Using the CPU: {error}")
            return CPU
    if isinstance(requested, int):
        return _get_gpu(requested) if has_gpu(warn=True) else CPU
    match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::([0-9]{1,9}))?", str(requested))
    if not match:
        raise CaffeError(f'unknown device {str(requested)!r}; expected "auto", "cpu", "cuda" or "cuda:N"')
    if not match[1]:
        return CPU
    if not has_gpu():
        raise CaffeError(f'the device "{requested}" was requested, but PyTorch {torch.__version__} detects no GPU')
    return _get_gpu(int(match[2]) if match[2] else None)


def _get_gpu(index: int | None) -> torch.device:
    """Return the CUDA device `index`, or the current one if `index` is None.

    Raises CaffeError if `index` is out of range, or a test kernel fails on the device.
    """
    if index is not None:
        require_gpu(index)
    try:
        device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise CaffeError(
            f"PyTorch {torch.__version__} cannot run on the GPU ({cause}). Install a build that supports it, "
            "or disable the GPU with CUDA_VISIBLE_DEVICES=-1"
        ) from None
    return device


def has_gpu(warn: bool = False) -> bool:
    if warn and not torch.cuda.is_available():
        logger.warning("A GPU was requested, but PyTorch detects none. Using the CPU.")
    return torch.cuda.is_available()


def require_gpu(index: int) -> None:
    if not 0 <= index < (gpu_count := torch.cuda.device_count()):
        raise CaffeError(f"there is no GPU {index}; expected an index from 0 to {gpu_count - 1}")


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return "float32" or "bfloat16" for `precision`. "auto" is bfloat16 if `device` supports it natively.

    Raises CaffeError if `precision` is neither "auto" nor a key of PRECISIONS.
    """
    if precision == "auto":
        return "bfloat16" if _has_bfloat16(device) else "float32"
    if precision not in PRECISIONS:
        raise CaffeError(f'unknown precision "{precision}"; expected auto, {" or ".join(PRECISIONS)}')
    return precision


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # oneDNN also runs bfloat16 without these instructions, but slower than float32.
    return torch.backends.mkldnn.is_available() and has_cpu_feature("avx512_bf16") and has_onednn_bfloat16()


def configure_kernels(deterministic: bool) -> None:
    """Disable TF32, and use deterministic GPU kernels if `deterministic` is true, or else cuDNN's autotuning.

    The settings are process-wide, so only commands call this function.
    """
    # Code that reads PyTorch's legacy TF32 flags raises an error if they disagree with `use_ieee_float32`.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def configure_process() -> None:
    """Unset the reduced-precision environment variables, and configure glibc's allocator to retain freed memory.

    The settings are process-wide, so only commands call this function, before their first computation.
    """
    for name in _REDUCED_PRECISION_VARIABLES:
        os.environ.pop(name, None)
    # Stop glibc from unmapping each freed tensor, whose pages the next iteration would fault in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
