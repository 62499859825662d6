"""InnerProduct, InnerDistance and Embed."""

import math

import torch.nn.functional as F
from torch import Tensor

from caffe.layer_types.base import Layer, Parameter, Pass, PrecisionPolicy, Shapes, Tensors, register, require
from caffe.layer_types.fillers import describe_weight_and_bias
from caffe.layer_types.tensor_ops import constrain_weights, convert_to_indices
from caffe.layer_types.validation import normalize_axis, require_field, require_positive
from caffe.proto import caffe_pb2 as pb

_NORMFACE_EPS = 1e-6


class _RowComparison(Layer):
    """Base class of the layers that compare each flattened sample with each row of a weight matrix.

    From the NormFace fork: a second bottom replaces the weights, and `normalize` scales the rows of the stored
    weights to unit length before each pass. The gradient does not pass through that scaling.
    """

    bottom_count_range = (1, 2)
    settings: pb.InnerProductParameter | pb.InnerDistanceParameter

    def shapes(self, bottoms: Shapes) -> Shapes:
        self.axis = normalize_axis(self.settings.axis, bottoms[0])
        feature_count = math.prod(bottoms[0][self.axis :])
        if len(bottoms) == 1:
            require_positive(self.settings, "num_output")
            self.weight_shape = (self.settings.num_output, feature_count)
        else:
            is_matrix = len(bottoms[1]) > 1 and math.prod(bottoms[1][1:]) == feature_count
            require(is_matrix, f"the second bottom has shape {bottoms[1]}; expected (outputs, {feature_count})")
            self.weight_shape = (bottoms[1][0], feature_count)
        return [(*bottoms[0][: self.axis], self.weight_shape[0])]

    def _get_weights(self, bottoms: Tensors, params: Tensors) -> Tensor:
        if len(bottoms) == 2:
            return bottoms[1].flatten(1)
        if not self.settings.normalize:
            return params[0]
        rows = params[0].detach()
        unit_rows = rows * (rows.square().sum(1, keepdim=True) + _NORMFACE_EPS).rsqrt()
        return constrain_weights(params[0], unit_rows, self.training)


@register
class InnerProduct(_RowComparison):
    precision_policy = PrecisionPolicy.REDUCED
    settings: pb.InnerProductParameter

    def setup(self) -> None:
        settings = self.settings = self.spec.inner_product_param
        self.has_plain_weights = len(self.spec.bottom) == 1 and not settings.normalize
        require(self.has_plain_weights or not settings.transpose, "transpose excludes normalize and a second bottom")
        if settings.normalize:  # the stored weights are modified, not a bfloat16 copy
            self.precision_policy = PrecisionPolicy.FLOAT32

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        settings = self.settings
        if len(bottoms) == 2:
            return [Parameter(self.weight_shape[:1], settings.bias_filler)] if settings.bias_term else []
        return describe_weight_and_bias(settings, self.weight_shape[::-1] if settings.transpose else self.weight_shape)

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        weights = self._get_weights(bottoms, params)
        bias = params[-1] if self.settings.bias_term else None
        return [F.linear(bottoms[0].flatten(self.axis), weights.T if self.settings.transpose else weights, bias)]


@register
class InnerDistance(_RowComparison):
    """The squared Euclidean ("L2") or the Manhattan ("L1") distance to each row, from the NormFace fork."""

    settings: pb.InnerDistanceParameter

    def setup(self) -> None:
        settings = self.settings = self.spec.inner_distance_param
        require_field(settings, "distance_type", settings.distance_type in ("L1", "L2"), "'L1' or 'L2'")

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        return [Parameter(self.weight_shape, self.settings.weight_filler)] if len(bottoms) == 1 else []

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        features, weights = bottoms[0].flatten(self.axis), self._get_weights(bottoms, params)
        if self.settings.distance_type == "L1":
            return [(features[..., None, :] - weights).abs().sum(-1)]
        squared_norms = features.square().sum(-1, keepdim=True) + weights.square().sum(1)
        return [squared_norms - 2 * F.linear(features, weights)]


@register
class Embed(Layer):
    label_bottoms = (0,)

    def setup(self) -> None:
        self.settings = self.spec.embed_param
        require_positive(self.settings, "num_output", "input_dim")

    def shapes(self, bottoms: Shapes) -> Shapes:
        return [(*bottoms[0], self.settings.num_output)]

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        return describe_weight_and_bias(self.settings, (self.settings.input_dim, self.settings.num_output))

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        embeddings = F.embedding(convert_to_indices(bottoms[0], self.settings.input_dim, value_name="index"), params[0])
        return [embeddings + params[1] if self.settings.bias_term else embeddings]
