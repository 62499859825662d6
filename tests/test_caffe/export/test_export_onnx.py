import os
import subprocess
import sys

import onnx
import pytest

import caffe
from caffe.cli import main
from caffe.export import onnx_file
from caffe.layer_types import LAYER_TYPES
from support.export_nets import (
    LAYERS,
    TRAINING_LAYERS,
    assert_same_blobs,
    build_net,
    generate_inputs,
    list_tops,
    randomize_weights,
    run_net,
)

TOPS = list_tops(LAYERS)
FC = [("fc", "InnerProduct", "x", "inner_product_param { num_output: 3 }")]


def run_onnx(path, inputs):
    import onnxruntime  # after an export, which disables its telemetry

    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {port.name: inputs[port.name] for port in session.get_inputs()})
    return {port.name: result for port, result in zip(session.get_outputs(), results, strict=True)}


def assert_onnx_matches_net(net, path, outputs, batch_sizes=(1, 5)):
    for batch in batch_sizes:
        inputs = generate_inputs(net, batch)
        results = run_onnx(path, inputs)
        assert list(results) == outputs
        assert_same_blobs(results, run_net(net, inputs, outputs))


def test_layer_tables_cover_all_layer_types():
    computing_types = {name for name, layer in LAYER_TYPES.items() if layer.bottom_count_range[0]} | {"Parameter"}
    computing_types -= {"Filter", "HDF5Output", "LSTM", "LSTMUnit", "RNN"}  # see their tests in layer_types/
    computing_types -= {"CTCGreedyDecoder", "Lstm"}  # see test_text_recognition.py
    computing_types -= {"BoxGroupOutput", "DecodeBBox"}  # see test_detection_layers.py, also for the next line
    computing_types -= {name for name in LAYER_TYPES if name.endswith(("DetectionOutput", "Proposal", "ROIPooling"))}
    assert computing_types == {layer_type for _, layer_type, *_ in LAYERS + TRAINING_LAYERS}
    assert computing_types - onnx_file.UNSUPPORTED_LAYER_TYPES == {layer_type for _, layer_type, *_ in LAYERS}


def test_to_onnx_exports_all_layers_with_dynamic_batch_size(tmp_path):
    net, path = build_net(tmp_path, LAYERS), tmp_path / "new/net.onnx"
    caffe.to_onnx(net, path, TOPS)
    assert list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(path, full_check=True)  # includes shape inference
    inputs = onnx.load(path).graph.input
    batch_axes = {port.name: port.type.tensor_type.shape.dim[0].dim_param for port in inputs}
    assert batch_axes == dict.fromkeys(net.inputs, "batch")
    assert os.fsencode(caffe.__path__[0]) not in path.read_bytes()
    assert_onnx_matches_net(net, path, TOPS, batch_sizes=(1, 4, 7))


@pytest.mark.parametrize(
    ("model", "weights", "blobs"),
    [("lenet/lenet_deploy", "lenet/lenet_iter_10000", ["loss", "ip1"]), ("mtcnn/det2", "mtcnn/det2", None)],
)
def test_export_command_exports_trained_models(models, tmp_path, model, weights, blobs):
    model, weights = models / f"caffe/{model}.prototxt", models / f"caffe/{weights}.caffemodel"
    blob_flags = ["-blobs", ", ".join(blobs)] if blobs else []
    main(["export", f"-model={model}", f"-weights={weights}", f"-output={tmp_path}/net.json", *blob_flags])
    net = caffe.Net(model, weights, caffe.TEST)
    assert_onnx_matches_net(net, tmp_path / "net.json", blobs or net.outputs)


def test_to_onnx_exports_squeezenet(models, tmp_path):
    net = randomize_weights(caffe.Net(models / "prototxt/squeezenet/squeezenet_v1.1_deploy.prototxt", caffe.TEST))
    caffe.to_onnx(net, tmp_path / "net.onnx", ["pool5", "pool10"])
    assert_onnx_matches_net(net, tmp_path / "net.onnx", ["pool5", "pool10"], batch_sizes=(1, 4))


