"""Input validation, training-overlap exclusion and output protection of the eval commands."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe.cli import main as caffe_main
from faceverify.cli import main
from faceverify.datasets.pair_sets.cfp import read_cfp
from faceverify.evaluation.scores import load_scores
from faceverify.report import evaluation_outputs
from faceverify.storage.features import Features
from faceverify.verifier.model_directory import COMPACT_DIRECTORY
from support.image_datasets import run_prepare_data, write_image_directory, write_random_image


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluation_outputs, "save_figure", lambda *_: None)


@pytest.fixture(scope="module")
def model_options(faces, tmp_path_factory):
    """A small CB-VGG that was trained on ORL's s1 to s3, and on s4 under the name Ada Lovelace."""
    directory = tmp_path_factory.mktemp("model")
    copy_orl(faces, directory / "images", range(1, 5), image_numbers=range(1, 6))
    (directory / "images/s4").rename(directory / "images/Ada Lovelace")
    run_prepare_data(directory / "images", directory / "data", "--epochs=1", "--detector=none")
    caffe_main(["train", f"-solver={directory}/data/cbvgg_solver.prototxt"])
    weights = next(directory.glob("data/snapshots/*.caffemodel"))
    return [f"--model={directory}/data/cbvgg_deploy.prototxt", f"--weights={weights}", "--crops=1"]


def copy_orl(faces, directory, identities, image_numbers=range(5, 9)):
    for identity in identities:
        Path(directory, f"s{identity}").mkdir(parents=True)
        for name in (f"s{identity}/{number}.pgm" for number in image_numbers):
            shutil.copyfile(faces / "orl" / name, Path(directory, name))


def evaluate_pairs(*options, output_directory="out"):
    main(["eval_pairs", f"--out={output_directory}", "--no-report", *options])
    return json.loads(Path(output_directory, "metrics.json").read_text())["pairs"]


def list_scored_identities(output_directory):
    (scores,) = load_scores(Path(output_directory))
    return {image.split("/")[0] for image in (*scores.first, *scores.second)}


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_synthetic_features(identity_count, image_count, dimension_count=128, path_format="p{}/{}.png"):
    rng = np.random.default_rng(0)
    centers = np.repeat(rng.normal(size=(identity_count, dimension_count)), image_count, axis=0)
    rows = centers + rng.normal(size=centers.shape)
    paths = [path_format.format(identity, index) for identity in range(identity_count) for index in range(image_count)]
    np.savez("features.npz", paths=paths, fc6=rows, fc7=rows)
    return paths


def test_eval_excludes_training_identities_by_image_and_name(faces, model_options, capsys):
    copy_orl(faces, "images", [1, 2, 3, *range(5, 13)])  # one image of each of s1 to s3 was trained on
    copy_orl(faces, "images", [4], image_numbers=range(7, 11))
    Path("images/s4").rename("images/Ada_Lovelace")
    unseen_identities = {f"s{identity}" for identity in range(5, 13)}
    result = evaluate_pairs("--data=images", *model_options)
    assert result["training_overlap"] == {"status": "complete", "identities": 4, "excluded": True}
    assert list_scored_identities("out") == unseen_identities
    assert "excluded because the model was trained on them: 4." in capsys.readouterr().out
    assert evaluate_pairs("--features=out/features.npz", output_directory="features") == result

    evaluate_pairs("--features=out/features.npz", "--keep-training-identities", output_directory="unfiltered")
    assert len(list_scored_identities("unfiltered")) == 12
    assert "trained on 4 of these identities, so the metrics overstate" in capsys.readouterr().out


