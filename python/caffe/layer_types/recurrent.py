"""The recurrent layers of Donahue et al. (2015): LSTM, RNN, and LSTMUnit, which is one step of an LSTM."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe.blob import Shape
from caffe.layer_types.base import Layer, Parameter, Pass, Shapes, Tensors, active_tracer, register, require
from caffe.layer_types.validation import require_axis_count, require_positive

# PyTorch's fused LSTM saves a fixed time per step and stream, but each call reorders the weights.
MIN_FUSED_STEP_COUNT = 8
MAX_FUSED_WEIGHTS_PER_ROW = 1 << 14  # a row is one step of one stream


def _require_shape(description: str, shape: Shape, expected: Shape) -> None:
    require(shape == expected, f"{description} has shape {shape}; expected {expected}")


class RecurrentLayer(Layer):
    """Base class of the layers that process T time steps of N streams.

    The bottoms are the input (T, N, ...), the continuation indicators (T, N), an optional static input (N, ...) and,
    with `expose_hidden`, the initial states (1, N, num_output). An indicator of 0 starts a new sequence. Without
    `expose_hidden`, a pass starts from the final states of the previous one. As in Caffe, no gradient flows through
    the initial or the final states.
    """

    state_count: ClassVar[int]
    gate_count: ClassVar[int]

    def setup(self) -> None:
        settings = self.settings = self.spec.recurrent_param
        require_positive(settings, "num_output")
        exposed_count = self.state_count if settings.expose_hidden else 0
        self._input_count = len(self.spec.bottom) - exposed_count
        require(
            self._input_count in (2, 3) and len(self.spec.top) == 1 + exposed_count,
            f"the layer has {len(self.spec.bottom)} bottoms and {len(self.spec.top)} top(s); with expose_hidden: "
            f"{str(settings.expose_hidden).lower()}, expected {2 + exposed_count} or {3 + exposed_count} bottoms and "
            f"{1 + exposed_count} top(s)",
        )
        self.has_static_input = self._input_count == 3
        self.label_bottoms = (1, *range(self._input_count, len(self.spec.bottom)))
        self.is_traceable = settings.expose_hidden
        self._states_by_pass: dict[int, Tensors] = {}  # the initial states of the last pass and of the next one

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 2)
        step_count, stream_count = bottoms[0][:2]
        require(step_count, f"bottom 0 has shape {bottoms[0]}; expected at least 1 time step")
        _require_shape("bottom 1 (the continuation indicators)", bottoms[1], (step_count, stream_count))
        if self.has_static_input:
            _require_shape("bottom 2 (the static input)", bottoms[2], (stream_count, *bottoms[2][1:]))
        state_shapes = bottoms[self._input_count :]
        for index, shape in enumerate(state_shapes, self._input_count):
            _require_shape(f"bottom {index} (an initial state)", shape, (1, stream_count, self.settings.num_output))
        return [(step_count, stream_count, self.settings.num_output), *state_shapes]

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        settings = self.settings
        row_count = self.gate_count * settings.num_output
        static_sizes = [math.prod(bottoms[2][1:])] if self.has_static_input else []
        input_weight, *other_weights = (
            Parameter((row_count, column_count), settings.weight_filler)
            for column_count in (math.prod(bottoms[0][2:]), *static_sizes, settings.num_output)
        )
        return [input_weight, Parameter((row_count,), settings.bias_filler), *other_weights]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        if self.settings.expose_hidden:
            output, states = self.run_steps(bottoms, params, [state[0] for state in bottoms[self._input_count :]])
            return [output, *(state.detach()[None] for state in states)]
        initial_states = self._get_initial_states(bottoms[0], context.index)
        output, states = self.run_steps(bottoms, params, initial_states)
        if not torch.compiler.is_exporting():
            final_states = [state.detach().clone() for state in states]
            self._states_by_pass = {context.index: initial_states, context.index + 1: final_states}
        return [output]

    def _get_initial_states(self, inputs: Tensor, pass_index: int) -> Tensors:
        """Return the states at the start of pass `pass_index`; zeros if the previous pass had other streams or none."""
        shape = (inputs.shape[1], self.settings.num_output)
        states = self._states_by_pass.get(pass_index)
        if states and states[0].shape == shape:
            return [state.to(inputs) for state in states]
        return [inputs.new_zeros(shape)] * self.state_count

    def update_states(self, gates: Tensor, indicators: Tensor, states: Tensors) -> Tensors:
        """Return the states after one step, h first, given the `gates` before activation and the previous `states`."""
        raise NotImplementedError

    def run_steps(self, bottoms: Tensors, params: Tensors, states: Tensors) -> tuple[Tensor, Tensors]:
        """Return the output (T, N, num_output) and the final states, given the initial `states` (N, num_output)."""
        projections = F.linear(_flatten_features(bottoms[0], 2), params[0], params[1])
        if self.has_static_input:
            projections = projections + F.linear(_flatten_features(bottoms[2], 1), params[2])
        hidden_weight = params[self._input_count]
        hidden_inputs: list[Tensor] = []
        if hidden_weight.requires_grad:
            projections = _HiddenWeightGradient.apply(projections, hidden_weight, hidden_inputs)
        transposed_weight = hidden_weight.detach().T
        outputs = []
        for projection, indicators in zip(projections, bottoms[1][..., None], strict=True):
            hidden = states[0] * indicators
            hidden_inputs.append(hidden.detach())
            states = self.update_states(torch.addmm(projection, hidden, transposed_weight), indicators, states)
            outputs.append(states[0])
        return torch.stack(outputs), states


class _HiddenWeightGradient(torch.autograd.Function):
    """The identity on `projections`, whose backward pass gives the recurrent `weight` its gradient in one product.

    Autograd would compute and add one product per step. The caller appends each step's operand to `hidden_inputs`.
    """

    @staticmethod
    def forward(ctx: Any, projections: Tensor, weight: Tensor, hidden_inputs: list[Tensor]) -> Tensor:
        ctx.hidden_inputs = hidden_inputs
        return projections.view_as(projections)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gate_gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gate_gradients, gate_gradients.flatten(0, 1).T @ torch.cat(ctx.hidden_inputs), None


def _flatten_features(tensor: Tensor, axis: int) -> Tensor:
    return tensor.unsqueeze(-1).flatten(axis)  # a tensor with only `axis` axes has one feature


@register
class RNN(RecurrentLayer):
    """h = tanh(W_hh h + W_xh x + b_h), with the output tanh(W_ho h + b_o)."""

    bottom_count_range = (2, 4)
    top_count_range = (1, 2)
    state_count = 1
    gate_count = 1

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        _, bias, *_, hidden_weight = parameters = super().parameters(bottoms)
        return [*parameters, hidden_weight, bias]  # W_ho and b_o have the shapes and the fillers of W_hh and b_h

    def run_steps(self, bottoms: Tensors, params: Tensors, states: Tensors) -> tuple[Tensor, Tensors]:
        hidden_steps, states = super().run_steps(bottoms, params, states)
        return F.linear(hidden_steps, *params[-2:]).tanh(), states

    def update_states(self, gates: Tensor, indicators: Tensor, states: Tensors) -> Tensors:
        return [gates.tanh()]


@register
class LSTM(RecurrentLayer):
    """An LSTM without peepholes. Its states are h and c, and its gates are ordered input, forget, output, cell."""

    bottom_count_range = (2, 5)
    top_count_range = (1, 3)
    state_count = 2
    gate_count = 4

    def run_steps(self, bottoms: Tensors, params: Tensors, states: Tensors) -> tuple[Tensor, Tensors]:
        if self._should_fuse(bottoms[1], params):
            return _run_fused_lstm(bottoms, params, states)
        return super().run_steps(bottoms, params, states)

    def update_states(self, gates: Tensor, indicators: Tensor, states: Tensors) -> Tensors:
        return _update_cell(states[1] * indicators, gates)[::-1]

    def _should_fuse(self, indicators: Tensor, params: Tensors) -> bool:
        """Return whether the fused kernel is faster, and applicable: no sequence starts after the first step."""
        if self.has_static_input or not indicators.is_cpu or active_tracer.get() or torch.compiler.is_exporting():
            return False
        is_amortized = sum(map(torch.numel, params)) <= MAX_FUSED_WEIGHTS_PER_ROW * indicators.numel()
        return is_amortized and len(indicators) >= MIN_FUSED_STEP_COUNT and bool((indicators[1:] == 1).all())


def _run_fused_lstm(bottoms: Tensors, params: Tensors, states: Tensors) -> tuple[Tensor, Tensors]:
    """Return the result of `LSTM.run_steps` for uninterrupted sequences, from PyTorch's fused kernel."""
    input_weight, bias, hidden_weight = map(_swap_output_and_cell_gates, params)
    output, hidden, cell = torch.lstm(
        _flatten_features(bottoms[0], 2),
        [state * bottoms[1][:1, :, None] for state in states],
        [input_weight, hidden_weight, bias, torch.zeros_like(bias)],
        has_biases=True,
        num_layers=1,
        dropout=0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        batch_first=False,
    )
    return output, [hidden[0], cell[0]]


