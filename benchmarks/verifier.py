"""Fit verifiers on some identities, evaluate them on the others, and write results/verifier.json."""

import argparse
import io
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from caffe.errors import exit_on_error
from faceverify.errors import InputError
from faceverify.images import decode_image, list_images
from faceverify.performance.results import create_result, write_results
from faceverify.performance.suite import Entries, Metrics
from faceverify.storage.hashing import compute_sha256
from faceverify.verifier import Verifier
from faceverify.verifier.fitting.config import FitConfig
from faceverify.verifier.fitting.error_rates import PairScores
from faceverify.verifier.fitting.pipeline import run_fit
from faceverify.verifier.results import raise_first_error

TARGET_FAR = 0.01
LFW_IMAGES_PER_IDENTITY = range(4, 9)
LFW_IDENTITY_COUNT = 150  # for fitting, and the same number for testing
REENCODED_IMAGE_COUNT = 60
EXIF_ORIENTATION_TAG = 0x0112


def measure_error_rates(verifier: Verifier, identity_directories: list[Path]) -> Metrics:
    paths = [directory / name for directory in identity_directories for name in list_images(directory)]
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    faces = raise_first_error(verifier.embed_images(paths, on_no_face="center"))
    scores = PairScores.from_embeddings(np.array([face.embedding for face in faces]), labels)
    qualities = np.array([face.quality for face in faces])
    is_accepted = scores.matrix >= verifier.get_threshold(TARGET_FAR, qualities[:, None], qualities)
    impostor_mask, genuine_mask = scores.get_pair_mask(False), scores.get_pair_mask(True)
    return {"FAR": is_accepted[impostor_mask].mean(), "TAR": is_accepted[genuine_mask].mean()}


def measure_fit(identity_directories: list[Path], identity_count: int, seed: int) -> Metrics:
    """Fit a verifier on `identity_count` of `identity_directories`, sampled with `seed`.

    Return its FAR and TAR on the remaining identities, and the rates and threshold that the fit reported.
    """
    order = np.random.default_rng(seed).permutation(len(identity_directories))
    shuffled_directories = [identity_directories[index] for index in order]
    with tempfile.TemporaryDirectory() as work_directory:
        image_directory, model_directory = Path(work_directory, "images"), Path(work_directory, "model")
        image_directory.mkdir()
        for directory in shuffled_directories[:identity_count]:
            (image_directory / directory.name).symlink_to(directory.resolve())
        fit_result = run_fit(image_directory, model_directory, FitConfig(TARGET_FAR, report=False))
        metrics = measure_error_rates(Verifier.load(model_directory), shuffled_directories[identity_count:])
    point = fit_result.operating_point
    for name, rate in ("FAR", point.false_accepts), ("TAR", point.true_accepts):
        if rate:
            metrics |= {f"reported {name}": rate.value, f"{name} interval": [rate.low, rate.high]}
    stages = fit_result.model.metadata["kept"]
    return metrics | {"threshold": point.threshold, "confirmed": point.confirmed, "fitted stages": stages}


def reencode_image(image: Image.Image, image_format: str, **options: Any) -> np.ndarray:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return decode_image(buffer.getvalue(), image_format)


def measure_reencoding(verifier: Verifier, paths: list[Path]) -> Entries:
    """Return, per encoding, the minimum and median cosine similarity between images and their re-encoded copies.

    `verifier` computes the embeddings, and `paths` are the original images.
    """
    rotation_exif = Image.Exif()
    rotation_exif[EXIF_ORIENTATION_TAG] = 6
    cosines = []
    for path in paths:
        with Image.open(path) as image:
            copies = {
                "exif": reencode_image(image.rotate(90, expand=True), "JPEG", exif=rotation_exif),
                "cmyk": reencode_image(image.convert("CMYK"), "JPEG"),
                "alpha": reencode_image(image.convert("RGBA"), "PNG"),
                "webp": reencode_image(image, "WEBP"),
                "3000_pixels": reencode_image(image.resize((3000, 3000), Image.Resampling.BICUBIC), "JPEG"),
                "grey": reencode_image(image.convert("L"), "PNG"),
            }
        embeddings = verifier.embed([path, *copies.values()])
        cosines.append(embeddings[1:] @ embeddings[0])
    return {
        encoding: {"lowest cosine": float(column.min()), "median cosine": float(np.median(column))}
        for encoding, column in zip(copies, np.transpose(cosines), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orl", type=Path, required=True, help="the directory that contains s1 to s40")
    parser.add_argument("--lfw", type=Path, required=True, help="the directory with one subdirectory per identity")
    parser.add_argument("--splits", type=int, default=3, help="random splits per setting (default: %(default)s)")
    parser.add_argument("--out", type=Path, default="results/verifier.json")
    args = parser.parse_args()
    orl = [args.orl / f"s{number}" for number in range(1, 41)]
    lfw = [path for path in sorted(args.lfw.glob("*/")) if len(list_images(path)) in LFW_IMAGES_PER_IDENTITY]
    if len(lfw) < 2 * LFW_IDENTITY_COUNT:
        raise InputError(f"--lfw {args.lfw} has {len(lfw)} identities with 4 to 8 images; expected at least 300")
    lfw = lfw[: 2 * LFW_IDENTITY_COUNT]
    verifier = Verifier.load()
    entries = {}
    for name, directories, identity_counts in ("ORL", orl, [3, 30]), ("LFW", lfw, [LFW_IDENTITY_COUNT]):
        entries[f"{name}, not fitted"] = measure_error_rates(verifier, directories)
        for count, seed in itertools.product(identity_counts, range(args.splits)):
            entries[f"{name}, {count} identities, seed {seed}"] = measure_fit(directories, count, seed)
    sha256 = compute_sha256(verifier.model.net.weights)
    paths = [directory / list_images(directory)[0] for directory in lfw[:REENCODED_IMAGE_COUNT]]
    results = {
        "verifier": create_result(entries, ["torch"], weights_sha256=sha256, far=TARGET_FAR),
        "reencoding": create_result(measure_reencoding(verifier, paths), ["torch"], weights_sha256=sha256),
    }
    write_results(args.out, results)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    with exit_on_error("benchmarks/verifier.py", InputError):
        main()
