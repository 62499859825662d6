"""Solver options for the data layers of the training net: random sampling and GPU-resident records."""

import gc

import torch

from caffe.core.graph import Graph
from caffe.errors import CaffeError, add_error_location
from caffe.layer_types.data import Data, ImageDataLayer
from caffe.layer_types.prefetching import PrefetchingDataLayer
from caffe.layer_types.validation import require_choice
from caffe.system.log import logger

RESIDENT_MEMORY_FRACTION = 0.6  # of the GPU memory that training leaves free


def configure_sampling(graph: Graph, sampling: str | None) -> None:
    """Apply `sampling`, the value of a solver's `# sampling:` directive, to the data layer of `graph`."""
    if sampling is not None:
        require_choice("sampling", sampling, ["random"])
        layers = [node.layer for node in graph.nodes if isinstance(node.layer, PrefetchingDataLayer)]
        if len(layers) != 1 or not isinstance(layers[0], Data):  # several layers would sample different records
            layer_types = [layer.type for layer in layers]
            raise CaffeError(f"`# sampling: random` requires exactly one Data layer; the train net has {layer_types}")
        layers[0].uses_random_sampling = True
        logger.info("Training records are sampled at random, with replacement.")


def load_data_onto_device(graph: Graph, device: torch.device, pass_count: int, reserved_bytes: int) -> None:
    """Upload to `device` each database and image list of `graph` that `pass_count` passes read completely.

    At least `reserved_bytes` of device memory remain free.
    """
    gc.collect()  # an earlier solver may still hold its data
    torch.cuda.empty_cache()
    free_bytes = RESIDENT_MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] - reserved_bytes)
    for node in graph.nodes:
        layer = node.layer
        if isinstance(layer, ImageDataLayer) and pass_count * layer.batch_size >= layer.image_count:
            with add_error_location(node.location):
                used_bytes = layer.load_onto_device(device, free_bytes)
            free_bytes -= used_bytes
            if used_bytes:
                logger.info(f"Loaded {layer.source} onto {device}: {used_bytes / 2**20:,.0f} MiB.")
