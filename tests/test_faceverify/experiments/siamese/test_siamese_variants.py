"""The data and the supervision of each variant of the Siamese experiments."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import caffe
from faceverify.cli import main
from faceverify.evaluation.scorers import PairHeadScorer
from faceverify.experiments.config import SCALES, SIAMESE_SMALL, SIAMESE_VARIANTS
from faceverify.experiments.siamese import faces, scoring
from faceverify.experiments.siamese.results import read_records
from faceverify.experiments.siamese.tables import format_page
from faceverify.models import siamese
from faceverify.models.siamese_config import EMBEDDING_SIZE
from faceverify.siamese import dinov2
from faceverify.siamese.face_store import FaceStore
from support.siamese_experiments import (
    LABEL_FREE_NAMES,
    LIMITS,
    SCALE,
    create_datasets,
    create_scale,
    crop_face_set,
    list_pending_variants,
    read_scores,
    run_experiments,
    write_datasets,
)


def test_records_state_supervision_of_every_variant(data_root):
    records = read_records(data_root / "results")
    for name in LIMITS:
        record = records["val", name]
        assert record["supervision"].startswith("no identity" if name in LABEL_FREE_NAMES else "identity labels")
        assert SIAMESE_VARIANTS[name].is_supervised == (name not in LABEL_FREE_NAMES)
        assert (record["data"]["people"], record["LFW"]["pairs"]) == (10, 16)
        assert ("preference_for_x" in record) == name.startswith(("k", "random", "true"))
        if name in ("gradients", "gradients_whitened", "clusters"):
            assert record["LFW"]["eer"] == record["held_out_celeba"]["eer"] == 0
    assert (data_root / "results/tables.md").read_text() == format_page(data_root / "results")


def test_shuffled_labels_change_only_supervised_scores(data_root, tmp_path, monkeypatch):
    def get_shuffled_indices(store):
        rng = np.random.default_rng(0)
        return np.concatenate([rng.permutation(subset) for subset in np.split(get_indices(store), [store.x_count])])

    get_indices = FaceStore.identity_indices.fget
    monkeypatch.setattr(FaceStore, "identity_indices", property(get_shuffled_indices))
    run_experiments(create_datasets(data_root, tmp_path / "work"), tmp_path)
    unchanged_names = {
        name for name in LIMITS if np.array_equal(read_scores(data_root / "results", name), read_scores(tmp_path, name))
    }
    assert unchanged_names == LABEL_FREE_NAMES


def test_subsets_share_autoencoder_of_autoencoder_subset(data_root, tmp_path, monkeypatch):
    monkeypatch.setattr(faces, "HELD_OUT_IDENTITY_COUNT", 5)
    limits = {"val": {"k2": 2}, "all": {"autoencoder": 3}}
    scale = replace(SCALE, max_faces=None, iterations=limits, autoencoder_subset="all")
    run_experiments(create_datasets(data_root, tmp_path / "work", scale), tmp_path, requested_names=["k2"])
    (directory,) = tmp_path.glob("work/nets/*autoencoder*")
    metadata = json.loads((directory / "step.json").read_text())["facts"]
    assert (metadata["train"] + metadata["held_out"], metadata["stopped_at"]) == (60, 3)
    assert read_records(tmp_path)["val", "k2"]["data"]["people"] == 12


def test_training_set_excludes_held_out_identities(data_root, tmp_path, monkeypatch):
    monkeypatch.setattr(faces, "HELD_OUT_IDENTITY_COUNT", 5)
    datasets = create_datasets(data_root, tmp_path, replace(SCALE, max_faces=None))
    face_sets = datasets.held_out_faces, datasets.create_training_faces("all")
    held_out, training = ({entry.identity for entry in crop_face_set(face_set).entries} for face_set in face_sets)
    assert (len(held_out), len(training), len(held_out | training)) == (5, 15, 20)


def test_identities_with_test_image_duplicates_are_excluded(tmp_path):
    def list_identities(exclude):
        datasets = create_datasets(tmp_path, scale=replace(SCALE, max_faces=None), exclude=exclude)
        entries = crop_face_set(datasets.held_out_faces).entries
        assert [f"{entry.identity}/{entry.name}" for entry in entries] == list(datasets.held_out_pairs.images)
        return {entry.identity for entry in entries + crop_face_set(datasets.create_training_faces("val")).entries}

    write_datasets(tmp_path)
    for name in ("162803", "000005"):  # of identities 8 and 1
        shutil.copy(tmp_path / "lfw/lfw/P3/P3_0001.jpg", tmp_path / f"celeba/img_align_celeba/{name}.jpg")
    assert list_identities([]) - list_identities(["lfw"]) == {"1", "8"}


def test_selected_variants_match_scores_of_full_run(data_root, tmp_path):
    datasets = create_datasets(data_root, tmp_path / "work")
    run_experiments(datasets, tmp_path, requested_names=["val_clusters", "k2"])
    assert sorted(path.stem for path in tmp_path.glob("*.json")) == ["val_clusters", "val_k2"]
    for name in ("clusters", "k2"):
        assert np.array_equal(read_scores(tmp_path, name), read_scores(data_root / "results", name))
    assert SIAMESE_SMALL.select_variants(["val_k2", "k2"]) == [("val", "k2"), ("thirty", "k2")]


def test_cluster_rounds_are_pure_and_random_control_is_not(data_root, tmp_path, monkeypatch):
    monkeypatch.setattr("faceverify.siamese.whitening.MIN_PAIR_COUNT", 40)  # of 60 genuine pairs
    datasets = create_datasets(data_root, tmp_path / "work")
    run_experiments(datasets, tmp_path, requested_names=["clusters", "clusters_random"])
    records = read_records(tmp_path)
    assert [summary["purity"] for summary in records["val", "clusters"]["rounds"]] == [1, 1, 1, 1]
    (control_summary,) = records["val", "clusters_random"]["rounds"]
    assert control_summary["purity"] < 0.5
    assert "| Ours: cluster net with HOG | 4 |" in format_page(tmp_path)


def test_true_split_control_takes_only_negatives_from_y(data_root):
    (directory,) = data_root.glob("work/nets/val_true_split-*/lists/siamese")
    first, second = (np.loadtxt(directory / name, str) for name in ("train.txt", "train_p.txt"))
    store = create_datasets(data_root).create_training_faces("val").load_store()
    entries = dict(zip(store.file_names, store.entries, strict=True))
    for (first_name, label), (second_name, _) in zip(first, second, strict=True):
        assert entries[first_name].in_x and entries[second_name].in_x == (label == "1")
        assert (entries[first_name].identity == entries[second_name].identity) == (label == "1")


def test_aligned_subset_aligns_training_and_test_faces(data_root, tmp_path, monkeypatch):
    monkeypatch.setattr(faces, "HELD_OUT_IDENTITY_COUNT", 5)
    scale = replace(SCALE, iterations={"val": {"gradients": 0}, "aligned": {"gradients": 0}})
    run_experiments(create_datasets(data_root, tmp_path / "work", scale), tmp_path)
    inputs = {
        path.parent.name: json.loads(path.read_text())["inputs"] for path in tmp_path.glob("work/faces/*/step.json")
    }
    aligned_names = [name.partition("-")[0] for name in inputs if "align" in inputs[name]["preprocessing"]]
    assert sorted(aligned_names) == ["aligned", "held_out", "lfw"] and len(inputs) == 6


def test_bvlc_backend_skips_only_cluster_net(base_args, tmp_path, bvlc_prefix, monkeypatch, capsys):
    scale = create_scale(autoencoder=2, baseline=2, k2=2, clusters=2)
    monkeypatch.setitem(SCALES, "tiny", replace(SCALES["tiny"], siamese=scale))
    main([*base_args, "--paper=siamese", f"--bvlc={bvlc_prefix}"])
    assert "Skipping the variants that need a cluster net" in capsys.readouterr().out
    directory = tmp_path / "results/siamese/minute-bvlc"
    records = read_records(directory)
    assert {name for _, name in records} == {"autoencoder", "baseline", "k2"}
    record = records["val", "k2"]
    assert (record["settings"]["backend"], record["stopped_at"]) == ("bvlc", 2)
    assert record["supervision"].startswith("no identity") and record["held_out_loss"] > 0
    assert "no early stopping" in (directory / "tables.md").read_text()


def test_purity_of_large_set_is_measured_on_sampled_identities(data_root, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_PURITY_FACES", 8)
    run_experiments(create_datasets(data_root, tmp_path / "work"), tmp_path, requested_names=["gradients"])
    positives = read_records(tmp_path)["val", "gradients"]["positives"]
    assert (positives["pairs"], positives["purity"]) == (8 * 7, pytest.approx(3 / 7))  # 2 identities with 4 images


def test_dinov2_variants_require_cached_model(data_root, base_args, transformers, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_CACHE", str(tmp_path))
    model_directory = tmp_path / "models--facebook--dinov2-small/snapshots" / dinov2.REVISION
    model_directory.mkdir(parents=True)
    datasets = create_datasets(data_root, scale=SIAMESE_SMALL)
    for name, skipped_count in (("README.md", 4), ("config.json", 4), ("model.safetensors", 0)):
        (model_directory / name).touch()
        assert len(SIAMESE_SMALL.select_variants()) - len(list_pending_variants(datasets, tmp_path)) == skipped_count
        main([*base_args, "--paper=siamese", "--scale=small", "--dry-run"])
        assert ("Skipping the DINOv2 variants" in capsys.readouterr().out) == bool(skipped_count)


def test_only_mine_pairs_downloads_dinov2(data_root, transformers, tmp_path, monkeypatch):
    load_model = transformers.AutoModel.from_pretrained
    load_model.side_effect = KeyboardInterrupt
    monkeypatch.setattr(dinov2, "is_model_cached", lambda: True)
    with pytest.raises(KeyboardInterrupt):
        run_experiments(create_datasets(data_root, scale=create_scale(dinov2_whitened=0)), tmp_path / "results")
    assert load_model.call_args.kwargs == {"revision": dinov2.REVISION, "local_files_only": True}
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        main(["mine_pairs", str(data_root / "celeba"), "--dinov2", "--out", str(tmp_path / "mined")])
    assert load_model.call_args.kwargs == {"revision": dinov2.REVISION, "local_files_only": False}


@pytest.mark.parametrize(("input_index", "expected"), [(EMBEDDING_SIZE, 1), (0, 0.5)])
def test_x_preference_detects_score_dependence_on_set_of_second_face(tmp_path, input_index, expected):
    deploy_path, weights_path = tmp_path / "deploy.prototxt", tmp_path / "net.caffemodel"
    texts = siamese.generate_prototxts("siamese", siamese.SiameseConfig(SCALE.shape), siamese.SiameseSchedule(1, 1, 1))
    deploy_path.write_text(texts["siamese_deploy.prototxt"])
    net = caffe.Net(deploy_path, caffe.TEST)
    net.params["fc8"][0].data[0, input_index] = net.params["fc9"][0].data[0, 0] = 1
    net.save(weights_path)
    vectors = np.zeros((20, EMBEDDING_SIZE), np.float32)
    vectors[:10, 0] = 1
    head = PairHeadScorer(vectors, deploy_path, weights_path, {})
    assert scoring.measure_x_preference(head, 10, np.arange(20) // 2, seed=0) == expected
