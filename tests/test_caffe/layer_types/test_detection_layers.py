"""The detection layers against naive loops, and whole detectors on every executor and in ONNX."""

import numpy as np
import pytest

import caffe
from caffe.fast import FastNet
from support import detection_references as reference
from support.export_nets import build_net as build_deploy_net
from support.export_nets import run_net
from support.net_runs import assert_close, run_forward_backward

PRIOR_COUNT, CLASS_COUNT = 40, 3
VARIANCES = np.array([0.1, 0.1, 0.2, 0.2])


@pytest.fixture
def ssd_inputs(rng):
    corners = rng.uniform(0, 0.5, (PRIOR_COUNT, 2))
    priors = np.hstack([corners, corners + rng.uniform(0.1, 0.5, corners.shape)])
    return {
        "offsets": rng.normal(size=(2, PRIOR_COUNT, 1, 4)) * 2,  # some CORNER boxes are inverted
        "scores": rng.integers(0, 16, (2, PRIOR_COUNT, CLASS_COUNT)) / 16,  # with ties
        "priors": np.array([[priors.ravel(), np.tile(VARIANCES, PRIOR_COUNT)]]),
    }


def decode_boxes(offsets, priors, code_type):
    priors = np.broadcast_to(priors, offsets.shape)
    boxes = np.zeros(offsets.shape)
    for index in np.ndindex(offsets.shape[:-1]):
        boxes[index] = reference.decode_box(offsets[index] * VARIANCES, priors[index], code_type)
    return np.broadcast_to(boxes, (*offsets.shape[:2], CLASS_COUNT, 4))


def run_detection_output(build_net, settings, inputs):
    net = build_net("DetectionOutput", f"detection_output_param {{ num_classes: {CLASS_COUNT} {settings} }}", **inputs)
    return net.forward()["y"][0, 0]


@pytest.mark.parametrize("code_type", ["CORNER", "CENTER_SIZE", "CORNER_SIZE"])
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("", {"confidence": -1, "threshold": 0.3}),
        ("confidence_threshold: 0.5 keep_top_k: 7", {"confidence": 0.5, "threshold": 0.3, "keep_top_k": 7}),
        ("nms_param { nms_threshold: 0.1 top_k: 9 }", {"confidence": -1, "threshold": 0.1, "top_k": 9}),
        ("nms_param { nms_threshold: 0.9 eta: 0.8 }", {"confidence": -1, "threshold": 0.9, "eta": 0.8}),
        ("share_location: false background_label_id: -1", {"confidence": -1, "threshold": 0.3, "background": -1}),
    ],
)
def test_detection_output_matches_loops(build_net, rng, ssd_inputs, code_type, settings, options):
    if "share_location" in settings:
        ssd_inputs["offsets"] = rng.normal(size=(2, PRIOR_COUNT, CLASS_COUNT, 4))
    boxes = decode_boxes(ssd_inputs["offsets"], ssd_inputs["priors"][0, 0].reshape(-1, 1, 4), code_type)
    expected = reference.detect_ssd(boxes, ssd_inputs["scores"], **options)
    assert_close(run_detection_output(build_net, f"code_type: {code_type} {settings}", ssd_inputs), expected)


def test_detection_output_ignores_variances_that_are_encoded_in_target(build_net, ssd_inputs):
    expected = run_detection_output(build_net, "", ssd_inputs)
    ssd_inputs["offsets"] *= VARIANCES
    assert_close(run_detection_output(build_net, "variance_encoded_in_target: true", ssd_inputs), expected)


def test_detection_output_applies_refinedet_first_stage(build_net, rng, ssd_inputs):
    objectness, first_offsets = rng.random((2, PRIOR_COUNT, 2)), rng.normal(size=(2, PRIOR_COUNT, 1, 4))
    anchors = decode_boxes(first_offsets, ssd_inputs["priors"][0, 0].reshape(-1, 1, 4), "CENTER_SIZE")[:, :, :1]
    boxes = decode_boxes(ssd_inputs["offsets"], anchors, "CENTER_SIZE")
    expected = reference.detect_ssd(boxes, ssd_inputs["scores"] * (objectness[..., 1:] >= 0.4), 0.1, threshold=0.3)
    inputs = ssd_inputs | {"objectness": objectness, "first_offsets": first_offsets}
    settings = "code_type: CENTER_SIZE confidence_threshold: 0.1 objectness_score: 0.4"
    assert_close(run_detection_output(build_net, settings, inputs), expected)


