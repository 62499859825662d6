"""Metrics, cross-validation and pair lists, on synthetic features."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import paired_cosine_distances

from faceverify.cli import main
from faceverify.datasets.pair_sets.cacd import build_cacd_pairs
from faceverify.datasets.pair_sets.cfp import read_cfp_pairs
from faceverify.datasets.pair_sets.pair_list import read_pair_list
from faceverify.datasets.pair_sets.sampling import assign_folds, sample_pair_set
from faceverify.errors import InputError
from faceverify.evaluation import cross_validation
from faceverify.evaluation.config import ScoringConfig
from faceverify.evaluation.cross_validation import create_split, cross_validate
from faceverify.evaluation.metrics import Roc, find_best_threshold
from faceverify.evaluation.scorers import CosineScorer
from faceverify.evaluation.scores import load_scores
from faceverify.metric_learning import projection
from faceverify.storage.features import Features

PATHS = [f"Zoë {identity:02d}/{image}.jpg" for identity in range(60) for image in range(5)]


def sample_features(labels, signal=1.0, feature_count=24, seed=0):
    rng = np.random.default_rng(seed)
    centers = np.random.default_rng(99).normal(size=(labels.max() + 1, feature_count))
    return (1 + signal * centers[labels] + rng.normal(size=(len(labels), feature_count))).astype(np.float32)


def sample_pairs(seed=0):
    return sample_pair_set(PATHS, np.random.default_rng(seed))


def format_rows(pairs, separator=","):
    cells = zip(pairs.first, pairs.second, pairs.same, strict=True)
    return [separator.join([pairs.images[a], pairs.images[b], str(int(same))]) for a, b, same in cells]


def run_eval(tmp_path, command, features, *options, output_name="out"):
    features.save(tmp_path / "f.npz")
    main([command, "--features", str(tmp_path / "f.npz"), "--out", str(tmp_path / output_name), *map(str, options)])
    return json.loads((tmp_path / output_name / "metrics.json").read_text())


@pytest.fixture
def features():
    labels = np.arange(300) // 5
    return Features(PATHS, {"fc6": sample_features(labels), "fc7": sample_features(labels, seed=1)})


def test_roc_merges_tied_scores_and_interpolates_eer():
    same = np.array([True, True, False, False])
    assert Roc.from_scores(np.zeros(4), same).eer == 0.5
    roc = Roc.from_scores(np.array([3.0, 2, 2, 1]), same)
    assert (roc.eer, roc.auc, roc.get_tar_at_far(0.49), roc.get_tar_at_far(0.5)) == (0.25, 0.875, 0.5, 1)
    assert find_best_threshold(np.array([4.0, 3, 2, 1]), same, 0.5) == 2.5


def test_eval_lfw_matches_scikit_learn_reference(faces, tmp_path):
    rows = [line.split() for line in (faces / "lfw-mini/pairs.txt").read_text().splitlines()[1:]]
    sides = [(row[0], row[1], row[0], row[2]) if len(row) == 3 else row for row in rows]
    names = np.array([[f"lfw/{n}/{n}_{int(i):04d}.jpg" for n, i in (side[:2], side[2:])] for side in sides])
    paths, index = np.unique(names, return_inverse=True)
    labels = np.unique([path.split("/")[1] for path in paths], return_inverse=True)[1]
    fc6, fc7 = sample_features(labels), sample_features(labels, seed=1)
    index = index.reshape(-1, 2)
    same = np.array([len(row) == 3 for row in rows])
    fold = np.arange(600) // 60
    options = ("--data", faces / "lfw-mini", "--pca", 8, "--no-lmnn")
    result = run_eval(tmp_path, "eval_lfw", Features(paths.tolist(), {"fc6": fc6, "fc7": fc7}), *options)["LFW"]
    fused = 0.15 * fc6.astype(float) + 0.85 * fc7
    for k in range(10):
        train, test = fold != k, fold == k
        z = PCA(8).fit(fused[np.unique(index[train])]).transform(fused)
        scores = 1 - paired_cosine_distances(z[index[:, 0]], z[index[:, 1]])
        best = max(np.mean((scores[train] >= threshold) == same[train]) for threshold in scores[train])
        accepted = scores >= result["folds"]["threshold"][k]
        assert np.mean(accepted[train] == same[train]) == best
        assert result["folds"]["accuracy"][k] == np.mean(accepted[test] == same[test])
        assert result["folds"]["auc"][k] == pytest.approx(roc_auc_score(same[test], scores[test]))
    relative_features = Features([path.removeprefix("lfw/") for path in paths], {"fc6": fc6, "fc7": fc7})
    assert run_eval(tmp_path, "eval_lfw", relative_features, *options)["LFW"] == result


def test_eval_cfp_scores_random_features_at_chance_level_and_lmnn_lowers_eer(faces, tmp_path):
    data = faces / "cfp-mini"
    paths = sorted(path.relative_to(data).as_posix() for path in data.rglob("*.jpg"))
    labels = np.array([int(path.split("/")[2]) for path in paths])
    noise = sample_features(labels, signal=0, feature_count=320)
    for entry in run_eval(tmp_path, "eval_cfp", Features(paths, {"fc6": noise, "fc7": noise}), "--data", data).values():
        assert [entry["accuracy"], entry["eer"], entry["auc"]] == pytest.approx([0.5] * 3, abs=0.05)
    x = sample_features(labels, signal=2, feature_count=12)
    x[:, :2] = 10 * noise[:, :2]
    plain, learned = (
        run_eval(tmp_path, "eval_cfp", Features(paths, {"fc6": x, "fc7": x}), "--data", data, *extra)
        for extra in (["--no-lmnn"], [])
    )
    assert all(learned[name]["eer"] < plain[name]["eer"] - 0.03 for name in ("FF", "FP"))


def test_eval_cacd_infers_identities_from_pairs(tmp_path):
    paths = [f"CACD_VS/{pair:04d}_{side}.jpg" for pair in range(4000) for side in (0, 1)]
    x = sample_features(
        np.array([2 * pair + side * (pair % 400 >= 200) for pair in range(4000) for side in (0, 1)]), signal=4
    )
    assert (
        run_eval(tmp_path, "eval_cacd", Features(paths, {"fc6": x, "fc7": x}), "--no-lmnn")["CACD"]["accuracy"] > 0.99
    )
    pairs = build_cacd_pairs()
    sizes = np.unique(pairs.identity_indices[create_split(pairs, 0, True).fit_images], return_counts=True)[1]
    assert np.bincount(sizes).tolist() == [0, 2800, 1400]


@pytest.mark.parametrize("lmnn", [False, True])
@pytest.mark.parametrize("fold_layout", ["disjoint", "shared", "two"])
def test_fit_and_threshold_are_independent_of_test_fold(lmnn, fold_layout):
    pairs = sample_pairs()
    if fold_layout != "disjoint":
        two_folds = replace(pairs, fold=pairs.fold % 2)
        pairs = two_folds if fold_layout == "two" else assign_folds(pairs, np.random.default_rng(0))
    x = sample_features(pairs.identity_indices)
    is_test = pairs.fold == 0
    is_test_image = np.isin(pairs.identity_indices, pairs.get_identities(is_test))
    changed = np.where(is_test_image[:, None], 9 * sample_features(pairs.identity_indices, seed=5), x)
    flipped = replace(pairs, same=pairs.same ^ is_test)

    def fit_first_fold(pairs, vectors):
        scorer = CosineScorer(vectors, ScoringConfig(pca=10, lmnn=lmnn), {})
        split = create_split(pairs, 0, lmnn)
        overlap = np.isin(pairs.identity_indices[split.fit_images], pairs.get_identities(split.threshold_pairs))
        assert overlap.any() != lmnn
        score_pairs, _ = scorer.fit(split.fit_images, pairs.identity_indices[split.fit_images])
        training_images = np.flatnonzero(~is_test_image)
        return cross_validate(pairs, scorer).threshold, score_pairs(training_images[1:], training_images[:-1])

    (before, probe), (after, changed_probe) = fit_first_fold(pairs, x), fit_first_fold(flipped, changed)
    assert np.array_equal(before[is_test], after[is_test]) and np.array_equal(probe, changed_probe)
    assert not np.array_equal(before[~is_test], after[~is_test])


def test_cross_validate_gives_same_scores_with_concurrent_folds(monkeypatch):
    pairs = sample_pairs()
    vectors = sample_features(pairs.identity_indices)
    scorer = CosineScorer(vectors.copy(), ScoringConfig(pca=10, lmnn=True), {})
    thread_ids, fit = set(), scorer.fit
    monkeypatch.setattr(scorer, "fit", lambda *arguments: thread_ids.add(threading.get_ident()) or fit(*arguments))
    results = []
    for core_count in (4, 1):
        monkeypatch.setattr(cross_validation, "count_available_cores", lambda count=core_count: count)
        results.append(cross_validate(pairs, scorer))
        assert (threading.get_ident() in thread_ids) == (core_count == 1)
    np.testing.assert_allclose(results[0].score, results[1].score, atol=1e-5)
    np.testing.assert_allclose(results[0].threshold, results[1].threshold, atol=1e-5)
    assert results[0].details == results[1].details
    assert np.array_equal(scorer.vectors, vectors)


def test_fit_projection_without_pca_keeps_all_dimensions(monkeypatch):
    monkeypatch.setattr(projection, "MAX_LMNN_DIMENSIONS", 6)
    labels = np.arange(100) // 5
    matrix = projection.fit_projection(sample_features(labels), labels, pca=0, lmnn=True)[0].matrix
    assert (np.linalg.matrix_rank(matrix), np.linalg.matrix_rank(matrix - np.eye(24), tol=1e-4)) == (24, 6)
    assert projection.fit_projection(sample_features(labels[:9]), labels[:9], pca=300, lmnn=False)[1] == {
        "dimensions": 8
    }


@pytest.mark.parametrize("seed", range(3))
def test_sample_pair_set_creates_balanced_identity_disjoint_folds(seed):
    pairs = sample_pairs(seed)
    assert np.array_equal(pairs.identity_indices[pairs.first] == pairs.identity_indices[pairs.second], pairs.same)
    assert all(pairs.same[pairs.fold == fold].mean() == 0.5 for fold in range(10))
    assert sum(len(pairs.get_identities(pairs.fold == fold)) for fold in range(10)) == 60
    assert len(set(format_rows(pairs))) == len(pairs.same) and (pairs.first != pairs.second).all()


@pytest.mark.parametrize("separator", ["\t", ";", ", "])
def test_read_pair_list_accepts_spreadsheet_exports(tmp_path, separator):
    lines = [separator.join(["image 1", "image 2", "label"]), "", *format_rows(sample_pairs(), separator), ",,"]
    (tmp_path / "p.csv").write_bytes("\r\n".join(lines).replace("/", "\\").encode("utf-8-sig"))
    assert format_rows(read_pair_list(tmp_path / "p.csv", PATHS, np.random.default_rng(0))) == format_rows(
        sample_pairs()
    )
    (tmp_path / "p.csv").write_text(f"\n{PATHS[0]},absent.jpg,1", encoding="utf-8")
    with pytest.raises(InputError, match=r"p\.csv:2: .* absent\.jpg"):
        read_pair_list(tmp_path / "p.csv", PATHS, np.random.default_rng(0))


def test_saved_scores_reproduce_metrics_and_mcnemar_test(tmp_path, features, capsys):
    first = run_eval(tmp_path, "eval_pairs", features, "--no-lmnn", output_name="a")
    main(["eval_pairs", "--scores", str(tmp_path / "a"), "--out", str(tmp_path / "regenerated")])
    assert json.loads((tmp_path / "regenerated/metrics.json").read_text()) == first
    features.blobs["fc6"][0] = 0
    assert run_eval(tmp_path, "eval_pairs", features, "--alpha", 1, output_name="b")["pairs"]["zero_vectors"] == 1
    capsys.readouterr()
    main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--json"])
    a, b = (load_scores(tmp_path / name)[0].is_correct for name in "ab")
    expected = binomtest(np.sum(a & ~b), np.sum(a != b)).pvalue
    assert json.loads(capsys.readouterr().out)["pairs"]["mcnemar_p"] == pytest.approx(expected, rel=1e-6, abs=0)


def test_eval_commands_reject_invalid_input(tmp_path, features):
    for command, input_features, options, message in [
        ("eval_pairs", features, ["--alpha", "nan"], "--alpha must"),
        ("eval_pairs", features, ["--pca", "-1"], "--pca must"),
        ("eval_pairs", Features(PATHS, {"fc7": features.embeddings * np.nan}), [], "Zoë 00/0.jpg, contain NaN"),
        ("eval_pairs", Features(PATHS, features.blobs | {"fc7": features.embeddings[:, :5]}), [], "cannot be averaged"),
        ("eval_cacd", features, [], "no features for 8,000"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_eval(tmp_path, command, input_features, *options)
    np.savez(tmp_path / "pickled.npz", paths=np.array(PATHS, dtype=object), **features.blobs)
    with pytest.raises(InputError, match="plain numbers or strings"):
        Features.load(tmp_path / "pickled.npz")


def test_read_cfp_pairs_rejects_empty_list(tmp_path):
    (tmp_path / "FF/01").mkdir(parents=True)
    (tmp_path / "FF/01/same.txt").touch()
    with pytest.raises(InputError, match=r"same\.txt: the file lists no"):
        list(read_cfp_pairs(tmp_path / "FF", {}))


def read_formatted_pairs(tmp_path, header, template, pairs):
    cells = zip(pairs.first, pairs.second, pairs.same, pairs.fold, strict=True)
    rows = [
        template.format(a=pairs.images[a], b=pairs.images[b], label=int(same), fold=fold, row=row)
        for row, (a, b, same, fold) in enumerate(cells)
    ]
    (tmp_path / "p.csv").write_text("\n".join([header, *rows]), encoding="utf-8")
    return read_pair_list(tmp_path / "p.csv", PATHS, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("header", "template", "fold_count"),
    [
        ("", "{label},{a},{b}", 10),
        ("", "{a},{label:e},{b}", 10),
        ("", "{row},{a},{b},{label}", 10),
        ("", "{label},{a},{b},{fold}", 10),
        ("", "{fold},{a},{b},{label}", 10),
        ("", "{a},{b},{fold},{label}", 10),
        ("", "{a},{b},{label},{fold}", 2),
        ("left,right,Fold,is_same", "{a},{b},{fold},{label}", 2),
        (",fold,source,target,label", "{row},{fold},{a},{b},{label}", 2),
        ("match,one,two,camera", "{label},{a},{b},1", 10),
    ],
)
def test_read_pair_list_detects_column_order(tmp_path, header, template, fold_count):
    pairs = replace(sample_pairs(), fold=sample_pairs().fold % fold_count)
    actual = read_formatted_pairs(tmp_path, header, template, pairs)
    assert format_rows(actual) == format_rows(pairs)
    expected = pairs if "{fold}" in template else assign_folds(pairs, np.random.default_rng(0))
    assert np.array_equal(actual.fold, expected.fold)


@pytest.mark.parametrize(
    ("header", "template", "message"),
    [
        ("", "{fold},{label},{a},{b}", "2: columns \\[1, 2\\] are ambiguous"),
        ("a,b,is_different", "{a},{b},{label}", "1: .* 1 labels an impostor pair"),
        ("a,b,label,same", "{a},{b},{label},{fold}", "1: two columns"),
        ("", "same,x{row}.jpg,y{row}.jpg", r"2: the features file has no x0\.jpg"),
        ("", "{label},{fold},{a}", "2: .* 3 columns, 1 with an image"),
        ("", "{a},{b}", "2: expected 'image image label"),
    ],
)
def test_read_pair_list_rejects_ambiguous_columns(tmp_path, header, template, message):
    with pytest.raises(InputError, match=rf"p\.csv:{message}"):
        read_formatted_pairs(tmp_path, header, template, replace(sample_pairs(), fold=sample_pairs().fold % 2))


def test_sample_lmnn_indices_bounds_sample_and_covers_identities(monkeypatch):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(51), [200] + [4] * 20 + [1] * 30))
    assert np.array_equal(projection.sample_lmnn_indices(labels, np.random.default_rng(0)), np.arange(310))
    monkeypatch.setattr(projection, "MAX_LMNN_IMAGES", 100)
    indices = projection.sample_lmnn_indices(labels, np.random.default_rng(0))
    assert np.bincount(labels[indices]).tolist() == [20] + [4] * 20
    assert projection.fit_projection(sample_features(labels), labels, pca=8, lmnn=True)[1]["lmnn_images"] == 100


@pytest.mark.parametrize(
    ("row", "identity_count"), [(f"{PATHS[4]},{PATHS[9]},1", 59), (f"{PATHS[0]},{PATHS[1]},0", 60)]
)
def test_mislabelled_row_does_not_leak_test_identities_into_fit(tmp_path, caplog, row, identity_count):
    rows = [f"{PATHS[n]},{PATHS[n + 1]},1\n{PATHS[n + 2]},{PATHS[(n + 8) % 300]},0" for n in range(0, 300, 5)]
    (tmp_path / "p.csv").write_text("\n".join([*rows, row]), encoding="utf-8")
    pairs = read_pair_list(tmp_path / "p.csv", PATHS, np.random.default_rng(0))
    assert "p.csv:121: the label disagrees with the directories" in caplog.text
    assert len(set(pairs.identity_indices)) == identity_count
    directories = np.array([image[:6] for image in pairs.images])
    for fold in range(pairs.fold_count):
        fit_directories = directories[create_split(pairs, fold, supervised=False).fit_images]
        assert set(fit_directories).isdisjoint(directories[pairs.get_image_indices(pairs.fold == fold)])


@pytest.mark.parametrize("separator", ["/", "-"])
def test_eval_pairs_warns_about_inferred_identities(tmp_path, features, capsys, separator):
    (tmp_path / "p.csv").write_text("\n".join(format_rows(sample_pairs())).replace("/", separator), encoding="utf-8")
    features = replace(features, paths=[path.replace("/", separator) for path in PATHS])
    run_eval(tmp_path, "eval_pairs", features, "--pairs", tmp_path / "p.csv", "--no-lmnn")
    assert ("Identities are inferred" in capsys.readouterr().out) == (separator == "-")


@pytest.mark.parametrize(("list_prefix", "features_prefix"), [("", "images/"), ("images/", "")])
def test_find_feature_rows_accepts_different_root_directory(tmp_path, list_prefix, features_prefix):
    (tmp_path / "p.csv").write_text(
        "\n".join(format_rows(sample_pairs())).replace("Zoë", f"{list_prefix}Zoë"), encoding="utf-8"
    )
    paths = [features_prefix + path for path in PATHS]
    pairs = read_pair_list(tmp_path / "p.csv", paths, np.random.default_rng(0))
    assert [list_prefix + PATHS[row] for row in pairs.find_feature_rows(paths)] == pairs.images
    with pytest.raises(InputError, match="under both a/ and b/"):
        pairs.find_feature_rows([root + image for root in ("a/", "b/") for image in pairs.images])
