"""Typical pycaffe scripts, on a trained LeNet, match BVLC Caffe."""

import cv2
import numpy as np
import pytest

import caffe
from caffe.formats.arrays import array_to_datum
from caffe.formats.database import write_database
from support.bvlc_comparison import assert_same_as_bvlc


@pytest.fixture(autouse=True)
def _scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def lenet(models):
    return [str(models / "caffe/lenet" / name) for name in ("lenet_deploy.prototxt", "lenet_iter_10000.caffemodel")]


@pytest.fixture
def digits():
    """Write the digits 0 to 9 as PNGs and an LMDB, and return them as a (10, 1, 28, 28) array.

    Added noise prevents ties in max pooling.
    """
    images = np.random.default_rng(0).integers(0, 30, (10, 28, 28), np.uint8)
    for digit, image in enumerate(images):
        image += cv2.putText(np.zeros_like(image), str(digit), (6, 22), cv2.FONT_HERSHEY_SIMPLEX, 0.8, 220, 2)
        cv2.imwrite(f"{digit}.png", cv2.resize(image, (45, 50)))
    write_database("db", [(b"%d" % i, array_to_datum(x[None], i).SerializeToString()) for i, x in enumerate(images)])
    return images[:, None] / np.float32(256)


def classify_digits(deploy, weights):
    caffe.set_mode_cpu()
    net = caffe.Net(deploy, weights, caffe.TEST)
    transformer = caffe.io.Transformer({"data": net.blobs["data"].data.shape})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_mean("data", np.array([0.05]))
    net.blobs["data"].reshape(10, 1, 28, 28)
    images = [caffe.io.load_image(f"{digit}.png", color=False) for digit in range(10)]
    for row, image in enumerate(images):
        net.blobs["data"].data[row] = transformer.preprocess("data", image)
    results = {"scores": net.forward()["loss"].copy()}
    results.update((name, blob.data) for name, blob in net.blobs.items())
    results["parameters"] = [(name, [tuple(blob.shape) for blob in blobs]) for name, blobs in net.params.items()]
    results["layers"] = [(name, x.type, len(x.blobs), net.bottom_names[name]) for name, x in net.layer_dict.items()]
    results["indices"] = list(net._inputs), list(net._outputs), list(net._blob_loss_weights)
    results["counts"] = [blob.count for blob in net._blobs]
    results["aliases"] = caffe.pycaffe.Net is caffe.Net, caffe._caffe.set_mode_cpu is caffe.set_mode_cpu
    results["classes"] = isinstance(net, caffe._caffe.Net), isinstance(net.blobs["data"], caffe._caffe.Blob)

    classifier = caffe.Classifier(deploy, weights, (31, 33), np.array([9.0]), input_scale=1 / 256, raw_scale=255)
    results["centre"] = classifier.predict(images, oversample=False)
    return results


def test_classification_matches_bvlc(bvlc_prefix, lenet, digits):
    results = assert_same_as_bvlc(bvlc_prefix, classify_digits, *lenet)
    assert (results["scores"].argmax(axis=1) == range(10)).sum() >= 8


def test_predict_oversampling_averages_ten_crops(lenet):
    """Compare with an explicit loop over the crops, because BVLC's oversampling fails on Python 3."""
    images = np.random.default_rng(1).random((2, 30, 32, 1), "f")
    classifier = caffe.Classifier(*lenet, image_dims=np.array([30, 32]))
    corners = [(0, 0), (0, 4), (2, 0), (2, 4), (1, 2)]
    crops = [images[:, y : y + 28, x : x + 28][:, :, ::step] for y, x in corners for step in (1, -1)]
    expected = np.mean([caffe.Classifier(*lenet).predict(crop, oversample=False) for crop in crops], axis=0)
    np.testing.assert_allclose(classifier.predict(images), expected, atol=1e-6)


def detect_windows(windows):
    class FloatIndexableArray(np.ndarray):  # BVLC slices with floats, as NumPy allowed until 2017
        def __getitem__(self, slices):
            return np.asarray(self)[tuple(slice(int(part.start), int(part.stop)) for part in slices)]

    n = caffe.NetSpec()
    n.data = caffe.layers.Input(shape={"dim": [2, 3, 12, 12]})
    n.out = caffe.layers.TanH(n.data)
    with open("net", "w") as file:  # noqa: PTH123
        file.write(str(n.to_proto()))
    caffe.Net("net", caffe.TEST).save("weights")
    detector = caffe.Detector("net", "weights", np.array([9.0, 50, 99]), 0.01, 255, (1, 2, 0))
    detections = detector.detect_windows([("3.png", windows[:2]), ("4.png", windows[1:2])])
    results = {"found": [(detection["filename"], detection["window"].tolist()) for detection in detections]}
    results["predictions"] = np.array([detection["prediction"] for detection in detections])
    detector.configure_crop(2)
    image = caffe.io.load_image("3.png").view(FloatIndexableArray)
    results["context"] = np.array([detector.crop(image, window) for window in windows], "f")
    return results


