"""The Augment layer: parameter ranges, and degradations compared with OpenCV and SciPy."""

import cv2
import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import torch

import caffe
from caffe.layer_types import augment as augment_module
from caffe.layer_types.augment import (
    DEGRADATIONS,
    apply_separable_filter,
    build_blur_matrix,
    build_resampling_matrix,
    simulate_jpeg,
)
from support.net_runs import format_input_layer, format_layer, get_net_error, write_net

BLACK = np.array([-0.7, -0.8, -1.0], np.float32)[:, None, None]


@pytest.fixture(autouse=True)
def random_seed():
    caffe.set_random_seed(0)


@pytest.fixture
def augment(tmp_path):
    def run_augment(settings, images, phase=caffe.TRAIN):
        text = format_layer("Augment", "x", "y", f"augment_param {{ black: [-0.7, -0.8, -1] {settings} }}")
        net = caffe.Net(write_net(tmp_path, format_input_layer(x=images.shape) + text), phase)
        return net.forward(x=images.astype(np.float32))["y"]

    return run_augment


def draw_images(image_count=200, height=10, width=12):
    return np.random.default_rng(0).uniform(0.1, 1, (image_count, 3, height, width)).astype(np.float32)


def test_augment_is_identity_by_default_and_in_test_phase(augment):
    np.testing.assert_allclose(augment("", draw_images()), draw_images(), atol=1e-5)
    assert np.array_equal(augment("rotation: 30 erase: 1 grey: 1", draw_images(), caffe.TEST), draw_images())


def test_augment_mirrors_half_of_images(augment):
    images = draw_images()
    result = augment("mirror: true", images)
    mirrored, unchanged = (np.abs(result - x).max((1, 2, 3)) < 1e-4 for x in (images[..., ::-1], images))
    assert (mirrored ^ unchanged).all()
    assert 70 < mirrored.sum() < 130


@pytest.mark.parametrize(
    ("settings", "angle", "radius", "offset"),
    [("rotation: 20", 20, 0, 0), ("zoom: 0.2", 0, 0.2, 0), ("shift: 0.1", 0, 0, 0.1)],
)
def test_augment_warp_spans_configured_range(augment, settings, angle, radius, offset):
    """Check the warp range on a non-square image, on which a rotation must also preserve distances."""
    images = np.zeros((300, 3, 40, 60), np.float32)
    images[:, 0, 18:22, 18:22] = images[:, 1, 18:22, 38:42] = 1
    result = augment(settings, images)[:, :2]
    rows, columns = np.mgrid[:40, :60]
    left, right = ((result * (columns + 1j * rows)).sum((2, 3)) / result.sum((2, 3))).T
    shift = (left + right) / 2 - (29.5 + 19.5j)
    for values, half_width, tolerance in (
        (np.angle(right - left, deg=True), angle, 1),
        (np.abs(right - left) / 20 - 1, radius, 0.02),
        (shift.real / 60, offset, 0.005),
        (shift.imag / 40, offset, 0.005),
    ):
        assert [values.min(), values.max()] == pytest.approx([-half_width, half_width], abs=tolerance)


def test_augment_greyscale_matches_opencv(augment):
    for image, result in zip(draw_images(5), augment("grey: 1 tint: 0.3", draw_images(5) + BLACK) - BLACK, strict=True):
        grey = cv2.cvtColor(image.transpose(1, 2, 0), cv2.COLOR_BGR2GRAY)
        np.testing.assert_allclose(result, np.stack([grey] * 3), atol=1e-5)


def test_augment_scales_brightness_relative_to_black_level_and_contrast_relative_to_mean(augment):
    images = draw_images()[:, :1].repeat(3, 1)
    mean = images.mean((1, 2, 3), keepdims=True)
    for settings, centre in (("brightness: 0.3", 0), ("contrast: 0.3", mean)):
        result = augment(settings, images + BLACK) - BLACK
        gain = result.std((1, 2, 3), keepdims=True) / images.std((1, 2, 3), keepdims=True)
        np.testing.assert_allclose(result, centre + gain * (images - centre), atol=1e-4)
        assert [gain.min(), gain.max()] == pytest.approx([0.7, 1.3], abs=0.02)


def test_augment_erases_one_rectangle(augment):
    erased = augment("erase: 0.5", draw_images(height=20, width=20)) == 0
    assert (erased == erased.any((1, 2), keepdims=True) & erased.any((1, 3), keepdims=True)).all()
    assert 70 < erased.any((1, 2, 3)).sum() < 130


@pytest.mark.parametrize(
    ("shape", "settings", "expected_text"),
    [
        ((2, 2, 4, 4), "", "expected (N, 1 or 3, H, W)"),
        ((2, 3, 4, 4), "erase: 50", "probability"),
        ((2, 3, 4, 4), "zoom: 1", "zoom"),
    ],
)
def test_augment_rejects_invalid_settings(tmp_path, shape, settings, expected_text):
    text = format_input_layer(x=shape) + format_layer("Augment", "x", "y", f"augment_param {{ {settings} }}")
    assert expected_text in get_net_error(tmp_path, text)


