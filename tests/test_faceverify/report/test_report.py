"""Content, escaping, charts and error analysis of the HTML report."""

import base64
import hashlib
import os
import re
import shutil
import subprocess
from dataclasses import replace
from itertools import combinations
from statistics import NormalDist

import cv2
import numpy as np
import pytest

from faceverify.errors import InputError
from faceverify.evaluation.metrics import Roc
from faceverify.images import read_image
from faceverify.report import Metric, Photos, Report, Result, Table, charts, duplicates, write_report
from faceverify.report.error_analysis import find_mislabelled_pairs, select_mislabelled_examples, summarize_errors
from faceverify.report.text_tables import format_percent
from support.report_pages import ReportPage

MARKUP = "\"'><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7 * 7 }}&amp;<!--"


def score_all_pairs(identity_count=12, image_count=6, separation=8.0, seed=0, mislabelled=()):
    """Return a Result with all pairs of `identity_count` identities with `image_count` images each.

    Scores have unit normal noise from `seed`, and the class means differ by `separation`. The true identity of an image
    in `mislabelled` is its label + 1.
    """
    label = np.repeat(np.arange(identity_count), image_count)
    true_label = label + np.isin(np.arange(len(label)), mislabelled)
    first, second = np.triu_indices(len(label), 1)
    score = np.random.default_rng(seed).normal(separation * (true_label[first] == true_label[second]))
    return Result("Pairs", [], first, second, label[first] == label[second], score, separation / 2)


def create_texture(name):
    seed = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:4])
    return cv2.resize(np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8), (64, 64))


@pytest.fixture
def render_page(tmp_path):
    def render_page(results, report_images=None, **fields):
        report_images = report_images or Photos([f"p{n // 6}/{n}.jpg" for n in range(72)], create_texture)
        write_report(replace(Report("Title", "Summary.", report_images, results), **fields), tmp_path / "report.html")
        return ReportPage(tmp_path / "report.html")

    return render_page


def render_with_text(render_page, text):
    result = replace(
        score_all_pairs(separation=2), title=text, caption=text, metrics=[Metric(text, 0.5, (0.4, 0.6), text)]
    )
    report_images = Photos([f"{text}{n}" for n in range(72)], create_texture, text, [text], text)
    table = Table(text, [text], [[text]], text)
    return render_page([result], report_images, title=text, summary=text, cautions=[text], notes=[text], tables=[table])


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (MARKUP, MARKUP),
        (os.fsdecode(b"caf\xe9"), r"caf\xe9"),
        ("a\u202egpj.exe\u200f", r"a\u202egpj.exe\u200f"),
        ("two\nlines\0", r"two\nlines\x00"),
        ("محمد Zoë 李\u200c", "محمد Zoë 李\u200c"),
    ],
)
def test_report_escapes_text_in_every_field(render_page, text, expected_text):
    baseline = render_with_text(render_page, ("NAME" + "/" * text.count("/")).ljust(len(text), "_"))
    page = render_with_text(render_page, text)
    assert [(tag, list(values)) for tag, values in page.tags] == [(tag, list(values)) for tag, values in baseline.tags]
    assert page.text.count(expected_text) == baseline.text.count("NAME") > 40
    assert page.get_attribute_values("img", "alt")[-1] == f"The face in {expected_text}"


def test_report_references_no_external_resources(render_page):
    page = render_with_text(render_page, "name")
    urls = [value for _, values in page.tags for name, value in values.items() if name in ("src", "href")]
    assert urls and all(url.startswith(("data:", "#")) for url in urls)
    ids = {values.get("id") for _, values in page.tags}
    assert {url[1:] for url in urls if url[0] == "#"} <= ids
    assert not any(tag == "script" or "style" in values for tag, values in page.tags)
    digest = base64.b64encode(hashlib.sha256(page.style.encode()).digest()).decode()
    assert page.get_attribute_values("meta", "content")[0].startswith(
        f"default-src 'none'; img-src data:; style-src 'sha256-{digest}';"
    )
    assert "contains face images" in page.text


