"""Published nets match BVLC Caffe."""

import numpy as np
import pytest

import caffe
from caffe.fast import FastNet
from caffe.formats.upgrade import read_net
from caffe.proto import caffe_pb2 as pb
from support.bvlc import call_in_bvlc
from support.net_runs import write_net

PUBLISHED_WEIGHTS = {
    "caffe/lenet/lenet_deploy": "caffe/lenet/lenet_iter_10000",
    "caffe/mtcnn/det1": "caffe/mtcnn/det1",
    "caffe/mtcnn/det2": "caffe/mtcnn/det2",
}
DEPLOY_NETS = [
    "bvlc/alexnet_deploy", "bvlc/googlenet_deploy", "bvlc/lenet", "caffe-face/face_deploy",
    "mobilenet/mobilenet_deploy", "mobilenet/mobilenet_v2_deploy", "resnet/ResNet-50-deploy",
    "sphereface/sphereface_deploy", "squeezenet/squeezenet_v1.0_deploy", "squeezenet/squeezenet_v1.1_deploy",
    "vgg-face/VGG_FACE_deploy",
]  # fmt: skip
# Their data layers become inputs of these shapes.
TRAINING_NETS = {
    "bvlc/alexnet_train_val": (3, 227, 227),
    "bvlc/googlenet_train_val": (3, 224, 224),
    "bvlc/lenet_train_test": (1, 28, 28),
    "bvlc/mnist_siamese_train_test": (2, 28, 28),
}
FORK_NETS = {"caffe-face/face_train_test": (3, 112, 96), "sphereface/sphereface_model": (3, 112, 96)}
SSD_NET = "mobilenet-ssd/deploy"


def run_model(model, weights, randomize):
    """Run the net `model`, and return its inputs and up to 4,000 values per blob.

    If `randomize` is true, first save random weights to the path `weights`.
    """
    net = caffe.Net(model, caffe.TEST)
    if randomize:
        random = np.random.RandomState(1)
        random_values = random.uniform(-1, 1, 100003).astype(np.float32)
        for layer in net.layers:
            for index, blob in enumerate(layer.blobs):
                values = blob.data.reshape(-1)
                values[:] = np.resize(np.roll(random_values, random.randint(len(random_values))), len(values))
                if blob.data.ndim > 1:
                    values *= (4 * len(blob.data) / len(values)) ** 0.5
                else:
                    values *= 0.2
                    values += (layer.type, index) in (("BatchNorm", 1), ("BatchNorm", 2), ("Scale", 0))
        net.save(weights)
    else:
        net.copy_from(weights)
    random = np.random.RandomState(0)
    inputs = {name: random.rand(1, *net.blobs[name].data.shape[1:]).astype(np.float32) for name in net.inputs}
    for name, array in inputs.items():
        net.blobs[name].reshape(*array.shape)
    net.forward(**inputs)
    samples = [(name, blob.data.shape, blob.data.ravel()) for name, blob in net.blobs.items()]
    return inputs, [(name, shape, values[:: len(values) // 4000 + 1].copy()) for name, shape, values in samples]


def assert_relatively_close(actual, expected, name):
    assert np.isfinite(expected).all(), name
    assert np.abs(actual - expected).max() <= 1e-3 * np.abs(expected).max(), name


def assert_model_matches_bvlc(prefix, model, weights, randomize):
    inputs, expected = call_in_bvlc(prefix, run_model, str(model), str(weights), randomize)
    _, actual = run_model(str(model), str(weights), False)
    assert [blob[:2] for blob in actual] == [blob[:2] for blob in expected]
    for (name, _, actual_values), (_, _, expected_values) in zip(actual, expected, strict=True):
        assert_relatively_close(actual_values, expected_values, name)
    expected_by_name = {name: values for name, _, values in expected}
    for name, top in FastNet(model, weights)(**inputs).items():
        assert_relatively_close(top.numpy().ravel()[:: top.numel() // 4000 + 1], expected_by_name[name], name)


def replace_data_layers(path, shape, directory):
    net = read_net(path)
    for layer in net.layer:
        if layer.type in ("Data", "ImageData"):
            layer.type = "Input"
            layer.input_param.shape.extend([pb.BlobShape(dim=(2, *shape)), pb.BlobShape(dim=[2])])
    return write_net(directory, str(net))


def test_model_tables_list_all_published_nets(models):
    found = {path.relative_to(models).as_posix() for path in models.rglob("*.prototxt") if "solver" not in path.name}
    names = (*DEPLOY_NETS, *TRAINING_NETS, *FORK_NETS, SSD_NET)
    listed = [*PUBLISHED_WEIGHTS, *(f"prototxt/{name}" for name in names)]
    assert found == {f"{name}.prototxt" for name in listed}


def test_mobilenet_ssd_has_published_prior_count(models):
    net = caffe.Net(models / "prototxt" / f"{SSD_NET}.prototxt", caffe.TEST)
    assert net.blobs["mbox_priorbox"].data.shape == (1, 2, 4 * 1917)


@pytest.mark.parametrize("name", PUBLISHED_WEIGHTS)
def test_published_weights_match_bvlc(bvlc_prefix, models, name):
    assert_model_matches_bvlc(
        bvlc_prefix, models / f"{name}.prototxt", models / f"{PUBLISHED_WEIGHTS[name]}.caffemodel", randomize=False
    )


@pytest.mark.parametrize("name", [*DEPLOY_NETS, *TRAINING_NETS])
def test_random_weights_match_bvlc(bvlc_prefix, models, tmp_path, name):
    model, weights = models / "prototxt" / f"{name}.prototxt", tmp_path / "random.caffemodel"
    if name in TRAINING_NETS:
        model = replace_data_layers(model, TRAINING_NETS[name], tmp_path)
    assert_model_matches_bvlc(bvlc_prefix, model, weights, randomize=True)
    weights.unlink()  # up to 580 MB


@pytest.mark.parametrize("name", FORK_NETS)
def test_fork_nets_compute_gradients_for_all_layers(models, tmp_path, name):
    net = caffe.Net(
        replace_data_layers(models / "prototxt" / f"{name}.prototxt", FORK_NETS[name], tmp_path), caffe.TRAIN
    )
    net.blobs["data"].data[...] = np.random.default_rng(0).uniform(-1, 1, net.blobs["data"].shape)
    net.blobs["label"].data[...] = 0, 10571
    assert net.forward()["softmax_loss"] == pytest.approx(np.log(10572), rel=0.1)
    net.backward()
    assert all(0 < np.abs(blobs[0].diff).max() < np.inf for blobs in net.params.values())
