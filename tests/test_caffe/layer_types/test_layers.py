"""Tests that every layer matches BVLC Caffe in shapes, initial weights, outputs, gradients and statistics."""

import runpy
from pathlib import Path

import pytest

import caffe
from support.bvlc import call_in_bvlc
from support.layer_cases import LAYER_CASES
from support.net_runs import assert_traces_match, trace_fast_executor, trace_nets

EXTERNAL_INPUT_TYPES = {"Data", "HDF5Data", "HDF5Output", "ImageData", "MemoryData", "Python", "WindowData"}
FORK_TYPES = {  # see test_fork_layers.py, test_detection_layers.py, test_face_heads.py and test_opencv_parity.py
    "Axpy", "BN", "CenterLoss", "ChannelScale", "Clip", "CombinedMargin", "ConvolutionDepthWise",
    "ConvolutionDepthwise", "CosinAddm", "DepthwiseConvolution", "DetectionOutput", "Flip", "GeneralContrastiveLoss",
    "GeneralTripletLoss", "InnerDistance", "Interp", "LabelSpecificAdd", "MarginInnerProduct", "Mish", "Normalize",
    "PSROIPooling", "Permute", "PriorBox", "Proposal", "ROIPooling", "ReLU6", "ShuffleChannel", "SmoothL1Loss", "Swish",
    "Upsample", "YoloDetectionOutput", "Yolov3DetectionOutput", "BoxGroupOutput", "DecodeBBox",
    "HardSwish", "Insanity", "PixelShuffle", "Reorg",
    # see test_cropping_layers.py and test_text_recognition.py
    "AutoCrop", "CTCGreedyDecoder", "ContinuationIndicator", "CropCenter", "Lstm", "Reverse", "Transpose",
}  # fmt: skip
EXTENSION_TYPES = {"Augment", "CosineMargin"}  # see test_augment.py and test_extensions.py


@pytest.fixture(scope="module")
def bvlc_traces(bvlc_prefix, tmp_path_factory):
    directory = tmp_path_factory.mktemp("layers")
    jobs = [case.create_job(directory, index) for index, case in enumerate(LAYER_CASES)]
    return list(zip(jobs, call_in_bvlc(bvlc_prefix, trace_nets, jobs), strict=True))


@pytest.mark.parametrize("index", range(len(LAYER_CASES)), ids=list(map(str, LAYER_CASES)))
def test_layer_matches_bvlc(bvlc_traces, index):
    job, expected = bvlc_traces[index]
    (trace,) = trace_nets([job])
    assert trace.keys() == expected.keys()
    assert_traces_match(trace, expected)
    assert_traces_match(trace_fast_executor(job, expected, gradients=False), expected)


def test_layer_cases_cover_all_bvlc_layer_types():
    assert {case.layer_type for case in LAYER_CASES} == set(
        caffe.layer_type_list()
    ) - EXTERNAL_INPUT_TYPES - FORK_TYPES - EXTENSION_TYPES


def test_layer_table_in_docs_matches_registry():
    script = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "write_layer_table.py"))
    page = script["PAGE_PATH"].read_text("utf-8")
    assert "| at least 1 | at least 1 | Convolution, " in page
    assert page == script["update_table"](page), "run scripts/write_layer_table.py"
