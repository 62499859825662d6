"""`faceverify reproduce` end to end: the CB-VGG experiments on synthetic faces."""

import json
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from filelock import FileLock

from caffe.proto import caffe_pb2 as pb
from faceverify.cli import main
from faceverify.evaluation.scores import load_scores
from faceverify.storage.features import Features
from support.experiment_data import write_experiment_data, write_face
from support.image_datasets import read_records
from support.training import write_net, write_solver

EPOCHS = 22  # over 100 iterations; a shorter run has no intermediate snapshots
RESULTS = f"results/cbvgg/tiny-epochs{EPOCHS}"


def run_command(*arguments):
    main(list(map(str, arguments)))


def run_reproduce(data_root, work_directory, *options):
    run_command("reproduce", "--data", data_root, "--out", work_directory, "--epochs", EPOCHS, *options)


def find_single_path(directory, pattern):
    (path,) = directory.glob(pattern)
    return path


def read_json(path):
    return json.loads(path.read_text())


def list_model_flags(net_directory):
    return ["--model", net_directory / "deploy.prototxt", "--weights", net_directory / "weights.caffemodel"]


def read_weight_blobs(net_directory):
    layers = pb.NetParameter.FromString((net_directory / "weights.caffemodel").read_bytes()).layer
    return [blob.SerializeToString() for layer in layers for blob in layer.blobs]


def parse_executed_steps(capsys):
    return re.findall(r"^\[\d+/\d+\] (.*)", capsys.readouterr().out, re.MULTILINE)


def parse_pending_counts(capsys):
    return {stage: int(count) for stage, count in re.findall(r"CB-VGG: (\w+) +(\d+) of", capsys.readouterr().out)}


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    return write_experiment_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def finished_run(data_root, tmp_path_factory):
    work_directory = tmp_path_factory.mktemp("finished")
    run_reproduce(data_root, work_directory)
    return work_directory


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "out")


def test_reproduce_scores_match_eval_command_scores(data_root, finished_run, tmp_path):
    model_flags = list_model_flags(find_single_path(finished_run, "nets/vgg-*"))
    scores = {
        scores.name: scores for scores in load_scores(finished_run / RESULTS / "scores/vgg-seed0-fusion-lmnn.npz")
    }
    for name in ("lfw", "cfp"):
        run_command(
            f"eval_{name}", "--data", data_root / name, "--out", tmp_path / name, *model_flags, "--pca=300", "--lmnn"
        )
        for expected in load_scores(tmp_path / name):
            actual = scores.pop(expected.name)
            np.testing.assert_allclose(actual.score, expected.score, atol=1e-5)
            assert actual.details["face_crops"] == expected.details["face_crops"]
    assert not scores


def test_results_contain_all_tables_and_no_face_images(finished_run):
    directory = finished_run / RESULTS
    page = (directory / "README.md").read_text()
    for text in ("Tables 1, 3 and 5", "Tables 2, 4 and 6", "Table 7", "The branch helps", "Crops help", "99.07", "†"):
        assert text in page
    for suffix in ("png", "pdf", "svg"):
        assert {path.stem for path in directory.glob(f"*.{suffix}")} == {"roc", "alpha", "training"}
    for suffix in ("csv", "tex"):
        assert len(list(directory.glob(f"*.{suffix}"))) == page.count("\n| --- |")
    assert find_single_path(finished_run, "corrected-pairs-*.png").stat().st_size
    steps = read_json(directory / "run.json")["steps"]
    assert all(attempts[0].keys() >= {"command", "commit", "hardware"} for attempts in steps.values())
    curves = read_json(directory / "curves.json")["cbvgg"][0]
    assert [len(curves[name]) for name in ("train_loss", "val_loss", "val_accuracy")] == [12, 10, 10]


def test_derived_training_sets_copy_faces_of_full_set(finished_run):
    full_records, center_records, half_records = (
        read_records(find_single_path(finished_run, f"faces/train-{pattern}/train_lmdb"))
        for pattern in ("??????????", "centre-*", "half-*")
    )
    faces = {name: face for name, _, face in full_records}
    assert [record[:2] for record in center_records] == [record[:2] for record in full_records]
    assert all(np.array_equal(face, faces[name][1:33, 1:33]) for name, _, face in center_records)
    identities = {(name.partition("/")[0], label) for name, label, _ in half_records}
    assert sorted(label for _, label in identities) == list(range(8))
    assert [name for name, _, _ in half_records] == [
        name for name in faces if name.partition("/")[0] in dict(identities)
    ]