def test_eval_excludes_listed_pairs_of_training_identities(faces, model_options):
    copy_orl(faces, "images", [1, 2, *range(5, 11)])
    main(["extract_features", "--images=images", "--out=features.npz", *model_options])
    rows = []
    for fold, identities in enumerate([(1, 2), (5, 6, 7), (8, 9, 10)]):  # no pair has an image that was trained on
        rows += [f"s{identity}/6.pgm s{identity}/7.pgm 1 {fold}" for identity in identities]
        rows += [f"s{identities[0]}/6.pgm s{identity}/8.pgm 0 {fold}" for identity in identities[1:]]
    Path("pairs.txt").write_text("\n".join(rows))
    result = evaluate_pairs("--features=features.npz", "--pairs=pairs.txt")
    assert (result["pairs"], len(result["folds"]["accuracy"])) == (10, 2)
    assert list_scored_identities("out") == {f"s{identity}" for identity in range(5, 11)}


def test_eval_cfp_excludes_identity_by_listed_name(faces, model_options):
    shutil.copytree(faces / "cfp-mini", "cfp", copy_function=shutil.copyfile)
    names_path = Path("cfp/Data/list_name.txt")
    names = names_path.read_text().splitlines()
    directory_name = read_cfp(Path("cfp"))[0].images[0].partition("/")[0]
    names[int(directory_name) - 1] = "Ada Lovelace"
    names_path.write_text("\n".join(names))
    main(["eval_cfp", "--data=cfp", "--out=out", "--no-report", "--pca=0", "--no-lmnn", *model_options])
    for scores in load_scores(Path("out")):
        assert scores.details["training_overlap"] == {"status": "complete", "identities": 1, "excluded": True}
        assert not any(image.startswith(f"{directory_name}/") for image in (*scores.first, *scores.second))


def test_eval_rejects_set_of_mostly_training_identities(faces, model_options):
    copy_orl(faces, "images", [1, 2, 3, 5])
    with pytest.raises(SystemExit, match="trained on 3 of the 4 identities"):
        evaluate_pairs("--data=images", *model_options)
    assert read_files("out") == {}
    copy_orl(faces, "unseen", range(5, 9))
    assert evaluate_pairs("--data=unseen", *model_options)["training_overlap"]["identities"] == 0


@pytest.mark.parametrize(
    ("identity_count", "image_count", "skipped"),
    [(4, 2, ["lmnn", "pca"]), (10, 10, ["lmnn", "pca"]), (60, 2, ["lmnn", "pca"]), (30, 10, ["lmnn"]), (40, 10, [])],
)
def test_eval_skips_pca_and_lmnn_on_small_sets(identity_count, image_count, skipped, capsys):
    write_synthetic_features(identity_count, image_count)
    result = evaluate_pairs("--features=features.npz")
    assert list(result["skipped"]) == skipped
    assert (result["settings"]["pca"] == 0, result["settings"]["lmnn"]) == ("pca" in skipped, "lmnn" not in skipped)
    assert capsys.readouterr().out.count("skipped, as it needs 25 identities") == len(skipped)


def test_eval_defaults_to_plain_cosine_for_ten_identities(faces):
    copy_orl(faces, "images", range(1, 11))
    files = [f"--model={COMPACT_DIRECTORY}/deploy.prototxt", f"--weights={COMPACT_DIRECTORY}/weights.caffemodel"]
    main(["extract_features", "--images=images", "--out=with_provenance.npz", *files])
    features = Features.load("with_provenance.npz")
    np.savez("bare.npz", paths=features.paths, **features.blobs)
    result = evaluate_pairs("--features=bare.npz")
    assert result["accuracy"] > 0.95
    assert result["folds"] == evaluate_pairs("--features=bare.npz", "--pca=0", "--no-lmnn")["folds"]
    assert evaluate_pairs("--features=bare.npz", "--pca=5")["fits"][0]["dimensions"] == 5


