"""The eval commands with --model and --weights."""

import json
import pickle
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe
from faceverify import images
from faceverify.cli import main
from faceverify.config import Preprocessing
from faceverify.datasets.pair_sets import cacd
from faceverify.datasets.pair_sets.pair_set import Pair, PairSet
from faceverify.evaluation.scores import load_scores
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.report import evaluation_content, evaluation_outputs
from faceverify.storage.features import Features
from support.image_datasets import SMALL_NET, write_image_directory, write_random_image
from support.report_pages import ReportPage

LFW_PAIRS = "2 2\nA 1 2\nB 1 2\nA 1 B 1\nA 2 B 2\nC 1 2\nD 1 2\nC 1 D 1\nC 2 D 2\n"


@pytest.fixture(scope="module")
def model_options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    main(["make_nets", "--out", str(directory), *SMALL_NET])
    caffe_net = caffe.Net(str(directory / "cbvgg_deploy.prototxt"), caffe.TEST)
    rng = np.random.default_rng(0)
    for weights, _ in caffe_net.params.values():
        weights.data[...] = rng.normal(size=weights.data.shape) * (2 / weights.data[0].size) ** 0.5
    caffe_net.save(str(directory / "random.caffemodel"))
    return [
        f"--model={directory}/cbvgg_deploy.prototxt",
        f"--weights={directory}/random.caffemodel",
        "--precision=float32",
    ]


@pytest.fixture
def run_eval(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation_outputs, "save_figure", lambda *_: None)  # slow, and tested elsewhere

    def run_eval(command, *options, output_name="out"):
        main([command, "--out", str(tmp_path / output_name), "--no-lmnn", *map(str, options)])
        return json.loads((tmp_path / output_name / "metrics.json").read_text())

    return run_eval


@pytest.fixture
def decode_counts(monkeypatch):
    counts = Counter()
    decode = images.decode_image

    def count_decode_calls(content, origin):
        counts[content] += 1
        return decode(content, origin)

    for module in images, evaluation_content:
        monkeypatch.setattr(module, "decode_image", count_decode_calls)
    return counts


@pytest.fixture
def lfw_directory(tmp_path):
    for seed, (name, number) in enumerate((name, number) for name in "ABCD" for number in (1, 2)):
        write_random_image(tmp_path / f"data/lfw/{name}/{name}_000{number}.jpg", seed, (250, 250) if seed else (60, 60))
    (tmp_path / "data/pairs.txt").write_text(LFW_PAIRS)
    return tmp_path / "data"


def test_eval_lfw_matches_separate_extraction_and_scoring(
    run_eval, model_options, lfw_directory, tmp_path, decode_counts
):
    main(
        ["extract_features", "--images", str(lfw_directory), "--out", str(tmp_path / "f.npz"), *map(str, model_options)]
    )
    decode_counts.clear()
    (lfw_directory / "lfw/A/A_0003.jpg").write_bytes(b"corrupt, but in no pair")
    direct = run_eval("eval_lfw", "--data", lfw_directory, "--no-report", *model_options)
    assert list(decode_counts.values()) == [1] * 8 and direct["LFW"]["features"]["crops"] == 10
    saved, extracted = Features.load(tmp_path / "out/features.npz"), Features.load(tmp_path / "f.npz")
    assert saved.paths == extracted.paths and np.array_equal(saved.blobs["fc7"], extracted.blobs["fc7"])
    assert run_eval("eval_lfw", "--data", lfw_directory, "--features", tmp_path / "out/features.npz") == direct
    (lfw_directory / "lfw").rename(lfw_directory / "lfw_funneled")
    assert run_eval("eval_lfw", "--data", lfw_directory, *model_options)["LFW"]["folds"] == direct["LFW"]["folds"]


def test_eval_lfw_counts_detector_misses_and_scores_their_pairs(
    run_eval, model_options, lfw_directory, faces, capsys, tmp_path
):
    for index, image in enumerate(sorted(lfw_directory.glob("lfw/*/*.jpg"))):
        image.write_bytes((faces / f"orl/s{index + 1}/1.pgm").read_bytes())
    Image.fromarray(np.tile(images.read_image(faces / "orl/s1/1.pgm"), (1, 2, 1))).save(
        lfw_directory / "lfw/A/A_0001.jpg"
    )
    Image.new("RGB", (250, 250), "grey").save(lfw_directory / "lfw/D/D_0002.jpg")
    result = run_eval("eval_lfw", "--data", lfw_directory, *model_options)["LFW"]
    assert (result["pairs"], result["face_crops"]) == (8, {"detected": 7, "missed": 1})
    output = capsys.readouterr().out
    assert "8 extracted images: 7 found by the detector, 1 missed by the detector and" in output
    assert "central one was taken: 1." in output
    assert Features.load(tmp_path / "out/features.npz").provenance["missed"] == ["lfw/D/D_0002.jpg"]
    assert "D_0002" not in json.dumps(result)
    page = ReportPage(tmp_path / "out/report.html")
    assert "found no face: 1. Each was cropped to a fixed box instead, and scored. D/D_0002.jpg" in page.text


