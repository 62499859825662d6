"""The adaptation of a user's solver for `reproduce --solver`."""

from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from caffe.errors import CaffeError
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.lr_policy import LearningRateSchedule
from faceverify.config import NetShape
from faceverify.errors import InputError
from faceverify.models.schedule import Schedule
from faceverify.models.user_solver import UserSolver
from faceverify.models.vgg import VggConfig
from support.net_runs import format_layer
from support.training import write_net, write_solver

ROOT = Path(__file__).parents[3]
CONFIG = VggConfig(NetShape(input_size=32, classes=7), schedule=Schedule(batch_size=40, iterations=10))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_net()


def generate_prototxts(path):
    user_solver = UserSolver.read(Path(path))
    return user_solver.generate_prototxts(user_solver.adapt_config(CONFIG))


@pytest.mark.parametrize(
    "fields",
    [
        {"lr_policy": "step", "stepsize": 300, "gamma": 0.1},
        {"lr_policy": "multistep", "stepvalue": [200, 700], "gamma": 0.1},
        {"lr_policy": "exp", "gamma": 0.999},
        {"lr_policy": "inv", "gamma": 0.01, "power": 0.75},
        {"lr_policy": "sigmoid", "gamma": -0.01, "stepsize": 500},
        {"lr_policy": "poly", "power": 2},
    ],
    ids=lambda fields: fields["lr_policy"],
)
def test_adapted_schedule_keeps_its_shape_at_equal_image_count(fields):
    path = write_solver(max_iter=1000, iter_size=2, **fields)
    original, adapted = (
        text_format.Parse(text, pb.SolverParameter())
        for text in (Path(path).read_text(), generate_prototxts(path)["solver"])
    )
    assert adapted.max_iter == 40 * 10 // (4 * 2)
    expected = list(map(LearningRateSchedule(original).compute_rate, range(1000)))[::20]
    np.testing.assert_allclose(list(map(LearningRateSchedule(adapted).compute_rate, range(50))), expected, rtol=1e-4)


def test_net_without_fc7_is_scored_at_classifier_input():
    texts = generate_prototxts(write_solver(text="# early_stopping: 2", test_iter=1, test_interval=1))
    layers = {role: text_format.Parse(texts[role], pb.NetParameter()).layer for role in ("train", "test", "deploy")}
    assert [layer.name for layer in layers["deploy"]] == ["data", "conv", "relu", "pool"]
    assert '"blobs": ["pool"]' in texts["deploy"] and '"mean": [100.0, 100.0, 100.0]' in texts["deploy"]
    assert texts["solver"].startswith("# early_stopping: 2\n")
    for role, source in ("train", "data/train_lmdb"), ("test", "data/val_lmdb"):
        data, convolution, _, _, classifier, *_ = layers[role]
        assert (data.data_param.source, data.transform_param.crop_size) == (source, 32)
        assert (convolution.convolution_param.num_output, classifier.inner_product_param.num_output) == (4, 7)


def generate_head(layers):
    """Return the adapted training layers after the embedding, for a net that ends in the prototxt `layers`."""
    net = text_format.Parse(Path("net.prototxt").read_text(), pb.NetParameter())
    del net.layer[[layer.name for layer in net.layer].index("pool") + 1 :]
    Path("net.prototxt").write_text(f"{net}{layers}")
    return text_format.Parse(generate_prototxts(write_solver(max_iter=1000))["train"], pb.NetParameter()).layer[4:]


def test_margin_schedules_are_scaled_with_run_length():
    sphere, additive, loss = generate_head(
        format_layer(
            "MarginInnerProduct", "pool label", "a", "margin_inner_product_param { gamma: 0.25 iteration: 50 }"
        )
        + format_layer("LabelSpecificAdd", "a label", "b", "label_specific_add_param { bias_gamma: 0.5 }")
        + format_layer("SoftmaxWithLoss", "b label", "loss")
    )
    settings = sphere.margin_inner_product_param
    assert (settings.gamma, settings.iteration, additive.label_specific_add_param.bias_gamma) == (2.5, 5, 5)
    assert not loss.HasField("margin_inner_product_param")


def test_normface_distance_head_gets_class_count():
    distance, _ = generate_head(
        format_layer("InnerDistance", "pool", "a", "inner_distance_param { num_output: 3 }")
        + format_layer("GeneralContrastiveLoss", "a label", "loss")
    )
    assert distance.inner_distance_param.num_output == 7


@pytest.mark.parametrize("settings", ["", "inner_product_param { num_output: 3 bias_term: false }"])
def test_class_weights_in_parameter_layer_get_class_count(settings):
    parameter, *_ = generate_head(
        format_layer("Parameter", "", "weights", "parameter_param { shape { dim: [3, 4] } }")
        + format_layer("Normalize", "weights", "unit_weights")
        + format_layer("InnerProduct", "pool unit_weights", "scores", settings)
        + format_layer("SoftmaxWithLoss", "scores label", "loss")
    )
    assert parameter.parameter_param.shape.dim == [7, 4]
    assert UserSolver.read(Path(write_solver())).embedding == "pool"


def test_class_weights_outside_parameter_layer_are_rejected():
    head = format_layer("InnerProduct", "pool pool", "scores") + format_layer("SoftmaxWithLoss", "scores label", "loss")
    with pytest.raises(InputError, match="expected one Parameter layer"):
        generate_head(head)


def test_compact_recipe_gets_class_count_and_stock_deploy_net(monkeypatch):
    monkeypatch.chdir(ROOT)
    user_solver = UserSolver.read(Path("prototxt/extended/compact_solver.prototxt"))
    deploy, training, _ = user_solver.build_graphs(CONFIG)
    assert (user_solver.name, deploy.outputs, training.blobs["fc8"].shape[1]) == ("compact", ["fc7"], 7)
    assert {node.layer.type for node in deploy.nodes}.isdisjoint({"Augment", "CosineMargin"})


@pytest.mark.parametrize(
    ("fields", "replacement", "message"),
    [
        ({"weights": "start.caffemodel"}, ("", ""), "sets `weights`"),
        ({"max_iter": None}, ("", ""), "max_iter is 0"),
        ({"net": "absent.prototxt"}, ("", ""), "does not exist"),
        ({}, ("mean_value: 100", 'mean_file: "mean"'), "use mean_value"),
        ({}, ('type: "Data"', 'type: "HDF5Data"'), "expected one leading Data or ImageData layer"),
        ({}, ("SoftmaxWithLoss", "EuclideanLoss"), "neither a classifier nor a blob"),
        ({}, ("kernel_size: 3", "kernel_size: 33"), "at 32 pixels"),
    ],
)
def test_user_solver_rejects_unusable_files(fields, replacement, message):
    Path("net.prototxt").write_text(Path("net.prototxt").read_text().replace(*replacement))
    with pytest.raises((InputError, CaffeError), match=message):
        UserSolver.read(Path(write_solver(**fields))).build_graphs(CONFIG)
