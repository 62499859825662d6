"""NormFace's contrastive and triplet losses (Wang et al., 2017, section 4), which compare samples with class agents.

Their first bottom holds each sample's distance to each class's agent, as InnerDistance computes it.
"""

import torch
from torch import Tensor

from caffe.layer_types.base import Pass, Shapes, Tensors, register
from caffe.layer_types.face_margins import LabeledScores
from caffe.layer_types.tensor_ops import substitute_gradient


class _AgentLoss(LabeledScores):
    """Base class. The optional second top holds a positive and a negative statistic, and propagates no gradient."""

    top_count_range = (1, 2)
    is_loss = True

    def shapes(self, bottoms: Shapes) -> Shapes:
        self.require_one_label_per_sample(bottoms)
        return [(), (2,)][: len(self.spec.top)]

    def compute_terms(self, distances: Tensor, positives: Tensor, is_negative: Tensor) -> Tensors:
        """Return the summed loss, and the sums of the positive and the negative statistic.

        `positives` is the column of the `distances` to the true classes, and `is_negative` marks the others.
        """
        raise NotImplementedError

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        distances, labels = self.flatten_bottoms(bottoms)
        sample_count, class_count = distances.shape
        is_negative = torch.arange(class_count, device=labels.device) != labels
        loss, positive_sum, negative_sum = self.compute_terms(distances, distances.gather(1, labels), is_negative)
        statistics = torch.stack([positive_sum, negative_sum / (class_count - 1)]).detach()
        return [loss / sample_count, statistics / sample_count][: len(self.spec.top)]


def _keep_row_maxima(losses: Tensor) -> Tensor:
    """Return `losses` with all but the first maximum of each row set to 0."""
    return losses * (torch.arange(losses.shape[1], device=losses.device) == losses.argmax(1, keepdim=True))


@register
class GeneralContrastiveLoss(_AgentLoss):
    """Penalises a positive distance above `positive_margin`, and each negative distance below `negative_margin`.

    The statistics are the mean excess and the mean shortfall.
    """

    def compute_terms(self, distances: Tensor, positives: Tensor, is_negative: Tensor) -> Tensors:
        settings = self.spec.general_contrastive_loss_param
        excess = (positives - settings.positive_margin).relu()
        is_inlier = positives < settings.positive_outlier_thresh
        excess = substitute_gradient(excess.clamp(max=settings.positive_outlier_thresh), excess * is_inlier)
        shortfalls = (settings.negative_margin - distances).relu() * is_negative
        losses = (-distances).exp() * (shortfalls > 0) if settings.exp_negative_weight else shortfalls
        losses = _keep_row_maxima(losses) if settings.max_negative_only else losses
        loss = settings.positive_weight * excess.sum() + settings.negative_weight * losses.sum()
        return loss, excess.sum(), shortfalls.sum()


@register
class GeneralTripletLoss(_AgentLoss):
    """Penalises each negative distance that exceeds the positive distance by less than `margin`.

    The statistics are the mean positive and negative distance. As in the fork, the positive distance's gradient is
    `positive_weight` however many triplets are active, and with `add_center_loss` even if none is.
    """

    def compute_terms(self, distances: Tensor, positives: Tensor, is_negative: Tensor) -> Tensors:
        settings = self.spec.general_triplet_loss_param
        losses = (positives.detach() + settings.margin - distances).relu() * is_negative
        losses = _keep_row_maxima(losses) if settings.hardest_only else losses
        is_pulled = (losses > 0).any(1, keepdim=True) | settings.add_center_loss
        if settings.positive_first:
            is_distant = positives > settings.positive_upper_bound
            losses, is_pulled = losses * ~is_distant, is_pulled | is_distant
        loss = settings.negative_weight * losses.sum()
        loss = substitute_gradient(loss, loss + settings.positive_weight * (positives * is_pulled).sum())
        return loss, positives.sum(), (distances * is_negative).sum()
