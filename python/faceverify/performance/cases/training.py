"""`caffe train` and its input, compared with BVLC Caffe and with handwritten PyTorch."""

import json
import re
from collections.abc import Callable

from faceverify.backends.training_log import parse_training_log
from faceverify.models.builder import TRAIN_LMDB
from faceverify.performance.context import BenchmarkContext, format_shape_flags
from faceverify.performance.runner import CommandFailedError, ProcessResult, try_measurement
from faceverify.performance.sizes import RunSizes
from faceverify.performance.suite import BVLC, IMAGE_RATE, OURS, PRECISION, PYTORCH, Entries, Metrics

SOLVER = "prototxt/cbvgg_solver.prototxt"
COMPACT_SOLVER = "data/compact_solver.prototxt"
STREAMING_NET = """layer {{
  name: "data" type: "Data" top: "data" top: "label"
  transform_param {{ crop_size: {crop_size} mirror: true mean_value: 110 }}
  data_param {{ source: "data/{database}" backend: LMDB batch_size: {batch_size} }}
}}"""
PROGRESS_PATTERN = r"Iteration (\d+) \("
PROGRESS_FORMAT = "Iteration {} ("


def measure_train(context: BenchmarkContext) -> Entries:
    sizes = context.sizes.cpu_training

    def measure_bvlc() -> Metrics:
        stop_at = PROGRESS_FORMAT.format(context.sizes.bvlc_iterations)
        return _compute_metrics(context.run_bvlc_command("train", "-solver", SOLVER, stop_at=stop_at), sizes, "float32")

    _prepare_training(context, sizes)
    return {OURS: try_measurement(_measure_engine, context, sizes), BVLC: try_measurement(measure_bvlc)}


def measure_train_compact(context: BenchmarkContext) -> Entries:
    sizes = context.sizes.compact_training
    _prepare_data(context, sizes, "--align", "--detector", "none", "--batch-size", sizes.batch_size, "--epochs", 100)
    _adapt_solver(context, sizes, COMPACT_SOLVER)
    ours = try_measurement(_measure_engine, context, sizes, COMPACT_SOLVER)

    def measure_pytorch() -> Metrics:
        precision = ours.get(PRECISION, "float32")
        class_count = json.loads((context.directory / "data/preparation.json").read_bytes())["people"]
        arguments = precision, sizes.shape.input_size, class_count, sizes.batch_size
        process = context.run_worker("plain_compact.py", *arguments, stop_at=PROGRESS_FORMAT.format(sizes.iterations))
        return _compute_metrics(process, sizes, precision)

    return {OURS: ours, PYTORCH: try_measurement(measure_pytorch)}


def measure_streaming(context: BenchmarkContext) -> Entries:
    sizes = context.sizes.streaming
    _prepare_data(context, sizes, "--detector", "none", "--encode", "jpg")
    text = STREAMING_NET.format(crop_size=sizes.shape.input_size, database=TRAIN_LMDB, batch_size=sizes.batch_size)
    (context.directory / "net.prototxt").write_text(text)
    image_count = sizes.iterations * sizes.batch_size

    def measure_library(run_worker: Callable[..., ProcessResult]) -> Metrics:
        output = run_worker("streaming.py", "net.prototxt", sizes.iterations).json_output
        return {
            IMAGE_RATE: image_count / output["seconds"],
            "images per CPU-second": image_count / output["cpu_seconds"],
            PRECISION: "float32",
        }

    return {
        OURS: try_measurement(measure_library, context.run_worker),
        BVLC: try_measurement(measure_library, context.run_bvlc_worker),
    }


def measure_gpu_train(context: BenchmarkContext) -> Entries:
    return _compare_with_pytorch(context, context.sizes.gpu_training, "compiled")


def measure_gpu_train_small(context: BenchmarkContext) -> Entries:
    return _compare_with_pytorch(context, context.sizes.small_training, "graph")


def run_pytorch(context: BenchmarkContext, mode: str, sizes: RunSizes) -> ProcessResult:
    shape = sizes.shape
    arguments = shape.width, shape.fc, shape.input_size, shape.classes, sizes.batch_size, sizes.display
    return context.run_worker("plain_torch.py", mode, *arguments, stop_at=PROGRESS_FORMAT.format(sizes.iterations))


def _compare_with_pytorch(context: BenchmarkContext, sizes: RunSizes, mode: str) -> Entries:
    _prepare_training(context, sizes)
    return {
        OURS: try_measurement(_measure_engine, context, sizes),
        PYTORCH: try_measurement(lambda: _compute_metrics(run_pytorch(context, mode, sizes), sizes, "bfloat16")),
    }


def _prepare_training(context: BenchmarkContext, sizes: RunSizes) -> None:
    """Write the LMDB and the prototxts for a run of `sizes` to `context.directory`."""
    _prepare_data(context, sizes)
    context.generate_prototxts(sizes.shape, "--batch-size", sizes.batch_size)
    _adapt_solver(context, sizes, SOLVER)


def _prepare_data(context: BenchmarkContext, sizes: RunSizes, *flags: object) -> None:
    image_directory = context.copy_images(sizes.image_count)
    context.run_command("faceverify", "prepare_data", image_directory, *format_shape_flags(sizes.shape), *flags)


def _adapt_solver(context: BenchmarkContext, sizes: RunSizes, solver: str) -> None:
    """Set `display` and `solver_mode` in the generated file `solver` for a run of `sizes` in `context`."""
    solver_path = context.directory / solver
    text = re.sub(r"(?m)^display: .*", f"display: {sizes.display}", solver_path.read_text())
    solver_path.write_text(text if context.uses_gpu else text.replace("solver_mode: GPU", "solver_mode: CPU"))


def _measure_engine(context: BenchmarkContext, sizes: RunSizes, solver: str = SOLVER) -> Metrics:
    process = context.run_command("caffe", "train", "-solver", solver, stop_at=PROGRESS_FORMAT.format(sizes.iterations))
    return _compute_metrics(process, sizes)


def _compute_metrics(process: ProcessResult, sizes: RunSizes, precision: str | None = None) -> Metrics:
    """Return the image rate, first loss and resource usage of `process`, a training run of `sizes`.

    If `precision` is None, it is read from the training log.
    """
    log = parse_training_log("\n".join(line for _, line in process.lines))
    if not (precision or log.precisions):
        raise CommandFailedError(f'none of the {len(process.lines)} lines of the training log contains "Precision:"')
    return {
        IMAGE_RATE: sizes.batch_size * process.compute_steady_rate(PROGRESS_PATTERN),
        PRECISION: precision or log.precisions[0],
        "iterations": max(log.train_loss) + 1,
        "first loss": log.train_loss[min(log.train_loss)],
        "to the first loss, s": next(seconds for seconds, line in process.lines if re.search(PROGRESS_PATTERN, line)),
    } | process.resource_usage
