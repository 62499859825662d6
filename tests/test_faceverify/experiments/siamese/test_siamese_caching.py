"""Planning, reuse and invalidation of the Siamese experiments' steps and results."""

import re
import shutil
from unittest.mock import Mock

import numpy as np
import pytest

from faceverify.cli import main
from faceverify.errors import InputError
from faceverify.experiments.config import SIAMESE_SMALL
from faceverify.experiments.runner import format_cost_table
from faceverify.experiments.siamese import scoring, steps
from faceverify.experiments.siamese.plan import check_recorded_settings, create_plans, hash_table_inputs
from faceverify.experiments.siamese.tables import format_page
from faceverify.siamese import dinov2
from support.image_datasets import write_random_image
from support.interrupted_training import interrupt_training_once
from support.siamese_experiments import (
    ENGINE,
    LIMITS,
    RECORDED_RESULTS,
    SCALE,
    create_datasets,
    create_scale,
    list_pending_variants,
    read_scores,
    run_experiments,
    write_datasets,
)


def test_settings_include_iteration_limit_of_mining_source(data_root):
    scales = SCALE, create_scale(**LIMITS | {"baseline": 3, "autoencoder": 3})
    before, after = (
        {name: steps.VariantJob(datasets, "val", name, 0, ENGINE).settings for name in LIMITS}
        for datasets in (create_datasets(data_root, scale=scale) for scale in scales)
    )
    changed_names = {name for name in LIMITS if before[name] != after[name]}
    assert changed_names == {"baseline", "autoencoder", "k2", "k10", "random_negatives"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--paper=siamese", "--rows", "k3"], "unknown variant 'k3'.*expected one of thirty_autoencoder"),
        (["--rows", "k10"], "cannot be used without --paper siamese"),
        (["--paper=siamese"], "thirty_k10.json has settings"),
    ],
)
def test_reproduce_rejects_invalid_selection_in_dry_run(data_root, base_args, tmp_path, options, message):
    (tmp_path / "results/siamese/minute").mkdir(parents=True)
    shutil.copy(data_root / "results/val_k10.json", tmp_path / "results/siamese/minute/thirty_k10.json")
    with pytest.raises(SystemExit, match=message):
        main([*base_args, "--dry-run", *options])


def test_dry_run_plans_both_papers_and_shares_steps_between_seeds(base_args, capsys):
    main([*base_args, "--dry-run", "--seeds=2"])
    counts = dict(re.findall(r"^(.*: \w+) +(\d+ of \d+)", capsys.readouterr().out, re.MULTILINE))
    assert (counts["Siamese, minute: crop"], counts["Siamese, minute: train"]) == ("3 of 3", "12 of 12")
    assert counts["CB-VGG: train"] == "10 of 10"


def test_finished_results_are_reused_and_other_settings_rejected(data_root, results_copy, tmp_path):
    datasets = create_datasets(data_root, tmp_path / "work")
    run_experiments(datasets, results_copy)
    assert not list_pending_variants(datasets, results_copy) and not (tmp_path / "work/faces").exists()
    assert re.search(r"Total +0 of 0 +0 s", format_cost_table(create_plans(datasets, ENGINE, results_copy), tmp_path))
    with pytest.raises(InputError, match="has settings"):
        check_recorded_settings(datasets, results_copy, seed=1, backend=ENGINE)


@pytest.mark.parametrize(
    ("name", "replacement", "expected"),
    [
        ("celeba/img_align_celeba/162803.jpg", None, {"val", "held_out"}),
        ("celeba/identity_CelebA.txt", ("162803.jpg 8", "162803.jpg 9"), {"val", "held_out"}),
        ("lfw/lfw/P0/P0_0001.jpg", None, {"lfw"}),
        ("lfw/pairs.txt", ("P0 1 P1 2", "P0 1 P2 2"), set()),
        ("cfp/b.png", None, {"val", "held_out"}),
    ],
)
def test_changed_data_invalidates_results_and_dependent_crops(tmp_path, name, replacement, expected):
    def compute_keys():
        datasets = create_datasets(tmp_path, exclude=["cfp"])
        face_sets = datasets.lfw_faces, datasets.held_out_faces, datasets.create_training_faces("val")
        return hash_table_inputs(datasets), {(face_set.step.prefix.name, face_set.step.key) for face_set in face_sets}

    write_random_image(write_datasets(tmp_path) / "cfp/a.png", seed=900)
    old_stamp, old_keys = compute_keys()
    if replacement:
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(*replacement))
    else:
        write_random_image(tmp_path / name, seed=901)
    new_stamp, new_keys = compute_keys()
    assert new_stamp != old_stamp and {step_name for step_name, _ in new_keys - old_keys} == expected


