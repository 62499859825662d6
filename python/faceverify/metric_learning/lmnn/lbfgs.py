"""Preconditioned L-BFGS on a float32 matrix. Unlike in SciPy, the history persists across loss functions."""

from collections import deque
from collections.abc import Callable

import numpy as np

HISTORY_SIZE = 10
INITIAL_STEP_FRACTION = 0.1  # of the point's norm
SUFFICIENT_DECREASE = 1e-4  # Armijo's constant


class LBFGS:
    def __init__(self, preconditioner: np.ndarray) -> None:
        self.preconditioner = preconditioner
        self.history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=HISTORY_SIZE)

    def minimize_loss(
        self, evaluate_loss: Callable[[np.ndarray], tuple[float, np.ndarray]], point: np.ndarray, max_steps: int
    ) -> tuple[np.ndarray, int]:
        """Take up to `max_steps` steps from `point`, and return the last point and the step count.

        `evaluate_loss` returns the loss and its gradient at a point.
        """
        loss, gradient = evaluate_loss(point)
        step_count = 0
        while step_count < max_steps and gradient.any():
            step = self._compute_step(point, gradient)
            for _ in range(20):
                new_loss, new_gradient = evaluate_loss(point + step)
                slope = float(np.vdot(step, gradient))
                if new_loss < loss + SUFFICIENT_DECREASE * slope:
                    break
                # Backtrack to the minimum of the interpolating quadratic, clipped to [0.1, 0.5] of the step.
                step *= min(0.5, max(0.1, -slope / (2 * (new_loss - loss - slope) + 1e-30)))
            else:
                self.history.clear()
                break
            difference = new_gradient - gradient
            if (curvature := float(np.vdot(step, difference))) > 0:
                self.history.append((step, difference, curvature))
            point, loss, gradient = point + step, new_loss, new_gradient
            step_count += 1
        return point, step_count

    def _compute_step(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the quasi-Newton step at `point` for `gradient` (Nocedal and Wright, Algorithm 7.4)."""
        direction = -gradient
        coefficients = []
        for step, difference, curvature in reversed(self.history):
            coefficients.append(float(np.vdot(step, direction)) / curvature)
            direction -= coefficients[-1] * difference
        direction = direction @ self.preconditioner
        if self.history:
            _, difference, curvature = self.history[-1]
            direction *= curvature / float(np.vdot(difference, difference @ self.preconditioner))
        else:
            direction *= INITIAL_STEP_FRACTION * np.linalg.norm(point) / np.linalg.norm(direction.astype(np.float64))
        for (step, difference, curvature), coefficient in zip(self.history, reversed(coefficients), strict=True):
            direction += (coefficient - float(np.vdot(difference, direction)) / curvature) * step
        return direction
