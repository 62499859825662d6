"""The fork layers against OpenCV 4's Caffe importer: layer by layer, in pycaffe's fused pass, and in FastNet."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import caffe
import support
from caffe.fast import FastNet
from support.export_nets import build_net, randomize_weights
from support.net_runs import assert_close

_rng = np.random.default_rng(0)
WORKER_PATH = Path(next(iter(support.__path__))) / "opencv_worker.py"
IMAGES = {"x": _rng.normal(size=(2, 6, 7, 9))}
ROIS = np.hstack([_rng.integers(0, 2, (200, 1)), np.sort(_rng.integers(-8, 140, (200, 2, 2)), 1).reshape(-1, 4)])
ANCHOR_OUTPUTS = {"scores": _rng.random((1, 8, 7, 9)), "offsets": _rng.normal(size=(1, 16, 7, 9)) / 4}
PROPOSAL = "proposal_param { ratio: [0.5, 2] scale: [2, 4] min_size: 0 pre_nms_topn: 100 post_nms_topn: 20 }"


def describe_convolution(top, output_count, settings="kernel_size: 3 stride: 2"):
    return top, "Convolution", "x", f"convolution_param {{ num_output: {output_count} {settings} }}"


def describe_ssd(settings):
    layers = [
        (
            "priors",
            "PriorBox",
            "offsets x",
            "prior_box_param { min_size: 3 max_size: 7 clip: false variance: [0.1, 0.1, 0.2, 0.2] }",
        )
    ]
    layers[:0] = [
        describe_convolution("offsets", 24 if "share_location: false" in settings else 8),
        describe_convolution("scores", 6),
    ]
    for name in ("offsets", "scores"):
        layers += [(f"{name}_last", "Permute", name, "permute_param { order: [0, 2, 3, 1] }")]
        layers += [(f"{name}_flat", "Flatten", f"{name}_last", "")]
    settings = f"num_classes: 3 confidence_threshold: 0.1 keep_top_k: 15 nms_param {{ nms_threshold: 0.4 }} {settings}"
    settings += " background_label_id: 0"  # OpenCV has no default for it or for share_location
    return [
        *layers,
        ("y", "DetectionOutput", "offsets_flat scores_flat priors", f"detection_output_param {{ {settings} }}"),
    ]


def describe_layer(layer_type, settings="", bottoms="x"):
    """Return a convolution, so that OpenCV has weights to load and our activations are fused, and the tested layer."""
    return [
        describe_convolution("conv", 6, "kernel_size: 1"),
        ("y", layer_type, bottoms.replace("x", "conv", 1), settings),
    ]


PRIOR_SETTINGS = (
    "min_size: 3 variance: 0.2 clip: false",  # unlike the fork, OpenCV clips by default
    "min_size: [2, 4] max_size: [5, 9] aspect_ratio: [2, 1, 3] variance: [0.1, 0.1, 0.2, 0.2] clip: true",
    "min_size: 3 aspect_ratio: 2 flip: false step_h: 2 step_w: 3 offset: 0.25 clip: false variance: 1",
)
CASES = {
    "Permute": (describe_layer("Permute", "permute_param { order: [0, 3, 1, 2] }"), IMAGES),
    "ShuffleChannel": (describe_layer("ShuffleChannel", "shuffle_channel_param { group: 3 }"), IMAGES),
    "ReLU6": (describe_layer("ReLU6"), {"x": IMAGES["x"] * 5}),
    "BatchNorm": (describe_layer("BatchNorm", "batch_norm_param { scale_bias: true }"), IMAGES),
    "Mish": (describe_layer("Mish"), IMAGES),
    "Dropout": (describe_layer("Dropout", "dropout_param { dropout_ratio: 0.2 scale_train: false }"), IMAGES),
    "Interp zoom": (describe_layer("Interp", "interp_param { zoom_factor: 3 }"), IMAGES),
    "Interp size": (describe_layer("Interp", "interp_param { height: 4 width: 14 }"), IMAGES),
    "ConvolutionDepthwise": (
        describe_layer("ConvolutionDepthwise", "convolution_param { num_output: 6 kernel_size: 3 pad: 1 stride: 2 }"),
        IMAGES,
    ),
    "Axpy": (  # OpenCV requires a batch of 1, and scales the third bottom where the fork scales the second
        [("y", "Axpy", "scales x x", "")],
        {"x": IMAGES["x"][:1], "scales": _rng.normal(size=(1, 6, 1, 1))},
    ),
    "ROIPooling": (
        describe_layer("ROIPooling", "roi_pooling_param { pooled_h: 7 pooled_w: 3 spatial_scale: 0.25 }", "x rois"),
        {"x": _rng.normal(size=(2, 6, 30, 33)), "rois": ROIS},
    ),
    "Proposal": (
        [("y", "Proposal", "scores offsets sizes", PROPOSAL)],
        ANCHOR_OUTPUTS | {"sizes": np.array([[112, 144, 1]])},
    ),
    **{
        f"PriorBox {settings}": (describe_layer("PriorBox", f"prior_box_param {{ {settings} }}", "x x"), IMAGES)
        for settings in PRIOR_SETTINGS
    },
    **{
        f"DetectionOutput {settings}": (describe_ssd(settings), IMAGES)
        for settings in (
            "code_type: CENTER_SIZE share_location: true",
            "code_type: CENTER_SIZE share_location: true clip: true",
            "code_type: CORNER share_location: false",
        )
    },
    "MobileNet-SSD": (None, {"data": _rng.normal(size=(1, 3, 300, 300))}),
}


@pytest.fixture(scope="module")
def case_directories(opencv_prefix, models, tmp_path_factory):
    """Return the directory of each case, which has its net, weights and inputs, and OpenCV's output."""
    directories = {name: tmp_path_factory.mktemp("case") for name in CASES}
    for name, (layers, inputs) in CASES.items():
        directory = directories[name]
        if layers:
            net = build_net(directory, layers, {name: array.shape for name, array in inputs.items()})
        else:
            path = shutil.copyfile(models / "prototxt/mobilenet-ssd/deploy.prototxt", directory / "net.prototxt")
            net = randomize_weights(caffe.Net(path, caffe.TEST))
            for blobs in net.params.values():
                blobs[0].data[...] *= 1.5  # so that the scores depend on the input, and exceed the threshold
        if name == "BatchNorm":
            net.params["y"][2].data[...] = 1  # as in every file from NVIDIA's fork
        net.save(directory / "net.caffemodel")
        np.savez(directory / "inputs.npz", **{name: array.astype(np.float32) for name, array in inputs.items()})
    subprocess.run([opencv_prefix / "bin/python", "-I", WORKER_PATH, *directories.values()], check=True)
    return directories


