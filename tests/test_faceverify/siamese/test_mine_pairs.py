"""`faceverify mine_pairs` end to end, and training and evaluating the nets that it writes."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import caffe
from caffe.cli import main as caffe_main
from faceverify.cli import main
from faceverify.images import read_image
from faceverify.preprocessing.metadata import LABEL_FREE, read_supervision
from faceverify.siamese.training_directory import compute_max_purity
from faceverify.storage.output_directory import write_record
from support.image_datasets import write_image_directory, write_random_image
from support.interrupted_training import interrupt_training_once
from support.training import read_weights

SMALL_NET_FLAGS = ["--input-size=16", "--width=0.125", "--fc=16", "--detector=none", "--max-iterations=3", "--k=3"]


def run_mine_pairs(directory, *arguments):
    main(["mine_pairs", f"--out={directory}", *SMALL_NET_FLAGS, *map(str, arguments)])
    return json.loads((directory / "preparation.json").read_text())


def train_net(directory, net):
    """Train `net` in the mine_pairs output `directory`, and return its --model and --weights flags."""
    caffe_main(["train", "-solver", str(directory / f"nets/{net}_solver.prototxt")])
    return [
        "--model",
        f"{directory}/nets/{net}_deploy.prototxt",
        "--weights",
        f"{directory}/snapshots/{net}_best.caffemodel",
    ]


def read_face_table(directory):
    """Return [set, image name] by crop file name, from faces.tsv in `directory`."""
    rows = (line.split("\t") for line in (directory / "faces.tsv").read_text().splitlines())
    return {file_name: cells for file_name, *cells in rows}


def read_pairs(directory, net, split):
    lists = ((directory / f"lists/{net}/{split}{branch}.txt").read_text().splitlines() for branch in ("", "_p"))
    return [(a.split()[0], b.split()[0], int(a.split()[1])) for a, b in zip(*lists, strict=True)]


def read_tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_image_directory(tmp_path_factory.mktemp("dataset"), [4] * 12)


@pytest.fixture(scope="module")
def mined_directory(tmp_path_factory, dataset):
    directory = tmp_path_factory.mktemp("mined")
    run_mine_pairs(directory, dataset)
    return directory


def test_lists_match_recorded_pair_statistics(mined_directory):
    table = read_face_table(mined_directory)
    record = json.loads((mined_directory / "preparation.json").read_text())["nets"]["siamese"]
    assert sorted(table) == sorted(path.name for path in (mined_directory / "faces").iterdir()) and len(table) == 48
    x, y = ({image[:3] for image_set, image in table.values() if image_set == set_name} for set_name in "XY")
    assert len(x) == len(y) == 6 and not x & y
    training, validation = (read_pairs(mined_directory, "siamese", split) for split in ("train", "val"))
    assert (len(training), len(validation)) == (record["train"], record["held_out"])
    assert {(table[a][0], table[b][0], label) for a, b, label in training} == {("X", "X", 1), ("X", "Y", 0)}
    assert {anchor for anchor, _, _ in validation}.isdisjoint(face for pair in training for face in pair[:2])
    assert record["positives"]["pairs"] <= record["positives"]["candidates"] == 72
    assert (record["negatives"]["purity"], record["purity_cap"]) == (1, 1)


def test_purity_is_one_for_separable_identities(tmp_path, capsys):
    for identity in range(8):
        for index in range(4):
            write_random_image(tmp_path / f"images/{identity}/{index}.png", seed=identity, size=(40 + index, 50))
    record = run_mine_pairs(tmp_path / "out", tmp_path / "images", "--negative-threshold=-1")["nets"]["siamese"]
    assert (record["positives"]["pairs"], record["positives"]["purity"]) == (48, 1)
    assert "Positives: 48 of 48 passed the threshold; purity 100.0%" in capsys.readouterr().out


def test_max_purity_is_limited_by_images_per_identity():
    assert compute_max_purity(np.arange(100) // 5, 10) == pytest.approx(0.4)
    assert compute_max_purity(np.array([0, 0, 0, 1]), 1) == 0.75


def test_shuffled_labels_do_not_change_pairs_or_weights(tmp_path):
    names = [f"{index:02d}.png" for index in range(48)]
    labels = np.arange(48) % 12
    for index, name in enumerate(names):
        write_random_image(tmp_path / "images" / name, seed=index)

    def train_all_nets(directory):
        list_path = tmp_path / "images/list.txt"
        list_path.write_text("".join(f"{name} {label}\n" for name, label in zip(names, labels, strict=True)))
        run_mine_pairs(directory, list_path)
        paths = [train_net(directory, net)[-1] for net in ("siamese", "contrastive")]
        paths += sorted(directory.glob("nets/*.caffemodel"))
        assert [Path(path).stem for path in paths[2:]] == ["autoencoder", "gradients"]
        return [read_weights(path) for path in paths]

    first, second = tmp_path / "first", tmp_path / "second"
    expected = train_all_nets(first)
    for set_name in "XY":
        indices = [names.index(image) for image_set, image in read_face_table(first).values() if image_set == set_name]
        labels[indices] = np.random.default_rng(0).permutation(labels[indices])
    np.testing.assert_equal(train_all_nets(second), expected)
    assert read_face_table(first) == read_face_table(second)
    for net in ("siamese", "contrastive", "autoencoder", "siamese_baseline"):
        assert (read_tree(first / "lists" / net) == read_tree(second / "lists" / net)) == (net != "siamese_baseline")


@pytest.mark.parametrize("net", ["siamese", "contrastive", "siamese_baseline"])
def test_eval_pairs_matches_full_net_and_encodes_images_once(mined_directory, dataset, tmp_path, net, capsys):
    model_flags = train_net(mined_directory, net)
    command = ["eval_pairs", f"--data={dataset}", *model_flags, f"--out={tmp_path}"]
    main([*command, "--crops=1", "--keep-training-identities", "--precision=float32"])
    scores = np.load(tmp_path / "scores.npz")
    assert f"fc7 from {len({*scores['first'], *scores['second']})} images" in capsys.readouterr().out
    crop_paths = {
        image: mined_directory / "faces" / name for name, (_, image) in read_face_table(mined_directory).items()
    }
    full_net = caffe.Net(model_flags[1], model_flags[3], caffe.TEST)

    def score_pair(*images):
        a, b = ((read_image(crop_paths[image])[:16, :16] - [94, 105, 129]) / 128 for image in images)
        return full_net.forward(data=a.transpose(2, 0, 1)[None], data_p=b.transpose(2, 0, 1)[None])["score"].item()

    expected = [
        (score_pair(a, b) + score_pair(b, a)) / 2 for a, b in zip(scores["first"], scores["second"], strict=True)
    ]
    assert np.std(expected) > 1e-3
    assert scores["score"] == pytest.approx(expected, abs=1e-5)
    supervision = json.loads((tmp_path / "metrics.json").read_text())["pairs"]["features"]["supervision"]
    assert supervision.startswith("identity labels" if net == "siamese_baseline" else "no identity labels")
    with pytest.raises(SystemExit, match="scores pairs itself"):
        main([*command, "--pca=5"])


def test_bvlc_encoder_gives_same_pair_head_scores(mined_directory, dataset, tmp_path, bvlc_prefix):
    command = ["eval_pairs", f"--data={dataset}", *train_net(mined_directory, "siamese")]
    command += ["--precision=float32", "--keep-training-identities"]
    main([*command, f"--out={tmp_path / 'engine'}"])
    main([*command, f"--out={tmp_path / 'bvlc'}", f"--bvlc={bvlc_prefix}"])
    actual, expected = (np.load(tmp_path / backend / "scores.npz")["score"] for backend in ("engine", "bvlc"))
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("net", "expected"), [("contrastive", "no identity"), ("siamese_baseline", "identity labels")])
def test_mined_pairs_inherit_supervision_of_model(mined_directory, dataset, tmp_path, net, expected):
    record = run_mine_pairs(tmp_path, dataset, *train_net(mined_directory, net))
    assert record["nets"]["siamese"]["supervision"].startswith(expected)


def test_true_pairs_match_labels(dataset, tmp_path):
    assert run_mine_pairs(tmp_path, dataset, "--true-pairs")["nets"]["siamese"]["supervision"] == "identity labels"
    identities = {name: image[:3] for name, (_, image) in read_face_table(tmp_path).items()}
    pairs = read_pairs(tmp_path, "siamese", "train")
    assert {(identities[a] == identities[b], label) for a, b, label in pairs} == {(True, 1), (False, 0)}
    assert all(a != b for a, b, _ in pairs)


def test_unlabelled_directories_are_mined_and_failed_run_preserves_outputs(mined_directory, tmp_path):
    x, y = tmp_path / "x", tmp_path / "y"
    for index in range(40):
        write_random_image((x, y)[index % 2] / f"image {index}.png", seed=index)
    (x / "corrupt.jpg").write_bytes(b"no image")
    directory = shutil.copytree(mined_directory, tmp_path / "out")
    record = run_mine_pairs(directory, x, y)
    assert (record["x_images"], record["skipped"], record["people"]) == (20, ["x/corrupt.jpg"], None)
    assert record["nets"]["siamese"]["positives"]["purity"] is None
    assert not [*directory.glob("nets/siamese_baseline*"), *directory.glob("lists/siamese_baseline")]
    original_files = read_tree(directory)
    with pytest.raises(SystemExit, match="no negative pair reaches --negative-threshold 1;") as error:
        run_mine_pairs(directory, x, y, "--negative-threshold=1")
    assert read_tree(directory) == original_files
    max_cosine = float(re.search(r"the maximum cosine is (\S+),", str(error.value))[1])
    with pytest.raises(SystemExit, match="no negative pair"):
        run_mine_pairs(directory, x, y, f"--negative-threshold={max_cosine + 0.001}")
    record = run_mine_pairs(directory, x, y, f"--negative-threshold={max_cosine - 0.001}")
    assert record["nets"]["siamese"]["negatives"]["pairs"] >= 1
    (directory / "lists/siamese/train.txt").write_text("edited")
    with pytest.raises(SystemExit, match="has changed since mine_pairs wrote it"):
        run_mine_pairs(directory, x, y)


def test_autoencoder_is_resumed_and_retrained_only_for_changed_inputs(dataset, mined_directory, tmp_path, monkeypatch):
    directory = tmp_path / "out"
    images = shutil.copytree(dataset, tmp_path / "images")
    iterations = interrupt_training_once(monkeypatch, 2)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        run_mine_pairs(directory, images)
    with pytest.raises(SystemExit, match="no negative pair"):
        run_mine_pairs(directory, images, "--negative-threshold=1")
    run_mine_pairs(directory, images)
    assert iterations == [0, 1, 2] and read_tree(directory / "lists") == read_tree(mined_directory / "lists")
    np.testing.assert_equal(
        *(read_weights(path / "nets/autoencoder.caffemodel") for path in (directory, mined_directory))
    )
    run_mine_pairs(directory, images, "--k=2")
    assert len(iterations) == 3
    run_mine_pairs(directory, images, "--fc=8")
    assert len(iterations) == 6
    write_random_image(min(images.rglob("*.*")), seed=999)
    run_mine_pairs(directory, images, "--fc=8")
    assert len(iterations) == 9


def test_changed_nets_archive_snapshots_with_deploy_prototxts(dataset, tmp_path, capsys):
    snapshots = tmp_path / "snapshots"
    run_mine_pairs(tmp_path, dataset)
    train_net(tmp_path, "siamese")
    expected = read_tree(snapshots)
    run_mine_pairs(tmp_path, dataset)
    assert read_tree(snapshots) == expected
    nets = read_tree(tmp_path / "nets")
    expected |= {path: nets[path] for path in nets if "deploy" in path.name or path.suffix == ".cascade"}
    run_mine_pairs(tmp_path, dataset, "--fc=8")
    assert [*snapshots.iterdir()] == [snapshots / "earlier-1"] and read_tree(snapshots / "earlier-1") == expected
    assert f" {snapshots / 'earlier-1'}" in capsys.readouterr().err


def test_unlabelled_directory_writes_label_free_nets_and_records_missed_faces(faces, tmp_path, capsys):
    images = shutil.copytree(faces / "orl/s1", tmp_path / "images")
    cv2.imwrite(str(images / "blank.png"), np.full((60, 60, 3), 200, np.uint8))
    directory = tmp_path / "out"
    record = run_mine_pairs(directory, images, "--unlabelled", "--detector=npd")
    assert "blank.png" in record["missed"] and len(record["missed"]) == record["face_crops"]["missed"] < 5
    output = capsys.readouterr().out
    assert list(record["nets"]) == ["contrastive"] and "lists the missed" in output
    commands = [line for line in output.splitlines() if line.startswith(("  caffe", "  faceverify"))]
    assert "eval_lfw" in commands[0] and "gradients.caffemodel" in commands[0]
    assert commands[1].endswith("contrastive_solver.prototxt")
    for weights in (train_net(directory, "contrastive")[-1], directory / "nets/gradients.caffemodel"):
        assert read_supervision(Path(weights)).startswith(LABEL_FREE)


def test_exclude_drops_identities_by_name_and_by_duplicate_image(faces, tmp_path):
    for letter, identity_directory in zip("ABCDEF", sorted((faces / "orl").glob("s*")), strict=False):
        shutil.copytree(identity_directory, tmp_path / f"images/Person {letter}")
    write_random_image(tmp_path / "test/Person_A/1.png")
    shutil.copy(min((tmp_path / "images/Person B").iterdir()), tmp_path / "test")
    run_mine_pairs(tmp_path / "out", tmp_path / "images", "--exclude", tmp_path / "test", "--true-pairs")
    table = read_face_table(tmp_path / "out")
    assert {image[7] for _, image in table.values()} == set("CDEF")
    assert len(table) == len(list((tmp_path / "out/faces").iterdir())) == 40


def test_mine_pairs_rejects_unreachable_min_images(dataset, tmp_path):
    with pytest.raises(SystemExit, match="0 identities have 5 or more images"):
        run_mine_pairs(tmp_path, dataset, "--min-images=5")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([".", "p00"], "overlap, so crops would be read"),
        (["p00", "p00"], "expected separate directories"),
        (["p00", "missing"], "no such directory"),
        (["p00", "p01", "--true-pairs"], "require a labelled X"),
        (["p00", "p01", "--weights", "w"], "together"),
        (["p00", "p01", "--weights", "w", "--model", "absent"], "absent"),
        (["p00", "p01", "--blob", "fc7"], "describe the net of --model"),
        (["p00", "p02"], "Y has 1"),
        (["p00", "--unlabelled"], "X has 4 usable images;"),
        (["p00"], "pass a second directory or --unlabelled"),
        (["p00", "p01", "--unlabelled"], "takes one directory"),
        (["p00", "--unlabelled", "--true-pairs"], "require a labelled X"),
        (["p00", "p01", "--dinov2"], "pip install"),
    ],
)
def test_mine_pairs_rejects_invalid_arguments(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(write_image_directory(tmp_path, [4, 4, 1]))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=message):
        run_mine_pairs(Path("out"), *arguments)
    assert not Path("out").exists()


def test_external_net_requires_preprocessing_and_reports_training_overlap(tmp_path, capsys):
    images = write_image_directory(tmp_path / "images", [4] * 4)
    run_mine_pairs(tmp_path / "first", images, "--true-pairs")
    _, deploy, _, weights = train_net(tmp_path / "first", "autoencoder")
    external_deploy = tmp_path / "external.prototxt"
    external_deploy.write_text(Path(deploy).read_text().replace("# preprocessing", "#"))
    write_random_image(images / "unseen/0.png", seed=99)
    arguments = [images, "--model", external_deploy, "--weights", weights, "--negative-threshold=-1"]
    with pytest.raises(SystemExit, match="pass --mean and --scale"):
        run_mine_pairs(tmp_path / "second", *arguments)
    record = run_mine_pairs(tmp_path / "second", *arguments, "--mean=127.5", "--scale=0.01", "--blob=fc6")
    assert record["images_of_model_training_identities"] == 16
    assert "Extracting fc6 from 17 images" in capsys.readouterr().out


def test_align_option_is_recorded_in_preprocessing(tmp_path):
    images = write_image_directory(tmp_path / "images", [4, 4])
    preprocessing = run_mine_pairs(tmp_path / "out", images, "--unlabelled", "--align")["preprocessing"]
    assert preprocessing["align"]
    assert preprocessing["margin"] == preprocessing["stored_size"] / 16


def test_face_table_escapes_separators_and_formulas(tmp_path):
    images = write_image_directory(tmp_path / "images", [4, 4])
    (images / "p00").rename(images / "=1+1\tb\nc")
    run_mine_pairs(tmp_path / "out", images, "--true-pairs")
    with (tmp_path / "out/faces.tsv").open(newline="") as file:
        rows = list(csv.reader(file, delimiter="\t"))
    assert [len(row) for row in rows] == [3] * 8
    assert not any(row[2].startswith("=") for row in rows)


@pytest.mark.parametrize(("initial_net", "is_label_free"), [("contrastive", True), ("siamese_baseline", False)])
def test_trained_weights_inherit_supervision_of_initial_weights(mined_directory, initial_net, is_label_free):
    snapshots = mined_directory / "snapshots"
    initial_weights = train_net(mined_directory, initial_net)[-1]
    for flag in (f"-weights={initial_weights}", f"-snapshot={snapshots / 'siamese_iter_3.solverstate'}"):
        caffe_main(["train", f"-solver={mined_directory / 'nets/siamese_solver.prototxt'}", flag])
        assert read_supervision(snapshots / "siamese_best.caffemodel").startswith(LABEL_FREE) == is_label_free


def test_edited_outputs_and_outputs_of_other_commands_are_not_replaced(dataset, tmp_path):
    directory = tmp_path / "out"
    run_mine_pairs(directory, dataset)
    with pytest.raises(SystemExit, match="outputs of another command"):
        main(["prepare_data", str(dataset), f"--out={directory}"])
    list_path = directory / "lists/siamese/train.txt"
    list_path.write_text("0" * (2 << 20))
    for unrecorded_name in ("snapshots", ".autoencoder"):
        shutil.rmtree(directory / unrecorded_name)
    write_record(directory, {})
    list_path.write_text("0" * (2 << 20) + "1")
    with pytest.raises(SystemExit, match="lists has changed"):
        run_mine_pairs(directory, dataset)
