"""ONNX export: the net is traced as a PyTorch module, and the file is verified in ONNX Runtime."""

import itertools
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caffe.errors import CaffeError
from caffe.export.torch_net import TorchNet
from caffe.formats.binary import require_binary_size
from caffe.layer_types.base import LAYER_TYPES, require
from caffe.layer_types.face_margins import LabeledScores
from caffe.layer_types.recurrent import RecurrentLayer
from caffe.net import Net
from caffe.system.atomic_write import StrPath, atomic_path
from caffe.system.optional_libraries import require_libraries

PACKAGES = ("onnx", "onnxscript", "onnxruntime")
# Python layers, and layers that are used only for training or evaluation.
UNSUPPORTED_LAYER_TYPES = {"Python", "HDF5Output", "Accuracy", "CosineMargin", "MarginInnerProduct"} | {
    name for name, layer_type in LAYER_TYPES.items() if layer_type.is_loss or issubclass(layer_type, LabeledScores)
}
TOLERANCE = 1e-3  # relative to an output's largest magnitude
MAX_MISMATCH_FRACTION = 1e-3  # rounding can change the result of ArgMax or Threshold at a near tie


def to_onnx(net: Net, path: StrPath, outputs: Iterable[str] | None = None) -> None:
    """Write a net as an ONNX file with a dynamic batch size and test-time behavior.

    A net with an LSTM or RNN layer keeps its current input shapes, and starts every run from zero states unless the
    layer has `expose_hidden`.

    Parameters
    ----------
    net : Net
    path : str or Path
        The output file. It is replaced only if ONNX Runtime reproduces the net's outputs.
    outputs : iterable of str, optional
        The blobs to export. The default is the net's outputs.

    Raises
    ------
    CaffeError
        If a required layer is unsupported, the batch size cannot be dynamic, the weights exceed 2 GiB, or the
        verification fails.
    """
    require_onnx_libraries()
    module = TorchNet(net.graph, outputs).eval().requires_grad_(False)
    _require_exportable(module)
    with atomic_path(path) as temporary_path:
        batch_multiple = _find_batch_multiple(module)
        # torch.export treats a batch size of 1 as a constant.
        _write_model(module, _generate_inputs(module, 2 * batch_multiple), temporary_path)
        _verify_model(module, temporary_path, (batch_multiple, 3 * batch_multiple))


def require_onnx_libraries() -> None:
    """Check for the ONNX libraries, and disable ONNX Runtime's telemetry before it is imported."""
    require_libraries("ONNX export", *PACKAGES)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reports to Microsoft unless it starts with this


def _require_exportable(module: TorchNet) -> None:
    for layer in module.layers:
        if layer.spec.type in UNSUPPORTED_LAYER_TYPES:
            remedy = "select output blobs that do not depend on this layer"
            raise CaffeError(f"{layer.location}: {layer.spec.type} layers cannot be exported to ONNX; {remedy}")
        eta = layer.spec.detection_output_param.nms_param.eta
        require(eta == 1, f"{layer.location}: eta is {eta:g}; expected 1, as ONNX has no adaptive suppression")
        is_random = layer.spec.dropout_param.sample_weights_test
        require(not is_random, f"{layer.location}: a layer with sample_weights_test is random, and cannot be verified")
    require(module.input_shapes, f"the outputs {module.outputs} depend on no input blob; expected at least one")
    for name, shape in module.input_shapes.items():
        require(shape and min(shape) > 0, f'input "{name}" has shape {shape}; expected a batch axis and positive sizes')
        if name in module.outputs:
            raise CaffeError(f'"{name}" is both an input and an output, which ONNX forbids; rename or omit the top')
    float_count = sum(tensor.numel() for tensor in module.state_dict().values())
    require_binary_size(float_count, "the ONNX file", "export fewer blobs")


def _get_declared_batch_size(module: TorchNet) -> int:
    return next(iter(module.input_shapes.values()))[0]


def _list_batched_inputs(module: TorchNet) -> list[str]:
    """Return the names of the inputs of `module` whose first dimension equals the declared batch size.

    A recurrent net has none: its first axis is time, and its steps are unrolled.
    """
    if any(issubclass(LAYER_TYPES[layer.spec.type], RecurrentLayer) for layer in module.layers):
        return []
    return [name for name, shape in module.input_shapes.items() if shape[0] == _get_declared_batch_size(module)]


