"""Lstm, ContinuationIndicator and CTCGreedyDecoder, from the forks of text detection and recognition nets."""

import torch
import torch.nn.functional as F

from caffe.layer_types.base import Layer, Parameter, Pass, Shapes, Tensors, register
from caffe.layer_types.recurrent import LSTM
from caffe.layer_types.validation import require_axis_count, require_field, require_positive
from caffe.proto import caffe_pb2 as pb

PADDING_LABEL = -1


@register
class Lstm(LSTM):
    """The LSTM of CTPN and caffe_ocr. Its only bottom is (T, N, features), and every pass starts from zero states.

    The parameters are the input weights, the recurrent weights and the bias.
    """

    bottom_count_range = top_count_range = (1, 1)

    def setup(self) -> None:
        settings = self.spec.lstm_param
        require_positive(settings, "num_output")
        is_clipped = self.training and settings.clipping_threshold > 0
        require_field(settings, "clipping_threshold", not is_clipped, "0 in TRAIN; use the solver's clip_gradients")
        self.settings = pb.RecurrentParameter(
            num_output=settings.num_output, weight_filler=settings.weight_filler, bias_filler=settings.bias_filler
        )
        self.has_static_input = False
        self._input_count = 2  # `forward` adds the continuation indicators

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 3, 3)
        return super().shapes([bottoms[0], bottoms[0][:2]])

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        input_weight, bias, hidden_weight = super().parameters(bottoms)
        return [input_weight, hidden_weight, bias]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        (x,) = bottoms
        input_weight, hidden_weight, bias = params
        states = [x.new_zeros(x.shape[1], self.settings.num_output)] * self.state_count
        output, _ = self.run_steps([x, x.new_ones(x.shape[:2])], [input_weight, bias, hidden_weight], states)
        return [output]


@register
class ContinuationIndicator(Layer):
    """The continuation indicators (`time_step`, `batch_size`) of sequences that all start at the first step."""

    bottom_count_range = (0, 0)

    def setup(self) -> None:
        settings = self.spec.continuation_indicator_param
        require_positive(settings, "time_step", "batch_size")
        self.top_shape = (settings.time_step, settings.batch_size)

    def shapes(self, bottoms: Shapes) -> Shapes:
        return [self.top_shape]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        step_indices = torch.arange(self.top_shape[0], device=context.device)
        return [(step_indices[:, None] > 0).float().repeat(1, self.top_shape[1])]


@register
class CTCGreedyDecoder(Layer):
    """Best-path decoding (Graves et al., 2006) of scores (T, N, classes) to labels (N, T, 1, 1), padded with -1."""

    label_bottoms = (0,)

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 3, 3)
        step_count, stream_count, class_count = bottoms[0]
        settings = self.spec.ctc_decoder_param
        require_field(settings, "blank_index", settings.blank_index < class_count, f"less than {class_count} classes")
        self.blank_index = settings.blank_index if settings.blank_index >= 0 else class_count - 1
        return [(stream_count, step_count, 1, 1)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        labels = bottoms[0].argmax(2).T
        is_kept = labels != self.blank_index
        if self.spec.ctc_decoder_param.ctc_merge_repeated:
            is_kept = is_kept & (labels != F.pad(labels, (1, 0), value=PADDING_LABEL)[:, :-1])
        # Kept labels move to the columns from 1 onwards, and the others to column 0, which is dropped.
        columns = is_kept.long().cumsum(1) * is_kept
        sequences = F.pad(torch.full_like(labels, PADDING_LABEL), (1, 0)).scatter(1, columns, labels)
        return [sequences[:, 1:, None, None].to(bottoms[0].dtype)]
