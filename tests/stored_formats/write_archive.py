"""Write an archive of small files in every stored format, with the values that the same release computes from them.

Run it with the release to be recorded first on the import path:

    git worktree add ../release 20ec24a
    cd tests/stored_formats
    PYTHONPATH=$(realpath ../../../release/python) python write_archive.py 20ec24a.tar.xz

20ec24a needs `lmdb<2`, and its face generator must be imported as `draw_face` and `invent_person` from
`faceverify.demo.cartoons`. An archive records what users have on disk: add one for a new release, and never rewrite
one to make a test pass. All faces are generated cartoons, and all stored paths are relative.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import cv2
import lmdb
import numpy as np

import caffe
from faceverify import NPDDetector, Verifier
from faceverify.datasets.demo.rendering import render_face, sample_face_parameters

BACKBONE = """
layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1"
  convolution_param { num_output: 6 kernel_size: 3 stride: 2 weight_filler { type: "msra" } } }
layer { name: "relu1" type: "ReLU" bottom: "conv1" top: "conv1" }
layer { name: "pool1" type: "Pooling" bottom: "conv1" top: "pool1" pooling_param { pool: AVE kernel_size: 3 stride: 3 } }
layer { name: "fc6" type: "InnerProduct" bottom: "pool1" top: "fc6"
  inner_product_param { num_output: 12 weight_filler { type: "xavier" } } }
layer { name: "fc7" type: "InnerProduct" bottom: "fc6" top: "fc7"
  inner_product_param { num_output: 12 weight_filler { type: "xavier" } bias_filler { value: 0.5 } } }
"""  # noqa: E501
DATA_LAYER = """
layer { name: "data" type: "Data" top: "data" top: "label"
  transform_param { crop_size: 32 mirror: true scale: 0.0078125 mean_value: [94, 105, 129] }
  data_param { source: "train_lmdb" backend: LMDB batch_size: 4 } }