def test_rerun_executes_only_steps_with_invalid_outputs(data_root, run_copy, capsys):
    find_single_path(run_copy, "features/vgg-seed0-cfp-*/features.npz").write_bytes(b"")
    shutil.rmtree(find_single_path(run_copy, "faces/train-half-*"))
    run_reproduce(data_root, run_copy)
    # The new features record the copied directory's path, so they differ from those that were scored.
    assert parse_executed_steps(capsys) == ["Crop: train-half", "Extract: vgg-seed0-cfp", "Score: vgg-seed0-cfp"]


def test_edited_deploy_prototxt_is_renamed_without_retraining(data_root, run_copy, capsys):
    net = find_single_path(run_copy, "nets/vgg-*")
    expected = {name: (net / name).read_bytes() for name in ("deploy.prototxt", "train.log", "weights.caffemodel")}
    edited_text = expected["deploy.prototxt"] + b"# edited\n"
    (net / "deploy.prototxt").write_bytes(edited_text)
    (net / "notes.txt").write_bytes(b"notes")
    run_reproduce(data_root, run_copy)
    assert parse_executed_steps(capsys) == ["Train: vgg-seed0"]
    expected |= {"deploy.prototxt.changed-1": edited_text, "notes.txt": b"notes"}
    assert {name: (net / name).read_bytes() for name in expected} == expected


def test_training_excludes_test_identities(finished_run):
    assert read_json(finished_run / RESULTS / "run.json")["nets"]["cbvgg"]["data"]["test_people_left_out"] == 1
    assert "Person_A" not in find_single_path(finished_run, "faces/train-??????????/labels.txt").read_text()
    page = (finished_run / RESULTS / "README.md").read_text()
    assert "excluded from training: 1 (0 by identity label, 1 by name and 0 by a duplicate" in page


def test_new_weights_invalidate_features_and_scores(data_root, run_copy, capsys):
    record_path = find_single_path(run_copy, "nets/half-*/step.json")
    other_outputs = read_json(find_single_path(run_copy, "nets/centre-*/step.json"))["outputs"]
    record_path.write_text(json.dumps(read_json(record_path) | {"outputs": other_outputs}))
    shutil.copy(find_single_path(run_copy, "nets/centre-*/weights.caffemodel"), record_path.parent)
    run_reproduce(data_root, run_copy, "--dry-run")
    assert parse_pending_counts(capsys) == {"crop": 0, "train": 0, "extract": 1, "score": 1}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], (0, 0, 0, 0)),
        (["--seeds", 3], (0, 10, 16, 16)),
        (["--epochs", 1], (0, 5, 8, 8)),
        (["--people", 9], (3, 5, 8, 8)),
    ],
)
def test_dry_run_counts_pending_steps_and_writes_nothing(data_root, finished_run, options, expected, capsys):
    original_paths = sorted(finished_run.rglob("*"))
    run_reproduce(data_root, finished_run, "--dry-run", *options)
    assert tuple(parse_pending_counts(capsys).values()) == expected
    assert sorted(finished_run.rglob("*")) == original_paths


def test_new_training_image_invalidates_nets(data_root, finished_run, capsys):
    image_path = data_root / "train/t0/new.jpg"
    write_face(image_path, 1000, 99)
    try:
        run_reproduce(data_root, finished_run, "--dry-run")
    finally:
        image_path.unlink()
    assert parse_pending_counts(capsys) == {"crop": 3, "train": 5, "extract": 8, "score": 8}


def test_half_variant_uses_schedule_of_full_set(finished_run):
    nets = read_json(finished_run / RESULTS / "run.json")["nets"]
    assert nets["half"]["data"]["train_images"] < nets["cbvgg"]["data"]["train_images"]
    for key in ("iterations", "batch_size", "drops", "draws_at_random"):
        assert nets["half"]["schedule"][key] == nets["cbvgg"]["schedule"][key]
    assert "at equal updates" in (finished_run / RESULTS / "README.md").read_text()


def test_cache_remains_valid_after_copying_data_and_work_directories(data_root, run_copy, tmp_path, capsys):
    run_reproduce(shutil.copytree(data_root, tmp_path / "data", copy_function=shutil.copyfile), run_copy, "--dry-run")
    assert set(parse_pending_counts(capsys).values()) == {0}


def test_data_discovery_accepts_published_names_and_reports_unused_entries(data_root, finished_run, tmp_path, capsys):
    for name, target in {
        "train": "train",
        "LFW": "lfw/lfw",
        "pairs.txt": "lfw/pairs.txt",
        "cfp-dataset": "cfp",
    }.items():
        (tmp_path / name).symlink_to(data_root / target)
    (tmp_path / "agedb").mkdir()
    run_reproduce(tmp_path, finished_run, "--dry-run")
    assert capsys.readouterr().out.splitlines()[2:5] == [
        f"Test sets: {tmp_path / 'LFW'}, {tmp_path / 'cfp-dataset'}",
        f"Not found in {tmp_path}: cacd/",
        f"Not used from {tmp_path}: agedb/",
    ]


