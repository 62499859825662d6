"""`random_weights.py MODEL WEIGHTS...` saves random weights under which activations neither vanish nor overflow."""

import sys

import numpy as np

import caffe

UNIT_PARAMETERS = {("BatchNorm", 1), ("BatchNorm", 2), ("Scale", 0)}  # the variance, its normalizer and the scale


def save_random_weights(model: str, weights: str) -> None:
    net = caffe.Net(model, caffe.TEST)
    rng = np.random.default_rng(0)
    for layer in net.layers:
        for index, blob in enumerate(layer.blobs):
            values = blob.data
            if values.ndim > 1:
                values[...] = (rng.random(values.shape, np.float32) - 0.5) * 4 * values[0].size ** -0.5
            elif (layer.type, index) in UNIT_PARAMETERS:
                values[...] = 1
    net.save(weights)


if __name__ == "__main__":
    for model, weights in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        save_random_weights(model, weights)
