"""Label-free whitening and the HOG net."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

import caffe
from faceverify.cli import main
from faceverify.config import Preprocessing
from faceverify.errors import InputError
from faceverify.evaluation.metrics import Roc
from faceverify.images import SourceImage, read_image
from faceverify.metric_learning.projection import Projection, normalize_rows
from faceverify.models import hog
from faceverify.models.siamese_config import LARGE_CROP_SIZE
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.siamese.face_store import PASSTHROUGH_CROPPER, ImageEntry, create_file_entries
from faceverify.siamese.initial_embeddings import extract_hog_features, simulate_tight_crop
from faceverify.siamese.whitening import fit_pair_whitening, fit_whitening
from support.image_datasets import run_pycaffe, write_image_directory

SIDE = hog.INPUT_SIZE
HISTOGRAM_FEATURE_COUNT = 12 * 12 * 9


def test_whitening_removes_nuisance_variation_for_unseen_identities():
    rng = np.random.default_rng(0)
    labels = np.arange(800) // 8
    lighting = rng.normal(size=(3, 40))
    vectors = rng.normal(size=(100, 40))[labels] + rng.normal(0, 0.4, (800, 40)) + rng.normal(size=(800, 3)) @ lighting
    training, unseen = np.split(vectors.astype(np.float32), 2)

    def compute_eer(points):
        first, second = np.triu_indices(len(points), 1)
        cosines = normalize_rows(points) @ normalize_rows(points).T
        return Roc.from_scores(cosines[first, second], labels[first] == labels[second]).eer

    mined_projection = fit_whitening(training, 5)
    random_projection = fit_pair_whitening(training, lambda _: rng.integers(400, size=(4000, 2)))
    assert compute_eer(unseen) > 0.2
    assert compute_eer(mined_projection(unseen)) < min(0.05, compute_eer(random_projection(unseen)) / 2)


def test_whitening_accepts_duplicates_and_rejects_constant_input():
    duplicates = np.eye(4, dtype=np.float32).repeat(6, axis=0)
    assert np.isfinite(fit_whitening(duplicates, 3).matrix).all()
    with pytest.raises(InputError, match="same embedding"):
        fit_whitening(duplicates[:6], 3)


@pytest.mark.parametrize("bin_index", [0, 2, 7])
def test_linear_ramp_activates_only_its_orientation_bin(tmp_path, bin_index):
    net = caffe.Net(*hog.write_hog_net(tmp_path, PASSTHROUGH_CROPPER.preprocessing, None), caffe.TEST)
    angle = 2 * np.pi * bin_index / hog.BIN_COUNT
    y, x = np.mgrid[:SIDE, :SIDE] / SIDE
    net.blobs["data"].data[...] = x * np.cos(angle) + y * np.sin(angle)
    net.forward()
    inner_blocks = net.blobs["fc6"].data[0, :HISTOGRAM_FEATURE_COUNT].reshape(12, 12, 9)[:, 1:-1, 1:-1]
    assert np.abs(inner_blocks.T - np.eye(12)[bin_index]).max() < 0.1


def test_hog_net_matches_bvlc_caffe(tmp_path, bvlc_prefix):
    rng = np.random.default_rng(0)
    projection = Projection(rng.random(1686, np.float32), rng.normal(size=(5, 1686)).astype(np.float32))
    model_paths = hog.write_hog_net(tmp_path, PASSTHROUGH_CROPPER.preprocessing, projection)
    pair = rng.normal(size=(2, 1, 3, SIDE, SIDE)).astype(np.float32)
    np.save(tmp_path / "pair.npy", pair)
    script = """
import json, numpy
net, pair = caffe.Net(sys.argv[1], sys.argv[2], caffe.TEST), numpy.load(sys.argv[3])
print(json.dumps([net.forward(data=pair[0], data_p=pair[1])['score'].item(), net.blobs['fc7_p'].data.tolist()]))"""
    score, fc7 = json.loads(run_pycaffe(bvlc_prefix, script, *model_paths, tmp_path / "pair.npy"))
    net = caffe.Net(*model_paths, caffe.TEST)
    assert net.forward(data=pair[0], data_p=pair[1])["score"].item() == pytest.approx(score, abs=1e-4)
    assert projection(net.blobs["fc6_p"].data) == pytest.approx(np.array(fc7), abs=1e-2)


def test_hog_net_scores_match_projected_features(tmp_path):
    """Check that the net's output for one crop matches the projected mean features of the crop and its mirror image."""
    directory = write_image_directory(tmp_path / "images", [3] * 8)
    names = sorted(path.relative_to(directory).as_posix() for path in directory.glob("*/*"))
    vectors = extract_hog_features(create_file_entries(directory, names), PASSTHROUGH_CROPPER, None)
    projection = fit_whitening(vectors, 3)
    deploy, weights = hog.write_hog_net(tmp_path, PASSTHROUGH_CROPPER.preprocessing, projection)
    flags = [f"--model={deploy}", f"--weights={weights}", "--crops=1", "--no-report"]
    main(["eval_pairs", f"--data={directory}", *flags, f"--out={tmp_path / 'out'}"])
    scores = np.load(tmp_path / "out/scores.npz")
    points = dict(zip(names, normalize_rows(projection(vectors)), strict=True))
    expected = [points[a] @ points[b] for a, b in zip(scores["first"], scores["second"], strict=True)]
    assert np.std(expected) > 0.05 and scores["score"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("command", "deploy", "weights"),
    [
        (["mine_pairs", "--unlabelled"], "nets/gradients_deploy.prototxt", "nets/gradients.caffemodel"),
        (["fit", "--siamese", "--no-report"], "deploy.prototxt", "weights.caffemodel"),
    ],
)
def test_tight_cropping_does_not_raise_impostor_scores(faces, tmp_path, command, deploy, weights):
    def extract_features(crops):
        entries = [ImageEntry("", True, None, partial(SourceImage, crop)) for crop in crops]
        return extract_hog_features(entries, PASSTHROUGH_CROPPER, None)

    def compute_impostor_percentile(projection, crops):
        points = normalize_rows(projection(extract_features(crops)))
        return np.percentile((points @ points.T)[np.triu_indices(len(points), 1)], 99)

    paths_by_identity = {path.parent: path for path in sorted(faces.glob("lfw-mini/**/*.jpg"))}
    paths = sorted(paths_by_identity.values())[:200]
    image_directory, output_directory = tmp_path / "images", tmp_path / "out"
    image_directory.mkdir()
    for path in paths[40:]:
        shutil.copy(path, image_directory)
    main([command[0], str(image_directory), *command[1:], f"--out={output_directory}"])
    net = caffe.Net(output_directory / deploy, output_directory / weights, caffe.TEST)
    matrix, bias = (blob.data for blob in net.params["fc7"])
    cropper = FaceCropper(Preprocessing(LARGE_CROP_SIZE))
    crops = [cropper(read_image(path)).pixels for path in paths]
    rng = np.random.default_rng(1)
    tight_crops = [simulate_tight_crop(crop, rng) for crop in crops[:40]]
    full_score, tight_score = (
        compute_impostor_percentile(lambda vectors: vectors @ matrix.T + bias, test_crops)
        for test_crops in (crops[:40], tight_crops)
    )
    unaugmented_projection = fit_whitening(extract_features(crops[40:]), 10)
    assert tight_score < full_score + 0.1 < compute_impostor_percentile(unaugmented_projection, tight_crops)
