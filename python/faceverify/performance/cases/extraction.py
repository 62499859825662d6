"""`extract_features` on JPEG files, compared with the forward passes of other libraries on arrays in memory."""

import json
from pathlib import Path

import numpy as np

from caffe.export.onnx_file import require_onnx_libraries
from caffe.inference import int8
from caffe.system.runtime import CPU
from faceverify.performance import suite
from faceverify.performance.cases.training import PROGRESS_PATTERN, run_pytorch
from faceverify.performance.context import BenchmarkContext
from faceverify.performance.quality import compute_min_cosine
from faceverify.performance.runner import NotMeasuredError, ProcessResult, try_measurement
from faceverify.performance.suite import BVLC, CROP_RATE, OURS, OURS_FLOAT32, OURS_INT8, PRECISION, Entries, Metrics
from faceverify.storage.features import Features
from faceverify.verifier.model_directory import COMPACT_DIRECTORY, DEPLOY_FILE, WEIGHTS_FILE

MODEL, WEIGHTS = "prototxt/cbvgg_deploy.prototxt", "cbvgg.caffemodel"
CROP_COUNT = 10
MIN_COSINE = "lowest cosine to float32"


def measure_extract(context: BenchmarkContext) -> Entries:
    sizes = context.sizes
    _prepare_net(context)
    shape = sizes.cpu_batch_size, 3, sizes.net.input_size, sizes.net.input_size
    np.save(context.directory / "crops.npy", np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32))

    def compute_metrics(process: ProcessResult) -> Metrics:
        output = process.json_output
        metrics = {CROP_RATE: sizes.cpu_batch_size / output["seconds"]["cbvgg"], PRECISION: output["precision"]}
        return metrics | {"version": output["version"]} | process.resource_usage

    def format_jobs(model: str) -> str:
        return json.dumps([["cbvgg", model, WEIGHTS, "crops.npy"]])

    def measure_openvino(library: str) -> Metrics:
        context.find_peer_python()  # raises before the slow export
        require_onnx_libraries()
        if not (context.directory / "cbvgg.onnx").exists():
            context.run_command("caffe", "export", "-model", MODEL, "-weights", WEIGHTS, "-output", "cbvgg.onnx")
        metrics = compute_metrics(context.run_peer_worker("forward.py", library, format_jobs("cbvgg.onnx")))
        if (reference_path := context.directory / "cbvgg bvlc.npy").exists():
            features = np.load(context.directory / f"cbvgg {library}.npy")
            metrics[MIN_COSINE] = compute_min_cosine(features, np.load(reference_path))
        return metrics

    # The references, float32 and BVLC Caffe, run before the implementations that are compared with them.
    entries = {
        OURS_FLOAT32: try_measurement(_measure_extraction, context, "float32", sizes.float32_image_count),
        OURS: try_measurement(_measure_extraction, context, "auto", sizes.cpu_image_count),
        OURS_INT8: try_measurement(_measure_extraction, context, "int8", sizes.cpu_image_count),
        BVLC: try_measurement(
            lambda: compute_metrics(context.run_bvlc_worker("forward.py", "bvlc", format_jobs(MODEL)))
        ),
        "OpenVINO": try_measurement(measure_openvino, "openvino"),
    }
    if entries[OURS].get(PRECISION) == "float32":  # the CPU lacks bfloat16
        del entries[OURS_FLOAT32]
    if entries["OpenVINO"].get(PRECISION, "float32") != "float32":
        entries["OpenVINO, float32"] = try_measurement(measure_openvino, "openvino_float32")
    return entries


def measure_gpu_extract(context: BenchmarkContext) -> Entries:
    sizes = context.sizes
    _prepare_net(context)

    def measure_pytorch() -> Metrics:
        process = run_pytorch(context, "features", sizes.gpu_inference)
        crop_rate = sizes.gpu_inference.batch_size * process.compute_steady_rate(PROGRESS_PATTERN)
        return {CROP_RATE: crop_rate, PRECISION: "bfloat16"} | process.resource_usage

    float32_image_count = max(sizes.gpu_image_count // 20, sizes.float32_image_count * 4)
    return {
        OURS_FLOAT32: try_measurement(_measure_extraction, context, "float32", float32_image_count),
        OURS: try_measurement(_measure_extraction, context, "auto", sizes.gpu_image_count),
        suite.PYTORCH: try_measurement(measure_pytorch),
    }


def measure_int8_accuracy(context: BenchmarkContext) -> Entries:
    model, weights = context.inputs.trained_net or (COMPACT_DIRECTORY / DEPLOY_FILE, COMPACT_DIRECTORY / WEIGHTS_FILE)
    net_name = weights.name if context.inputs.trained_net else "the compact model"
    lfw_directory = context.find_dataset("lfw")

    def measure_accuracy(precision: str) -> Metrics:
        _require_precision(precision)
        flags = "--model", model, "--weights", weights, "--precision", precision, "--crops", 1, "--out", precision
        cosine_flags = "--alpha", 0, "--pca", 0, "--no-lmnn", "--no-report"
        process = context.run_command("faceverify", "eval_lfw", "--data", lfw_directory, *flags, *cosine_flags)
        accuracy = json.loads((context.directory / precision / "metrics.json").read_text())["LFW"]["accuracy"]
        agreement = _compare_features(*(context.directory / name / "features.npz" for name in (precision, "float32")))
        return {"net": net_name, "LFW accuracy, %": 100 * accuracy} | agreement | process.resource_usage

    return {
        OURS_FLOAT32: try_measurement(measure_accuracy, "float32"),
        OURS_INT8: try_measurement(measure_accuracy, "int8"),
    }


def _require_precision(precision: str) -> None:
    if precision == "int8" and not int8.is_available(CPU):
        raise NotMeasuredError("int8 needs a CPU with VNNI instructions")


def _prepare_net(context: BenchmarkContext) -> None:
    context.find_dataset("lfw")  # raises before the slow steps
    context.generate_prototxts(context.sizes.net)
    context.run_worker("random_weights.py", MODEL, WEIGHTS)


def _measure_extraction(context: BenchmarkContext, precision: str, image_count: int) -> Metrics:
    net_flags = "--model", MODEL, "--weights", WEIGHTS, "--precision", precision, "--crops", CROP_COUNT
    path_flags = "--images", context.copy_images(image_count), "--out", f"{precision}.npz"
    _require_precision(precision)
    context = context.extend_environment(TQDM_MININTERVAL="0", TQDM_MINITERS="1")
    process = context.run_command("faceverify", "extract_features", *net_flags, *path_flags)
    agreement = _compare_features(context.directory / f"{precision}.npz", context.directory / "float32.npz")
    crop_rate = CROP_COUNT * process.compute_steady_rate(rf"Extracting.* (\d+)/{image_count} ")
    return {CROP_RATE: crop_rate, "images": image_count} | agreement | process.resource_usage


def _compare_features(path: Path, reference_path: Path) -> Metrics:
    """Return the precision of the features file `path`, and its minimum cosine similarity to `reference_path`.

    The minimum is over all rows and blobs. It is omitted if `reference_path` is `path` or does not exist.
    """
    features = Features.load(path)
    metrics = {PRECISION: features.provenance["precision"]}
    if path != reference_path and reference_path.exists():
        reference = Features.load(reference_path)
        row_by_path = {image_path: row for row, image_path in enumerate(features.paths)}
        rows = [row_by_path[image_path] for image_path in reference.paths]
        cosines = [compute_min_cosine(features.blobs[name][rows], blob) for name, blob in reference.blobs.items()]
        metrics[MIN_COSINE] = min(cosines)
    return metrics
