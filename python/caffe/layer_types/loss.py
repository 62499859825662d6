"""Loss layers and Accuracy."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe.blob import Shape
from caffe.formats.arrays import blob_to_array
from caffe.formats.binary import read_message
from caffe.layer_types.base import Layer, Pass, Shapes, Tensors, register, require
from caffe.layer_types.tensor_ops import convert_to_indices, substitute_gradient
from caffe.layer_types.validation import normalize_axis, require_axis_count, require_field, require_standard_softmax
from caffe.proto import caffe_pb2 as pb

MAX_SOFTMAX_LOSS = -math.log(torch.finfo(torch.float32).tiny)  # 87.3365
MIN_PROBABILITY = 1e-20  # in the multinomial and infogain losses


class Loss(Layer):
    bottom_count_range = (2, 2)
    is_loss = True
    label_bottoms: tuple[int, ...] = (1,)

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 1)
        require(bottoms[0][:1] == bottoms[1][:1], f"the bottom shapes are {list(bottoms)}; expected equal batch sizes")
        return [()]


class _ElementwiseLoss(Loss):
    def shapes(self, bottoms: Shapes) -> Shapes:
        has_equal_sizes = math.prod(bottoms[0]) == math.prod(bottoms[1])
        require(has_equal_sizes, f"the bottoms differ in size: {list(bottoms)}; expected equal element counts")
        return super().shapes(bottoms)


def _require_label_count(shape: Shape, label_count: int) -> None:
    require(math.prod(shape) == label_count, f"the labels have shape {shape}; expected {label_count} labels")


def _get_class_axis(axis: int, bottoms: Shapes) -> int:
    """Return `axis` as a non-negative index into the score shape `bottoms[0]`.

    Raises CaffeError unless the label shape `bottoms[1]` has one element per score vector.
    """
    axis = normalize_axis(axis, bottoms[0])
    _require_label_count(bottoms[1], math.prod(bottoms[0][:axis] + bottoms[0][axis + 1 :]))
    return axis


def _get_ignore_label(settings: pb.LossParameter | pb.AccuracyParameter) -> int | None:
    return settings.ignore_label if settings.HasField("ignore_label") else None


def _reshape_bottoms(bottoms: Tensors, axis: int, ignore_label: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scores, the labels and the validity mask of `bottoms`, reshaped around the class `axis`.

    The scores have shape (outer, classes, inner), and the others (outer, 1, inner). The mask is false where the label
    equals `ignore_label`.
    """
    shape = bottoms[0].shape
    scores = bottoms[0].reshape(math.prod(shape[:axis]), shape[axis], -1)
    labels = convert_to_indices(bottoms[1], shape[axis], ignore_label).reshape(len(scores), 1, -1)
    is_valid = labels != (-1 if ignore_label is None else ignore_label)
    return scores, labels * is_valid, is_valid


def _reduce_losses(losses: Tensor, is_valid: Tensor, settings: pb.LossParameter, default_mode: int) -> Tensor:
    """Return the sum of `losses` where `is_valid`, divided according to the normalization mode of `settings`.

    `default_mode` applies if `settings` specifies no mode.
    """
    mode = default_mode
    if settings.HasField("normalization"):
        mode = settings.normalization
    elif settings.HasField("normalize"):
        mode = settings.VALID if settings.normalize else settings.BATCH_SIZE
    total = torch.where(is_valid, losses, 0).sum()
    if mode == settings.VALID:
        return total / is_valid.sum().clamp(min=1)
    divisor = losses.numel() if mode == settings.FULL else len(losses) if mode == settings.BATCH_SIZE else 1
    return total / max(1, divisor)


@register
class SoftmaxWithLoss(Loss):
    top_count_range = (1, 2)  # the second holds the probabilities

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_standard_softmax(self.spec.softmax_param)
        self.axis = _get_class_axis(self.spec.softmax_param.axis, bottoms)
        return [(), bottoms[0]] if len(self.spec.top) == 2 else [()]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.spec.loss_param
        scores, labels, is_valid = _reshape_bottoms(bottoms, self.axis, _get_ignore_label(settings))
        losses = -scores.squeeze(2).log_softmax(1).view_as(scores).gather(1, labels)  # fastest over the last axis
        losses = substitute_gradient(losses.clamp(max=MAX_SOFTMAX_LOSS), losses)
        loss = _reduce_losses(losses, is_valid, settings, settings.VALID)
        return [loss, bottoms[0].detach().softmax(self.axis)] if len(self.spec.top) == 2 else [loss]


@register
class SigmoidCrossEntropyLoss(_ElementwiseLoss):
    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.spec.loss_param
        targets = bottoms[1].reshape(bottoms[0].shape)
        ignore_label = _get_ignore_label(settings)
        is_valid = torch.ones_like(targets).bool() if ignore_label is None else targets.long() != ignore_label
        losses = F.binary_cross_entropy_with_logits(bottoms[0], targets, reduction="none")
        return [_reduce_losses(losses, is_valid, settings, settings.BATCH_SIZE)]


@register
class EuclideanLoss(_ElementwiseLoss):
    label_bottoms = ()

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        a, b = bottoms
        return [(a - b.reshape(a.shape)).square().sum() / (2 * len(a))]