def test_detection_output_without_detections_has_one_placeholder_per_image(build_net, ssd_inputs):
    rows = run_detection_output(build_net, "confidence_threshold: 1", ssd_inputs)
    assert rows.tolist() == [[image, *[-1] * 6] for image in range(2)]


def test_prior_box_truncates_sizes_as_the_fork_does(build_net):
    settings = "prior_box_param { min_size: 4.9 max_size: 9.9 img_size: 10 }"
    net = build_net("PriorBox", settings, features=np.zeros((1, 1, 1, 1)), image=np.zeros((1, 1, 3, 3)))
    assert_close(net.forward()["y"], [[[0.3, 0.3, 0.7, 0.7, 0.2, 0.2, 0.8, 0.8], [0.1] * 8]])


def test_proposal_matches_loops(build_net, rng):
    # The anchors that py-faster-rcnn generates for these ratios and scales
    anchors = np.array([[-84, -40, 99, 55], [-176, -88, 191, 103], [-36, -80, 51, 95], [-80, -168, 95, 183]])
    inputs = {"scores": rng.random((2, 8, 5, 6)), "offsets": rng.normal(size=(2, 16, 5, 6)) / 2}
    inputs["image_info"] = np.array([[200, 300, 1], [150, 250, 2.5]])
    settings = "proposal_param { ratio: [0.5, 2] scale: [8, 16] feat_stride: 40 pre_nms_topn: 60 post_nms_topn: 35 }"
    tops = build_net("Proposal", settings, "rois roi_scores", **inputs).forward()
    options = {"stride": 40, "min_size": 16, "keep_top_k": 35, "top_k": 60, "threshold": 0.7}
    expected = reference.propose_regions(**inputs, anchors=anchors, **options)
    assert_close(tops["rois"], expected[:, :5])
    assert_close(tops["roi_scores"], expected[:, 5])


OFFSET_STATISTICS = "bbox_reg_param { bbox_mean: [0, 0.1, 0, 0] bbox_std: [0.5, 0.5, 1, 1] }"
BOX_GROUP = "box_group_param { field_w: [6, 9] field_h: [8, 4] stride: 4 }"


def denormalize_offset(offset):
    return offset * [0.5, 0.5, 1, 1] + [0, 0.1, 0, 0]


def test_box_group_output_matches_loops(build_net, rng):
    probabilities, offsets = rng.random((4, 2, 3, 5)), rng.normal(size=(4, 4, 3, 5))
    settings = f"box_group_output_param {{ {BOX_GROUP} min_size: 4 fg_thr: 0.3 iou_thr: 0.2 }} {OFFSET_STATISTICS}"
    net = build_net("BoxGroupOutput", settings, "y z", probabilities=probabilities, offsets=offsets)
    limits = np.array([0.5, 0.5, np.log(2), np.log(2)])
    expected = []
    for image in range(2):
        candidates = []
        for index, y, x in np.ndindex(2, 3, 5):
            anchor = reference.create_box(np.array([x + 0.5, y + 0.5]) * 4, np.array([(6, 8), (9, 4)][index]))
            offset = denormalize_offset(offsets[2 * image + index, :, y, x]).clip(-limits, limits)
            box = reference.decode_box(offset, anchor, "CENTER_SIZE") - [0, 0, 1, 1]
            box = np.concatenate([box[:2].clip(min=0), box[2:].clip(max=[20, 12])])
            if (score := 1 - probabilities[2 * image + index, 0, y, x]) >= 0.3 and min(box[2:] - box[:2] + 1) >= 4:
                candidates.append((score, box))
        expected += [(image, *box, score) for score, box in reference.suppress_candidates(candidates, 0.2, extent=1)]
    tops = net.forward()
    assert_close(tops["z"][..., 0, 0], np.array(expected))
    assert_close(tops["y"], tops["z"][:, :5])
    net.blobs["probabilities"].data[...] = 1
    assert net.forward()["y"].ravel().tolist() == [0, 1, 1, 10, 10]


