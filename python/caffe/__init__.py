"""Caffe's files, command line and Python API, run on PyTorch.

Attributes are imported lazily, so that `--help` and code that only reads files do not import PyTorch.
"""

import importlib
from typing import Any

__version__ = "1.0.0"  # the BVLC Caffe release that this package is compatible with

TRAIN, TEST = 0, 1

_NAMES_BY_MODULE = {
    "classifier": ["Classifier"],
    "detector": ["Detector"],
    "errors": ["CaffeError"],
    "export.onnx_file": ["to_onnx"],
    "export.torch_net": ["to_torch"],
    "layer_types": ["layer_type_list"],
    "layer_types.python": ["Layer"],
    "system.log": ["init_log", "log"],
    "net": ["Net"],
    "net_spec": ["NetSpec", "layers", "params", "to_proto"],
    "system.runtime": ["set_device", "set_mode_cpu", "set_mode_gpu", "set_random_seed"],
    "solvers.solver": [
        "AdaDeltaSolver", "AdaGradSolver", "AdamSolver", "NesterovSolver", "RMSPropSolver", "SGDSolver", "get_solver",
    ],
    "solvers.distributed": ["solver_count", "solver_rank"],
    "system.timer": ["Timer"],
}  # fmt: skip
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_SUBMODULES = ["_caffe", "classifier", "coord_map", "detector", "draw", "io", "net_spec", "proto", "pycaffe"]
_NCCL_NAMES = ["NCCL", "set_multiprocess", "set_solver_count", "set_solver_rank"]

__all__ = ["TEST", "TRAIN", "has_nccl", "io", "net_spec", "proto", *_MODULE_BY_NAME]


def has_nccl() -> bool:
    """Return False: multi-GPU training uses `caffe train -gpu`, not `caffe.NCCL`."""
    return False


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _MODULE_BY_NAME:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    remedy = "; train on several GPUs with `caffe train -gpu 0,1`" if name in _NCCL_NAMES else ""
    raise AttributeError(f"module 'caffe' has no attribute '{name}'{remedy}")


def __dir__() -> list[str]:
    return __all__
