"""The resource usage of the remaining commands and public functions, on a small and a large input.

Every `_generate_*_jobs` function yields labeled jobs, which must run in order: one may read an earlier one's output.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import cv2
import numpy as np

from caffe.export.onnx_file import require_onnx_libraries
from faceverify.config import NetShape
from faceverify.datasets.pair_sets.cacd import build_cacd_pairs
from faceverify.datasets.pair_sets.cfp import read_cfp
from faceverify.datasets.pair_sets.lfw import read_lfw
from faceverify.datasets.pair_sets.pair_set import PairSet
from faceverify.images import list_images, read_image
from faceverify.performance.cases.algorithms import generate_embeddings
from faceverify.performance.context import BenchmarkContext, format_shape_flags
from faceverify.performance.runner import CommandFailedError, NotMeasuredError, ProcessResult, try_measurement
from faceverify.performance.suite import Entries
from faceverify.storage.features import Features
from faceverify.verifier.model_directory import COMPACT_DIRECTORY, WEIGHTS_FILE

NET_FLAGS = format_shape_flags(NetShape(width=0.25, fc=256, input_size=64))
NO_MATCH_STATUS = 1  # of `verify` and `identify`; `enroll` has it if an identity has no usable face
POINTS_SCRIPT = "import faceverify as f, numpy as np; x = np.random.default_rng(0).normal(size=(500, 50)); "
LMNN_SCRIPT = POINTS_SCRIPT + "f.LMNN().fit(x, np.arange(500) // 5)"

type Job = Callable[[], ProcessResult]
type LabeledJobs = Iterator[tuple[str, Job]]


def measure_commands(context: BenchmarkContext) -> Entries:
    sizes = context.sizes
    jobs = chain(
        _generate_cache_jobs(context.create_subcontext("warm-up")),
        _generate_fixed_size_jobs(context.create_subcontext("fixed")),
        *(_generate_dataset_jobs(context.create_subcontext(f"images-{n}"), n) for n in sizes.command_image_counts),
        *(_generate_scoring_jobs(context.create_subcontext(f"features-{n}"), n) for n in sizes.feature_dimensions),
        *(_generate_single_image_jobs(context.create_subcontext(f"size-{n}"), n) for n in sizes.image_sizes),
    )
    entries = {label: try_measurement(lambda job: job().resource_usage, job) for label, job in jobs}
    return dict(sorted(entries.items(), key=lambda entry: entry[0].split("`")[1]))


def _create_job(context: BenchmarkContext, command: str, label_suffix: str, *arguments: object) -> tuple[str, Job]:
    """Return a label, and a function that runs `command` (such as "caffe test") with `arguments` in `context`.

    The label is `command` followed by `label_suffix`.
    """
    program, *subcommand = command.split()

    def run_job() -> ProcessResult:
        if subcommand == ["export"]:
            require_onnx_libraries()
        if program == "draw_net" and not shutil.which("dot"):
            raise NotMeasuredError("Graphviz's `dot` is not on the PATH")
        allowed_status = NO_MATCH_STATUS if subcommand in (["verify"], ["identify"], ["enroll"]) else 0
        return context.run_command(program, *subcommand, *arguments, allowed_status=allowed_status)

    return f"`{command}`, {label_suffix}" if label_suffix else f"`{command}`", run_job


def _generate_cache_jobs(context: BenchmarkContext) -> LabeledJobs:
    """Yield two jobs that time `verify` in `context`: with an empty numba cache, and with a populated one.

    The cache remains populated for all later jobs.
    """
    image_directory = context.copy_images(2)
    paths = [image_directory / path for path in list_images(context.directory / image_directory)]
    cold_context = context.extend_environment(NUMBA_CACHE_DIR="empty")
    yield _create_job(cold_context, "faceverify verify", "two images, cold", *paths)
    label, run_job = _create_job(context, "faceverify verify", "two images, warm", *paths)
    with suppress(CommandFailedError):  # the timed jobs report the same failure
        context.run_python("-c", LMNN_SCRIPT)
        run_job()
    yield label, run_job


def _generate_fixed_size_jobs(context: BenchmarkContext) -> LabeledJobs:
    create_job = partial(_create_job, context)
    data_directory = context.inputs.data_directory
    yield create_job("faceverify make_nets", "")
    yield create_job("draw_net", "CB-VGG", "prototxt/cbvgg_train_val.prototxt", "net.svg")
    yield create_job("upgrade_net_proto_text", "CB-VGG", "prototxt/cbvgg_train_val.prototxt", "net.prototxt")
    yield create_job("upgrade_solver_proto_text", "CB-VGG", "prototxt/cbvgg_solver.prototxt", "solver.prototxt")
    yield create_job("upgrade_net_proto_binary", "the compact model", COMPACT_DIRECTORY / WEIGHTS_FILE, "caffemodel")
    yield create_job("caffe device_query", "")
    yield create_job("faceverify export", "the compact model", "--out", "exported")
    yield create_job("faceverify fetch_data", "checking LFW", "lfw", "--check", "--out", data_directory)
    data_flags = "--data", data_directory, "--train", context.copy_images(100)
    yield create_job("faceverify reproduce", "dry run", "--dry-run", "--paper", "cbvgg", *data_flags)
    yield "`LMNN.fit`, 500 x 50", partial(context.run_python, "-c", LMNN_SCRIPT)
    yield "`mine_pairs`, 500 x 50", partial(context.run_python, "-c", POINTS_SCRIPT + "f.mine_pairs(x, -x)")


def _generate_dataset_jobs(context: BenchmarkContext, image_count: int) -> LabeledJobs:
    create_job = partial(_create_job, context)
    images = context.copy_images(image_count)
    size = f"{image_count:,} images"
    paths = list_images(context.directory / images)
    (context.directory / "list.txt").write_text("".join(f"{path} 0\n" for path in paths))
    yield create_job("convert_imageset", size, f"{images}/", "list.txt", "lmdb")
    yield create_job("compute_image_mean", size, "lmdb", "mean.binaryproto")
    yield create_job("faceverify prepare_data", size, images, *NET_FLAGS, "--epochs", 1)
    yield create_job("faceverify train", f"one epoch of {size}", "--solver", "data/cbvgg_solver.prototxt")

    weights = max(context.directory.glob("data/*/*.caffemodel"), default=Path("none.caffemodel"))
    batch_count = image_count // 100 + 1
    flags: tuple[object, ...] = "-model", "data/cbvgg_train_val.prototxt", "-iterations", batch_count
    yield create_job("caffe test", f"{batch_count} batches", *flags, "-weights", weights)
    yield create_job("caffe time", f"{batch_count} batches", *flags)
    arguments = weights, "data/cbvgg_train_val.prototxt", "fc7", "features_lmdb", batch_count, "lmdb"
    yield create_job("extract_features", f"{batch_count} batches", *arguments)
    log_lines = (f"I0101 00:00:00.000000 1 solver.cpp:1] Iteration {n}, loss = 1\n" for n in range(10 * image_count))
    (context.directory / "train.log").write_text("".join(log_lines))
    yield create_job("faceverify plot_training", f"{10 * image_count:,} losses", "train.log", "--out", "curves")
    model = "data/cbvgg_deploy.prototxt"
    if image_count == context.sizes.command_image_counts[0]:
        yield create_job("caffe export", "", "--model", model, "--weights", weights, "-output", "net.onnx")

    # Random weights, because eval_pairs rejects a net that was trained on the test identities.
    context.run_worker("random_weights.py", model, "random.caffemodel")
    flags = "--model", model, "--weights", "random.caffemodel", "--images", images, "--crops", 1
    yield create_job("faceverify extract_features", f"one crop of {size}", *flags, "--out", "features.npz")
    yield create_job("faceverify eval_pairs", size, "--data", images, "--features", "features.npz", "--out", "scored")
    yield create_job("faceverify mine_pairs", f"5 batches, {size}", images, "--max-iterations", 5)
    yield create_job("faceverify demo", f"10 batches, {size}", "--data", images, "--iterations", 10)
    yield create_job("faceverify fit", f"one epoch of {size}", images, "--out", "verifier", "--epochs", 1)
    yield from _generate_verifier_jobs(context, images, paths)
    yield from _generate_detector_jobs(context, images, image_count)


def _generate_verifier_jobs(context: BenchmarkContext, image_directory: Path, paths: list[str]) -> LabeledJobs:
    """Yield jobs that time the verifier and the gallery in `context`, on `paths` relative to `image_directory`.

    Images without a detected face are omitted, because the verifier rejects them.
    """
    features_path = context.directory / "features.npz"
    missed_paths = Features.load(features_path).provenance["missed"] if features_path.exists() else []
    face_paths = [f"{image_directory}/{path}" for path in paths if path not in missed_paths]
    # Impostor pairs, because a refused match has the exit status of an error.
    pairs = zip(face_paths[: len(face_paths) // 2], reversed(face_paths), strict=False)
    (context.directory / "pairs.txt").write_text("".join(f"{first} {second}\n" for first, second in pairs))
    yield _create_job(context, "faceverify verify", f"pairs of {len(paths):,} images", "--pairs", "pairs.txt")
    (context.directory / "faces.json").write_text(json.dumps(face_paths))
    script = "import faceverify as f, json; f.Verifier.load().embed(json.load(open('faces.json')))"
    size = f"{len(paths):,} images"
    yield f"`Verifier.embed`, {size}", partial(context.run_python, "-c", script)
    yield _create_job(context, "faceverify enroll", size, image_directory, "--gallery", "gallery")
    yield _create_job(context, "faceverify identify", size, "--gallery", "gallery", *face_paths)
    flags = "--data", image_directory, "--out", "identified", "--gallery-size", 5, "--template-size", 1
    yield _create_job(context, "faceverify eval_gallery", size, *flags)


def _generate_detector_jobs(context: BenchmarkContext, image_directory: Path, image_count: int) -> LabeledJobs:
    (context.directory / "backgrounds").mkdir()
    for index, noise in enumerate(np.random.default_rng(0).integers(256, size=(20, 30, 40), dtype=np.uint8)):
        cv2.imwrite(str(context.directory / f"backgrounds/{index}.jpg"), cv2.resize(noise, (640, 480)))
    paths = "--faces", image_directory, "--backgrounds", "backgrounds", "--out", "npd.npz"
    sizes = "--trees", 3, "--positives", 5 * image_count, "--negatives", 5 * image_count, "--views", 20
    yield _create_job(context, "faceverify train_detector", f"3 trees, {image_count:,} images", *paths, *sizes)

    def train_landmarks() -> ProcessResult:
        paths = "--faces", image_directory, "--teacher", context.find_model("*yunet*.onnx"), "--out", "landmarks"
        sizes = "--scenes", image_count, "--iterations", 5, "--batch-size", 16
        return context.run_command("faceverify", "train_landmarks", *paths, *sizes)

    yield f"`faceverify train_landmarks`, 5 batches, {image_count:,} images", train_landmarks


def _generate_scoring_jobs(context: BenchmarkContext, dimension: int) -> LabeledJobs:
    """Yield jobs that time the evaluation commands in `context`, on synthetic features with `dimension` columns."""

    def score_pairs(dataset_name: str, read_pair_sets: Callable[[Path], list[PairSet]]) -> ProcessResult:
        data_directory = Path() if dataset_name == "cacd" else context.find_dataset(dataset_name)
        labels = {
            pairs.root + image: identity_index
            for pairs in read_pair_sets(data_directory)
            for image, identity_index in zip(pairs.images, pairs.identity_indices, strict=True)
        }
        embeddings = generate_embeddings(np.array(list(labels.values())), dimension)
        Features(list(labels), {"fc6": embeddings, "fc7": embeddings[:, ::-1]}).save(context.directory / "features.npz")
        flags = "--data", data_directory, "--features", "features.npz", "--out", dataset_name
        return context.run_command("faceverify", f"eval_{dataset_name}", *flags)

    size = f"{dimension:,} dimensions"
    yield f"`faceverify eval_lfw`, {size}", partial(score_pairs, "lfw", lambda directory: [read_lfw(directory)])
    if dimension == context.sizes.feature_dimensions[0]:  # larger dimensions use the same code in all three commands
        yield f"`faceverify eval_cfp`, {size}", partial(score_pairs, "cfp", read_cfp)
        yield f"`faceverify eval_cacd`, {size}", partial(score_pairs, "cacd", lambda _: [build_cacd_pairs()])
        yield _create_job(context, "faceverify compare", "two runs on LFW", "lfw", "lfw")


def _generate_single_image_jobs(context: BenchmarkContext, image_size: int) -> LabeledJobs:
    (path,) = (context.directory / context.copy_images(1)).rglob("*.jpg")
    cv2.imwrite(str(context.directory / "image.jpg"), cv2.resize(read_image(path), (image_size, image_size)))
    size = f"{image_size}x{image_size} pixels"
    for detector in ("NPDDetector", "LandmarkDetector"):
        script = f"import cv2, faceverify as f; f.{detector}().detect(cv2.imread('image.jpg'))"
        yield f"`{detector}.detect`, {size}", partial(context.run_python, "-c", script)
    yield _create_job(context, "faceverify verify", f"two images of {size}", "image.jpg", "image.jpg")