def test_detector_matches_bvlc(bvlc_prefix, digits):
    windows = np.array([[10, 12, 30, 25], [0, 0, 50, 45], [2, 30, 21, 44], [33, 1, 49, 8]])
    assert_same_as_bvlc(bvlc_prefix, detect_windows, windows)


def perform_net_surgery(deploy, weights, digits):
    from pathlib import Path

    from google.protobuf import text_format

    net, spec = caffe.Net(deploy, caffe.TEST, weights=weights), caffe.proto.caffe_pb2.NetParameter()
    text_format.Merge(Path(deploy).read_text(), spec)
    for layer, kernel in [(spec.layer[5], 4), (spec.layer[7], 1)]:
        layer.name, layer.type = layer.name + "-conv", "Convolution"
        layer.convolution_param.num_output = layer.inner_product_param.num_output
        layer.convolution_param.kernel_size.append(kernel)
    Path("dense.prototxt").write_text(str(spec))
    dense = caffe.Net("dense.prototxt", weights, caffe.TEST)
    views = {name: [blob.data for blob in dense.params[name + "-conv"]] for name in ("ip1", "ip2")}
    for name, (kernels, biases) in views.items():
        kernels.flat = net.params[name][0].data.flat
        biases[...] = net.params[name][1].data
    dense.blobs["data"].reshape(1, 1, 28, 56)
    results = {"map": dense.forward_all(data=np.concatenate(digits[3:5], axis=2)[None])["loss"]}
    dense.params["conv1"][0].data[0] = 0
    dense.params["conv1"][1].data[1] += 1
    results["edited"] = dense.forward(end="conv1")["conv1"].copy()
    dense.blobs["pool1"].data[:, ::2] *= -1
    results["resumed"] = dense.forward(start="conv2", blobs=["ip1"])["ip1"]
    dense.save("dense.caffemodel")
    reloaded = caffe.Net("dense.prototxt", "dense.caffemodel", caffe.TEST)
    results["saved"] = reloaded.forward_all(data=digits, blobs=["ip2"])["ip2"]
    return results


def test_net_surgery_matches_bvlc(bvlc_prefix, lenet, digits):
    assert_same_as_bvlc(bvlc_prefix, perform_net_surgery, *lenet, digits)


def fine_tune(weights, solver_type):
    from pathlib import Path

    from caffe import layers as L

    n, frozen = caffe.NetSpec(), [{"lr_mult": 0}] * 2
    n.data, n.label = L.Data(source="db", backend=1, batch_size=4, transform_param={"scale": 1 / 256}, ntop=2)
    n.conv1 = L.Convolution(n.data, kernel_size=5, num_output=20, param=frozen)
    n.conv2 = L.Convolution(L.Pooling(n.conv1, kernel_size=2, stride=2), kernel_size=5, num_output=50)
    # Average pooling, because rounding decides which of two nearly equal maxima gets the gradient.
    n.ip1 = L.InnerProduct(L.Pooling(n.conv2, kernel_size=2, stride=2, pool=1), num_output=500)
    n.score = L.InnerProduct(L.ReLU(n.ip1, in_place=True), num_output=12)
    n.loss = L.SoftmaxWithLoss(n.score, n.label)
    Path("net").write_text(str(n.to_proto()))
    settings = caffe.proto.caffe_pb2.SolverParameter(
        train_net="net", test_net=["net"], test_iter=[1], test_interval=4, type=solver_type, base_lr=0.002,
        momentum=0.9, weight_decay=5e-4, lr_policy="inv", gamma=0.1, power=0.75, snapshot_prefix="tuned", max_iter=9,
    )  # fmt: skip
    Path("solver").write_text(str(settings))
    solver = caffe.get_solver("solver")
    solver.net.copy_from(weights)
    solver.net.params["score"][0].data[...] = np.random.RandomState(0).normal(0, 0.01, (12, 500))
    results = {"first": solver.net.forward()["loss"].copy(), "labels": solver.net.blobs["label"].data.copy()}
    losses, scores = np.zeros(6), []
    for step in range(6):
        solver.step(1)
        losses[step] = solver.net.blobs["loss"].data
        solver.test_nets[0].forward(start="conv1")
        scores.append(solver.test_nets[0].blobs["score"].data.copy())
    results.update(losses=losses, scores=np.array(scores), update=solver.net.params["conv2"][0].diff.copy())
    solver.net.clear_param_diffs()
    solver.net.forward()
    solver.net.backward()
    for blob in solver.net.params["score"]:  # a manual SGD step
        blob.data[...] -= 0.01 * blob.diff
    solver.solve()
    results["end"] = solver.iter, solver.param.max_iter, Path("tuned_iter_9.caffemodel").exists()
    results.update((name, blobs[0].data) for name, blobs in solver.net.params.items())
    return results