def test_eval_preserves_results_of_other_benchmarks(run_eval, model_options, lfw_directory, tmp_path):
    def assert_rejected(message, *command, output_name):
        before = {file: file.read_bytes() for file in (tmp_path / output_name).iterdir()}
        with pytest.raises(SystemExit, match=f"contains the results of {message}; choose another --out"):
            run_eval(*command, output_name=output_name)
        assert {file: file.read_bytes() for file in (tmp_path / output_name).iterdir()} == before

    missing_model = ["--model", "absent", "--weights", "absent"]
    run_eval("eval_lfw", "--data", lfw_directory, "--crops", 1, *model_options, output_name="lfw")
    run_eval("eval_pairs", "--data", lfw_directory / "lfw", "--crops", 1, *model_options, output_name="custom")
    assert_rejected("LFW", "eval_pairs", "--data", lfw_directory / "lfw", *missing_model, output_name="lfw")
    assert_rejected(
        "pairs", "eval_lfw", "--data", lfw_directory, "--features", tmp_path / "lfw/features.npz", output_name="custom"
    )
    assert_rejected(
        "pairs on other images",
        "eval_pairs",
        "--data",
        write_image_directory(tmp_path / "p", [2] * 4),
        *missing_model,
        output_name="custom",
    )
    with pytest.raises(SystemExit, match="contains the results of pairs"):
        main(["eval_pairs", "--scores", str(tmp_path / "lfw"), "--out", str(tmp_path / "custom")])


def test_eval_rejects_corrupt_or_missing_image(run_eval, model_options, lfw_directory, tmp_path):
    image = lfw_directory / "lfw/D/D_0002.jpg"
    image.write_bytes(image.read_bytes()[:-500])
    with pytest.raises(SystemExit, match=r"D/D_0002\.jpg is corrupt"):
        run_eval("eval_lfw", "--data", lfw_directory, *model_options)
    image.unlink()
    with pytest.raises(SystemExit, match=r"lacks 1 of the 8 LFW images, such as lfw/D/D_0002\.jpg"):
        run_eval("eval_lfw", "--data", lfw_directory, "--model", "not opened", "--weights", "not opened")
    assert not list((tmp_path / "out").iterdir())


def test_eval_cfp_defaults_to_one_crop_and_decodes_each_image_once(run_eval, model_options, tmp_path, decode_counts):
    protocol = tmp_path / "Protocol"
    protocol.mkdir()
    for view, directory in (("F", "frontal"), ("P", "profile")):
        paths = [f"Data/Images/00{n // 2}/{directory}/0{n % 2}.jpg" for n in range(8)]
        (protocol / f"Pair_list_{view}.txt").write_text("".join(f"{n} ../{p}\n" for n, p in enumerate(paths, 1)))
        for seed, path in enumerate(paths):
            write_random_image(tmp_path / path, [seed, ord(view)])
        for fold, first in (("01", 1), ("02", 5)):
            (split := protocol / f"Split/F{view}/{fold}").mkdir(parents=True)
            (split / "same.txt").write_text(f"{first},{first + 1}")
            (split / "diff.txt").write_text(f"{first},{first + 2}")
    result = run_eval("eval_cfp", "--data", tmp_path, "--no-report", *model_options)
    assert list(decode_counts.values()) == [1] * 10 and result["FP"]["features"]["crops"] == 1
    assert run_eval("eval_cfp", "--data", tmp_path, "--crops", 10, *model_options)["FF"]["features"]["crops"] == 10
    page = ReportPage(tmp_path / "out/report.html")
    assert page.images and page.text.count("ROC curve") == 2