def test_to_onnx_supports_batch_slicing(tmp_path):
    layers = [("a b", "Slice", "x", "slice_param { axis: 0 }"), ("sum", "Eltwise", "a b", "")]
    net = build_net(tmp_path, layers, {"x": (2, 3)})
    caffe.to_onnx(net, tmp_path / "net.onnx")
    assert_onnx_matches_net(net, tmp_path / "net.onnx", ["sum"], batch_sizes=(2, 10))


def test_to_onnx_exports_train_phase_net_in_eval_mode(tmp_path):
    layers = [("bn", "BatchNorm", "x", ""), ("drop", "Dropout", "bn", "")]
    caffe.to_onnx(build_net(tmp_path, layers, phase=caffe.TRAIN), tmp_path / "net.onnx")
    assert_onnx_matches_net(build_net(tmp_path, layers), tmp_path / "net.onnx", ["drop"])


class IdentityLayer(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)


@pytest.mark.parametrize(
    ("layer", "expected_message"),
    [
        (("y", "Python", "x", f'python_param {{ module: "{__name__}" layer: "IdentityLayer" }}'), 'layer "y": Python'),
        (("y", "EuclideanLoss", "x x", ""), 'layer "y": EuclideanLoss layers cannot'),
        (("y", "Reshape", "x", "reshape_param { shape { dim: 1 dim: 6 } }"), 'cannot be dynamic: .*layer "y"'),
        (("x", "ReLU", "x", ""), '"x" is both an input and an output'),
    ],
)
def test_to_onnx_rejects_unsupported_nets(tmp_path, layer, expected_message):
    with pytest.raises(caffe.CaffeError, match=expected_message):
        caffe.to_onnx(build_net(tmp_path, [layer], {"x": (1, 6)}), tmp_path / "net.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["net.prototxt"]


def test_to_onnx_preserves_existing_file_if_verification_fails(tmp_path, monkeypatch):
    def write_and_perturb_bias(module, *arguments, write=onnx_file._write_model):
        write(module, *arguments)
        module.fc.bias[0] += 0.1

    monkeypatch.setattr(onnx_file, "_write_model", write_and_perturb_bias)
    (tmp_path / "net.onnx").write_text("old")
    with pytest.raises(caffe.CaffeError, match='disagree on "fc"'):
        caffe.to_onnx(build_net(tmp_path, FC), tmp_path / "net.onnx")
    assert (tmp_path / "net.onnx").read_text() == "old"


def test_export_command_rejects_invalid_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_net(tmp_path, FC).save("fc.caffemodel")
    build_net(tmp_path, [*FC, ("more", "Scale", "fc", "")])
    command = ["export", "-model", "net.prototxt", "-weights", "fc.caffemodel", "-output", "net.onnx"]
    for flags, expected_message in [
        ([], "no weights for these layers of net.prototxt: more"),
        (["-blobs", "mor"], 'no blob "mor". Did you mean "more"'),
        (["-blobs", ""], "at least one output"),
        (["-output", "fc.caffemodel"], "is an input"),
        (["-output", "."], "is a directory"),
    ]:
        with pytest.raises(SystemExit, match=expected_message):
            main(command + flags)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(SystemExit, match=r"needs onnxscript: run `pip install '\.\[onnx\]'`"):
        main(command)


def test_export_command_overwrites_only_exports_of_same_net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_net(tmp_path, FC).save("fc.caffemodel")
    command = ["export", "-model", "net.prototxt", "-weights", "fc.caffemodel", "-output", "net.onnx"]
    main(command)
    main(command)
    annotated_model, other_model = onnx.load("net.onnx"), onnx.load("net.onnx")
    annotated_model.metadata_props.add(key="threshold", value="0.3")
    other_model.graph.output[0].name = "embedding"
    for model in (annotated_model, other_model):
        onnx.save(model, "net.onnx")
        with pytest.raises(SystemExit, match="not an earlier result"):
            main(command)
        assert onnx.load("net.onnx") == model


def test_telemetry_is_disabled_before_onnx_runtime_import(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    script = (
        "import os, sys; from caffe.commands.export import require_onnx_libraries; require_onnx_libraries(); "
        "print('onnxruntime' in sys.modules, os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "1"]