def test_decode_bbox_applies_foreground_offsets(build_net, rng):
    offsets, rois = rng.normal(size=(2, 8)), np.array([[0, 3, 4, 20, 9], [1, 0, 2, 5, 30]])
    top = build_net("DecodeBBox", OFFSET_STATISTICS, phase=caffe.TEST, offsets=offsets, rois=rois).forward()["y"]
    ends = np.array([0, 0, 1, 1])
    for row, offset, (image, *box) in zip(top, offsets, rois, strict=True):
        expected = reference.decode_box(denormalize_offset(offset[4:]), box + ends, "CENTER_SIZE") - ends
        assert_close(row.ravel(), [image, *expected])


def test_roi_pooling_pad_ratio_enlarges_each_side(build_net, rng):
    x = rng.normal(size=(1, 1, 8, 8))
    settings = "roi_pooling_param { pooled_h: 4 pooled_w: 8 pad_ratio: 0.5 }"
    assert_close(build_net("ROIPooling", settings, x=x, rois=np.array([[0, 2, 3, 5, 4]])).forward()["y"], x[:, :, 2:6])


def test_proposal_outputs_rois_for_nan_scores(build_net):
    inputs = {
        "scores": np.full((1, 2, 1, 1), np.nan),
        "offsets": np.zeros((1, 4, 1, 1)),
        "sizes": np.array([[9, 9, 0]]),
    }
    rois = build_net("Proposal", "proposal_param { ratio: 1 scale: 1 }", **inputs).forward()["y"]
    assert rois.tolist() == [[0, 0, 0, 8, 8]]


def test_psroi_pooling_matches_loops(build_net, rng):
    features = rng.normal(size=(2, 12, 6, 7))
    rois = np.hstack([rng.integers(0, 2, (30, 1)), rng.uniform(-5, 35, (30, 4))])  # some are inverted or outside
    settings = "psroi_pooling_param { spatial_scale: 0.25 output_dim: 3 group_size: 2 }"
    top = build_net("PSROIPooling", settings, features=features, rois=rois).forward()["y"]
    assert_close(top, reference.pool_position_sensitive(features, rois, 0.25, 2))


def test_roi_pooling_sends_gradient_to_first_maximum(build_net, rng):
    settings = "roi_pooling_param { pooled_h: 1 pooled_w: 1 }"
    net = build_net("ROIPooling", settings, x=np.array([[[[0, 1], [1, 1]]]]), rois=np.array([[0, 0, 0, 1, 1]]))
    (diff,) = run_forward_backward(net, rng)
    assert_close(net.blobs["x"].diff, np.array([[0, 1], [0, 0]]) * diff)


def test_roi_pooling_rejects_image_index_outside_batch(build_net):
    settings = "roi_pooling_param { pooled_h: 1 pooled_w: 1 }"
    net = build_net("ROIPooling", settings, x=np.ones((1, 1, 2, 2)), rois=np.array([[1, 0, 0, 1, 1]]))
    with pytest.raises(caffe.CaffeError, match="image index 1 is outside the range 0 to 0"):
        net.forward()


@pytest.mark.parametrize("weight_count", [0, 1, 2])
def test_smooth_l1_loss_matches_numpy(build_net, rng, weight_count):
    predictions, targets, *weights = rng.normal(size=(2 + weight_count, 3, 8))
    inputs = dict(zip(("x", "targets", "inside", "outside"), (predictions, targets, *weights), strict=False))
    inside, outside = (*weights, 1, 1)[:2]
    errors = np.abs(inside * (predictions - targets))
    expected = (outside * np.where(errors < 1 / 4, 2 * errors**2, errors - 1 / 8)).sum() / 3
    assert_close(build_net("SmoothL1Loss", "smooth_l1_loss_param { sigma: 2 }", **inputs).forward()["y"], expected)


YOLO = "num_classes: 3 num_box: 2 confidence_threshold: 0.3 biases: [1, 2, 3, 2, 4, 8, 6, 4]"
YOLO_V2 = f"yolo_detection_output_param {{ {YOLO} }}"
YOLO_V3 = f"yolov3_detection_output_param {{ {YOLO} mask: [2, 3, 0, 1] anchors_scale: [4, 2] }}"


@pytest.mark.parametrize(
    ("version", "layer_type", "settings", "anchor_sizes"),
    [
        (2, "YoloDetectionOutput", YOLO_V2, [[(1, 2), (3, 2)]] * 2),
        (3, "Yolov3DetectionOutput", YOLO_V3, [[(1, 2), (1.5, 1)], [(0.5, 1), (1.5, 1)]]),
    ],
)
def test_yolo_output_matches_loops(build_net, rng, version, layer_type, settings, anchor_sizes):
    coarse, fine = rng.normal(size=(2, 16, 2, 3)), rng.normal(size=(2, 16, 4, 6))
    expected = reference.detect_yolo([coarse, fine], anchor_sizes, version, confidence=0.3, threshold=0.45)
    assert_close(build_net(layer_type, settings, coarse=coarse, fine=fine).forward()["y"][0, 0], expected)


