"""The description of a model, from its files or from the options, in extract_features and the eval commands."""

import json
import shutil

import cv2
import numpy as np
import pytest

import caffe
from faceverify import Verifier
from faceverify.cli import main
from faceverify.config import ModelOptions, ReadoutConfig
from faceverify.errors import InputError
from faceverify.evaluation.scores import load_scores
from faceverify.images import list_images, read_image
from faceverify.models.model_spec import describe_model
from faceverify.report import evaluation_outputs as report
from faceverify.storage.features import Features
from faceverify.verifier.model_directory import COMPACT_DIRECTORY
from support.image_datasets import SMALL_NET, run_pycaffe, write_random_image

COMPACT_FILES = [f"--model={COMPACT_DIRECTORY}/deploy.prototxt", f"--weights={COMPACT_DIRECTORY}/weights.caffemodel"]
PIXEL_OPTIONS = ModelOptions({"mean": (1, 2, 3), "scale": 0.5})
FORWARD_SCRIPT = """
net = caffe.Net(sys.argv[1], caffe.TEST, weights=sys.argv[2])
np.save('expected.npy', net.forward_all(data=np.load('inputs.npy'), blobs=[sys.argv[3]])[sys.argv[3]])"""
NON_SQUARE_NET = """
input: "data" input_dim: 1 input_dim: 3 input_dim: 28 input_dim: 24
layer { name: "fc5" type: "InnerProduct" bottom: "data" top: "%s"
        inner_product_param { num_output: 6 weight_filler { type: "gaussian" std: 0.02 } } }
"""


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "save_figure", lambda *_: None)


@pytest.fixture(scope="module")
def orl_directory(faces, tmp_path_factory):
    directory = tmp_path_factory.mktemp("orl")
    for identity in range(1, 7):
        (directory / f"s{identity}").mkdir()
        for name in (f"s{identity}/{index}.pgm" for index in (1, 2, 3)):
            shutil.copyfile(faces / "orl" / name, directory / name)
    return directory


def extract_features(image_directory, *options, output_path="features.npz"):
    main(["extract_features", f"--images={image_directory}", f"--out={output_path}", *map(str, options)])
    return Features.load(output_path)


def evaluate_pairs(image_directory, output_directory, *options):
    main(["eval_pairs", f"--data={image_directory}", f"--out={output_directory}", *map(str, options)])
    return json.loads((output_directory / "metrics.json").read_text())["pairs"]