@pytest.mark.parametrize(
    ("target", "value", "expected"),
    [
        ("models.schedule.LR_DROP_FRACTIONS", (0.5, 0.9), {"crop": 0, "train": 4, "extract": 6, "score": 6}),
        ("evaluation.cross_validation.NEW_CONSTANT", 1, {"crop": 0, "train": 0, "extract": 0, "score": 8}),
        ("experiments.runner.resolve_precision", lambda *_: "int8", {"crop": 0, "train": 0, "extract": 8, "score": 8}),
    ],
)
def test_changed_dependency_invalidates_dependent_steps(
    data_root, finished_run, capsys, monkeypatch, target, value, expected
):
    monkeypatch.setattr(f"faceverify.{target}", value, raising=False)
    run_reproduce(data_root, finished_run, "--dry-run")
    assert parse_pending_counts(capsys) == expected


def test_recropping_identical_pixels_does_not_retrain(data_root, run_copy, capsys, monkeypatch):
    monkeypatch.setattr("faceverify.preprocessing.face_cropper.NEW_CONSTANT", 1, raising=False)
    run_reproduce(data_root, run_copy)
    assert {step.partition(":")[0] for step in parse_executed_steps(capsys)} == {"Crop"}


def test_results_of_different_run_are_archived_once(data_root, run_copy):
    record_path = run_copy / RESULTS / "run.json"
    other_record = json.dumps(read_json(record_path) | {"steps": {"nets/other": []}})
    record_path.write_text(other_record)
    for _ in range(2):
        run_reproduce(data_root, run_copy)
    assert find_single_path(run_copy / RESULTS, "earlier-*/run.json").read_text() == other_record


def test_terminated_training_resumes_to_identical_weights(data_root, finished_run, run_copy, capsys):
    net = find_single_path(run_copy, "nets/cbvgg-*")
    shutil.rmtree(net)
    flags = [f"--data={data_root}", f"--out={run_copy}", f"--epochs={EPOCHS}"]
    with subprocess.Popen([sys.executable, "-m", "faceverify", "reproduce", *flags]) as process:
        while process.poll() is None and len(list(net.glob("snapshots/*.solverstate"))) < 2:
            time.sleep(0.005)
        process.kill()
    assert not (net / "weights.caffemodel").exists()
    (net / "snapshots/cbvgg_iter_109.solverstate").write_bytes(b"\x08m\x1a\x7f")  # truncated, as by a killed BVLC Caffe
    run_reproduce(data_root, run_copy)
    assert "Resuming from" in capsys.readouterr().out
    uninterrupted_net = finished_run / "nets" / net.name
    assert read_weight_blobs(net) == read_weight_blobs(uninterrupted_net)
    actual, expected = (read_json(directory / "step.json") for directory in (net, uninterrupted_net))
    assert len(actual["runs"]) == 2
    assert actual["facts"]["curves"]["val_loss"] == expected["facts"]["curves"]["val_loss"]


def test_rebuild_regenerates_report_from_measurements(finished_run, tmp_path):
    ignore = shutil.ignore_patterns(
        "README.md", "metrics.json", "verdicts.json", "*.png", "*.pdf", "*.svg", "*.csv", "*.tex"
    )
    directory = shutil.copytree(finished_run / RESULTS, tmp_path / "copy", ignore=ignore)
    run_command("reproduce", "--rebuild", directory)
    for path in filter(lambda path: path.is_file(), (finished_run / RESULTS).iterdir()):
        assert (directory / path.name).read_bytes() == path.read_bytes(), path.name


@pytest.mark.parametrize(
    ("blobs", "fusion_claims"),
    [(["fc7", "fc6"], {"Fusion helps", "fc7 should outweigh fc6", "0.15 is the best alpha"}), (["fc6"], set())],
)
def test_external_net_uses_requested_blobs(data_root, finished_run, tmp_path, blobs, fusion_claims):
    model_flags = list_model_flags(find_single_path(finished_run, "nets/cbvgg-*"))
    run_command("reproduce", "--data", data_root, "--out", tmp_path, *model_flags, "--blobs", *blobs)
    actual = Features.load(find_single_path(tmp_path, "features/given-lfw-*/features.npz"))
    expected = Features.load(find_single_path(finished_run, "features/cbvgg-seed0-lfw-*/features.npz"))
    np.testing.assert_allclose(list(actual.blobs.values()), [expected.blobs[name] for name in blobs], atol=1e-6)
    verdicts = read_json(find_single_path(tmp_path, "results/cbvgg/*/verdicts.json"))
    assert {verdict["claim"] for verdict in verdicts} == {"LMNN helps", *fusion_claims}