def test_report_bounds_file_size_and_crop_count(render_page):
    cropped_names = []

    def crop_large_face(name):
        cropped_names.append(name)
        return cv2.resize(create_texture(name), (900, 600))

    names = [f"{'long' * 1000}{n}" for n in range(1000)]
    long_lines = [f"{n} {'x' * 5000}" for n in range(500)]
    report_images = Photos(
        names, crop_large_face, missed=names, vectors=np.random.default_rng(0).normal(size=(1000, 200))
    )
    page = render_page(
        [score_all_pairs(200, 5, separation=3)],
        report_images,
        notes=long_lines,
        tables=[Table("T", ["H"], [long_lines[:1]] * 500)],
    )
    assert len(cropped_names) == len(set(cropped_names)) < 120 and page.size < 2_500_000
    assert {image.shape for image in page.images} == {(117, 176, 3)}
    assert page.text.count("And 400 more.") == 2 and "found no face: 1,000." in page.text


def test_report_matches_each_face_with_its_name(render_page):
    page = render_page([score_all_pairs(separation=2)])
    assert len(page.images) == 36
    for alt, image in zip(page.get_attribute_values("img", "alt"), page.images, strict=True):
        assert cv2.PSNR(image, create_texture(alt.removeprefix("The face in "))) > 30


def test_report_omits_only_unreadable_images(render_page):
    def crop_face(name):
        if name == "missing":
            raise InputError("missing: No such file")
        return create_texture(name)

    page = render_page([], Photos(["a"], crop_face, missed=["missing", "a"]))
    assert len(page.images) == 1 and "Cannot be read" in page.text and "The first: missing: No such file" in page.text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("same", "score", "threshold", "expected_text"),
    [
        ([1, 0], [0.9, 0.1], 0.5, "accepted 0 of 1 "),
        ([1, 0], [0.1, 0.9], 0.5, "accepted 1 of 1 "),
        ([1, 0, 0], [0.0, 0.0, 0.0], 0.0, "accepted 2 of 2 "),
        ([1, 0], [0.9, 0.1], np.inf, "rejected 1 of 1 "),
        ([1, 1], [0.9, 0.1], 0.5, "There are no curves"),
        ([], [], 0.5, "There are no curves"),
    ],
)
def test_report_renders_finite_paths_for_degenerate_scores(render_page, same, score, threshold, expected_text):
    first = np.arange(len(same))
    page = render_page([Result("R", [], first, first + 1, np.array(same, bool), np.array(score), threshold)])
    assert expected_text in page.text and not re.search("nan|inf", " ".join(page.get_attribute_values("path", "d")))


@pytest.mark.parametrize("seed", range(3))
def test_summarize_errors_matches_reference_implementation(seed):
    result = score_all_pairs(separation=2, seed=seed)
    thresholds = np.random.default_rng(seed).choice([0.8, 1.2], len(result.score))
    result = replace(result, threshold=thresholds)
    rows = list(zip(result.first, result.second, result.same, result.score, thresholds, strict=True))
    for is_genuine in (True, False):
        misclassified = [
            (-abs(s - t), a, b) for a, b, same, s, t in rows if same == is_genuine and (s >= t) != is_genuine
        ]
        expected, seen = [], []
        for _, a, b in sorted(misclassified):
            if seen.count(a) < 2 and seen.count(b) < 2:
                expected.append((a, b))
                seen += [a, b]
        errors = summarize_errors(result, is_genuine)
        assert (errors.error_count, errors.pair_count) == (len(misclassified), 180 if is_genuine else 2376)
        assert [(pair.first_index, pair.second_index) for pair in errors.examples] == expected[:9]