@register
class ContrastiveLoss(_ElementwiseLoss):
    bottom_count_range = (3, 3)
    label_bottoms = (2,)

    def shapes(self, bottoms: Shapes) -> Shapes:
        require(math.prod(bottoms[0][2:]) == 1, f"the first bottom has shape {bottoms[0]}; expected a batch of vectors")
        tops = super().shapes(bottoms)
        _require_label_count(bottoms[2], bottoms[0][0])
        return tops

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.spec.contrastive_loss_param
        count = len(bottoms[0])
        squared_distance = (bottoms[0].reshape(count, -1) - bottoms[1].reshape(count, -1)).square().sum(1)
        if settings.legacy_version:
            dissimilar_loss = F.relu(settings.margin - squared_distance)
        else:
            distance = squared_distance.detach().sqrt()
            violation = F.relu(settings.margin - distance)
            dissimilar_loss = substitute_gradient(violation.square(), -violation / (distance + 1e-4) * squared_distance)
        return [torch.where(bottoms[2].flatten().long() != 0, squared_distance, dissimilar_loss).sum() / (2 * count)]


class _SingleLabelLoss(Loss):
    def shapes(self, bottoms: Shapes) -> Shapes:
        tops = super().shapes(bottoms)
        _require_label_count(bottoms[1], bottoms[0][0])
        return tops


@register
class HingeLoss(_SingleLabelLoss):
    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.spec.hinge_loss_param
        scores = bottoms[0].reshape(len(bottoms[0]), -1)
        is_label = F.one_hot(convert_to_indices(bottoms[1].flatten(), scores.shape[1]), scores.shape[1]).bool()
        violations = F.relu(1 + torch.where(is_label, -scores, scores))
        return [(violations.square() if settings.norm == settings.L2 else violations).sum() / len(scores)]


@register
class MultinomialLogisticLoss(_SingleLabelLoss):
    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        probabilities = bottoms[0].reshape(len(bottoms[0]), -1)
        likelihoods = probabilities.gather(1, convert_to_indices(bottoms[1].reshape(-1, 1), probabilities.shape[1]))
        return [-substitute_gradient(likelihoods.clamp(min=MIN_PROBABILITY), likelihoods).log().mean()]


@register
class InfogainLoss(Loss):
    """Information gain loss. As in Caffe 1.0, the first bottom holds scores, not probabilities."""

    bottom_count_range = (2, 3)
    label_bottoms = (1, 2)

    def setup(self) -> None:
        source = self.spec.infogain_loss_param.source
        if len(self.spec.bottom) == 2:
            require(source, "the infogain matrix is missing; set source or add a third bottom")
            self.matrix = torch.from_numpy(blob_to_array(read_message(source, pb.BlobProto(), "a blob")))

    def shapes(self, bottoms: Shapes) -> Shapes:
        self.axis = _get_class_axis(self.spec.infogain_loss_param.axis, bottoms[:2])
        count = bottoms[0][self.axis]
        shape = bottoms[2] if len(bottoms) == 3 else tuple(self.matrix.shape)
        require(math.prod(shape) == count**2, f"the infogain matrix has shape {shape}; expected ({count}, {count})")
        return [()]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.spec.loss_param
        scores, labels, is_valid = _reshape_bottoms(bottoms, self.axis, _get_ignore_label(settings))
        if len(bottoms) == 2:
            self.matrix = self.matrix.to(scores.device)  # once, as a CUDA graph cannot copy from the host
        matrix = bottoms[2] if len(bottoms) == 3 else self.matrix.to(scores)
        gains = matrix.reshape(scores.shape[1], -1)[labels[:, 0]].mT
        log_probabilities = scores.log_softmax(1)
        losses = -gains * substitute_gradient(log_probabilities.clamp(min=math.log(MIN_PROBABILITY)), log_probabilities)
        return [_reduce_losses(losses.sum(1, keepdim=True), is_valid, settings, settings.VALID)]


@register
class Accuracy(Layer):
    """Top-k accuracy. As in Caffe 1.0, ties resolve to the highest class index."""

    bottom_count_range = (2, 2)
    top_count_range = (1, 2)  # the second holds each class's accuracy
    label_bottoms = (0, 1)

    def shapes(self, bottoms: Shapes) -> Shapes:
        settings = self.spec.accuracy_param
        self.axis = _get_class_axis(settings.axis, bottoms)
        class_count = bottoms[0][self.axis]
        require_field(settings, "top_k", settings.top_k <= class_count, f"at most the class count, {class_count}")
        return [(), (class_count,)][: len(self.spec.top)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.spec.accuracy_param
        scores, labels, is_valid = _reshape_bottoms(bottoms, self.axis, _get_ignore_label(settings))
        scores = -scores if settings.min_is_better else scores
        label_scores = scores.gather(1, labels)
        classes = torch.arange(scores.shape[1], device=scores.device)[:, None]
        # Count the classes that rank no higher than the label, so that a NaN score is never correct.
        ranks_lower = (scores < label_scores) | ((scores == label_scores) & (classes <= labels))
        is_correct = (len(classes) - ranks_lower.sum(1, keepdim=True) < settings.top_k) & is_valid
        tops = [is_correct.sum() / is_valid.sum()]
        if len(self.spec.top) == 2:
            is_member = (labels == classes) & is_valid
            tops.append((is_member & is_correct).sum((0, 2)) / is_member.sum((0, 2)).clamp(min=1))
        return tops
