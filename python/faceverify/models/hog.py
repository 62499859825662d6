"""The HOG net, in stock Caffe layers. It is an extension of the Siamese paper, and requires no training.

fc6 is a histogram of oriented gradients (Dalal and Triggs, 2005) and a colour map. fc7 is a whitening projection.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from caffe.formats.fingerprints import UNKNOWN_DATA
from caffe.layer_types.augment import LUMA_WEIGHTS
from caffe.net import Net
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import write_text
from caffe.system.log import suppress_info_logs
from faceverify.config import Preprocessing
from faceverify.metric_learning.projection import Projection
from faceverify.models.builder import format_deploy_directives, format_prototxt, get_prototxt_name
from faceverify.models.siamese_config import LARGE_CROP_SIZE
from faceverify.models.siamese_layers import BRANCHES, SiameseBuilder
from faceverify.preprocessing.metadata import LABEL_FREE, encode_data_notes

NAME = "gradients"
INPUT_SIZE = 104
BACKGROUND_COLUMNS = 12  # discarded on each side
BIN_COUNT = 12
CELL_SIZE = 8
# Luma, red - green and yellow - blue. With these gains they have about a fifth of the variance of fc6.
COLOR_MATRIX = np.array([LUMA_WEIGHTS, (0, -1, 1), (-1, 0.5, 0.5)]) * [[0.1], [0.5], [0.5]]


def write_hog_net(
    directory: Path, preprocessing: Preprocessing, projection: Projection | None, fingerprints: bytes = UNKNOWN_DATA
) -> tuple[Path, Path]:
    """Write the deploy prototxt and the weights of the HOG net.

    Parameters
    ----------
    directory : Path
    preprocessing : Preprocessing
        Recorded in both files, with `stored_size` set to LARGE_CROP_SIZE.
    projection : Projection or None
        The weights of fc7. With None, only fc6 is meaningful.
    fingerprints : bytes
        Fingerprints of the images that `projection` was fitted on.

    Returns
    -------
    deploy_path, weights_path : Path
    """
    preprocessing = replace(preprocessing, stored_size=LARGE_CROP_SIZE)
    deploy_path = directory / get_prototxt_name(NAME, "deploy")
    weights_path = directory / f"{NAME}.caffemodel"
    builder = SiameseBuilder(pb.NetParameter(name=NAME), is_training=False)
    output_size = len(projection.matrix) if projection else 1
    builder.add_cosine_head([_add_branch(builder, branch, output_size) for branch in BRANCHES])
    write_text(deploy_path, format_prototxt(builder.net, format_deploy_directives(preprocessing)))
    with suppress_info_logs():
        net = Net(deploy_path, pb.TEST)
    angles = 2 * np.pi * np.arange(BIN_COUNT) / BIN_COUNT
    net.params["along"][0].data[...] = _build_derivative_filters(angles) * np.tan(2 * np.pi / BIN_COUNT)
    net.params["across"][0].data[...] = _build_derivative_filters(angles + np.pi / 2)
    net.params["colours"][0].data[...] = COLOR_MATRIX[..., None, None]
    if projection:
        net.params["fc7"][0].data[...] = projection.matrix
        net.params["fc7"][1].data[...] = -projection.matrix @ projection.mean
    net.graph.data_notes = encode_data_notes(preprocessing, LABEL_FREE)
    net.graph.data_fingerprints = (fingerprints,)
    net.save(weights_path)
    return deploy_path, weights_path


def _build_derivative_filters(angles: np.ndarray) -> np.ndarray:
    """Return a 3x3 BGR filter for the directional derivative of luma at each of `angles`."""
    x_derivative = np.outer([0, 1, 0], [-1, 0, 1])
    filters = np.multiply.outer(np.cos(angles), x_derivative) + np.multiply.outer(np.sin(angles), x_derivative.T)
    return filters[:, None] * np.reshape(LUMA_WEIGHTS, (3, 1, 1))


def _add_branch(builder: SiameseBuilder, branch: str, output_size: int) -> str:
    def add_layer(name: str, layer_type: str, *bottoms: str, **fields: object) -> str:
        return builder.add_layer(name + branch, layer_type, list(bottoms), None, **fields)

    def add_convolution(name: str, bottom: str, channel_count: int, kernel_size: int) -> str:
        settings = pb.ConvolutionParameter(
            num_output=channel_count, kernel_size=[kernel_size], pad=[kernel_size // 2], bias_term=False
        )
        return add_layer(name, "Convolution", bottom, convolution_param=settings, param=[pb.ParamSpec(name=name)])

    def add_average_pooling(name: str, bottom: str, kernel_size: int, stride: int) -> str:
        settings = pb.PoolingParameter(pool=pb.PoolingParameter.AVE, kernel_size=kernel_size, stride=stride)
        return add_layer(name, "Pooling", bottom, pooling_param=settings)

    shape = pb.BlobShape(dim=[1, 3, INPUT_SIZE, INPUT_SIZE])
    image = add_layer("data", "Input", input_param=pb.InputParameter(shape=[shape]))
    left, face, right = slices = [name + branch for name in ("left", "face", "right")]
    slice_points = pb.SliceParameter(axis=3, slice_point=[BACKGROUND_COLUMNS, INPUT_SIZE - BACKGROUND_COLUMNS])
    builder.net.layer.add(name=f"columns{branch}", type="Slice", bottom=[image], top=slices, slice_param=slice_points)
    builder.net.layer.add(name=f"silence{branch}", type="Silence", bottom=[left, right])

    # A bin's response is largest at its own orientation, and 0 at the orientations of the adjacent bins.
    parallel = add_convolution("along", face, BIN_COUNT, 3)
    perpendicular = add_layer("aside", "AbsVal", add_convolution("across", face, BIN_COUNT, 3))
    top = add_layer("votes", "Eltwise", parallel, perpendicular, eltwise_param=pb.EltwiseParameter(coeff=[1, -1]))
    square_root = pb.PowerParameter(power=0.5)
    top = add_layer("damped", "Power", builder.add_relu(top), power_param=square_root)
    top = add_average_pooling("cells", top, CELL_SIZE, CELL_SIZE)
    top = add_layer("roots", "Power", add_average_pooling("blocks", top, 2, 1), power_param=square_root)
    window_size = 2 * BIN_COUNT - 1  # covers all bins from any bin, so the LRN is an L2 normalisation
    l2_norm = pb.LRNParameter(local_size=window_size, alpha=window_size, beta=0.5, k=1e-4)
    histograms = add_layer("histograms", "Flatten", add_layer("unit_blocks", "LRN", top, lrn_param=l2_norm))

    cell_means = add_average_pooling("means", face, CELL_SIZE, CELL_SIZE)
    color_map = add_layer("colour_map", "Flatten", add_convolution("colours", cell_means, len(COLOR_MATRIX), 1))
    fc6 = add_layer("fc6", "Concat", histograms, color_map)
    shared_params = [pb.ParamSpec(name=f"fc7_{index}") for index in (0, 1)]
    settings = pb.InnerProductParameter(num_output=output_size)
    return add_layer("fc7", "InnerProduct", fc6, inner_product_param=settings, param=shared_params)