def draw_grey_levels(image_count=2, height=24, width=36):
    return np.random.default_rng(0).uniform(50, 200, (image_count, 3, height, width)).astype(np.float32)


def apply_filters(images, build_matrix, strengths):
    matrices = [build_matrix(size, torch.tensor(strengths)) for size in images.shape[2:]]
    return apply_separable_filter(torch.from_numpy(images), *matrices).numpy()


def test_blur_matches_gaussian_filter_in_interior():
    images = draw_grey_levels()
    unchanged, blurred = apply_filters(images, build_blur_matrix, [0, 1.5])
    expected = scipy.ndimage.gaussian_filter(images[1], (0, 1.5, 1.5), truncate=6)
    np.testing.assert_allclose(unchanged, images[0], atol=1e-4)
    np.testing.assert_allclose(blurred[:, 8:-8, 8:-8], expected[:, 8:-8, 8:-8], atol=1e-2)


@pytest.mark.parametrize("factor", [1.0, 1.5, 4.0])
def test_resampling_matches_opencv_resize(factor):
    images = draw_grey_levels(image_count=1)
    small = cv2.resize(images[0].transpose(1, 2, 0), None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    expected = cv2.resize(small, (36, 24), interpolation=cv2.INTER_LINEAR).transpose(2, 0, 1)
    np.testing.assert_allclose(apply_filters(images, build_resampling_matrix, [factor])[0], expected, atol=1e-2)


def test_simulate_jpeg_quantises_luma_blocks():
    images = draw_grey_levels()
    unchanged, compressed = simulate_jpeg(torch.from_numpy(images), torch.tensor([0.0, 10.0])).numpy()
    assert np.array_equal(unchanged, images[0])
    frequencies = np.add.outer(np.arange(8), np.arange(8))
    before, after = (
        scipy.fft.dctn(cv2.cvtColor(image.transpose(1, 2, 0).copy(), cv2.COLOR_BGR2GRAY)[8:16, 16:24], norm="ortho")
        / (10 + 5 * frequencies)
        for image in (images[1], compressed)
    )
    np.testing.assert_allclose(after, before.round(), atol=1e-3)


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_degradation_changes_configured_fraction_of_images(name, tmp_path):
    images = draw_grey_levels(image_count=400, height=48, width=48)
    text = format_input_layer(x=images.shape) + format_layer("Augment", "x", "y", f"augment_param {{ {name}: 0.5 }}")
    result = caffe.Net(write_net(tmp_path, text), caffe.TRAIN).forward(x=images)["y"]
    changed_fraction = np.mean(np.abs(result - images).max((1, 2, 3)) > 0.01)
    assert np.isfinite(result).all() and 0.3 < changed_fraction < 0.58  # the weakest blurs change nothing


def test_degradations_of_selected_images_equal_those_of_whole_batch(augment, monkeypatch):
    settings = " ".join(f"{name}: 0.4" for name in DEGRADATIONS if name != "compression")
    actual = augment(settings, draw_grey_levels(image_count=40))
    caffe.set_random_seed(0)
    monkeypatch.setattr(augment_module, "_apply_to_selection", lambda degrade, images, _, *rest: degrade(images, *rest))
    np.testing.assert_allclose(actual, augment(settings, draw_grey_levels(image_count=40)), atol=1e-3)


def test_degradations_accept_batch_without_selected_images(augment):
    settings = " ".join(f"{name}: 1e-9" for name in DEGRADATIONS)
    np.testing.assert_allclose(augment(settings, draw_images(3)), draw_images(3), atol=1e-5)


def test_occlusion_draws_one_grey_bar(augment):
    images = draw_images(height=40, width=40)
    levels = []
    for image, result in zip(images, augment("occlusion: 1 grey_level: 0.01", images), strict=True):
        is_changed = np.abs(result - image).max(0) > 1e-4
        height, width = is_changed.any(1).sum(), is_changed.any(0).sum()
        assert 4 <= height <= 14 and 16 <= width <= 40 and is_changed.sum() == height * width
        covered = (result - BLACK)[:, is_changed] / 0.01
        assert np.ptp(covered) < 1e-3
        levels.append(covered.mean())
    assert -1e-3 < min(levels) < 5 and 250 < max(levels) < 255.001


def test_overlay_blends_one_grey_into_part_of_each_image(augment):
    images = draw_images(image_count=50, height=48, width=48)
    covered_fractions = []
    for image, result in zip(images, augment("overlay: 1 grey_level: 0.01", images), strict=True):
        is_changed = np.abs(result - image).max(0) > 1e-5
        before, after = ((pixels - BLACK)[:, is_changed].ravel() for pixels in (image, result))
        slope, intercept = np.polyfit(before, after, 1)
        np.testing.assert_allclose(after, slope * before + intercept, atol=1e-4)
        assert 0.3 <= slope < 1
        covered_fractions.append(is_changed.mean())
    assert 0.15 < np.mean(covered_fractions) < 0.3  # P(|z| < 0.3) is 0.24