def sort_detections(blob):
    """Return the rows of the detection `blob` by image, class and score, without OpenCV's zero padding."""
    rows = blob.reshape(-1, 7)
    return np.array(sorted(rows[rows[:, 2] > 0].tolist()))


@pytest.mark.parametrize("name", CASES)
def test_fork_layer_matches_opencv(case_directories, name):
    directory = case_directories[name]
    files = directory / "net.prototxt", directory / "net.caffemodel"
    inputs, expected = dict(np.load(directory / "inputs.npz")), np.load(directory / "output.npy")
    fused, stepwise = caffe.Net(*files, caffe.TEST), caffe.Net(*files, caffe.TEST)
    stepwise.before_forward(lambda index: None)  # a hook disables the fused pass
    for run_forward in (stepwise.forward, fused.forward, FastNet(*files)):
        (top,) = map(np.asarray, run_forward(**inputs).values())
        if top.shape[-1] == expected.shape[-1] == 7 and top.shape[:2] == (1, 1):
            assert top.shape[2] > 10
            assert_close(sort_detections(top), sort_detections(expected))
        else:
            assert_close(top, expected.reshape(top.shape))


def test_half_precision_caffemodel_from_opencv_loads(opencv_prefix, models, tmp_path):
    """OpenCV distributes its res10 face detector in this format."""
    model, weights = models / "caffe/mtcnn/det2.prototxt", models / "caffe/mtcnn/det2.caffemodel"
    script = "import sys, cv2; cv2.dnn.shrinkCaffeModel(*sys.argv[1:])"
    subprocess.run(
        [opencv_prefix / "bin/python", "-I", "-c", script, weights, tmp_path / "half.caffemodel"], check=True
    )
    full, half = (caffe.Net(model, path, caffe.TEST) for path in (weights, tmp_path / "half.caffemodel"))
    for name in ("conv1", "conv4"):
        assert np.array_equal(half.params[name][0].data, full.params[name][0].data.astype(np.float16))
