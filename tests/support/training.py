"""Writers of a small LMDB, net and solver in the working directory, for the training tests."""

from pathlib import Path

import numpy as np

import caffe
from caffe.formats.arrays import array_to_datum
from caffe.formats.caffemodel import read_caffemodel
from caffe.formats.database import write_database

CLASS_COUNT = 5

BODY_TEMPLATE = """
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
  param { lr_mult: 1 } param { lr_mult: 2 decay_mult: 0 }
  convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "msra" } } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { kernel_size: 2 stride: 2 } }
%s
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
  inner_product_param { num_output: 5 weight_filler { type: "xavier" } } }
layer { name: "accuracy" type: "Accuracy" bottom: "fc" bottom: "label" top: "accuracy" include { phase: TEST } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
"""
DROPOUT = 'layer { name: "drop" type: "Dropout" bottom: "pool" top: "pool" }'
BATCH_NORM = 'layer { name: "bn" type: "BatchNorm" bottom: "pool" top: "pool" }'


def write_datums(path, datums):
    write_database(path, ((b"%08d" % index, datum.SerializeToString()) for index, datum in enumerate(datums)))


def write_records(path="db", record_count=23, image_size=10, class_count=CLASS_COUNT):
    """Write an LMDB of `record_count` noise images to `path`, and return the images and labels.

    In each image, the row indexed by its label is brighter.
    """
    images = np.random.default_rng(0).integers(0, 200, (record_count, 3, image_size, image_size), dtype=np.uint8)
    labels = np.arange(record_count) % class_count
    images[np.arange(record_count), :, labels % image_size] += 55
    write_datums(path, map(array_to_datum, images, labels.tolist()))
    return images, labels


def format_data_layer(batch_size=4, transform=""):
    return f"""layer {{ name: "data" type: "Data" top: "data" top: "label"
      transform_param {{ scale: 0.02 mean_value: 100 {transform} }}
      data_param {{ source: "db" backend: LMDB batch_size: {batch_size} }} }}"""


def write_net(path="net.prototxt", batch_size=4, transform="", extra_layers=""):
    Path(path).write_text(f'name: "small"\n{format_data_layer(batch_size, transform)}{BODY_TEMPLATE % extra_layers}')
    return path


def write_solver(path="solver.prototxt", text="", **fields):
    defaults = {"net": "net.prototxt", "base_lr": 0.02, "lr_policy": "fixed", "max_iter": 10, "snapshot_prefix": "out"}
    lines = [
        f'{name}: "{value}"' if isinstance(value, str) else f"{name}: {value}"
        for name, value in (defaults | {"random_seed": 1} | fields).items()
        if value is not None
    ]
    Path(path).write_text("\n".join([*lines, "" if "solver_mode" in text else "solver_mode: CPU", text]))
    return path


def write_initial_weights(net="net.prototxt", path="start.caffemodel"):
    caffe.set_random_seed(0)
    caffe.Net(net, caffe.TRAIN).save(path)
    return path


class AllLayerNames:
    def __contains__(self, name):
        return True


def read_weights(path):
    layers = read_caffemodel(path, AllLayerNames())
    return {f"{name}/{index}": blob.data for name, blobs in layers.items() for index, blob in blobs.items()}


def compute_max_relative_error(actual, expected):
    assert actual.keys() == expected.keys() and actual
    return max(np.linalg.norm(actual[name] - expected[name]) / np.linalg.norm(expected[name]) for name in expected)
