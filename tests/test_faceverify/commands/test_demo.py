import json
import shlex
from collections import Counter

import cv2
import numpy as np
import pytest

from caffe.formats.upgrade import read_solver
from faceverify.cli import main
from faceverify.commands.common import demo_steps
from faceverify.datasets.demo import sampling, synthetic
from faceverify.datasets.pair_sets.cfp import CFP_ROOT, get_cfp_identity, read_cfp
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.errors import InputError
from faceverify.images import list_images, read_image
from support.image_datasets import write_image_directory, write_random_image


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def count_images_by_identity(directory):
    return Counter(image.partition("/")[0] for image in list_images(directory))


def split_dataset(source, output_directory, seed=0):
    return sampling.sample_demo_dataset(open_dataset(source), output_directory, np.random.default_rng(seed))


@pytest.fixture
def small_synthetic_set(monkeypatch):
    for name, value in {
        "TRAIN_IDENTITY_COUNT": 2,
        "IMAGES_PER_IDENTITY": 3,
        "IDENTITIES_PER_FOLD": 2,
        "PAIRS_PER_CLASS": 20,
    }.items():
        monkeypatch.setattr(synthetic, name, value)


def test_synthetic_faces_depend_only_on_seed(tmp_path, small_synthetic_set):
    first, repeated, other = (
        read_files(synthetic.generate_synthetic_dataset(tmp_path / name, np.random.default_rng(seed)).directory)
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    assert first == repeated
    images = [content for files in (first, other) for path, content in files.items() if path.suffix == ".jpg"]
    assert len(set(images)) == len(images) == 2 * (2 * 3 + 20 * 14)


def test_synthetic_test_set_has_cfp_layout(tmp_path, small_synthetic_set):
    test = synthetic.generate_synthetic_dataset(tmp_path / "faces", np.random.default_rng(0)).directory / "test"
    for pairs, second_view in zip(read_cfp(test), ("frontal", "profile"), strict=True):
        assert Counter(zip(pairs.fold, pairs.same, strict=True)) == {(f, s): 20 for f in range(10) for s in (0, 1)}
        assert all((test / CFP_ROOT / image).is_file() for image in pairs.images)
        folds = {}
        for a, b, same, fold in zip(pairs.first, pairs.second, pairs.same, pairs.fold, strict=True):
            first, second = pairs.images[a], pairs.images[b]
            assert first != second and "/frontal/" in first and f"/{second_view}/" in second
            assert (get_cfp_identity(first) == get_cfp_identity(second)) == same
            assert {folds.setdefault(get_cfp_identity(image), fold) for image in (first, second)} == {fold}


def test_demo_split_is_identity_disjoint_and_seeded(tmp_path):
    source = write_image_directory(tmp_path / "images", [3] * 21 + [1] * 2)
    test_sets = []
    for index, seed in enumerate((0, 0, 1)):
        dataset = split_dataset(source, tmp_path / str(index), seed)
        train, test = (
            count_images_by_identity(dataset.directory / "train"),
            count_images_by_identity(dataset.directory / "test"),
        )
        assert not train.keys() & test.keys()
        assert train + test == {f"p{identity:02d}": 3 for identity in range(21)}
        assert "42 images of 14 identities. Test: 21 images of 7 other identities" in dataset.describe()
        assert "fewer than two readable images: 2." in dataset.describe()
        test_sets.append(test)
    assert test_sets[0] == test_sets[1] != test_sets[2]


def test_demo_split_reports_and_skips_corrupt_image(tmp_path, caplog):
    source = write_image_directory(tmp_path / "images", [2] * 9)
    (source / "p03/1.png").write_text("not an image")
    dataset = split_dataset(source, tmp_path / "faces")
    assert str(source / "p03/1.png") in caplog.text
    assert len(list_images(dataset.directory)) == 16
    assert not list(dataset.directory.glob("*/p03"))


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_IDENTITY_COUNT", 16), ("TARGET_IMAGE_COUNT", 48), ("TARGET_BYTE_COUNT", 1)]
)
def test_demo_split_samples_large_directory(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(sampling, "MAX_IMAGES_PER_IDENTITY", 3)
    monkeypatch.setattr(sampling, limit, value)
    dataset = split_dataset(write_image_directory(tmp_path / "images", [2] * 4 + [4] * 16), tmp_path / "faces")
    assert count_images_by_identity(dataset.directory / "train") + count_images_by_identity(
        dataset.directory / "test"
    ) == {f"p{n:02d}": 3 for n in range(4, 20)}
    assert "sampled 48 images" in dataset.describe()


def test_demo_split_downscales_only_large_images(tmp_path):
    source = write_image_directory(tmp_path / "images", [2] * 8)
    write_random_image(source / "p00/0.png", size=(250, 250))
    write_random_image(source / "p00/1.png", size=(512, 1024))
    copies = sorted(split_dataset(source, tmp_path / "faces").directory.glob("*/p00/*"))
    assert [read_image(copy).shape for copy in copies] == [(250, 250, 3), (256, 128, 3)]
    assert cv2.PSNR(read_image(copies[0]), read_image(source / "p00/0.png")) > 30


@pytest.mark.parametrize(
    ("identity_count", "output_name", "message"),
    [(7, "out", "needs at least 8 identities.* has 7"), (8, "images/out", "is inside")],
)
def test_demo_leaves_no_files_after_invalid_arguments(tmp_path, identity_count, output_name, message):
    source = write_image_directory(tmp_path / "images", [2] * identity_count + [1])
    before = set(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match=message):
        main(["demo", "--data", str(source), "--out", str(tmp_path / output_name)])
    assert set(tmp_path.rglob("*")) - before <= {tmp_path / "out"}


def test_demo_training_error_includes_cause_and_log_path(tmp_path):
    solver = tmp_path / "solver.prototxt"
    solver.write_text('net: "absent.prototxt" base_lr: 1 lr_policy: "fixed"')
    with pytest.raises(InputError, match=r"train\.log ends:\n.*absent\.prototxt"):
        demo_steps._run_training(solver, tmp_path / "train.log")


def test_demo_scores_minimal_dataset_without_overwriting_files(tmp_path, capfd):
    source = write_image_directory(tmp_path / "my images", [2] * 8)
    earlier_directory = write_random_image(tmp_path / "my runs/photos-1/existing.png").parent
    before = read_files(source), read_files(earlier_directory)
    main(["demo", "--data", str(source), "--out", str(earlier_directory.parent), "--iterations", "10"])
    assert (read_files(source), read_files(earlier_directory)) == before

    run_directory = earlier_directory.with_name("photos-2")
    lines = capfd.readouterr().out.splitlines()
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("$ ")]
    assert [command[1] for command in commands] == ["prepare_data", "train", "extract_features", "eval_pairs"]
    assert commands[1][-2:] == ["2>", str(run_directory / "train.log")]
    assert read_solver(commands[1][3]).max_iter in (10, 11)
    assert lines[-1].endswith(str(run_directory / "scores/roc.png"))
    assert json.loads((run_directory / "scores/metrics.json").read_text())["pairs"]["pairs"] == 12


def test_demo_reaches_accuracy_on_synthetic_faces(tmp_path, capfd):
    main(["demo", "--out", str(tmp_path), "--iterations", "700"])
    assert "SYNTHETIC" in capfd.readouterr().out.partition("[5/5]")[2]
    metrics = json.loads((tmp_path / "synthetic-1/scores/metrics.json").read_text())
    assert min(metrics[protocol]["accuracy"] for protocol in ("FF", "FP")) > 0.85  # above an untrained net's