def test_results_of_other_data_are_archived_and_never_mixed(tmp_path):
    directory = write_datasets(tmp_path) / "results"
    scale = create_scale(gradients=0, gradients_whitened=0)
    run_experiments(create_datasets(tmp_path, scale=scale), directory)
    old_page, old_scores = format_page(directory), read_scores(directory, "gradients")
    write_random_image(tmp_path / "lfw/lfw/P0/P0_0001.jpg", seed=901)
    datasets = create_datasets(tmp_path, scale=scale)
    run_experiments(datasets, directory, requested_names=["gradients"])
    assert not np.array_equal(read_scores(directory, "gradients"), old_scores)
    assert list_pending_variants(datasets, directory) == ["val_gradients_whitened"]
    assert "HOG, whitened" not in format_page(directory) and format_page(directory / "earlier-1") == old_page
    for path in directory.glob("earlier-1/*whitened*"):
        shutil.copy(path, directory)
    with pytest.raises(InputError, match="different data"):
        format_page(directory)


@pytest.mark.parametrize(
    ("constant", "value", "dependent_name", "independent_name"),
    [
        ("models.cluster_net.WEIGHT_DECAY", 0.2, "clusters", "k10"),
        ("siamese.whitening.SHRINKAGE", 0.4, "clusters", "gradients"),
        ("metric_learning.clustering.MIN_CONFIDENCE", 5, "gradients_whitened", "baseline"),
        ("models.hog.BIN_COUNT", 8, "clusters_random", "baseline"),
        ("models.siamese.EARLY_STOPPING_TESTS", 5, "k10", "clusters"),
    ],
)
def test_changed_constant_invalidates_only_dependent_steps(
    data_root, monkeypatch, constant, value, dependent_name, independent_name
):
    monkeypatch.setattr(f"faceverify.{constant}", value)
    datasets = create_datasets(data_root)
    pending_names = list_pending_variants(datasets, data_root / "results")
    assert f"val_{dependent_name}" in pending_names and f"val_{independent_name}" not in pending_names
    assert not steps.VariantJob(datasets, "val", dependent_name, 0, ENGINE).training_step.is_done()
    assert not scoring.create_scoring_step(steps.VariantJob(datasets, "val", independent_name, 0, ENGINE)).is_pending()


def test_results_of_changed_variants_are_archived(data_root, results_copy, tmp_path, monkeypatch):
    monkeypatch.setattr("faceverify.siamese.whitening.SHRINKAGE", 0.4)
    run_experiments(create_datasets(data_root, tmp_path / "work"), results_copy, requested_names=["gradients_random"])
    archived_names = {path.stem.removeprefix("val_") for path in results_copy.glob("earlier-1/*.json")}
    assert archived_names == {"gradients_whitened", "gradients_random", "clusters", "clusters_random"}


def test_cache_remains_valid_after_copying_data_and_work_directories(data_root, tmp_path, monkeypatch):
    copy = shutil.copytree(data_root, tmp_path / "copy", copy_function=shutil.copyfile)
    assert not list_pending_variants(create_datasets(copy), copy / "results")
    monkeypatch.setattr(steps, "train_model", Mock(side_effect=AssertionError("unexpected training")))
    shutil.rmtree(copy / "work/features")
    run_experiments(create_datasets(copy), tmp_path / "results", requested_names=["k2"])
    assert np.array_equal(read_scores(tmp_path / "results", "k2"), read_scores(data_root / "results", "k2"))


def test_recorded_results_are_invalidated_by_different_data(data_root, monkeypatch):
    monkeypatch.setattr(dinov2, "is_model_cached", lambda: True)
    pending_names = list_pending_variants(create_datasets(data_root, scale=SIAMESE_SMALL), RECORDED_RESULTS)
    assert sorted(pending_names) == sorted(path.stem for path in RECORDED_RESULTS.glob("*.json"))


def test_interrupted_training_resumes_to_identical_scores(data_root, tmp_path, monkeypatch):
    datasets = create_datasets(data_root, tmp_path / "work", create_scale(k2=24, autoencoder=2))
    run_experiments(datasets, tmp_path / "uninterrupted", requested_names=["k2"])
    (net_directory,) = tmp_path.glob("work/nets/val_k2-*")
    assert [path.name for path in net_directory.rglob("*.caffemodel")] == ["weights.caffemodel"]
    for directory in (net_directory, tmp_path / "work/scores"):
        shutil.rmtree(directory)
    iterations = interrupt_training_once(monkeypatch, 7)  # before the first periodic snapshot
    with pytest.raises(KeyboardInterrupt):
        run_experiments(datasets, tmp_path / "resumed", requested_names=["k2"])
    run_experiments(datasets, tmp_path / "resumed", requested_names=["k2"])
    assert np.array_equal(read_scores(tmp_path / "resumed", "k2"), read_scores(tmp_path / "uninterrupted", "k2"))
    assert iterations[:11] == list(range(11))


def test_recorded_settings_match_scale(data_root):
    check_recorded_settings(create_datasets(data_root, scale=SIAMESE_SMALL), RECORDED_RESULTS, seed=0, backend=ENGINE)
