"""The benchmark cases, and the entry and metric names in their results. It imports no numerical library."""

from typing import Any, NamedTuple

OURS, OURS_FLOAT32, OURS_INT8 = "Ours", "Ours, float32", "Ours, int8"
BVLC, PYTORCH = "BVLC Caffe", "Handwritten PyTorch"

WALL_TIME, CPU_TIME, PEAK_MEMORY = "wall time, s", "CPU time, s", "peak memory, GB"
IMAGE_RATE, CROP_RATE, FLOP_RATE = "images/s", "crops/s", "GFLOP/s"
FIT_TIME, LATENCY_SUFFIX = "fit, s", ", ms"
PRECISION = "precision"
NOT_MEASURED, FAILED = "not measured", "failed"  # a prerequisite is missing; a command crashed

type Metrics = dict[str, Any]  # a key includes its unit
type Entries = dict[str, Metrics]  # by implementation or input


class BenchmarkCase(NamedTuple):
    """The definition of a benchmark case. The case NAME is measured by `measure_NAME` in `cases.<module>`."""

    title: str
    module: str
    uses_gpu: bool = False


CASES = {
    "train": BenchmarkCase("Training, CPU", "training"),
    "train_compact": BenchmarkCase("Training the compact net, CPU", "training"),
    "streaming": BenchmarkCase("Streaming JPEG records", "training"),
    "extract": BenchmarkCase("Extraction, CPU", "extraction"),
    "int8_accuracy": BenchmarkCase("int8 on a trained net", "extraction"),
    "forward": BenchmarkCase("pycaffe's forward pass", "forward"),
    "lmnn": BenchmarkCase("LMNN", "algorithms"),
    "mining": BenchmarkCase("Pair mining", "algorithms"),
    "commands": BenchmarkCase("Other commands and functions", "commands"),
    "gpu_train": BenchmarkCase("Training, GPU", "training", uses_gpu=True),
    "gpu_train_small": BenchmarkCase("Training a small net, GPU", "training", uses_gpu=True),
    "gpu_extract": BenchmarkCase("Extraction, GPU", "extraction", uses_gpu=True),
}
CASE_GROUPS = {
    "cpu": [name for name, case in CASES.items() if not case.uses_gpu],
    "gpu": [name for name, case in CASES.items() if case.uses_gpu],
}