@pytest.mark.parametrize("solver_type", ["SGD", "Nesterov"])
def test_fine_tuning_matches_bvlc(bvlc_prefix, lenet, digits, solver_type):
    assert_same_as_bvlc(bvlc_prefix, fine_tune, lenet[1], solver_type, tolerance=1e-4)


def optimize_input(deploy, weights, digits):
    from pathlib import Path

    Path("net").write_text("force_backward: true\n" + Path(deploy).read_text())
    net, results = caffe.Classifier("net", weights, mean=np.float32([0.1])), {}
    source, target = net.blobs["data"], net.blobs["conv2"]
    for size in (20, 36, 28):  # octaves
        source.reshape(1, 1, size, size)
        source.data[0] = np.random.RandomState(size).rand(1, size, size)
        for shift in (1, -2):
            source.data[0] = np.roll(source.data[0], shift, -1)
            net.forward(end="conv2")
            target.diff[:] = target.data
            net.backward(start="conv2")
            source.data[:] += 0.05 / np.abs(source.diff[0]).mean() * source.diff[0]
        results[size] = source.data.copy()
    net.forward(data=digits[:1])
    results["saliency"] = net.backward(loss=np.eye(10, dtype="f")[3:4], diffs=["pool2"])["data"].copy()
    net.blobs["conv2"].diff[...] = np.maximum(net.blobs["conv2"].diff, 0)  # guided
    results["guided"] = net.backward(start="conv2", end="pool1")["conv1"].copy()
    results["summed"] = net.params["conv2"][0].diff.copy()
    outputs, diffs = net.forward_backward_all(data=digits[:3], loss=np.eye(10, dtype="f")[4:7])
    results.update(outputs=outputs["loss"], diffs=diffs["data"])
    return results


def test_input_gradients_match_bvlc(bvlc_prefix, lenet, digits):
    assert_same_as_bvlc(bvlc_prefix, optimize_input, *lenet, digits, tolerance=1e-4)


PYTHON_LAYERS = """
import json
import caffe
import numpy as np

class Source(caffe.Layer):
    def setup(self, bottom, top):
        self.rows, self.random = json.loads(self.param_str)["rows"], np.random.RandomState(self.phase)
        top[0].reshape(self.rows, 3)
        top[1].reshape(self.rows, 3)
    def reshape(self, bottom, top):
        pass
    def forward(self, bottom, top):
        self.rows += 1  # as proposal layers do
        for blob in top[0], top[1]:
            blob.reshape(self.rows, 3)
            blob.data[...] = self.random.rand(*blob.shape)
    def backward(self, top, propagate_down, bottom):
        pass

class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels)
        self.blobs[0].data[...] = 2
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)
    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.blobs[0].data
    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum(0)
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data

class Distance(caffe.Layer):
    def setup(self, bottom, top):
        pass
    def reshape(self, bottom, top):
        top[0].reshape(1)
    def forward(self, bottom, top):
        self.difference = bottom[0].data - bottom[1].data
        top[0].data[...] = (self.difference ** 2).sum() / bottom[0].num / 2
    def backward(self, top, propagate_down, bottom):
        self.propagate_down = list(propagate_down)
        bottom[0].diff[...] = top[0].diff[0] * self.difference / bottom[0].num
"""


def train_python_layers(source):
    import sys
    from pathlib import Path

    from caffe import layers as L

    Path("custom_layers.py").write_text(source)
    sys.path.insert(0, ".")
    n = caffe.NetSpec()
    n.x, n.y = L.Python(module="custom_layers", layer="Source", param_str='{"rows": 2}', ntop=2)
    n.linear = L.InnerProduct(n.x, num_output=3, weight_filler={"value": 0.2})
    n.gain = L.Python(n.linear, module="custom_layers", layer="Gain", param={"lr_mult": 2})
    n.add_relu = L.ReLU(n.gain, in_place=True)
    n.loss = L.Python(n.add_relu, n.y, module="custom_layers", layer="Distance", loss_weight=0.5)
    Path("net").write_text(str(n.to_proto()))
    Path("solver").write_text('net: "net" base_lr: 0.1 momentum: 0.5 lr_policy: "fixed" iter_size: 2')
    solver = caffe.SGDSolver("solver")
    solver.step(3)
    net = solver.net
    results = {"state": (net.layers[0].rows, net.layers[-1].propagate_down, net.layers[-1].type)}
    results.update((name, blob.data) for name, blob in net.blobs.items())
    results.update(gains=net.params["gain"][0].data, weights=net.params["linear"][0].data)
    return results


def test_python_layers_match_bvlc(bvlc_prefix):
    assert_same_as_bvlc(bvlc_prefix, train_python_layers, PYTHON_LAYERS)


def test_net_rejects_missing_phase(lenet):
    with pytest.raises(TypeError, match="needs a phase"):
        caffe.Net(*lenet)


def test_nccl_attribute_error_suggests_caffe_train():
    assert not caffe.has_nccl()
    with pytest.raises(AttributeError, match="caffe train -gpu"):
        caffe.NCCL.new_uid()