def test_eval_cacd_defaults_to_ten_crops(run_eval, model_options, tmp_path, monkeypatch):
    pair_list = [Pair(f"{n:04d}_0.jpg", f"{n:04d}_1.jpg", n % 2 == 0, n // 2) for n in range(4)]
    pairs = PairSet.from_pairs("CACD", pair_list, None, cacd.build_cacd_pairs().root)
    monkeypatch.setattr(cacd, "build_cacd_pairs", lambda: pairs)
    for seed, image in enumerate(pairs.images):
        write_random_image(tmp_path / "CACD_VS" / image, seed)
    for data in (tmp_path, tmp_path / "CACD_VS"):
        assert run_eval("eval_cacd", "--data", data, *model_options)["CACD"]["features"]["crops"] == 10
        assert ReportPage(tmp_path / "out/report.html").images


def test_eval_pairs_gives_same_results_for_directory_and_pair_list(run_eval, model_options, tmp_path):
    data = write_image_directory(tmp_path / "identities", [3] * 6 + [1] * 9)
    (data / "p00").rename(data / unicodedata.normalize("NFD", "Zoë 李"))
    expected = run_eval("eval_pairs", "--data", data, "--crops", 1, *model_options)
    features = tmp_path / "out/features.npz"
    assert len(Features.load(features).paths) < 27
    assert run_eval("eval_pairs", "--data", data, "--features", features, output_name="from_features") == expected
    (scores,) = load_scores(tmp_path / "out")
    rows = map("{},{},{},{}".format, scores.fold, scores.same, scores.first, scores.second)
    (tmp_path / "p.csv").write_text("\n".join(rows), encoding="utf-8")
    assert (
        run_eval("eval_pairs", "--data", data, "--pairs", tmp_path / "p.csv", "--crops", 1, *model_options) == expected
    )
    (data / "p01/0.png").unlink()
    with pytest.raises(SystemExit, match=r"p\.csv:\d+: .*identities has no p01/0\.png"):
        run_eval("eval_pairs", "--data", data, "--pairs", tmp_path / "p.csv", *model_options)


def test_eval_pairs_crops_each_packed_image_once(run_eval, model_options, tmp_path, decode_counts):
    encoded_images = [write_random_image(tmp_path / "image.png", seed, (250, 250)).read_bytes() for seed in range(20)]
    packed_images = [encoded_images[2 * fold + side] for fold in range(10) for side in (0, 0, 0, 1)]
    (bin_path := tmp_path / "lfw.bin").write_bytes(pickle.dumps((packed_images, [True, False] * 10)))
    result = run_eval("eval_pairs", "--pairs", bin_path, "--crops", 1, "--no-report", *model_options)
    assert decode_counts == Counter(encoded_images)
    crop_method_counts = Counter(
        FaceCropper(Preprocessing())(images.decode_image(content, "")).crop_method for content in encoded_images
    )
    assert [result["pairs"][key] for key in ("pairs", "face_crops", "auc")] == [20, crop_method_counts, 1]
    assert run_eval("eval_pairs", "--data", bin_path, "--features", tmp_path / "out/features.npz") == result
    uncropped_result = run_eval(
        "eval_pairs", "--data", bin_path, "--crops", 1, "--face-crop=whole", *model_options, output_name="whole"
    )
    assert uncropped_result["pairs"]["face_crops"] == {"whole": 20}
    bin_path.write_bytes(pickle.dumps(([*packed_images[:-1], packed_images[-1][:-500]], [True, False] * 10)))
    with pytest.raises(SystemExit, match="no features for 1 of the 20"):
        run_eval("eval_pairs", "--data", bin_path, "--features", tmp_path / "out/features.npz")
    with pytest.raises(SystemExit, match=r"lfw\.bin: image 00039-\w+ is corrupt"):
        run_eval("eval_pairs", "--data", bin_path, "--crops", 1, *model_options)


def test_eval_validates_input_before_loading_net(run_eval, lfw_directory):
    missing_model = ["--model", "absent", "--weights", "absent"]
    one_class = lfw_directory / "one_class.txt"
    rows = ["A/A_0001.jpg A/A_0002.jpg 1 1", "A/A_0001.jpg B/B_0002.jpg 0 1", "C/C_0001.jpg C/C_0002.jpg 1 2"]
    (lfw_directory.parent / "file").touch()
    one_class.write_text("\n".join(rows))
    for command, options, message in [
        ("eval_pairs", ["--data", lfw_directory / "lfw", "--pairs", one_class, *missing_model], "fold 2 needs both"),
        (
            "eval_lfw",
            ["--data", lfw_directory, "--out", lfw_directory.parent / "file", *missing_model],
            "not a writable directory",
        ),
        ("eval_lfw", ["--data", lfw_directory], "expected --features, or --model and --weights"),
        ("eval_lfw", ["--data", lfw_directory, *missing_model[:2]], "expected --features, or --model and --weights"),
        ("eval_lfw", ["--data", lfw_directory, "--features", "f.npz", "--crops", 10], "--crops cannot apply"),
        ("eval_cacd", missing_model, "--model needs --data"),
        ("eval_pairs", ["--pairs", one_class, *missing_model], "--model needs --data"),
        ("eval_pairs", ["--data", one_class, *missing_model], "neither a directory nor"),
        (
            "eval_pairs",
            ["--data", lfw_directory, "--pairs", Path("lfw.bin"), *missing_model],
            "pass only one of --data and --pairs",
        ),
        ("eval_pairs", ["--scores", lfw_directory, *missing_model], "accepts only --out and --no-report"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_eval(command, *options)
