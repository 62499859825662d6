"""Learning-rate policies."""

import copy
from collections.abc import Callable

import numpy as np

from caffe.errors import CaffeError
from caffe.proto import caffe_pb2 as pb
from caffe.system.log import logger

MAX_RATE = 1e30  # beyond it, lr_mult could overflow float32

# Each policy maps the solver settings, the iteration and the number of completed decay steps to a factor of base_lr.
POLICIES: dict[str, Callable[[pb.SolverParameter, int, int], float]] = {
    "fixed": lambda settings, iteration, step: 1,
    "step": lambda settings, iteration, step: np.power(settings.gamma, step),
    "multistep": lambda settings, iteration, step: np.power(settings.gamma, step),
    "exp": lambda settings, iteration, step: np.power(settings.gamma, iteration),
    "inv": lambda settings, iteration, step: np.power(1 + settings.gamma * iteration, -settings.power),
    "poly": lambda settings, iteration, step: np.power(1 - iteration / settings.max_iter, settings.power),
    "sigmoid": lambda settings, iteration, step: 1 / (1 + np.exp(-settings.gamma * (iteration - settings.stepsize))),
    # Not in BVLC Caffe.
    "cosine": lambda settings, iteration, step: (1 + np.cos(np.pi * iteration / settings.max_iter)) / 2,
}


class LearningRateSchedule:
    def __init__(self, settings: pb.SolverParameter) -> None:
        self.settings = settings
        self.current_step = 0
        self._unlogged_steps: dict[int, int] = {}  # by iteration

    def log_step(self, iteration: int) -> None:
        """Log the multistep decay at `iteration`, if any. Caffe writes this line after the iteration's loss."""
        if step := self._unlogged_steps.pop(iteration, None):
            logger.info(f"MultiStep Status: Iteration {iteration}, step = {step}")

    def peek_rate(self, iteration: int) -> float:
        """Return what `compute_rate` would return for `iteration`, without advancing the schedule."""
        return copy.deepcopy(self).compute_rate(iteration)

    def compute_rate(self, iteration: int) -> float:
        """Return the learning rate of `iteration`. As in Caffe, each call advances multistep by at most one step."""
        settings = self.settings
        if settings.lr_policy == "step":
            self.current_step = iteration // settings.stepsize
        elif settings.lr_policy == "multistep":
            remaining_steps = settings.stepvalue[self.current_step :]
            if remaining_steps and iteration >= remaining_steps[0]:
                self.current_step += 1
                self._unlogged_steps[iteration] = self.current_step
        with np.errstate(all="ignore"):  # the sigmoid overflows to a rate of 0
            rate = float(settings.base_lr * POLICIES[settings.lr_policy](settings, iteration, self.current_step))
        if not abs(rate) <= MAX_RATE:
            problem = f'lr_policy "{settings.lr_policy}": the learning rate is {rate:g} at iteration {iteration}'
            raise CaffeError(f"{problem}; expected a magnitude of at most {MAX_RATE:g}")
        return rate * min(1, (iteration + 1) / (settings.warmup_iter or 1))
