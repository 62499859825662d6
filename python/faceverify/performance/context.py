"""The context of a benchmark case: its inputs, its working directory, and how to start every implementation."""

import itertools
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from faceverify.backends.bvlc_installation import BvlcInstallation
from faceverify.config import NetShape
from faceverify.performance.runner import WORKER_DIRECTORY, NotMeasuredError, ProcessResult, run_process
from faceverify.performance.sizes import BenchmarkSizes

# Removed from the environment, so that every implementation selects its own thread count and kernels.
CLEARED_VARIABLE_PREFIXES = ("OPENBLAS_", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "GLOG_", "TQDM_")
MIN_IMAGES_PER_IDENTITY, MAX_IMAGES_PER_IDENTITY = 5, 10  # for the LFW images that are copied first
_CAFFE_TOOLS = "compute_image_mean", "convert_imageset", "draw_net", "extract_features"
_UPGRADE_TOOLS = "upgrade_net_proto_binary", "upgrade_net_proto_text", "upgrade_solver_proto_text"
ENTRY_POINTS = {
    "faceverify": "faceverify.cli:main",
    "caffe": "caffe.cli:main",
    **{name: f"caffe.commands.{name}:main" for name in _CAFFE_TOOLS},
    **{name: f"caffe.commands.upgrade:{name}" for name in _UPGRADE_TOOLS},
}


@dataclass(frozen=True)
class BenchmarkInputs:
    """The absolute input paths of a benchmark run. `trained_net` is the paths of a deploy prototxt and its weights."""

    data_directory: Path
    model_directory: Path | None = None
    trained_net: tuple[Path, Path] | None = None
    bvlc_prefix: Path | None = None
    peer_prefix: Path | None = None


