"""The margin layers of AM-Softmax and ArcFace, which lower the cosine of each sample's true class."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from caffe.layer_types.base import Layer, Pass, Shapes, Tensors, register, require
from caffe.layer_types.tensor_ops import convert_to_indices, substitute_gradient
from caffe.layer_types.validation import require_axis_count


class LabeledScores(Layer):
    """Base class of the layers whose bottoms are a value per sample and class, and a label per sample."""

    bottom_count_range = (2, 2)
    label_bottoms = (1,)

    def require_one_label_per_sample(self, bottoms: Shapes) -> None:
        scores, labels = bottoms
        require_axis_count(scores, 2)
        require(math.prod(labels) == scores[0], f"the labels have shape {labels}; expected {scores[0]} labels")

    def flatten_bottoms(self, bottoms: Tensors) -> tuple[Tensor, Tensor]:
        """Return the scores with the shape (samples, classes), and the labels as indices of shape (samples, 1)."""
        scores = bottoms[0].flatten(1)
        return scores, convert_to_indices(bottoms[1].reshape(-1, 1), scores.shape[1])


class _Margin(LabeledScores):
    def shapes(self, bottoms: Shapes) -> Shapes:
        self.require_one_label_per_sample(bottoms)
        return [bottoms[0], (1,)][: len(self.spec.top)]

    def _replace_true_cosines(self, bottoms: Tensors, apply_margin: Callable[[Tensor], Tensor]) -> Tensor:
        cosines, labels = self.flatten_bottoms(bottoms)
        return cosines.scatter(1, labels, apply_margin(cosines.gather(1, labels))).reshape(bottoms[0].shape)


@register
class LabelSpecificAdd(_Margin):
    """AM-Softmax (Wang et al., 2018): in TRAIN, adds `bias` to each true cosine that exceeds `-bias`.

    With `bias_base`, the bias follows a schedule over the passes. The optional second top holds it.
    """

    top_count_range = (1, 2)

    def _get_bias(self, pass_index: int) -> float:
        settings = self.spec.label_specific_add_param
        if not self.training:
            return 0
        if not settings.HasField("bias_base"):
            return settings.bias
        growth = (1 + settings.bias_gamma * (settings.iteration + pass_index)) ** settings.bias_power
        if isinstance(growth, complex):  # a negative base, which would be NaN in the fork
            growth = 0
        return min(max(settings.bias_base + growth - 1, settings.bias_min), settings.bias_max)

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        bias = context.compute_scalar(self._get_bias)
        if not self.training:  # test labels may be of other classes
            return [bottoms[0], bias.reshape(1)][: len(self.spec.top)]
        top = self._replace_true_cosines(bottoms, lambda cosines: cosines + bias * (cosines > -bias))
        return [top, bias.reshape(1)][: len(self.spec.top)]


def _compute_angular_margin(cosines: Tensor, factor: float, margin: float) -> Tensor:
    """Return cos(`factor` * angle + `margin`) for the angles of `cosines`.

    Where rounding makes a cosine reach -1 or 1, the derivative is infinite; the gradient passes unchanged there.
    """
    is_interior = cosines.abs() < 1
    interior = torch.cos(factor * torch.where(is_interior, cosines, 0).acos() + margin)
    boundary = torch.cos(factor * cosines.detach().clamp(-1, 1).acos() + margin)
    return torch.where(is_interior, interior, substitute_gradient(boundary, cosines))


@register
class CosinAddm(_Margin):
    """ArcFace (Deng et al., 2019): adds `m` to each true angle, in both phases.

    If the sum would exceed pi, it subtracts m * sin(m) from the cosine instead.
    """

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        margin = self.spec.cosin_add_m_param.m

        def apply_margin(cosines: Tensor) -> Tensor:
            is_monotonic = cosines > math.cos(math.pi - margin)
            fallback = cosines - margin * math.sin(margin)
            return torch.where(is_monotonic, _compute_angular_margin(cosines, 1, margin), fallback)

        return [self._replace_true_cosines(bottoms, apply_margin)]


@register
class CombinedMargin(_Margin):
    """Replaces each true cosine by cos(`m1` * angle + `m2`) - `m3` (Deng et al., 2019, equation 4), in both phases."""

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.spec.combined_margin_param

        def apply_margin(cosines: Tensor) -> Tensor:
            return _compute_angular_margin(cosines, settings.m1, settings.m2) - settings.m3

        return [self._replace_true_cosines(bottoms, apply_margin)]
