"""Runs a deploy net in BVLC's Python 3.6: `python -I bvlc_worker.py MODEL WEIGHTS GPU BLOB...`; GPU -1 is the CPU.

It first writes a JSON line with its inputs' shapes. A request is a JSON line with a batch's shape, then its float32
values. The reply is a JSON line with each blob's rows and columns, then the blobs. It exits at the end of stdin.
"""

import json
import os
import sys
from typing import Any, BinaryIO

import numpy as np

import caffe

UNLOADED = np.float32(-1.2345e30)  # a sentinel, because Caffe does not report layers that a weights file lacks


def find_required_layers(net: Any, blob_names: Any) -> Any:
    """Return the names of the layers of `net` that compute `blob_names`, in reverse order."""
    required_blobs = set(blob_names)
    names = []
    for name in reversed(list(net._layer_names)):
        if required_blobs.intersection(net.top_names[name]):
            required_blobs.update(net.bottom_names[name])
            names.append(name)
    return names


def load_net(model: str, weights: str, blob_names: Any) -> Any:
    net = caffe.Net(model, caffe.TEST)
    for blob in blob_names:
        if blob not in net.blobs:
            sys.exit(f'{model} has no blob "{blob}"; its last blobs are {", ".join(list(net.blobs)[-6:])}')
    parameter_layers = [name for name in reversed(find_required_layers(net, blob_names)) if name in net.params]
    for name in parameter_layers:
        net.params[name][0].data.flat[0] = UNLOADED
    net.copy_from(weights)
    missing_layers = [name for name in parameter_layers if net.params[name][0].data.flat[0] == UNLOADED]
    if missing_layers:
        sys.exit(f"{weights} has no weights for these layers of {model}: {', '.join(missing_layers)}")
    return net


def write_reply(pipe: BinaryIO, header: object, *arrays: np.ndarray) -> None:
    pipe.write(json.dumps(header).encode() + b"\n")
    for array in arrays:
        pipe.write(array.tobytes())
    pipe.flush()


def serve_requests(model: str, weights: str, gpu: str, *blob_names: str) -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # redirect the layers' output to the log, so that it cannot corrupt the replies
    if int(gpu) >= 0:
        caffe.set_device(int(gpu))
        caffe.set_mode_gpu()
    net = load_net(model, weights, blob_names)
    last_layer = find_required_layers(net, blob_names)[0]
    write_reply(replies, {name: list(net.blobs[name].shape) for name in net.inputs})
    for line in requests:
        shape = json.loads(line)
        images = net.blobs[net.inputs[0]]
        images.reshape(*shape)
        images.data[...] = np.frombuffer(requests.read(4 * images.count), np.float32).reshape(shape)
        net.forward(end=last_layer)
        arrays = [net.blobs[name].data for name in blob_names]
        write_reply(replies, [[len(array), array[0].size] for array in arrays], *arrays)


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