@pytest.mark.parametrize("path_format", ["p{}/{}.png", "{}_{}.png"])
@pytest.mark.parametrize("is_dense", [False, True])
def test_eval_rejects_inverted_labels(path_format, is_dense):
    paths = np.reshape(write_synthetic_features(40, 4, path_format=path_format), (40, 4))
    rng = np.random.default_rng(0)
    same_pairs = [(images[0], images[1]) for images in paths]
    different_pairs = [(paths[index, 2], paths[index ^ 1, 3]) for index in range(40)]
    if is_dense:
        different_pairs += [tuple(paths[rng.choice(40, 2, replace=False), rng.integers(4, size=2)]) for _ in range(400)]
    for same_label in (0, 1):
        rows = [f"{first} {second} {same_label}" for first, second in same_pairs]
        rows += [f"{first} {second} {1 - same_label}" for first, second in different_pairs]
        Path(f"same_is_{same_label}.txt").write_text("\n".join(rows))
    with pytest.raises(SystemExit, match=r"labels look inverted.* 1 must mean the same person"):
        evaluate_pairs("--features=features.npz", "--pairs=same_is_0.txt")
    assert evaluate_pairs("--features=features.npz", "--pairs=same_is_1.txt")["auc"] > 0.99


def test_eval_rejects_features_with_mismatched_image_digests(model_options):
    write_image_directory(Path("images"), [3] * 6)
    main(["extract_features", "--images=images", "--out=features.npz", *model_options])
    shutil.copytree("images", "copy")
    expected = evaluate_pairs("--features=features.npz", "--data=images")
    assert evaluate_pairs("--features=features.npz", "--data=copy") == expected
    write_random_image(Path("copy/p03/1.png"), seed=99)
    with pytest.raises(SystemExit, match=r"other images: the content of 1 of the 18 .* copy/p03/1\.png"):
        evaluate_pairs("--features=features.npz", "--data=copy")


