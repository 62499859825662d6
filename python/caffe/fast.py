"""`FastNet`: inference on a trained net in float32, bfloat16 or int8."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from caffe.core.graph import Graph
from caffe.core.node import Node
from caffe.core.plan import find_required_nodes
from caffe.core.weights import load_weights
from caffe.errors import CaffeError
from caffe.executors.fused import FastExecutor
from caffe.inference import int8
from caffe.inference.crops import CropLayout, SharedPrefix, create_crop_batch, select_shared_prefix
from caffe.inference.cudnn import fuse_convolution_activations
from caffe.inference.kernels import create_kernel
from caffe.inference.ops import freeze_node, fuse_layers, is_pure
from caffe.inference.program import Program
from caffe.proto import caffe_pb2 as pb
from caffe.system import runtime
from caffe.system.atomic_write import StrPath
from caffe.system.cuda_graphs import CapturedFunction, TensorFunction
from caffe.system.float32 import use_ieee_float32
from caffe.system.log import logger


class FastNet:
    """A trained net as a function from input batches of any size to output blobs.

    Parameters
    ----------
    model : str or Path
        The deploy prototxt.
    weights : str or Path
        The caffemodel. Only the layers that `outputs` depend on need weights.
    outputs : collection of str, optional
        The blobs to compute. The default is the net's outputs.
    precision : {"float32", "auto", "bfloat16", "int8"}
        int8 calibrates on the first batch, which should be representative. Where int8 is unavailable, a warning is
        logged and "auto" is used.
    device : torch.device, optional
        The default is the device that `caffe.set_mode_cpu` or `caffe.set_mode_gpu` selected.

    Attributes
    ----------
    precision : str
        The precision in use.
    input_shapes : dict of str to tuple
        The declared shape of every required input.

    Raises
    ------
    CaffeError
        If a file is invalid, an output blob does not exist, or a required layer has no weights.
    """

    def __init__(
        self,
        model: StrPath,
        weights: StrPath,
        outputs: Collection[str] | None = None,
        precision: str = "float32",
        device: torch.device | None = None,
    ) -> None:
        graph = Graph.from_file(model, pb.TEST)
        self.device = device or runtime.get_current_device()
        outputs = outputs or graph.outputs
        self.precision = runtime.resolve_precision("auto" if precision == "int8" else precision, self.device)
        self._float_precision = self.precision
        required_nodes = find_required_nodes(graph, outputs)
        external_tops = [name for node in required_nodes for name in node.external_tops]
        self.input_shapes = {name: graph.blobs[name].shape for name in external_tops if name in graph.inputs}
        if missing_layers := _load_required_weights(graph, weights, required_nodes):
            raise CaffeError(f"{weights} has no weights for these layers of {model}: {', '.join(missing_layers)}")
        self._runner: _Runner | FastExecutor
        if all(map(is_pure, required_nodes)):
            self._runner = _Runner(required_nodes, outputs, self.device, runtime.PRECISIONS[self.precision])
        else:
            self._runner = FastExecutor(graph, self.device, self.precision, outputs)
        if precision == "int8" and not int8.is_available(self.device):
            logger.warning(f"int8 runs only on CPUs with VNNI instructions. Using {self.precision}.")
        elif precision == "int8" and isinstance(self._runner, FastExecutor):
            logger.warning(f"int8 needs a deploy net without Python, data or training layers. Using {self.precision}.")
        elif precision == "int8":
            self.precision = "int8"
        self._needs_calibration = self.precision == "int8"

    def __call__(self, **inputs: Tensor | np.ndarray) -> dict[str, Tensor]:
        """Run a forward pass.

        Parameters
        ----------
        **inputs : Tensor or ndarray
            One batch per key of `input_shapes`.

        Returns
        -------
        dict of str to Tensor
            The float32 output blobs, on `device`.

        Raises
        ------
        CaffeError
            If the input names or shapes do not match the net, or if an input is not finite in int8.
        """
        if inputs.keys() != self.input_shapes.keys():
            raise CaffeError(f"got the inputs {list(inputs)}; expected {list(self.input_shapes)}")
        tensors = {name: self._convert_input(batch) for name, batch in inputs.items()}
        if isinstance(self._runner, FastExecutor):
            return self._runner.run(inputs=tensors)[1]
        if self._needs_calibration and all(map(torch.numel, tensors.values())):
            self._needs_calibration = False
            if not self._runner.quantize_convolutions(tensors):
                self.precision = self._float_precision
                logger.warning(f"int8 cannot represent this net's NaN or infinite values. Using {self.precision}.")
        return self._runner(tensors)

    def forward_crops(self, images: Tensor | np.ndarray, layout: CropLayout) -> dict[str, Tensor]:
        """Run a single-input net on the crops of `images` that `layout` specifies, and return one row per crop.

        `images` must be finite: in bfloat16 on a GPU, a NaN does not always reach the outputs.
        """
        (name,) = self.input_shapes
        images = self._convert_input(images)
        if images.shape[2:] != (layout.image_size, layout.image_size):
            raise CaffeError(f"images has shape {tuple(images.shape)}; expected height and width {layout.image_size}")
        if isinstance(self._runner, FastExecutor) or self._needs_calibration:
            return self(**{name: create_crop_batch(images, layout)})
        return self._runner.forward_crops(images, layout)

    def _convert_input(self, batch: Tensor | np.ndarray) -> Tensor:
        if isinstance(batch, np.ndarray) and min(batch.strides, default=0) < 0:  # e.g. after RGB to BGR by [::-1]
            batch = batch.copy()
        tensor = torch.as_tensor(batch, dtype=torch.float32, device=self.device).detach()
        if self.precision == "int8" and not math.isfinite(tensor.sum()):
            raise CaffeError(f"an input of shape {tuple(tensor.shape)} is NaN or infinite; int8 requires finite values")
        return tensor


def _load_required_weights(graph: Graph, weights: StrPath, required_nodes: list[Node]) -> list[str]:
    """Load the parameters of `required_nodes` in `graph` from the caffemodel `weights`.

    Return the names of the required layers that are missing from the file. A shared parameter may be stored under any
    layer that uses it.
    """
    memories = {blob.values for node in required_nodes for blob in node.layer.blobs}
    sharing_nodes = [node for node in graph.nodes if any(blob.values in memories for blob in node.layer.blobs)]
    missing_layers = load_weights(graph, weights, {node.name for node in required_nodes + sharing_nodes}).missing
    return [node.name for node in required_nodes if node.name in missing_layers]


class _Runner:
    """Runs fused layers with frozen weights, on batches or on crops of images."""

    def __init__(
        self, nodes: Sequence[Node], outputs: Collection[str], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._device, self._dtype = device, dtype
        self.op_graph = fuse_layers([freeze_node(node, device) for node in nodes], outputs)
        for op in self.op_graph.ops:
            op.kernel = create_kernel(op, device, dtype)
        self._run_batch = self._capture_function(Program(self.op_graph, device, dtype))
        self._crop_functions: dict[CropLayout, TensorFunction] = {}

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._name_outputs(self._run_batch([inputs[name] for name in self.op_graph.inputs]))

    def forward_crops(self, images: Tensor, layout: CropLayout) -> dict[str, Tensor]:
        if layout not in self._crop_functions:
            self._crop_functions[layout] = self._capture_function(self._create_crop_function(layout))
        return self._name_outputs(self._crop_functions[layout]([images]))

    def _create_crop_function(self, layout: CropLayout) -> TensorFunction:
        op_graph = self.op_graph
        if self._device.type == "cuda" and self._dtype != torch.float32:
            op_graph = fuse_convolution_activations(op_graph, self._dtype)
        # On a GPU, the small calls and copies of a shared prefix cost more than they save.
        prefix = select_shared_prefix(op_graph, layout) if self._device.type == "cpu" else SharedPrefix()
        head, tail = (Program(graph, self._device, self._dtype) for graph in prefix.split_graph(op_graph))
        return lambda inputs: tail([create_crop_batch(inputs[0], layout, prefix, lambda batch: head([batch])[0])])

    def _capture_function(self, function: TensorFunction) -> TensorFunction:
        """Return `function`, replayed as a CUDA graph if the device and all layers allow it."""
        is_capturable = all(op.node.layer.is_traceable and op.is_sample_independent for op in self.op_graph.ops)
        return CapturedFunction(function, self._device) if self._device.type == "cuda" and is_capturable else function

    def quantize_convolutions(self, calibration_inputs: Mapping[str, Tensor]) -> bool:
        with use_ieee_float32(self._device):
            return int8.quantize_convolutions(self.op_graph, lambda: self(calibration_inputs), self._dtype)

    def _name_outputs(self, tops: list[Tensor]) -> dict[str, Tensor]:
        return {name: top.float() for name, top in zip(self.op_graph.outputs, tops, strict=True)}