def test_summarize_errors_deduplicates_repeated_pairs():
    result = Result("R", [], np.array([0, 1]), np.array([1, 0]), np.ones(2, bool), np.zeros(2), 0.5)
    errors = summarize_errors(result, is_genuine=True)
    assert (errors.error_count, len(errors.examples)) == (2, 1)


def parse_vertices(path):
    return np.array([point.split(",") for point in path[1:].split()], float)


def create_axis_reader(axis, length, is_horizontal, transform):
    """Return a function from SVG coordinates on `axis` to values after `transform`.

    It interpolates between two tick labels of `axis.compute_ticks(length, is_horizontal)`.
    """
    (low, low_value), *_, (high, high_value) = (
        (offset, label) for offset, label in axis.compute_ticks(length, is_horizontal) if label
    )
    low_value, high_value = transform(float(low_value) / 100), transform(float(high_value) / 100)
    return lambda offset: (
        low_value + ((offset if is_horizontal else length - offset) - low) * (high_value - low_value) / (high - low)
    )


def test_roc_and_det_charts_match_binormal_model():
    same = np.arange(400_000) % 2 == 0
    normal = NormalDist()
    score = np.random.default_rng(0).normal(2.0 * same)
    result = Result("R", [], same, same, same, score, 1.0)
    roc = Roc.from_scores(score, same)
    det = charts.build_det_chart(roc, result, normal.cdf(-0.5), normal.cdf(-1.5))
    x, y = (
        create_axis_reader(det.x, charts.WIDTH, True, normal.inv_cdf),
        create_axis_reader(det.y, charts.HEIGHT, False, normal.inv_cdf),
    )
    left, top = parse_vertices(det.paths["curve"]).T
    measured = (x(left) > -2.5) & (y(top) > -2.5)
    assert 100 < measured.sum() < len(left) < 2500
    assert np.allclose(x(left)[measured] + y(top)[measured], -2, atol=0.06)
    assert (x(det.point[0]), y(det.point[1])) == pytest.approx((-0.5, -1.5), abs=0.01)

    chart = charts.build_roc_chart(roc, result, 0.1, 0.2)
    x, y = (
        create_axis_reader(chart.x, charts.WIDTH, True, np.log),
        create_axis_reader(chart.y, charts.HEIGHT, False, float),
    )
    points = [(np.exp(x(left)), y(top)) for left, top in parse_vertices(chart.paths["curve"])]
    residuals = [tar - normal.cdf(normal.inv_cdf(far) + 2) for far, tar in points if 0.005 < far < 0.9]
    assert len(residuals) > 100 and np.abs(residuals).max() < 0.015
    assert (np.exp(x(chart.point[0])), y(chart.point[1])) == pytest.approx((0.1, 0.8), abs=0.002)