@dataclass(frozen=True)
class BenchmarkContext:
    """The inputs and workload sizes of a benchmark case, with methods that run its subprocesses.

    Subprocesses run in `directory`, with `extra_environment` added to their environment. The GPU is visible to them
    only if `uses_gpu` is true. A method's `options` are passed to `run_process`.
    """

    inputs: BenchmarkInputs
    sizes: BenchmarkSizes
    directory: Path
    uses_gpu: bool = False
    extra_environment: dict[str, str] = field(default_factory=dict)

    def extend_environment(self, **environment_variables: str) -> BenchmarkContext:
        return replace(self, extra_environment=self.extra_environment | environment_variables)

    def create_subcontext(self, name: str) -> BenchmarkContext:
        (self.directory / name).mkdir(exist_ok=True)
        return replace(self, directory=self.directory / name)

    def run_command(self, name: str, *arguments: object, **options: Any) -> ProcessResult:
        """Run the console script `name` with `arguments` and the `options` of `run_process`, and return its result."""
        script = f"import pkgutil, sys; sys.argv[0] = {name!r}; pkgutil.resolve_name({ENTRY_POINTS[name]!r})()"
        return self.run_python("-c", script, *arguments, **options)

    def run_worker(self, name: str, *arguments: object, **options: Any) -> ProcessResult:
        return self.run_python(WORKER_DIRECTORY / name, *arguments, **options)

    def run_python(self, *arguments: object, **options: Any) -> ProcessResult:
        return self._run_process([sys.executable, "-P", *arguments], os.environ, **options)

    def run_bvlc_command(self, *arguments: object, **options: Any) -> ProcessResult:
        bvlc = self.bvlc_installation
        return self._run_process([bvlc.caffe_executable, *arguments], bvlc.environment, **options)

    def run_bvlc_worker(self, name: str, *arguments: object) -> ProcessResult:
        bvlc = self.bvlc_installation
        return self._run_process([bvlc.python_executable, "-I", WORKER_DIRECTORY / name, *arguments], bvlc.environment)

    def run_peer_worker(self, name: str, *arguments: object) -> ProcessResult:
        """Run the worker script `name` with `arguments` under the interpreter of --peers, and return its result."""
        # The old OpenBLAS in the FAISS and SciPy wheels does not recognize new CPUs, and would not use AVX.
        cpuinfo = Path("/proc/cpuinfo")
        has_avx512 = cpuinfo.exists() and " avx512f" in cpuinfo.read_text()
        context = self.extend_environment(OPENBLAS_CORETYPE="SkylakeX") if has_avx512 else self
        return context._run_process([self.find_peer_python(), "-I", WORKER_DIRECTORY / name, *arguments], os.environ)

    def _run_process(self, command: list[object], environment: Mapping[str, str], **options: Any) -> ProcessResult:
        variables = {key: value for key, value in environment.items() if not key.startswith(CLEARED_VARIABLE_PREFIXES)}
        if not self.uses_gpu:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        return run_process(command, self.directory, variables | self.extra_environment, **options)

    @property
    def bvlc_installation(self) -> BvlcInstallation:
        if not self.inputs.bvlc_prefix:
            raise NotMeasuredError("--bvlc is not set; expected a prefix from scripts/install-bvlc-caffe")
        return BvlcInstallation(self.inputs.bvlc_prefix)

    def find_peer_python(self) -> Path:
        if not self.inputs.peer_prefix:
            raise NotMeasuredError("--peers is not set; expected an environment from scripts/install-benchmark-peers")
        if not (python := self.inputs.peer_prefix / "bin/python").exists():
            raise NotMeasuredError(f"--peers: {python} does not exist; run scripts/install-benchmark-peers")
        return python

    def find_model(self, pattern: str) -> Path:
        """Return the first file under --models, at any depth, whose name matches the glob `pattern`."""
        paths = sorted(self.inputs.model_directory.rglob(pattern)) if self.inputs.model_directory else []
        if not paths:
            raise NotMeasuredError(f"--models is {self.inputs.model_directory or 'not set'}; found no file {pattern}")
        return paths[0]

    def find_dataset(self, name: str) -> Path:
        if not (directory := self.inputs.data_directory / name).is_dir():
            raise NotMeasuredError(f"--data has no directory {name} ({directory}); run `faceverify fetch_data {name}`")
        return directory

    def copy_images(self, image_count: int) -> Path:
        """Copy `image_count` LFW images into one subdirectory per identity, and return their root directory.

        The path is relative to `directory`. Images are repeated if LFW has fewer than `image_count`.
        """
        image_directory = Path(f"{image_count}_images")
        if not (self.directory / image_directory).exists():
            for index, path in enumerate(itertools.islice(itertools.cycle(self._lfw_paths), image_count)):
                identity_directory = self.directory / image_directory / path.parent.name
                identity_directory.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, identity_directory / f"{index}.jpg")
        return image_directory

    @cached_property
    def _lfw_paths(self) -> list[Path]:
        if not (paths := sorted(self.find_dataset("lfw").glob("lfw/*/*.jpg"))):
            raise NotMeasuredError(f"--data {self.inputs.data_directory} has no images that match lfw/lfw/*/*.jpg")
        groups = [list(group) for _, group in itertools.groupby(paths, lambda path: path.parent)]
        large_groups = [group for group in groups if len(group) >= MIN_IMAGES_PER_IDENTITY]
        preferred_paths = {path for group in large_groups for path in group[:MAX_IMAGES_PER_IDENTITY]}
        return sorted(paths, key=lambda path: path not in preferred_paths)

    def generate_prototxts(self, shape: NetShape, *flags: object) -> None:
        """Run `make_nets` for `shape` with the additional `flags`, which writes prototxt/ in `directory`.

        With the default `shape`, the files equal the checked-in ones.
        """
        self.run_command("faceverify", "make_nets", *format_shape_flags(shape), "--classes", shape.classes, *flags)


def format_shape_flags(shape: NetShape) -> list[object]:
    return ["--width", shape.width, "--fc", shape.fc, "--input-size", shape.input_size]