def test_external_net_accepts_preprocessing_flags_of_eval_commands(data_root, finished_run, tmp_path):
    net = find_single_path(finished_run, "nets/cbvgg-*")
    deploy = tmp_path / "external.prototxt"
    deploy.write_text((net / "deploy.prototxt").read_text().replace("# preprocessing", "#").replace("# readout", "#"))
    options = ["--model", deploy, "--weights", net / "weights.caffemodel", "--blob", "fc6", "--detector", "none"]
    options += ["--mean", "10,20,30", "--scale", 0.01, "--rgb"]
    shutil.copytree(data_root / "lfw", tmp_path / "data/lfw")
    run_command("reproduce", "--data", tmp_path / "data", "--out", tmp_path / "out", *options)
    run_command("eval_lfw", "--data", data_root / "lfw", "--out", tmp_path / "eval", *options)
    actual = Features.load(find_single_path(tmp_path, "out/features/*/features.npz"))
    assert actual.provenance["preprocessing"]["scale"] == 0.01
    np.testing.assert_allclose(actual.embeddings, Features.load(tmp_path / "eval/features.npz").embeddings, atol=1e-6)


def test_external_net_is_not_scored_on_training_identities(data_root, finished_run, tmp_path):
    lfw = shutil.copytree(data_root / "lfw", tmp_path / "data/lfw")
    shutil.copy(data_root / "train/t3/0.jpg", lfw / "lfw/Person_B/Person_B_0002.jpg")
    model_flags = list_model_flags(find_single_path(finished_run, "nets/cbvgg-*"))
    run_command("reproduce", "--data", lfw.parent, "--out", tmp_path, *model_flags, "--blob", "fc7")
    (scores,) = load_scores(find_single_path(tmp_path, "results/cbvgg/*/scores/given-seed0-fc7.npz"))
    identities = {name.partition("/")[0] for name in (*scores.first, *scores.second)}
    assert len(identities) == 17 and "Person_B" not in identities
    assert "was trained on them: 1." in find_single_path(tmp_path, "results/cbvgg/*/README.md").read_text()


def test_bvlc_backend_trains_and_extracts_cbvgg(data_root, run_copy, bvlc_prefix):
    shutil.copytree(data_root / "lfw", run_copy / "data/lfw")
    options = ["--train", data_root / "train", "--bvlc", bvlc_prefix, "--epochs", 1, "--skip", "vgg", "half"]
    run_reproduce(run_copy / "data", run_copy, *options)
    directory = run_copy / "results/cbvgg/tiny-train-epochs1-no-half-no-vgg-bvlc"
    (scores,) = load_scores(directory / "scores/cbvgg-seed0-fc7.npz")
    assert scores.details["features"]["backend"] == "bvlc"
    page = (directory / "README.md").read_text()
    assert "Crops help" in page and "The branch helps" not in page
    curves = read_json(directory / "curves.json")["cbvgg"][0]
    assert curves["train_loss"][0] == [0, pytest.approx(np.log(16), abs=0.1)]
    assert [iteration for iteration, _ in curves["val_accuracy"]] == [5]