def _generate_inputs(module: TorchNet, batch_size: int) -> dict[str, Tensor]:
    """Return random inputs of `batch_size` for `module`, in [0, 1) so that they are valid labels and indices."""
    generator = torch.Generator().manual_seed(batch_size)
    batched_shapes = {name: (batch_size, *module.input_shapes[name][1:]) for name in _list_batched_inputs(module)}
    shapes = module.input_shapes | batched_shapes
    return {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}


def _run_first_pass(module: TorchNet, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the outputs of `module` for `inputs`, and rewind it, so that no recurrent state reaches the next run."""
    outputs = module(*inputs.values())
    for layer in module.layers:
        layer.pass_count = 0
    return outputs


def _find_batch_multiple(module: TorchNet) -> int:
    """Return the number that every batch size of `module` must be a multiple of.

    It is 1, or the declared batch size if the net slices its batch. Raises CaffeError if the batch size is fixed.
    """
    for batch_multiple in (1, _get_declared_batch_size(module)):
        try:
            for batch_size in (batch_multiple, 2 * batch_multiple):  # the last pass sets the shapes for export
                _run_first_pass(module, _generate_inputs(module, batch_size))
        except CaffeError as error:
            last_error = error
        else:
            return batch_multiple
    raise CaffeError(f"the batch size cannot be dynamic: {last_error}. In Reshape, `dim: 0` copies the batch size")


def _write_model(module: TorchNet, inputs: dict[str, Tensor], path: Path) -> None:
    import onnx

    from caffe.export.onnx_ops import OPSET, TRANSLATIONS

    batched_inputs = _list_batched_inputs(module)
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            dynamic_shapes=(tuple({0: "batch"} if name in batched_inputs else None for name in inputs),),
            custom_translation_table=TRANSLATIONS,
            opset_version=OPSET,
            verbose=False,
        )
    assert program
    graph = program.model.graph
    _rename_inputs_and_outputs(graph, [*inputs, *module.outputs])
    for node in graph:
        node.metadata_props.clear()  # stack traces, which contain local paths
    onnx.save(program.model_proto, path, format="protobuf")
    onnx.checker.check_model(path, full_check=True)


def _rename_inputs_and_outputs(graph: Any, blob_names: list[str]) -> None:
    """Rename the inputs and outputs of the ONNX `graph` to `blob_names`.

    An internal value with one of those names, such as `relu`, gets a numeric suffix.
    """
    internal_values = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    used_names = {value.name for value in internal_values}.union(blob_names)
    for value in internal_values:
        if value.name in blob_names:
            candidates = (f"{value.name}_{suffix}" for suffix in itertools.count(1))
            value.name = next(name for name in candidates if name not in used_names)
            used_names.add(value.name)
    for value, blob in zip([*graph.inputs, *graph.outputs], blob_names, strict=True):
        value.name = blob


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress warnings about PyTorch internals and optional packages. `_verify_model` checks the result."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def _verify_model(module: TorchNet, path: Path, batch_sizes: Iterable[int]) -> None:
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the caller imported onnxruntime earlier
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # errors only
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for batch_size in batch_sizes:
        inputs = _generate_inputs(module, batch_size)
        results = session.run(module.outputs, {port.name: inputs[port.name].numpy() for port in session.get_inputs()})
        for result, (name, expected) in zip(results, _run_first_pass(module, inputs).items(), strict=True):
            message = f'ONNX Runtime and Caffe disagree on "{name}" at batch size {batch_size} (tolerance {TOLERANCE})'
            require(_is_close(result, expected.numpy()), message)


def _is_close(result: np.ndarray, expected: np.ndarray) -> bool:
    if result.shape != expected.shape:
        return False
    max_magnitude = np.abs(expected).max(where=np.isfinite(expected), initial=0)
    matches = np.isclose(result, expected, rtol=0, atol=TOLERANCE * max_magnitude + 1e-7, equal_nan=True)
    return bool(matches.mean() >= 1 - MAX_MISMATCH_FRACTION)
