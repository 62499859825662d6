"""The parameter update: gradient clipping, averaging over `iter_size`, weight decay and the update rule."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from caffe.blob import Blob
from caffe.core.parameters import LearnableParameter
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.update_rules import UPDATE_RULES, MatrixUpdateFunction, Scalar, add_scaled_tensor
from caffe.system.float32 import use_ieee_float32
from caffe.system.log import logger

# On a CPU the complete update runs on one block at a time, while the block stays in the cache. Every weight
# then crosses the memory bus once, as in a fused kernel, for any rule and with no compiler.
BLOCK_SIZE_PER_THREAD = 1 << 18

MIN_FUSED_RATE = 1e-30  # its inverse must fit a float32
_PLAIN_FUSED_SGD: dict[str, Any] = {"fused": True, "lr": 1.0, "dampening": 0.0, "nesterov": False, "maximize": False}


@dataclass(frozen=True)
class _UpdateTerms:
    rate: Scalar
    bias_correction: Scalar
    decay: float
    gradient_scale: Scalar
    compute_matrix_update: MatrixUpdateFunction | None  # replaces the elementwise update; needs the complete blob


class Updater:
    def __init__(self, settings: pb.SolverParameter, learnables: list[LearnableParameter]) -> None:
        self.settings = settings
        self.learnables = learnables
        self.rule = UPDATE_RULES[settings.type]
        # In solverstate order: the first history blob of every parameter, then the second of every parameter.
        self.history = [Blob(param.blob.shape) for _ in range(self.rule.history_count) for param in learnables]
        self.matmul_dtype = torch.float32  # follows the precision of the run

    def compute_gradient_norm(self, device: torch.device) -> Tensor:
        """Return the L2 norm of all diffs, or 0 if the solver does not clip them."""
        blobs = [param.blob for param in self.learnables if not param.blob.gradient.is_zero]
        if self.settings.clip_gradients < 0 or not blobs:
            return torch.zeros((), device=device)
        norms = [torch.linalg.vector_norm(blob.read_diff(device), dtype=torch.float32) for blob in blobs]
        return torch.linalg.vector_norm(torch.stack(norms).double()).float()

    def log_clipping(self, gradient_norm: float) -> None:
        if 0 <= (limit := self.settings.clip_gradients) < gradient_norm:
            logger.info(
                f"Gradient clipping: scaling down gradients (L2 norm {gradient_norm:g} > {limit:g}) "
                f"by scale factor {limit / gradient_norm:g}"
            )

    def apply_update(
        self, rate: Scalar, bias_correction: Scalar, gradient_norm: Scalar, device: torch.device, store_updates: bool
    ) -> None:
        """Update all parameters on `device` with the learning `rate` and Adam's `bias_correction`.

        `gradient_norm` determines the clipping factor. If `store_updates` is true, the diffs then hold the updates, as
        in pycaffe; otherwise they are cleared.
        """
        scale = self._get_clipping_factor(gradient_norm) / self.settings.iter_size
        for index, learnable in enumerate(self.learnables):
            spec = learnable.spec
            if not spec.lr_mult:
                learnable.blob.gradient.clear()
                continue
            terms = _UpdateTerms(
                rate=rate if spec.lr_mult == 1 else rate * spec.lr_mult,
                bias_correction=bias_correction,
                decay=self.settings.weight_decay * spec.decay_mult,
                gradient_scale=scale,
                compute_matrix_update=self.rule.compute_matrix_update if learnable.is_matrix else None,
            )
            self._update_blob(learnable.blob, self.history[index :: len(self.learnables)], terms, device, store_updates)

    def _get_clipping_factor(self, gradient_norm: Scalar) -> Scalar:
        if (limit := self.settings.clip_gradients) < 0:
            return 1
        if isinstance(gradient_norm, Tensor):
            return torch.where(gradient_norm > limit, limit / gradient_norm, 1)
        return limit / gradient_norm if gradient_norm > limit else 1

    def _update_blob(
        self, blob: Blob, history_blobs: list[Blob], terms: _UpdateTerms, device: torch.device, store_updates: bool
    ) -> None:
        weights = blob.read(device)
        gradient = match_layout(weights, blob.read_diff(device))
        history = [match_layout(weights, history_blob.read(device)) for history_blob in history_blobs]
        bfloat16_copy = blob.values.bfloat16_copy
        if bfloat16_copy is not None and bfloat16_copy.stride() != weights.stride():
            bfloat16_copy = None  # it was created for a layer that shares the weights in another shape
        updates = torch.empty_like(weights) if store_updates else None
        is_single_block = terms.compute_matrix_update or device.type != "cpu" or isinstance(terms.rate, Tensor)
        size = BLOCK_SIZE_PER_THREAD * torch.get_num_threads()
        blocks = (slice(start, start + size) for start in range(0, weights.numel(), size))
        for block in [None] if is_single_block else blocks:
            weight_block = _select_block(weights, block)
            gradient_block = _select_block(gradient, block).to(torch.float32, copy=True)
            history_block = [_select_block(tensor, block) for tensor in history]
            update = self._update_block(weight_block, gradient_block, history_block, terms)
            if bfloat16_copy is not None:
                _select_block(bfloat16_copy, block).copy_(weight_block)
            if updates is not None:
                _select_block(updates, block).copy_(update)
        for target, tensor in zip([blob, *history_blobs], [weights, *history], strict=True):
            target.write(tensor)
        blob.values.bfloat16_copy = bfloat16_copy
        if updates is None:
            blob.gradient.clear()
        else:
            blob.gradient.write(updates)

    def _update_block(self, weights: Tensor, gradient: Tensor, history: list[Tensor], terms: _UpdateTerms) -> Tensor:
        """Update `weights` and `history` in place from `gradient` and `terms`; return the subtracted update."""
        settings = self.settings
        is_l2 = settings.regularization_type == "L2"
        is_plain_sgd = settings.type == "SGD" and is_l2 and settings.momentum > 0
        if is_plain_sgd and isinstance(terms.rate, float) and terms.rate * terms.gradient_scale > MIN_FUSED_RATE:
            # With the rate folded into the gradient and the decay, PyTorch's fused SGD equals Caffe's.
            divisor = weights.new_full((), 1 / float(terms.rate * terms.gradient_scale))
            options = {"weight_decay": terms.rate * terms.decay, "momentum": settings.momentum, **_PLAIN_FUSED_SGD}
            sgd([weights], [gradient], list(history), grad_scale=divisor, **options)
            return history[0]
        if isinstance(terms.gradient_scale, Tensor) or terms.gradient_scale != 1:
            gradient.mul_(terms.gradient_scale)
        if terms.decay and not self.rule.has_decoupled_decay:
            gradient.add_(weights if is_l2 else weights.sign(), alpha=terms.decay)
        if terms.compute_matrix_update:
            with use_ieee_float32(gradient.device):
                update = terms.compute_matrix_update(gradient, history, terms.rate, settings, self.matmul_dtype)
        else:
            update = self.rule.compute_update(gradient, history, terms.rate * terms.bias_correction, settings)
        if terms.decay and self.rule.has_decoupled_decay:
            add_scaled_tensor(update, weights if is_l2 else weights.sign(), terms.rate * terms.decay)
        weights.sub_(update)
        return update


def match_layout(reference: Tensor, tensor: Tensor) -> Tensor:
    """Return `tensor`, copied if its strides are not those of `reference`."""
    if tensor.stride() == reference.stride():
        return tensor
    return torch.empty_like(reference, dtype=tensor.dtype).copy_(tensor)


def _select_block(tensor: Tensor, block: slice | None) -> Tensor:
    """Return the slice `block` of the dense `tensor` in memory order, or `tensor` itself if `block` is None."""
    return tensor if block is None else tensor.as_strided((tensor.numel(),), (1,))[block]