"""
CLASSIFIER = """
layer { name: "fc8" type: "InnerProduct" bottom: "fc7" top: "fc8"
  inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc8" bottom: "label" top: "loss" }
"""
INPUT_LAYER = 'layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 32, 32] } } }'
COMMON_SOLVER = """net: "train_val.prototxt" solver_mode: CPU random_seed: 3 max_iter: 10 snapshot: 5
momentum: 0.9 weight_decay: 0.001 lr_policy: "multistep" gamma: 0.5 stepvalue: [3, 8]
"""
SOLVERS = {
    "binary": 'base_lr: 0.02 snapshot_prefix: "snapshots/binary"',
    "hdf5": """# early_stopping: 5
type: "Adam" base_lr: 0.002 iter_size: 2 test_iter: 1 test_interval: 2
snapshot_format: HDF5 snapshot_prefix: "snapshots/hdf5"
""",
}
MODEL = "--model deploy.prototxt --weights snapshots/binary_iter_5.caffemodel"
SAMPLE_IMAGES = [f"test/{identity:02d}/{index}.png" for identity in (0, 1) for index in (0, 1)]
ARCHIVED_PATTERNS = [
    "*.prototxt",
    "*.npz",
    "*.json",
    "pairs.txt",
    "detector.cascade",
    "train_lmdb/data_notes.txt",
    "snapshots/*_iter_5.*",
    "evaluation/scores.npz",
    "evaluation/metrics.json",
    "verifier_*/*",
]


def run_command(command: str) -> None:
    subprocess.run([sys.executable, "-m", *command.split()], check=True)


def write_image(path: str, pixels: np.ndarray) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, pixels)


def write_faces(directory: str, identity_count: int, rng: np.random.Generator) -> None:
    for identity in range(identity_count):
        face_parameters = sample_face_parameters(rng)
        for index in range(4):
            face = render_face(face_parameters, False, rng)
            write_image(f"{directory}/{identity:02d}/{index}.png", np.pad(face, ((12, 12), (12, 12), (0, 0)), "edge"))


def write_cascade(rng: np.random.Generator) -> None:
    for index in range(8):
        noise = rng.integers(0, 256, (8 + 4 * index, 8 + 4 * index, 3), np.uint8)
        write_image(f"backgrounds/{index}.png", cv2.resize(noise, (256, 256)))
    run_command(
        "faceverify train_detector --faces test --backgrounds backgrounds --out cascade.npz "
        "--trees 24 --depth 4 --positives 2000 --negatives 2000 --views 100 --threads 1"
    )


def write_training_data() -> None:
    run_command("faceverify prepare_data train --out prepared --input-size 32 --cascade cascade.npz --margin 1.2")
    shutil.copytree("prepared/train_lmdb", "train_lmdb")
    shutil.copy("prepared/detector.cascade", ".")
    with lmdb.open("train_lmdb", readonly=True) as environment, environment.begin() as transaction:
        records = {key.decode(): np.frombuffer(value, np.uint8) for key, value in transaction.cursor()}
    np.savez("lmdb_records.npz", **records)
    deploy_lines = Path("prepared/cbvgg_deploy.prototxt").read_text().splitlines(keepends=True)
    (directive,) = (line for line in deploy_lines if line.startswith("# preprocessing:"))
    Path("deploy.prototxt").write_text(directive + INPUT_LAYER + BACKBONE)
    Path("train_val.prototxt").write_text(DATA_LAYER + BACKBONE + CLASSIFIER)


def write_snapshots() -> None:
    """Write the snapshots of iteration 5, and the weights that the uninterrupted runs have at iteration 10."""
    for name, settings in SOLVERS.items():
        Path(f"{name}_solver.prototxt").write_text(COMMON_SOLVER + settings)
        run_command(f"caffe train -solver {name}_solver.prototxt")
        (weights,) = Path("snapshots").glob(f"{name}_iter_10.caffemodel*")
        net = caffe.Net("train_val.prototxt", caffe.TEST, weights=str(weights))
        arrays = {f"{layer}/{index}": blob.data for layer in net.params for index, blob in enumerate(net.params[layer])}
        np.savez(f"{name}_expected_weights.npz", **arrays)


def write_features_and_scores() -> None:
    run_command(f"faceverify extract_features {MODEL} --images test --out features.npz --crops 10 --precision float32")
    rows = []
    for identity in range(40):
        fold = identity // 10 + 1
        impostor = identity // 10 * 10 + (identity + 1) % 10
        for index in range(1, 4):
            rows.append(f"{identity:02d}/0.png {identity:02d}/{index}.png 1 {fold}\n")
            rows.append(f"{identity:02d}/0.png {impostor:02d}/{index}.png 0 {fold}\n")
    Path("pairs.txt").write_text("".join(rows))
    run_command("faceverify eval_pairs --features features.npz --pairs pairs.txt --pca 8 --no-lmnn --out evaluation")


def write_verifiers() -> None:
    run_command(f"faceverify fit test {MODEL} --out verifier_projected --no-report --far 0.05")
    run_command(f"faceverify fit test {MODEL} --out verifier_plain --no-report --calibrate-only --detector none --rgb")
    assert Path("verifier_projected/projection.npz").exists()


def write_expected_values() -> None:
    detector = NPDDetector("cascade.npz")
    expected = {"detections": {path: detector.detect(cv2.imread(path)) for path in SAMPLE_IMAGES}}
    assert all(expected["detections"].values())
    for name in ("verifier_projected", "verifier_plain"):
        verifier = Verifier.load(name)
        results = [verifier.verify(SAMPLE_IMAGES[0], path) for path in SAMPLE_IMAGES[1:]]
        expected[name] = {
            "embeddings": verifier.embed(SAMPLE_IMAGES).tolist(),
            "answers": [{key: getattr(result, key) for key in ("same", "score", "threshold")} for result in results],
        }
    Path("expected.json").write_text(json.dumps(expected, indent=1))


def write_archive(archive_path: Path) -> None:
    paths = [path for pattern in ARCHIVED_PATTERNS for path in Path().glob(pattern)] + list(map(Path, SAMPLE_IMAGES))
    with tarfile.open(archive_path, "w:xz") as archive:
        for path in sorted(paths):
            member = tarfile.TarInfo(path.as_posix())  # without the owner and the modification time
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="the .tar.xz file to write")
    archive_path = parser.parse_args().archive.resolve()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as work_directory, contextlib.chdir(work_directory):
        write_faces("train", 4, rng)
        write_faces("test", 40, rng)
        write_cascade(rng)
        write_training_data()
        write_snapshots()
        write_features_and_scores()
        write_verifiers()
        write_expected_values()
        write_archive(archive_path)


if __name__ == "__main__":
    main()
