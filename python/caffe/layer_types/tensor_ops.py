"""Tensor operations that several layers share: label conversion and surrogate gradients."""

import torch
from torch import Tensor

from caffe.errors import CaffeError
from caffe.layer_types.base import active_tracer


def convert_to_indices(
    labels: Tensor, class_count: int, ignore_label: int | None = None, value_name: str = "label", remedy: str = ""
) -> Tensor:
    """Return `labels` truncated to integer indices, as in Caffe.

    Raises CaffeError for a value that is outside [0, `class_count`) and differs from `ignore_label`. `value_name` is
    the term for a value in the error message, and `remedy` replaces its advice about classes.
    """
    indices = labels.long()
    if torch.compiler.is_compiling():  # an exported graph cannot raise
        return indices

    def format_error(invalid_value: float) -> str:
        advice = f"Classes are numbered from 0; the class count ({class_count}) must exceed the largest {value_name}"
        return f"{value_name} {invalid_value:.10g} is outside the range 0 to {class_count - 1}. {remedy or advice}"

    is_invalid = (indices < 0) | (indices >= class_count) | labels.isnan()
    if ignore_label is not None:
        is_invalid = is_invalid & (indices != ignore_label)
    if tracer := active_tracer.get():
        tracer.defer_check(labels, is_invalid, format_error)
        return torch.where(is_invalid, 0, indices)  # an invalid index would abort the CUDA context before the check
    if is_invalid.any():
        raise CaffeError(format_error(labels[is_invalid][0].item()))
    return indices


def substitute_gradient(output: Tensor, surrogate: Tensor) -> Tensor:
    """Return `output` with the gradient of `surrogate`, for layers whose Caffe gradient is not their derivative."""
    return output.detach() + (surrogate - surrogate.detach()) if surrogate.requires_grad else output


def constrain_weights(weights: Tensor, constrained: Tensor, is_stored: bool) -> Tensor:
    """Return `constrained` with the gradient of the parameter `weights`, for projected gradient descent.

    If `is_stored`, the parameter itself is overwritten, as in the forks.
    """
    if not is_stored:
        return substitute_gradient(constrained, weights)
    weights.detach().copy_(constrained)
    return weights