def test_histograms_are_normalized_and_centered_on_class_means():
    chart = charts.build_histogram_chart(score_all_pairs(40, separation=4))
    x = create_axis_reader(chart.x, charts.WIDTH, True, lambda score: 100 * score)
    y = create_axis_reader(chart.y, charts.HEIGHT, False, float)
    for name, mean in (("different", 0), ("same", 4)):
        left, top = parse_vertices(chart.paths[name]).T
        bars = np.diff(left) > 0
        fractions, centers = y(top[1:][bars]), x((left[1:] + left[:-1])[bars] / 2)
        assert fractions.sum() == pytest.approx(1, abs=0.01) and fractions @ centers == pytest.approx(mean, abs=0.15)
    assert x(parse_vertices(chart.paths["threshold"])[:, 0]) == pytest.approx([2, 2], abs=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_mislabelled_examples_rank_injected_label_errors_first(seed):
    result = score_all_pairs(seed=seed, mislabelled=(7, 40))
    examples = select_mislabelled_examples(result, find_mislabelled_pairs(result))
    assert {pair.first_index for pair, _ in examples[:2]} == {7, 40}
    assert min(pair_count for _, pair_count in examples[:2]) >= 6 and len(examples) == 2


def test_find_mislabelled_pairs_detects_outlier_image():
    result = score_all_pairs(40, 10, separation=2.5)
    has_outlier = result.same & ((result.first == 33) | (result.second == 33))
    result = replace(result, score=np.where(has_outlier, -0.5, result.score))
    assert np.array_equal(find_mislabelled_pairs(result), np.flatnonzero(has_outlier))


@pytest.mark.parametrize("seed", range(5))
def test_find_mislabelled_pairs_ignores_errors_from_score_noise(seed):
    weak = score_all_pairs(40, separation=1.5, seed=seed)
    assert find_mislabelled_pairs(weak) is None
    assert find_mislabelled_pairs(replace(weak, score=np.exp(weak.score), threshold=np.exp(weak.threshold))) is None
    assert len(find_mislabelled_pairs(score_all_pairs(40, separation=5, seed=seed))) <= 3


def test_find_duplicates_distinguishes_duplicates_from_same_identity_images(faces):
    images = {file.name: read_image(file)[60:190, 60:190] for file in sorted(faces.glob("lfw-mini/lfw/*/*.jpg"))[:40]}
    names = list(images)
    _, jpeg = cv2.imencode(".jpg", images[names[3]][4:-2, 3:], [cv2.IMWRITE_JPEG_QUALITY, 50])
    images["duplicate"] = cv2.imdecode(jpeg, cv2.IMREAD_COLOR)
    vectors = np.stack([cv2.resize(image, (8, 8), interpolation=cv2.INTER_AREA).ravel() for image in images.values()])
    report_images = Photos(list(images), people=[name[:-9] for name in images], vectors=vectors)
    (duplicate,) = duplicates.find_duplicates(report_images, [], images.get).examples
    assert {duplicate.first_index, duplicate.second_index} == {3, 40} and duplicate.is_same_identity is False

    first, second = np.array([[0, 3, 40, 5], [1, 40, 3, 5]])
    scored = Result("R", [], first, second, np.ones(4, bool), np.arange(4.0), 0)
    expected = duplicates.DuplicateSummary(2, 1, [duplicates.DuplicatePair(3, 40, None)])
    assert duplicates.find_duplicates(Photos(list(images)), [scored], images.get) == expected


@pytest.mark.parametrize("comparisons", [duplicates.MAX_COMPARISONS, 1])
def test_find_duplicates_ranks_equal_vectors_first(monkeypatch, comparisons):
    monkeypatch.setattr(duplicates, "MAX_COMPARISONS", comparisons)
    vectors = np.random.default_rng(0).normal(size=(3000, 100))
    vectors[[2999, 1500, 700]] = vectors[0]
    report_images = Photos(list(map(str, range(3000))), vectors=vectors)
    examples = duplicates.find_duplicates(
        report_images, [], lambda name: create_texture(str(vectors[int(name), 0]))
    ).examples
    assert len(examples) == 3
    index_pairs = {tuple(sorted((pair.first_index, pair.second_index))) for pair in examples}
    assert index_pairs <= set(combinations([0, 700, 1500, 2999], 2))


def test_format_percent_keeps_significant_digits_of_rare_rates():
    assert list(map(format_percent, (0, 0.5, 3.1e-6, 0.99987, 1))) == [
        "0.00%",
        "50.00%",
        "0.00031%",
        "99.987%",
        "100.00%",
    ]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_chromium_applies_style_without_policy_violations(render_page, tmp_path):
    render_with_text(render_page, MARKUP)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync enable-logging=stderr window-size=1200,2400"
    if os.geteuid() == 0:
        flags += " no-sandbox"
    files = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'screenshot.png'}"]
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), *files, (tmp_path / "report.html").as_uri()]
    process = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert "CONSOLE" not in process.stderr
    assert (read_image(tmp_path / "screenshot.png") == (0xB2, 0x72, 0)).all(axis=2).sum() > 300  # the curves' blue
