"""Layers of face recognition models. Layers from Caffe forks reproduce the forks' gradients, even inexact ones."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe.layer_types.base import Layer, Parameter, Pass, PrecisionPolicy, Shapes, Tensors, register, require
from caffe.layer_types.fillers import get_filler
from caffe.layer_types.tensor_ops import convert_to_indices, substitute_gradient
from caffe.layer_types.validation import normalize_axis, require_axis_count, require_field, require_positive
from caffe.proto import caffe_pb2 as pb

_NORMFACE_EPS = 1e-6


@register
class Normalize(Layer):
    """Normalization layer: SSD's variant if `norm_param` is set, and otherwise NormFace's variant.

    In NormFace's variant, the optional second top holds the norms.
    """

    top_count_range = (1, 2)

    def setup(self) -> None:
        self.is_ssd = self.spec.HasField("norm_param")
        if self.is_ssd:
            require(not self.spec.HasField("normalize_param"), "set norm_param or normalize_param, not both")
            require(len(self.spec.top) == 1, "the layer has 2 tops; expected 1 with norm_param")
        settings = self.spec.normalize_param
        require_field(settings, "normalize_type", settings.normalize_type in ("L1", "L2"), "'L1' or 'L2'")

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 2, 4)
        if self.is_ssd:
            return bottoms
        shape = (*bottoms[0], 1, 1)[:4]
        return [shape, (shape[0], 1, *shape[2:])][: len(self.spec.top)]

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        settings = self.spec.norm_param
        filler = get_filler(settings, "scale_filler", value=1)
        return [Parameter(() if settings.channel_shared else bottoms[0][1:2], filler)] if self.is_ssd else []

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [self._normalize_ssd(bottoms[0], params[0])] if self.is_ssd else self._normalize_normface(bottoms[0])

    def _normalize_ssd(self, bottom: Tensor, scale: Tensor) -> Tensor:
        settings = self.spec.norm_param
        scale = scale.reshape(-1, *[1] * (bottom.ndim - 2))
        axes = list(range(1, bottom.ndim if settings.across_spatial else 2))
        # The fork applies the scale to the bottom's gradient; the exact derivative applies it to the top's.
        bottom = substitute_gradient(bottom, bottom * scale.detach())
        normalized = bottom * (bottom.square().sum(axes, keepdim=True) + settings.eps).rsqrt()
        top = normalized.detach() * scale
        needs_gradient = top.requires_grad or bottom.requires_grad
        return substitute_gradient(top, top + normalized) if needs_gradient else normalized * scale

    def _normalize_normface(self, bottom: Tensor) -> Tensors:
        settings = self.spec.normalize_param
        bottom = bottom.reshape((*bottom.shape, 1, 1)[:4])
        if settings.normalize_type == "L1":
            norm = bottom.abs().sum(1, keepdim=True) + _NORMFACE_EPS
        else:
            norm = (bottom.square().sum(1, keepdim=True) + _NORMFACE_EPS).sqrt()
        return [bottom / norm, norm if settings.bp_norm else norm.detach()][: len(self.spec.top)]


class _ClassHead(Layer):
    """Base class of the layers whose bottoms are features and labels, and that learn one vector per class."""

    bottom_count_range = (2, 2)
    label_bottoms = (1,)
    settings: pb.CenterLossParameter | pb.MarginInnerProductParameter | pb.CosineMarginParameter

    def shapes(self, bottoms: Shapes) -> Shapes:
        features, labels = bottoms
        require_positive(self.settings, "num_output")
        self.axis = normalize_axis(self.settings.axis, features)
        sample_count = math.prod(features[: self.axis])
        require(math.prod(labels) == sample_count, f"the labels have shape {labels}; expected {sample_count} labels")
        self.weight_shape = self.settings.num_output, math.prod(features[self.axis :])
        return [(*features[: self.axis], self.settings.num_output)]

    def _flatten_bottoms(self, bottoms: Tensors) -> tuple[Tensor, Tensor]:
        labels = convert_to_indices(bottoms[1].flatten(), self.settings.num_output)
        return bottoms[0].reshape(-1, self.weight_shape[1]), labels


class _CenterDistance(torch.autograd.Function):
    """Autograd function of the center loss (Wen et al., 2016, equations 2 to 4).

    The diff of the centers is the update of equation 4, not a derivative, and is independent of the loss weight.
    """

    @staticmethod
    def forward(context: Any, features: Tensor, centers: Tensor, labels: Tensor) -> Tensor:
        offsets = features - centers[labels]
        context.save_for_backward(offsets, labels)
        context.class_count = len(centers)
        return offsets.square().sum() / (2 * len(features))

    @staticmethod
    def backward(context: Any, loss_weight: Tensor) -> tuple[Tensor, Tensor, None]:
        offsets, labels = context.saved_tensors
        class_sizes = (labels[:, None] == labels).sum(1, keepdim=True)
        center_diff = offsets.new_zeros(context.class_count, offsets.shape[1])
        center_diff.index_add_(0, labels, offsets / -(class_sizes + 1))
        return offsets * (loss_weight / len(offsets)), center_diff, None


@register
class CenterLoss(_ClassHead):
    """Centre loss (Wen et al., 2016), from the caffe-face fork."""

    is_loss = True

    def setup(self) -> None:
        self.settings = self.spec.center_loss_param

    def shapes(self, bottoms: Shapes) -> Shapes:
        super().shapes(bottoms)
        return [()]

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        return [Parameter(self.weight_shape, self.spec.center_loss_param.center_filler)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        features, labels = self._flatten_bottoms(bottoms)
        return [_CenterDistance.apply(features, params[0], labels)]


@register
class MarginInnerProduct(_ClassHead):
    """Angular-margin scores from the SphereFace fork, with all four margin types. The second top holds lambda."""

    top_count_range = (1, 2)

    def setup(self) -> None:
        self.settings = self.spec.margin_inner_product_param
        self.margin = self.settings.type + 1

    def shapes(self, bottoms: Shapes) -> Shapes:
        return [*super().shapes(bottoms), (1,)][: len(self.spec.top)]

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        return [Parameter(self.weight_shape, self.spec.margin_inner_product_param.weight_filler)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        (weights,) = params
        features, labels = self._flatten_bottoms(bottoms)
        annealing_lambda = context.compute_scalar(self._get_lambda)
        F.normalize(weights.detach(), out=weights.detach())  # modifies the stored weights, as the fork does
        scores = F.linear(features, weights)
        if self.margin > 1:
            penalty = self._compute_penalty(features, weights.detach()[labels]) / (1 + annealing_lambda)
            scores = scores.scatter_add(1, labels[:, None], penalty)
        top = scores.reshape(*bottoms[0].shape[: self.axis], -1)
        return [top, annealing_lambda.reshape(1)][: len(self.spec.top)]

    def _get_lambda(self, pass_index: int) -> float:
        settings = self.spec.margin_inner_product_param
        pass_count = settings.iteration + pass_index + 1
        return max(settings.base * (1 + settings.gamma * pass_count) ** -settings.power, settings.lambda_min)

    def _compute_penalty(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return |x| (psi(angle) - cos(angle)) for each row x of `features` (Liu et al., 2017, equation 7).

        The angle is between x and its class weights in `targets`, which receive no gradient.
        """
        margin = self.margin
        x = features.detach()
        norm = x.norm(dim=1, keepdim=True).clamp(min=1e-12)
        target_scores = (features * targets).sum(1, keepdim=True)
        cosine = (target_scores.detach() / norm).clamp(-1, 1)
        sector = (cosine.acos() * margin / math.pi).floor().clamp(max=margin - 1)
        sign = 1 - 2 * (sector % 2)
        psi = sign * torch.special.chebyshev_polynomial_t(cosine, margin) - 2 * sector
        # The derivative is a sum of the target and of x; the fork scales its two coefficients to unit length.
        target_factor = sign * margin * torch.special.chebyshev_polynomial_u(cosine, margin - 1)
        x_factor = (psi - cosine * target_factor) / norm
        gradient = (target_factor * targets + x_factor * x) / torch.hypot(target_factor, x_factor)
        return substitute_gradient(norm * psi, (features * gradient).sum(1, keepdim=True)) - target_scores


@register
class CosineMargin(_ClassHead):
    """CosFace scores (Wang et al., 2018) for SoftmaxWithLoss, without the margin in TEST. Not in BVLC Caffe."""

    precision_policy = PrecisionPolicy.REDUCED

    def setup(self) -> None:
        self.settings = self.spec.cosine_margin_param

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        # The default is random, because a zero vector has no direction.
        return [Parameter(self.weight_shape, get_filler(self.settings, "weight_filler", type="gaussian", std=0.01))]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.spec.cosine_margin_param
        features, labels = self._flatten_bottoms(bottoms)
        cosines = F.linear(F.normalize(features), F.normalize(params[0])).float()
        if self.training:
            margin = context.compute_scalar(lambda index: settings.margin * min(1, (index + 1) / (settings.ramp or 1)))
            cosines = cosines.scatter_add(1, labels[:, None], -margin.to(cosines).expand(len(labels), 1))
        return [(cosines * settings.scale).reshape(*bottoms[0].shape[: self.axis], -1)]
