"""`forward.py LIBRARY JOBS` times forward passes. It also runs under BVLC Caffe's Python 3.6.

JOBS is a JSON list of [name, model, weights, input path]. The output blob that is last by name is saved.
"""

import functools
import json
import statistics
import sys
import time
from typing import Any

import numpy as np

MIN_PASS_COUNT, MIN_SECONDS = 2, 0.3
WARM_UP_PASS_COUNT = 50  # or fewer after MIN_SECONDS; this project compiles a small net after some passes


def load_pycaffe(model: str, weights: str, batch: np.ndarray) -> Any:
    import caffe

    net = caffe.Net(model, caffe.TEST, weights=weights)
    net.blobs[net.inputs[0]].reshape(*batch.shape)
    return caffe.__version__, "float32", lambda: net.forward(**{net.inputs[0]: batch})[max(net.outputs)]


def load_opencv(model: str, weights: str, batch: np.ndarray) -> Any:
    import cv2

    net = cv2.dnn.readNet(weights, model)
    outputs = sorted(net.getUnconnectedOutLayersNames())

    def run_forward() -> Any:
        net.setInput(batch)
        return net.forward(outputs)[-1]

    return cv2.__version__, "float32", run_forward


def load_openvino(model: str, weights: str, batch: np.ndarray, **properties: str) -> Any:
    """Compile the ONNX file `model` for `batch`; return OpenVINO's version, the precision and a forward function.

    `weights` is unused, because the ONNX file includes the weights. `properties` configure the compilation.
    """
    # Importing OpenVINO sends a usage event, unless this import fails and it falls back to a stub.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    net = core.read_model(model)
    net.reshape(list(batch.shape))
    compiled = core.compile_model(net, "CPU", properties)
    request = compiled.create_infer_request()
    output = max(port.any_name for port in compiled.outputs)
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    precision = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}.get(precision, precision)
    return openvino.__version__.partition("-")[0], precision, lambda: request.infer([batch])[output]


def main(library: str, jobs_json: str) -> None:
    load_net: Any = {
        "bvlc": load_pycaffe,
        "engine": load_pycaffe,
        "opencv": load_opencv,
        "openvino": load_openvino,
        "openvino_float32": functools.partial(load_openvino, INFERENCE_PRECISION_HINT="f32"),
    }[library]
    seconds = {}
    for name, model, weights, input_path in json.loads(jobs_json):
        version, precision, run_forward = load_net(model, weights, np.load(input_path))
        deadline = time.perf_counter() + MIN_SECONDS
        for _ in range(WARM_UP_PASS_COUNT):
            np.save(f"{name} {library}.npy", run_forward())
            if time.perf_counter() > deadline:
                break
        durations = [time_call(run_forward) for _ in range(MIN_PASS_COUNT)]
        deadline = time.perf_counter() + MIN_SECONDS - sum(durations)
        while time.perf_counter() < deadline:
            durations.append(time_call(run_forward))
        seconds[name] = statistics.median_low(durations)
        del run_forward
    print(json.dumps({"version": version, "precision": precision, "seconds": seconds}))


def time_call(run_forward: Any) -> float:
    start_time = time.perf_counter()
    run_forward()
    return time.perf_counter() - start_time


if __name__ == "__main__":
    main(*sys.argv[1:])
