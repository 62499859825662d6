"""`train_detector`, on synthetic faces: a bright oval with two dark eyes and a mouth."""

import cv2
import numpy as np
import pytest

from faceverify.cli import main
from faceverify.detection import Cascade, NPDDetector, load_cascade, save_cascade
from faceverify.detection.npd.cascade import NPD_TABLE
from faceverify.detection.npd.scan import score_patches
from faceverify.detector_training.npd import pipeline
from faceverify.detector_training.npd.augmentation import sample_portrait_view
from faceverify.detector_training.npd.boosting import Booster, compute_max_miss_rate, create_empty_cascade
from faceverify.detector_training.npd.sampling import list_image_paths
from faceverify.detector_training.npd.trees import find_best_split, grow_tree
from faceverify.errors import InputError


def create_texture(rng, side):
    return cv2.resize(rng.integers(40, 200, (side // 8, side // 8), np.uint8), (side, side))


def draw_face(image, x, y, side):
    def draw_ellipse(center, axes, intensity):
        center, axes = np.int32(np.array(center) * side + [x, y]), np.int32(np.array(axes) * side)
        cv2.ellipse(image, center.tolist(), axes.tolist(), 0, 0, 360, intensity, -1)

    draw_ellipse((0.5, 0.5), (0.48, 0.55), 230)
    for center, axes in [((0.27, 0.3), (0.09, 0.07)), ((0.73, 0.3), (0.09, 0.07)), ((0.5, 0.77), (0.2, 0.05))]:
        draw_ellipse(center, axes, 15)
    return image


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("synthetic")
    rng = np.random.default_rng(0)
    for name in "faces", "backgrounds":
        (root / name).mkdir()
    for i in range(20):
        cv2.imwrite(root / f"faces/{i}.png", draw_face(create_texture(rng, 128), *rng.integers(25, 40, 2), 60))
    cv2.imwrite(root / "backgrounds/0.png", create_texture(rng, 512))
    # Each of the teacher's trees tests that an eye or the mouth is much darker than the adjacent skin.
    points = [[(7, 6), (7, 12)], [(7, 17), (7, 12)], [(18, 12), (14, 12)], [(7, 6), (12, 2)], [(7, 17), (12, 21)]]
    pixels, leaves = np.array(points) @ [24, 1], np.tile([-1.0, 1.0], 5)
    children, intervals = -np.arange(1, 11).reshape(5, 2), np.tile([0, 25], (5, 1))
    save_cascade(Cascade(24, np.arange(5), np.arange(1.0, 6), pixels, intervals, children, leaves), root / "teacher")
    return root


def run_train_detector(data_directory, output_path, *options):
    sources = [
        "--faces",
        data_directory / "faces",
        "--backgrounds",
        data_directory / "backgrounds",
        "--teacher",
        data_directory / "teacher",
    ]
    sizes = ["--trees", 3, "--depth", 3, "--positives", 300, "--negatives", 800, "--views", 60, "--threads", 1]
    main([str(argument) for argument in ["train_detector", *sources, "--out", output_path, *sizes, *options]])
    return output_path


def test_trained_cascade_detects_unseen_faces(data_directory, tmp_path):
    detector = NPDDetector(run_train_detector(data_directory, tmp_path / "out.npz", "--trees", 8, "--positives", 1500))
    rng = np.random.default_rng(1)
    for x, y, side in (20, 90, 50), (80, 30, 100):
        face = detector.detect(draw_face(create_texture(rng, 200), x, y, side))[0]
        assert face[:3] == pytest.approx((x, y, side), abs=0.15 * side)
    assert detector.detect(create_texture(rng, 200)) == []


def test_resumed_training_with_other_thread_count_matches_uninterrupted_run(
    data_directory, tmp_path, monkeypatch, capsys
):
    expected = run_train_detector(data_directory, tmp_path / "uninterrupted").read_bytes()
    add_tree = Booster.add_tree

    def add_tree_or_interrupt(self, *arguments):
        if len(self.cascade) == 2:
            raise KeyboardInterrupt
        add_tree(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(pipeline, "CHECKPOINT_INTERVAL", 2)
        patch.setattr(Booster, "add_tree", add_tree_or_interrupt)
        run_train_detector(data_directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert run_train_detector(data_directory, tmp_path / "out", "--threads", 3).read_bytes() == expected
    assert "resuming after tree 2" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="already has 3 trees"):
        run_train_detector(data_directory, tmp_path / "out", "--trees", 2)
    assert run_train_detector(data_directory, tmp_path / "out", "--seed", 1).read_bytes() != expected
    assert "resuming" not in capsys.readouterr().out
    assert len(load_cascade(tmp_path / "out")) == 3


def test_train_detector_rejects_invalid_input(data_directory, tmp_path):
    for options, message in [
        (["--faces", tmp_path / "absent"], "absent: no such directory"),
        (["--backgrounds", tmp_path], "contains no images"),
        (["--faces", data_directory / "backgrounds"], "0 of 1 portraits; training needs at least 10"),
        (["--teacher", data_directory / "faces/0.png"], "not a usable NPD cascade"),
        (["--depth", 0], "--depth must be from 1 to 8"),
        (["--threads", 0], "threads must be at least 1"),
        (["--out", tmp_path], "is a directory"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_train_detector(data_directory, tmp_path / "out", *options)
    (tmp_path / "truncated.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(SystemExit, match=r"truncated\.jpg is corrupt"):
        run_train_detector(data_directory, tmp_path / "out", "--backgrounds", tmp_path)


@pytest.mark.parametrize(
    "text", ["1.jpg 0\r\n2.jpg 1\r\n3.jpg 0\r\n99.jpg 0", "\ufeffimage_id,partition\n1.png,0\n\n2.png,2\n3.png,0\n"]
)
def test_list_image_paths_filters_by_partition(data_directory, tmp_path, text):
    (tmp_path / "list").write_text(text, encoding="utf-8")
    assert [path.name for path in list_image_paths(data_directory / "faces", tmp_path / "list")] == ["1.png", "3.png"]
    (tmp_path / "list").write_text("1.png 0\n2.png train")
    with pytest.raises(InputError, match="list:2: the partition must be an integer"):
        list_image_paths(data_directory / "faces", tmp_path / "list")


def test_sample_portrait_view_returns_transformed_squares():
    rng = np.random.default_rng(0)
    gray = np.full((218, 178), 20, np.uint8)
    gray[118:130, 78:90] = gray[98:110, 98:110] = 255
    for _ in range(50):
        view, squares = sample_portrait_view(gray, np.array([[34.0, 74, 100], [94, 94, 20]]), rng.uniform(60, 150), rng)
        marker_centers = cv2.connectedComponentsWithStats(np.uint8(view > 0.8 * view.max()))[3][1:] + 0.5
        for center in squares[:, :2] + squares[:, 2:] / 2:
            assert np.linalg.norm(marker_centers - center, axis=1).min() < 1.5


def test_find_best_split_matches_exhaustive_search():
    rng = np.random.default_rng(0)
    patches, pairs = rng.integers(256, size=(40, 100), dtype=np.uint8), rng.integers(100, size=(3, 2))
    labels, weights = rng.choice([-1, 1], 40), rng.uniform(0.01, 0.04, 40)

    def compute_squared_error(mask):
        return weights[mask] @ (labels[mask] - np.average(labels[mask], weights=weights[mask])) ** 2

    def compute_gain(pair, low, high):
        is_inside = np.isin(NPD_TABLE[tuple(patches[:, pairs[pair]].T)], range(low, high + 1))
        return (
            compute_squared_error(weights > 0) - compute_squared_error(is_inside) - compute_squared_error(~is_inside)
            if 0 < is_inside.sum() < 40
            else 0
        )

    values = [set(NPD_TABLE[tuple(patches[:, pair].T)].tolist()) for pair in pairs]
    max_gain = max(compute_gain(pair, low, high) for pair in range(3) for low in values[pair] for high in values[pair])
    reported_gain, *split = find_best_split(NPD_TABLE, patches, np.arange(40), labels * weights, pairs)
    assert reported_gain == pytest.approx(max_gain)
    assert compute_gain(*split) == pytest.approx(max_gain)


def test_grow_tree_recovers_ground_truth_interval():
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(5000, 5, 5), dtype=np.uint8)
    patches = blocks.repeat(2, axis=1).repeat(2, axis=2).reshape(5000, 100)  # spatially correlated
    labels = np.where(np.isin(NPD_TABLE[patches[:, 12], patches[:, 77]], range(100, 161)), 1, -1)
    tree = grow_tree(patches, labels / 5000, 3, rng)
    assert tree.intervals.tolist() == [[100, 160]]
    assert score_patches(tree, patches) == pytest.approx(labels, abs=0.001)


def test_booster_thresholds_respect_max_miss_rate():
    rng = np.random.default_rng(0)
    positives, held_out, negatives = rng.integers(60, 200, (3, 2000, 100), np.uint8)
    positives[:, :20] += 30
    held_out[:, :20] += 30
    booster = Booster(create_empty_cascade(10), positives, held_out, negative_capacity=2000)
    booster.add_negatives(negatives)
    for _ in range(10):
        booster.add_tree(3, rng)
    assert 0 < np.mean(score_patches(booster.cascade, held_out) == -np.inf) <= compute_max_miss_rate(10)
    assert np.array_equal(booster.negatives, negatives[score_patches(booster.cascade, negatives) > -np.inf])
    assert booster.negative_count < 1500


def test_train_detector_preserves_non_cascade_output_file(data_directory, tmp_path):
    output_path = tmp_path / "features.npz"
    np.savez(output_path, fc7=np.ones(3))
    with pytest.raises(SystemExit, match="not an earlier result"):
        run_train_detector(data_directory, output_path)
    assert np.load(output_path)["fc7"].tolist() == [1, 1, 1]


def test_train_detector_preserves_cascade_without_work_directory(data_directory, tmp_path):
    output_path = tmp_path / "cascade.npz"
    save_cascade(load_cascade(), output_path)
    with pytest.raises(SystemExit, match="not an earlier result"):
        run_train_detector(data_directory, output_path)
    assert len(load_cascade(output_path)) == len(load_cascade())