def test_reproduce_rejects_invalid_input_before_first_step(data_root, finished_run, tmp_path):
    net = find_single_path(finished_run, "nets/cbvgg-*")
    model_flags = list_model_flags(net)
    undescribed_deploy = tmp_path / "undescribed.prototxt"
    undescribed_deploy.write_text((net / "deploy.prototxt").read_text().replace("# preprocessing", "#"))
    shutil.copytree(data_root / "lfw", tmp_path / "incomplete/lfw", ignore=shutil.ignore_patterns("Person_B_0002.jpg"))
    (tmp_path / "unrelated/cbvgg/tiny/notes").mkdir(parents=True)
    (tmp_path / "unrelated/run.json").write_text("{}")
    (tmp_path / "unrelated/curves.json").write_text("{}")
    for options, message in [
        (["--data", tmp_path], "contains none of lfw/"),
        (["--data", tmp_path / "incomplete"], "1 of the 54 LFW images"),
        (["--train", tmp_path / "absent"], "no such directory"),
        (["--paper", "siamese"], "celeba/"),
        (["--results", tmp_path / "unrelated"], "is not empty and has no run.json"),
        (model_flags[:2], "requires --weights"),
        ([*model_flags, "--seeds", 2], "--seeds cannot be used with --model"),
        ([*model_flags, "--blobs", "fc_7"], 'Did you mean "fc7"'),
        ([*model_flags, "--model", undescribed_deploy], "pass --mean and --scale"),
        ([*model_flags, "--scale", "small"], "--scale cannot be used with --model"),
        (["--scale", 0.5, "--rgb"], "--scale, --rgb cannot be used without --model"),
        (["--rebuild", tmp_path], "has no stored scores"),
        (["--rebuild", tmp_path / "unrelated"], "invalid run.json or curves.json"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_command("reproduce", "--data", data_root, "--out", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()
    with FileLock(finished_run / ".lock"), pytest.raises(SystemExit, match="another reproduce"):
        run_reproduce(data_root, finished_run)


def test_copy_of_cbvgg_solver_trains_to_identical_weights(data_root, run_copy, capsys):
    net = find_single_path(run_copy, "nets/cbvgg-*")
    run_reproduce(data_root, run_copy, "--solver", net / "cbvgg_solver.prototxt")
    assert {step.split()[1].partition("-seed")[0] for step in parse_executed_steps(capsys)} == {"user-cbvgg"}
    assert read_weight_blobs(find_single_path(run_copy, "nets/user-cbvgg-*")) == read_weight_blobs(net)
    verdicts = read_json(run_copy / f"{RESULTS}-with-cbvgg/verdicts.json")
    gains = {entry["benchmark"]: entry["accuracy"]["mean"] for entry in verdicts if "(user)" in entry["claim"]}
    assert gains == {"LFW": 0, "FF": 0, "FP": 0}


def test_bvlc_backend_trains_user_solver(data_root, run_copy, tmp_path, bvlc_prefix):
    shutil.copytree(data_root / "lfw", run_copy / "data/lfw")
    solver = write_solver(
        tmp_path / "small.prototxt", net=str(write_net(tmp_path / "net")), test_iter=1, test_interval=1
    )
    options = [
        "--train",
        data_root / "train",
        "--bvlc",
        bvlc_prefix,
        "--epochs",
        0.3,
        "--skip",
        "vgg",
        "half",
        "centre",
    ]
    run_reproduce(run_copy / "data", run_copy, "--solver", solver, *options)
    directory = find_single_path(run_copy, "results/cbvgg/*-with-small-bvlc")
    (scores,) = load_scores(directory / "scores/user-small-seed0-fc7.npz")
    assert scores.details["features"]["backend"] == "bvlc"
    curves = read_json(directory / "curves.json")["user-small"][0]
    assert [iteration for iteration, _ in curves["val_accuracy"]] == [0, 16]  # test_initialization defaults to true


def test_user_solver_gets_seeds_tables_and_verdicts(data_root, run_copy, tmp_path, capsys):
    solver = write_solver(tmp_path / "my net_solver.prototxt", net=str(write_net(tmp_path / "net.prototxt")))
    options = ["--solver", solver, "--seeds", 2, "--epochs", 1, "--skip", "vgg", "half", "centre", "improved"]
    run_reproduce(data_root, run_copy, *options)
    first_weights, second_weights = map(read_weight_blobs, run_copy.glob("nets/user-my-net-seed*"))
    assert first_weights != second_weights
    directory = find_single_path(run_copy, "results/cbvgg/*-with-my-net")
    schedules = [net["schedule"] for net in read_json(directory / "run.json")["nets"].values()]
    assert [(schedule["batch_size"], schedule["iterations"]) for schedule in schedules] == [(32, 5), (4, 40)]
    accuracies = {
        (entry["net"], entry["seed"]): entry["accuracy"]
        for entry in read_json(directory / "metrics.json")
        if (entry["method"], entry["benchmark"]) == ("fc7", "LFW")
    }
    verdict = read_json(directory / "verdicts.json")[0]
    expected = [accuracies["user-my-net", seed] - accuracies["cbvgg", seed] for seed in range(2)]
    assert (verdict["claim"], verdict["accuracy"]["by_seed"]) == ("my-net (user) beats CB-VGG", pytest.approx(expected))
    assert all("my-net (user)" in (directory / name).read_text() for name in ("accuracy.csv", "verdicts.tex"))
    capsys.readouterr()
    solver.write_text(solver.read_text().replace("base_lr: 0.02", "base_lr: 0.01"))
    run_reproduce(data_root, run_copy, *options, "--dry-run")
    assert parse_pending_counts(capsys) == {"crop": 0, "train": 2, "extract": 4, "score": 4}