def test_eval_and_extraction_preserve_outputs_of_other_runs(model_options):
    write_image_directory(Path("images"), [3] * 6 + [1] * 30)
    shutil.copytree("images", "other_images")
    other_weights = f"--weights={shutil.copyfile(model_options[1].removeprefix('--weights='), 'other.caffemodel')}"
    main(["extract_features", "--images=images", "--out=full/features.npz", *model_options, "--crops=2"])
    evaluate_pairs("--features=full/features.npz", output_directory="full")
    evaluate_pairs("--data=images", *model_options)
    Path("figure").mkdir()
    Path("figure/roc.png").write_bytes(b"the user's figure")
    extraction = ["extract_features", "--images=images", *model_options]
    before = read_files(".")
    for command, message in [
        (["eval_pairs", "--out=out", "--features=full/features.npz"], "contains another run's features"),
        (["eval_pairs", "--out=out", "--scores=full"], "contains another run's features"),
        (["eval_pairs", "--out=out", "--data=other_images", *model_options], "not an earlier result"),
        (["eval_pairs", "--out=out", "--data=images", *model_options, other_weights], "not an earlier result"),
        (["eval_pairs", "--out=full", "--data=images", *model_options], "not an earlier result"),
        (["eval_pairs", "--out=figure", "--features=full/features.npz"], r"roc\.png is not an eval command's output"),
        ([*extraction, "--out=images/p00/0.png"], "is an input"),
        ([*extraction, "--out=other.caffemodel"], "not an earlier result"),
        ([*extraction, "--out=full/features.npz", other_weights], "not an earlier result"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(command)
        assert read_files(".") == before
    assert evaluate_pairs("--data=images", *model_options, "--crops=2")["features"]["crops"] == 2
    assert evaluate_pairs("--scores=out/scores.npz")["features"]["crops"] == 2


def test_eval_archives_results_of_different_features():
    paths = [f"p{identity}/{index}.png" for identity in range(8) for index in range(4)]
    for seed, name in enumerate("ab"):
        rng = np.random.default_rng(seed)
        rows = rng.normal(size=(8, 16)).repeat(4, 0) + rng.normal(size=(32, 16))
        np.savez(f"{name}.npz", paths=paths, fc6=rows, fc7=rows)
    first_metrics = evaluate_pairs("--features=a.npz")
    evaluate_pairs("--features=a.npz")
    first_files = read_files("out")
    assert not Path("out/earlier-1").exists()
    assert evaluate_pairs("--features=b.npz") != first_metrics
    for name in ("metrics.json", "scores.npz"):
        assert Path("out/earlier-1", name).read_bytes() == first_files[Path("out", name)]


def test_extraction_distinguishes_weights_with_same_relative_path(model_options, tmp_path, monkeypatch):
    def extract_features_in(directory):
        monkeypatch.chdir(tmp_path / directory)
        main(["extract_features", "--images=../images", "--out=../features.npz", *model_options, "--weights=weights"])
        return Features.load("../features.npz").provenance["weights_sha256"]

    write_image_directory(Path("images"), [2])
    net = caffe.Net(model_options[0].removeprefix("--model="), caffe.TEST)
    for directory in ("first", "second"):
        net.params["fc7"][1].data[...] += 1
        net.save(f"{directory}/weights")
    first_sha256 = extract_features_in("first")
    with pytest.raises(SystemExit, match="not an earlier result"):
        extract_features_in("second")
    (tmp_path / "first").rename(tmp_path / "moved")
    assert extract_features_in("moved") == first_sha256
    shutil.copyfile("../second/weights", "weights")  # simulates retraining
    assert extract_features_in("moved") != first_sha256


def test_prepare_data_prints_runnable_extraction_command(capsys):
    run_prepare_data(write_image_directory(Path("images"), [3] * 3), Path("data"), "--detector=none")
    command = next(line for line in capsys.readouterr().out.splitlines() if "faceverify extract_features" in line)
    for net in ("cbvgg", "vgg"):
        arguments = command.replace("cbvgg", net).replace("TEST_IMAGES", "images").split()[1:]
        values = dict(itertools.pairwise(arguments))
        caffe.Net(values["--model"], caffe.TEST).save(values["--weights"])
        main(arguments)
    assert len(list(Path("data").glob("*.npz"))) == 2


def test_eval_warns_when_threshold_was_calibrated_on_same_directory(faces, capsys):
    copy_orl(faces, "calibration", range(1, 5))
    copy_orl(faces, "unseen", range(5, 9))
    main(["fit", "calibration", "--out=verifier", "--calibrate-only", "--no-report"])
    for directory, expected in (("calibration", True), ("unseen", False)):
        result = evaluate_pairs(f"--data={directory}", "--verifier=verifier", output_directory=f"{directory}-out")
        assert result["deployed"]["is_calibration_set"] is expected
        assert ("threshold was set on this directory" in capsys.readouterr().out) is expected


def test_failed_eval_preserves_earlier_results(model_options, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    write_image_directory(Path("images"), [3] * 6)
    evaluate_pairs("--data=images", *model_options)
    before = read_files("out")
    monkeypatch.setattr(evaluation_outputs, "save_figure", raise_disk_full)
    with pytest.raises(SystemExit, match="No space left"):
        evaluate_pairs("--data=images", *model_options, "--crops=2")
    assert read_files("out") == before


def test_eval_accepts_features_file_with_any_blob_name():
    paths = write_synthetic_features(8, 3)
    rows = np.load("features.npz")["fc7"]
    np.savez("one.npz", paths=paths, pool5=rows)
    np.savez("two.npz", paths=paths, pool5=rows, logits=np.ones((len(paths), 3)))
    expected = evaluate_pairs("--features=features.npz")["folds"]["auc"]
    assert evaluate_pairs("--features=one.npz")["folds"]["auc"] == expected
    assert evaluate_pairs("--features=two.npz", "--blob=pool5")["folds"]["auc"] == expected
    with pytest.raises(SystemExit, match=r"found pool5, logits\. Select the embedding with --blob"):
        evaluate_pairs("--features=two.npz")
