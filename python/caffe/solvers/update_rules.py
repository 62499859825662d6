"""The update rules of the solver types.

Caffe's momentum history includes the learning rate, so PyTorch's optimizers cannot be used.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from caffe.proto import caffe_pb2 as pb

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5  # move all but tiny singular values near 1
ADAM_UPDATE_RMS = 0.2  # the root mean square of Adam's updates, divided by the learning rate

type Scalar = float | Tensor  # a traced step stores values that change between iterations on the device
type History = Sequence[Tensor]
type Settings = pb.SolverParameter
# Computes the value to subtract from the weights. It modifies the history, and may overwrite the gradient.
type UpdateFunction = Callable[[Tensor, History, Scalar, Settings], Tensor]
# The same for a complete weight matrix; the last argument is the dtype of its matrix products.
type MatrixUpdateFunction = Callable[[Tensor, History, Scalar, Settings, torch.dtype], Tensor]


@dataclass(frozen=True)
class UpdateRule:
    compute_update: UpdateFunction
    history_count: int = 1
    supports_momentum: bool = True
    has_decoupled_decay: bool = False  # weight decay bypasses the history (Loshchilov and Hutter, 2019)
    compute_matrix_update: MatrixUpdateFunction | None = None  # replaces `compute_update` for hidden weight matrices

    def get_bias_correction(self, settings: Settings, iteration: int) -> float:
        """Return Adam's bias correction of the learning rate at `iteration`, or 1 for the other rules."""
        if self.compute_update is not _compute_adam_update:
            return 1
        return math.sqrt(1 - settings.momentum2 ** (iteration + 1)) / (1 - settings.momentum ** (iteration + 1))


def add_scaled_tensor(target: Tensor, term: Tensor, factor: Scalar) -> Tensor:
    """Add `factor * term` to `target`, in place."""
    return target.addcmul_(term, factor) if isinstance(factor, Tensor) else target.add_(term, alpha=factor)


def _update_mean_square(mean_square: Tensor, values: Tensor, decay: float) -> Tensor:
    return mean_square.mul_(decay).addcmul_(values, values, value=1 - decay)


def _compute_sgd_update(gradient: Tensor, history: History, rate: Scalar, settings: Settings) -> Tensor:
    return add_scaled_tensor(history[0].mul_(settings.momentum), gradient, rate)


def _compute_nesterov_update(gradient: Tensor, history: History, rate: Scalar, settings: Settings) -> Tensor:
    velocity = _compute_sgd_update(gradient, history, rate, settings)
    return gradient.mul_(rate).add_(velocity, alpha=settings.momentum)  # equals (1 + m) h - m h_old


def _compute_adagrad_update(gradient: Tensor, history: History, rate: Scalar, settings: Settings) -> Tensor:
    return gradient.div_(history[0].addcmul_(gradient, gradient).sqrt().add_(settings.delta)).mul_(rate)


def _compute_rmsprop_update(gradient: Tensor, history: History, rate: Scalar, settings: Settings) -> Tensor:
    mean_square = _update_mean_square(history[0], gradient, settings.rms_decay)
    return gradient.div_(mean_square.sqrt().add_(settings.delta)).mul_(rate)


def _compute_adadelta_update(gradient: Tensor, history: History, rate: Scalar, settings: Settings) -> Tensor:
    mean_square = _update_mean_square(history[0], gradient, settings.momentum)
    gradient.mul_((history[1] + settings.delta).div_(mean_square + settings.delta).sqrt_())
    _update_mean_square(history[1], gradient, settings.momentum)
    return gradient.mul_(rate)


def _compute_adam_update(gradient: Tensor, history: History, rate: Scalar, settings: Settings) -> Tensor:
    mean = history[0].lerp_(gradient, 1 - settings.momentum)
    mean_square = _update_mean_square(history[1], gradient, settings.momentum2)
    return mean_square.sqrt().add_(settings.delta).reciprocal_().mul_(mean).mul_(rate)


def _compute_muon_update(
    gradient: Tensor, history: History, rate: Scalar, settings: Settings, dtype: torch.dtype
) -> Tensor:
    """Return Muon's update for `gradient`: the momentum in `history`, orthogonalized (Jordan et al., 2024).

    The matrix products use `dtype`. The result is scaled so that `rate` has the same range as for AdamW (Liu et al.,
    2025).
    """
    direction = gradient.lerp_(history[0].lerp_(gradient, 1 - settings.momentum), settings.momentum).movedim(1, -1)
    matrix = direction.flatten(1)  # one row per output; a view, because convolution weights are channels-last
    is_wide = matrix.shape[0] <= matrix.shape[1]
    x = matrix if is_wide else matrix.T
    x = (x / x.norm().clamp(min=1e-7)).to(dtype)
    # Rounding errors grow with every iteration on one Gram matrix, so bfloat16 needs a new one each time.
    reuses_gram = dtype == torch.float32 and x.shape[1] > 2 * x.shape[0]
    for iteration_count in [NEWTON_SCHULZ_ITERATIONS] if reuses_gram else [1] * NEWTON_SCHULZ_ITERATIONS:
        x = _apply_newton_schulz(x, iteration_count)
    orthogonal = (x if is_wide else x.T).reshape(direction.shape).movedim(-1, 1)
    return orthogonal.to(gradient.dtype) * (rate * ADAM_UPDATE_RMS * math.sqrt(max(matrix.shape)))


def _apply_newton_schulz(matrix: Tensor, iteration_count: int) -> Tensor:
    """Return the wide `matrix` after `iteration_count` Newton-Schulz iterations.

    Each iteration multiplies by a polynomial of the small Gram matrix, so `matrix` takes part in only two products.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    gram = matrix @ matrix.T
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    product = factor = torch.addmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
    for _ in range(iteration_count - 1):
        gram = factor @ gram @ factor
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        product = factor @ product
    return product @ matrix


_ADAMW = UpdateRule(_compute_adam_update, history_count=2, has_decoupled_decay=True)
UPDATE_RULES = {
    "SGD": UpdateRule(_compute_sgd_update),
    "Nesterov": UpdateRule(_compute_nesterov_update),
    "AdaGrad": UpdateRule(_compute_adagrad_update, supports_momentum=False),
    "RMSProp": UpdateRule(_compute_rmsprop_update, supports_momentum=False),
    "AdaDelta": UpdateRule(_compute_adadelta_update, history_count=2),
    "Adam": UpdateRule(_compute_adam_update, history_count=2),
    "AdamW": _ADAMW,
    "Muon": replace(_ADAMW, compute_matrix_update=_compute_muon_update),
}