def compute_cosines(features, scores):
    rows = dict(zip(features.paths, features.embeddings, strict=True))
    first, second = (np.array([rows[name] for name in side]) for side in (scores.first, scores.second))
    return (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def write_non_square_net(directory, blob="fc5", header=""):
    (directory / "net.prototxt").write_text(header + NON_SQUARE_NET % blob)
    caffe.set_random_seed(0)
    caffe.Net(str(directory / "net.prototxt"), caffe.TEST).save(str(directory / "net.caffemodel"))
    return directory / "net.prototxt", directory / "net.caffemodel"


@pytest.mark.parametrize("command", [["extract_features", "--images"], ["eval_pairs", "--data"]])
@pytest.mark.parametrize("options", [[], ["--mean=94,105,129"], ["--scale=1"]])
def test_commands_reject_net_with_unknown_preprocessing(orl_directory, tmp_path, command, options):
    text = (COMPACT_DIRECTORY / "deploy.prototxt").read_text()
    (tmp_path / "deploy.prototxt").write_text(text[text.index("name:") :])
    with pytest.raises(SystemExit, match="pass --mean and --scale"):
        main([*command, str(orl_directory), "--model=deploy.prototxt", COMPACT_FILES[1], "--out=out", *options])


@pytest.mark.parametrize("backend", ["engine", "bvlc"])
@pytest.mark.parametrize("net", ["mtcnn", "lenet", "non-square"])
def test_third_party_net_features_match_bvlc_pycaffe(bvlc_prefix, models, tmp_path, net, backend):
    mtcnn, lenet = models / "caffe/mtcnn", models / "caffe/lenet"
    deploy, weights, blob, size = {
        "mtcnn": (mtcnn / "det2.prototxt", mtcnn / "det2.caffemodel", "conv4", 24),
        "lenet": (lenet / "lenet_deploy.prototxt", lenet / "lenet_iter_10000.caffemodel", "ip1", 28),
        "non-square": (*write_non_square_net(tmp_path), "fc5", 28),
    }[net]
    images = [read_image(write_random_image(tmp_path / f"images/{seed}.png", seed, (size, size))) for seed in range(3)]
    pixels = (np.array(images, np.float32) - np.float32([100, 120, 140])) / 128
    if net == "mtcnn":
        pixels = pixels[..., ::-1]
    elif net == "lenet":
        pixels = np.array([cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in pixels])[..., None]
    else:
        pixels = pixels[:, :, 2:26]
    np.save("inputs.npy", pixels.transpose(0, 3, 1, 2))
    run_pycaffe(bvlc_prefix, FORWARD_SCRIPT, deploy, weights, blob)
    options = [f"--model={deploy}", f"--weights={weights}", f"--blob={blob}", "--mean=100,120,140", "--scale=0.0078125"]
    options += ["--face-crop=whole", "--crops=1", "--precision=float32", f"--backend={backend}"]
    extract_features("images", *options, *(["--rgb"] if net == "mtcnn" else []))
    expected = np.load("expected.npy")
    assert expected.std(axis=0).max() > 0.01
    np.testing.assert_allclose(np.load("features.npz")[blob], expected, atol=1e-4)


def test_rgb_directive_equals_rgb_option(tmp_path):
    write_random_image(tmp_path / "images/0.png")
    options = ["--model=net.prototxt", "--weights=net.caffemodel", "--detector=none"]
    line = '# preprocessing: {"stored_size": 28, "mean": [1, 2, 3], "scale": 0.01%s}'
    write_non_square_net(tmp_path, header=line % "")
    bgr, rgb = extract_features("images", *options), extract_features("images", *options, "--rgb")
    write_non_square_net(tmp_path, header=line % ', "rgb": true')
    np.testing.assert_array_equal(extract_features("images", *options).embeddings, rgb.embeddings)
    assert np.abs(bgr.embeddings - rgb.embeddings).max() > 0.01


@pytest.mark.parametrize("blob", ["fc5", "pool5/7x7_s1", "paths", "file"])
def test_net_without_fc6_is_scored_by_output_cosine(orl_directory, tmp_path, blob):
    deploy, weights = write_non_square_net(tmp_path, blob)
    options = [f"--model={deploy}", f"--weights={weights}", "--mean=127.5", "--scale=0.0078125", "--detector=none"]
    result = evaluate_pairs(orl_directory, tmp_path / "out", *options, "--alpha=0", "--no-report")
    features, (scores,) = Features.load("out/features.npz"), load_scores(tmp_path / "out")
    assert list(features.blobs) == [blob]
    np.testing.assert_allclose(scores.score, compute_cosines(features, scores), atol=1e-5)
    assert evaluate_pairs(orl_directory, tmp_path / "again", "--features=out/features.npz", "--no-report") == result
    with pytest.raises(SystemExit, match="--alpha weighs two blobs"):
        evaluate_pairs(orl_directory, tmp_path / "fused", *options, "--alpha=0.5")


def test_compact_model_is_scored_by_fc7_cosine(orl_directory, tmp_path):
    extract_features(orl_directory, *COMPACT_FILES)
    assert {"paths", "fc6", "fc7"} <= set(np.load("features.npz"))
    for name, options in {"model": COMPACT_FILES, "features": ["--features=features.npz"]}.items():
        result = evaluate_pairs(orl_directory, tmp_path / name, *options, "--no-report")
        assert result["settings"] == {"alpha": 0, "pca": 0, "lmnn": False}
        assert (result["features"]["crops"], result["skipped"]) == (2, {})
        (scores,) = load_scores(tmp_path / name)
        np.testing.assert_allclose(
            scores.score, compute_cosines(Features.load("features.npz", "fc7"), scores), atol=0.01
        )


def test_verifier_and_export_features_match_deployed_embeddings(orl_directory, tmp_path):
    directory = shutil.copytree(orl_directory, tmp_path / "images")
    verifier = Verifier.load()
    paths = list_images(directory)
    expected = verifier.embed([directory / path for path in paths])
    main(["export", "--out=exported", "--format=caffe"])
    files = ["--model=exported/verifier.prototxt", "--weights=exported/verifier.caffemodel", "--precision=float32"]
    np.testing.assert_allclose(extract_features(directory, *files).embeddings, expected, atol=1e-4)

    cv2.imwrite(str(directory / "s1/1.pgm"), np.tile(np.arange(90, dtype=np.uint8), (40, 1)))
    expected[0] = verifier.embed([directory / "s1/1.pgm"], on_no_face="center")[0]
    features = extract_features(directory, f"--verifier={COMPACT_DIRECTORY}", output_path="deployed.npz")
    np.testing.assert_allclose(features.embeddings, expected, atol=1e-5)
    assert features.provenance["missed"] == ["s1/1.pgm"]
    result = evaluate_pairs(directory, tmp_path / "out", f"--verifier={COMPACT_DIRECTORY}", "--precision=float32")
    (scores,) = load_scores(tmp_path / "out")
    np.testing.assert_allclose(scores.score, compute_cosines(features, scores), atol=1e-5)
    accepted = scores.score >= verifier.operating_point().threshold
    assert result["deployed"]["true_accepts"] == accepted[scores.same].mean()
    assert result["deployed"]["false_accepts"] == accepted[~scores.same].mean()
    with pytest.raises(SystemExit, match="--mean, --crops cannot apply"):
        extract_features(directory, f"--verifier={COMPACT_DIRECTORY}", "--mean=1", "--crops=1", output_path="other.npz")


@pytest.mark.parametrize("crop_options", [["--face-crop=whole"], ["--align", "--detector=none"]])
def test_export_preserves_crops_through_repeated_fit_and_export(tmp_path, crop_options):
    for seed in range(6):
        write_random_image(tmp_path / f"images/p{seed // 2}/{seed}.png", seed, (250, 250))  # auto would crop LFW's box
    deploy, weights = write_non_square_net(tmp_path)
    model = [f"--model={deploy}", f"--weights={weights}", "--mean=127.5", "--scale=0.01", "--rgb", *crop_options]
    embeddings = []
    for name in ("first", "second"):
        main(["fit", "images", f"--out={name}", "--no-report", *model])
        main(["export", f"--verifier={name}", f"--out={name}-export", "--format=caffe"])
        model = [f"--model={name}-export/verifier.prototxt", f"--weights={name}-export/verifier.caffemodel"]
        for index, options in enumerate([[f"--verifier={name}"], model]):
            features = extract_features("images", *options, "--precision=float32", output_path=f"{name}{index}.npz")
            embeddings.append(features.embeddings)
    for actual in embeddings[1:]:
        np.testing.assert_allclose(actual, embeddings[0], atol=1e-4)


def test_describe_model_does_not_use_class_scores_as_embedding(tmp_path):
    deploy, weights = write_non_square_net(tmp_path, "fc6")
    classifier = """
    layer { name: "fc7" type: "InnerProduct" bottom: "fc6" top: "fc7" inner_product_param { num_output: 6 } }
    layer { name: "prob" type: "Softmax" bottom: "fc7" top: "prob" }"""
    deploy.write_text(deploy.read_text() + classifier)
    with pytest.raises(InputError, match=r"specify the embedding .* with --blob"):
        describe_model(deploy, weights, PIXEL_OPTIONS)
    description = describe_model(deploy, weights, ModelOptions(PIXEL_OPTIONS.overrides, ("fc6",)))
    assert description.readout == ReadoutConfig(("fc6",), alpha=0, crops=2, pca=0, lmnn=False)


@pytest.mark.parametrize(
    ("name", "input_size", "expected"),
    [
        ("sphereface/sphereface_deploy", 112, ReadoutConfig(("fc5",), alpha=0, crops=2, pca=0, lmnn=False)),
        ("caffe-face/face_deploy", 112, ReadoutConfig(("fc5",), alpha=0, crops=2, pca=0, lmnn=False)),
        ("vgg-face/VGG_FACE_deploy", 224, ReadoutConfig(("fc6", "fc7"), alpha=0.15, crops=None, pca=300, lmnn=True)),
    ],
)
def test_describe_model_infers_readout_of_public_face_nets(models, tmp_path, name, input_size, expected):
    (tmp_path / "weights").touch()
    description = describe_model(models / f"prototxt/{name}.prototxt", tmp_path / "weights", PIXEL_OPTIONS)
    assert (description.input_size, description.readout) == (input_size, expected)
    assert (description.preprocessing.mean, description.preprocessing.scale) == ((1, 2, 3), 0.5)


def test_generated_deploy_nets_need_no_options_if_weights_lack_metadata(tmp_path):
    main(["make_nets", "--out=nets", *SMALL_NET])
    (tmp_path / "weights").touch()
    descriptions = {
        path.stem: describe_model(path, tmp_path / "weights") for path in tmp_path.rglob("*_deploy.prototxt")
    }
    pixel_settings = {(spec.preprocessing.mean, spec.preprocessing.scale) for spec in descriptions.values()}
    assert pixel_settings == {((94, 105, 129), 1 / 128)}
    fused_names = {name for name, spec in descriptions.items() if spec.readout.alpha}
    assert fused_names == {"vgg_deploy", "cbvgg_deploy", "cbvgg_improved_deploy"}


@pytest.mark.parametrize(
    ("line", "blobs", "cause"),
    [
        ("", (), "specify the embedding .* with --blob; its last blobs are .*conv4"),
        ("", ("conv_4",), 'has no blob "conv_4".* Did you mean "conv4"'),
        ('{"blobs": ["fc7"]}', (), 'has no blob "fc7"'),
        ('{"blobs": "conv4", "crops": 3}', (), 'readout:", crops must be 1, 2, 10 or null, not 3'),
        ('{"blobs": []}', (), "blobs must list one name or two"),
        ('{"blob": "conv4"}', (), "'blobs' is missing"),
        ("conv4", (), "invalid JSON"),
    ],
)
def test_describe_model_rejects_unknown_embedding(models, tmp_path, line, blobs, cause):
    header = f"# readout: {line}\n" if line else ""
    (tmp_path / "net.prototxt").write_text(header + (models / "caffe/mtcnn/det2.prototxt").read_text())
    with pytest.raises(InputError, match=cause):
        describe_model(tmp_path / "net.prototxt", tmp_path / "absent", ModelOptions(PIXEL_OPTIONS.overrides, blobs))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lenet_solver", 'no field named "net"'),
        ("lenet_train_test", "has the Data layer .*; expected a deploy net"),
        ("lenet", "pass --mean and --scale"),
    ],
)
def test_describe_model_reports_cause_for_invalid_prototxt(models, tmp_path, name, cause):
    with pytest.raises((InputError, caffe.CaffeError), match=cause):
        describe_model(models / f"prototxt/bvlc/{name}.prototxt", tmp_path / "absent")