def _swap_output_and_cell_gates(parameter: Tensor) -> Tensor:
    input_rows, forget_rows, output_rows, cell_rows = parameter.chunk(4)
    return torch.cat([input_rows, forget_rows, cell_rows, output_rows])


def _update_cell(cell: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """Return the new cell state and the hidden state, given the previous `cell` and the `gates` before activation."""
    size = cell.shape[-1]
    sigmoid_gates, cell_gate = gates.split_with_sizes([3 * size, size], -1)
    input_gate, forget_gate, output_gate = sigmoid_gates.sigmoid().chunk(3, -1)
    cell = torch.addcmul(forget_gate * cell, input_gate, cell_gate.tanh())
    return cell, output_gate * cell.tanh()


@register
class LSTMUnit(Layer):
    """Maps the cell state (1, N, D), the gates (1, N, 4D) and the continuation indicators (1, N) to c and h."""

    bottom_count_range = (3, 3)
    top_count_range = (2, 2)
    label_bottoms = (2,)

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 3, 3)
        _, stream_count, size = bottoms[0]
        _require_shape("bottom 0 (the cell state)", bottoms[0], (1, stream_count, size))
        _require_shape("bottom 1 (the gates)", bottoms[1], (1, stream_count, 4 * size))
        _require_shape("bottom 2 (the continuation indicators)", bottoms[2], (1, stream_count))
        return [bottoms[0], bottoms[0]]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        cell, gates, indicators = bottoms
        return _update_cell(cell * indicators[..., None], gates)