def describe_convolution(top, output_count, stride=2):
    return (
        top,
        "Convolution",
        "x",
        f"convolution_param {{ num_output: {output_count} kernel_size: 2 stride: {stride} }}",
    )


SUPPRESSION = "code_type: CENTER_SIZE num_classes: 3 nms_param { top_k: 12 } keep_top_k: 9"
DETECTOR_LAYERS = [
    *(describe_convolution(f"conv{count}", count) for count in (2, 4, 6, 8, 16)),
    describe_convolution("coarse", 16, stride=4),
    ("offsets", "Permute", "conv8", "permute_param { order: [0, 2, 3, 1] }"),
    ("scores", "Permute", "conv6", "permute_param { order: [0, 2, 3, 1] }"),
    ("priors", "PriorBox", "conv8 x", "prior_box_param { min_size: 3 max_size: 6 }"),
    ("ssd", "DetectionOutput", "offsets scores priors", f"detection_output_param {{ {SUPPRESSION} }}"),
    (
        "none",
        "DetectionOutput",
        "offsets scores priors",
        "detection_output_param { num_classes: 3 confidence_threshold: 99 }",
    ),
    ("yolo2", "YoloDetectionOutput", "conv16", YOLO_V2),
    ("yolo3", "Yolov3DetectionOutput", "coarse conv16", YOLO_V3),
    (
        "rois",
        "Proposal",
        "conv2 conv4 sizes",
        "proposal_param { ratio: 1 scale: 1 base_size: 4 feat_stride: 2 min_size: 2 nms_thresh: 0.3 }",
    ),
    ("pooled", "ROIPooling", "conv6 rois", "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.5 }"),
    ("fc", "InnerProduct", "pooled", "inner_product_param { num_output: 2 }"),
    ("anchor_scores", "Reshape", "conv4", "reshape_param { shape { dim: [-1, 2, 0, 0] } }"),
    ("anchor_offsets", "Reshape", "conv8", "reshape_param { shape { dim: [-1, 4, 0, 0] } }"),
    (
        "stage1",
        "BoxGroupOutput",
        "anchor_scores anchor_offsets",
        f"box_group_output_param {{ {BOX_GROUP} min_size: 4 }}",
    ),
    (
        "stage1_offsets",
        "ROIPooling",
        "conv8 stage1",
        "roi_pooling_param { pooled_h: 1 pooled_w: 1 spatial_scale: 0.25 }",
    ),
    ("stage2", "DecodeBBox", "stage1_offsets stage1", OFFSET_STATISTICS),
    ("votes", "PSROIPooling", "conv8 rois", "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.5 }"),
]


def test_detectors_agree_on_all_executors_and_in_onnx(tmp_path, rng):
    input_shapes = {"x": (1, 3, 8, 12), "sizes": (1, 3)}
    net, stepwise = (build_deploy_net(tmp_path, DETECTOR_LAYERS, input_shapes) for _ in range(2))
    stepwise.before_forward(lambda index: None)  # a hook disables the fused pass
    net.save(tmp_path / "net.caffemodel")
    fast_net = FastNet(tmp_path / "net.prototxt", tmp_path / "net.caffemodel")
    caffe.to_onnx(net, tmp_path / "net.onnx")
    import onnxruntime  # after the export, which disables its telemetry

    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    for batch_size in (3, 1, 3):
        inputs = {"x": rng.standard_normal((batch_size, 3, 8, 12), np.float32)}
        inputs["sizes"] = np.array([[8, 12, 1]] * batch_size, np.float32)
        expected = run_net(stepwise, inputs)
        exported = dict(zip(net.outputs, session.run(net.outputs, inputs), strict=True))
        for results in (run_net(net, inputs), fast_net(**inputs), exported):
            for name, top in expected.items():
                assert_close(np.asarray(results[name]), top, name)
        assert len(expected["fc"]) > batch_size
        for name in ("rois", "pooled"):  # the fused pass computes "pooled" only when it is read
            assert_close(net.blobs[name].data, stepwise.blobs[name].data, name)
