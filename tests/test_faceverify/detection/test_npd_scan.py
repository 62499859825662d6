"""The compiled scan and the grouping, against published results and reference implementations."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from faceverify.detection import Cascade, NPDDetector, load_cascade
from faceverify.detection.boxes import compute_max_iou
from faceverify.detection.npd.cascade import FEATURE_BOUNDS, LOG_TABLE, NPD_TABLE
from faceverify.detection.npd.grouping import group_windows
from faceverify.detection.npd.scan import compute_window_scales, scan_image, score_patches


@pytest.fixture(scope="module")
def astronaut():
    gray = cv2.cvtColor(pytest.importorskip("skimage.data").astronaut(), cv2.COLOR_RGB2GRAY)
    assert gray.sum() == 30_252_742
    return gray


# The windows are those of the authors' C++ scanner.
@pytest.mark.parametrize(
    ("name", "window_count", "best_window", "group_count", "best_group", "next_scores"),
    [
        ("liao/model_frontal.mat", 25, (184, 84, 86, 17.5835), 1, (185, 84, 81, 286.31), []),
        ("liao/1226model", 75, (180, 72, 86, 23.0040), 7, (182, 71, 75, 572.41), [27.81]),
        ("wincle/620model", 39, (175, 70, 103, 28.3601), 3, (176, 74, 98, 512.80), [12.92]),
    ],
)
def test_scan_matches_published_implementation(
    models, astronaut, name, window_count, best_window, group_count, best_group, next_scores
):
    windows = scan_image(load_cascade(models / "npd" / name), astronaut)
    assert len(windows) == window_count
    assert windows[windows[:, 3].argmax()] == pytest.approx(best_window, abs=1e-4)
    faces = NPDDetector(models / "npd" / name, min_face=20, min_score=0).detect(astronaut)
    x, y, side, score = best_group
    assert len(faces) == group_count
    assert faces[0] == pytest.approx((x, y, side, side, score), abs=0.006)
    assert [face.score for face in faces[1:2]] == pytest.approx(next_scores, abs=0.006)


def test_lookup_tables_match_published_matlab_file(models):
    import h5py

    cascade = load_cascade(models / "npd/liao/model_frontal.mat")
    sides, points = compute_window_scales(cascade.side, cascade.truncates)
    rows, columns = np.divmod(cascade.pixels[:, 0], cascade.side)
    with h5py.File(models / "npd/liao/model_frontal.mat") as file:
        assert np.array_equal(NPD_TABLE, file["npdModel/npdTable"])
        assert np.array_equal(sides, file["npdModel/winSize"][:, 0])
        assert np.array_equal(points[:, columns] * sides[:, None] + points[:, rows], file["npdModel/pixel1"])


@pytest.mark.parametrize("truncates", [False, True])
def test_window_offsets_stay_inside_window(truncates):
    for template_side in range(10, 257):
        sides, points = compute_window_scales(template_side, truncates)
        assert points.min() == 0
        assert (points.max(axis=1) < sides).all()


def create_random_cascade(rng, tree_count=4):
    side = int(rng.integers(10, 25))
    children, leaves = [], []

    def grow_node(depth):
        if depth == 0 or rng.random() < 0.2:
            leaves.append(rng.choice([-0.5, 0.1, 0.5]))  # so that scores often equal thresholds
            return -len(leaves)
        children.append([grow_node(depth - 1), grow_node(depth - 1)])
        return len(children) - 1

    roots = np.array([grow_node(4) for _ in range(tree_count)])
    pixels, intervals = rng.integers(side**2, size=(len(children), 2)), rng.integers(256, size=(len(children), 2))
    thresholds = np.float32(rng.choice([-0.5, -0.4, -1], tree_count))
    return Cascade(side, roots, thresholds, pixels, np.sort(intervals), np.array(children), np.float32(leaves))


def compute_reference_score(cascade, get_pixel):
    score = np.float32(0)
    for node, threshold in zip(cascade.roots, cascade.thresholds, strict=True):
        while node >= 0:
            a, b = (int(get_pixel(*divmod(index, cascade.side))) for index in cascade.pixels[node])
            feature = min(255, 256 * a // (a + b)) if a + b else 128
            low, high = cascade.intervals[node]
            node = cascade.children[node, int(low <= feature <= high)]
        score += cascade.leaves[-node - 1]
        if score < threshold:
            return -np.inf
    return score


def run_reference_scan(cascade, gray):
    for k in range(12):
        side = math.floor(cascade.side * 1.2**k + 0.5)
        offsets = [math.floor(t * 1.2**k + 0.5) for t in range(cascade.side)]
        stride = side // 10 if side <= 40 else side // 20
        for y in range(0, gray.shape[0] - side + 1, stride):
            for x in range(0, gray.shape[1] - side + 1, stride):
                score = compute_reference_score(
                    cascade, lambda row, column, x=x, y=y, offsets=offsets: gray[y + offsets[row], x + offsets[column]]
                )
                if score > -np.inf:
                    yield [x, y, side, score]


@pytest.mark.parametrize("seed", range(4))
def test_scan_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    cascade = create_random_cascade(rng)
    gray = rng.integers(256, size=(58, 2 * int(rng.integers(45, 70))), dtype=np.uint8)[:, ::2]
    gray[rng.random(gray.shape) < 0.2] = 0
    expected = list(run_reference_scan(cascade, gray))
    assert expected
    assert scan_image(cascade, gray).tolist() == expected


def test_score_patches_matches_reference_implementation():
    rng = np.random.default_rng(0)
    cascade = create_random_cascade(rng)
    patches = rng.integers(256, size=(2500, cascade.side, cascade.side), dtype=np.uint8)
    expected = [compute_reference_score(cascade, patch.item) for patch in patches]
    assert score_patches(cascade, patches.reshape(2500, -1)).tolist() == expected


def test_scan_is_independent_of_thread_count():
    rng = np.random.default_rng(1)
    cascade = create_random_cascade(rng)
    gray = rng.integers(256, size=(211, 333), dtype=np.uint8)
    expected = scan_image(cascade, gray)
    assert len(expected) > 1000
    for thread_count in 2, 3, 64:
        assert np.array_equal(scan_image(cascade, gray, thread_count=thread_count), expected)


def test_scan_covers_row_longer_than_batch():
    cascade = create_random_cascade(np.random.default_rng(2))
    cascade = replace(cascade, thresholds=np.full(4, -np.inf))
    windows = scan_image(cascade, np.zeros((cascade.side, 9000), np.uint8))
    assert windows[:, 0].tolist() == list(range(0, 9001 - cascade.side, cascade.side // 10))


def compute_intersections(squares):
    starts, ends = squares[:, :2], squares[:, :2] + squares[:, 2:3]
    return (np.minimum(ends[:, None], ends) - np.maximum(starts[:, None], starts)).clip(0).prod(axis=2)


@pytest.mark.parametrize("seed", range(20))
def test_group_windows_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    windows = np.column_stack([rng.integers(40, size=(80, 2)) * 4, rng.choice([24, 36, 50], 80), rng.normal(0, 5, 80)])
    intersections = compute_intersections(windows)
    areas = windows[:, 2] ** 2
    ious = intersections / (areas[:, None] + areas - intersections)
    assert compute_max_iou(windows[:60], windows[60:]) == pytest.approx(ious[:60, 60:].max(axis=1))
    count, labels = connected_components(ious >= 0.5)
    faces = []
    for x, y, side, score in (windows[labels == label].T for label in range(count)):
        weights = np.log1p(np.exp(score))
        width = math.floor(np.average(side, weights=weights) + 1e-9)
        corner = [math.floor(np.average(v + side / 2, weights=weights) - width / 2 + 1e-9) for v in (x, y)]
        faces.append([*corner, width, weights.sum()])
    faces = np.array(sorted(faces, key=lambda face: -face[3]))
    is_overlapping = compute_intersections(faces) >= np.minimum.outer(faces[:, 2], faces[:, 2]) ** 2 / 2
    is_suppressed = (is_overlapping & (faces[:, 3] > faces[:, 3:])).any(axis=1)
    assert group_windows(windows) == pytest.approx(faces[~is_suppressed])


def test_group_windows_returns_expected_boxes_for_empty_tied_and_underflowing_input():
    assert group_windows(np.empty((0, 4))).shape == (0, 4)
    assert len(group_windows(np.array([[0.0, 0, 60, 1], [10, 10, 24, 1]]))) == 2  # a tie suppresses neither
    assert group_windows(np.array([[3.0, 4, 24, -5000]]))[0, :3].tolist() == [3, 4, 24]


def test_logarithm_differences_give_feature_of_every_pixel_pair():
    differences = np.subtract.outer(LOG_TABLE, LOG_TABLE)
    assert np.array_equal(np.searchsorted(FEATURE_BOUNDS, differences, side="right") - 1, NPD_TABLE)


@pytest.mark.parametrize("interval", [(0, 0), (0, 255), (1, 127), (128, 128), (129, 254), (255, 255)])
def test_score_patches_matches_feature_table_for_every_pixel_pair(interval):
    split = {"pixels": np.array([[0, 1]]), "intervals": np.array([interval]), "children": np.array([[-1, -2]])}
    cascade = Cascade(10, np.array([0]), np.array([-np.inf]), **split, leaves=np.array([0.0, 1.0]))
    patches = np.zeros((256 * 256, 100), np.uint8)
    patches[:, :2] = np.indices((256, 256)).reshape(2, -1).T
    expected = (interval[0] <= NPD_TABLE) & (interval[1] >= NPD_TABLE)
    assert np.array_equal(score_patches(cascade, patches), expected.ravel())
