"""Loss and output logging, in BVLC Caffe's format, which `caffe.formats.log_parser` reads."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterator, Mapping

from torch import Tensor

from caffe.core.graph import Graph
from caffe.errors import CaffeError
from caffe.layer_types.loss import SoftmaxWithLoss
from caffe.proto import caffe_pb2 as pb
from caffe.system.log import logger

CHANCE_WINDOW = 1000  # iterations


def format_outputs(graph: Graph, outputs: Mapping[str, Tensor]) -> Iterator[str]:
    for name, output in outputs.items():
        weight = graph.loss_weights[name]
        for value in output.flatten().tolist():
            yield f"{name} = {value:g}" + (f" (* {weight:g} = {weight * value:g} loss)" if weight else "")


def log_outputs(phase_name: str, graph: Graph, outputs: Mapping[str, Tensor]) -> None:
    for index, line in enumerate(format_outputs(graph, outputs)):
        logger.info(f"    {phase_name} net output #{index}: {line}")


class LossMonitor:
    """Smooths the loss for the log, and detects divergence and a loss that stays at chance level."""

    def __init__(self, settings: pb.SolverParameter, graph: Graph, iteration: int) -> None:
        self._display_interval = settings.display
        self._recent_losses: deque[float] = deque(maxlen=settings.average_loss)
        self._last_display = iteration, time.perf_counter()
        self._chance_loss = _compute_chance_loss(graph)
        self._chance_iteration_count = 0  # consecutive iterations within 2% of the chance loss

    @property
    def smoothed_loss(self) -> float:
        return statistics.fmean(self._recent_losses)

    def reset_average(self) -> None:
        self._recent_losses.clear()

    def record_loss(self, loss: float, iteration: int) -> None:
        if not math.isfinite(loss):
            raise CaffeError(
                f"the loss is {'NaN' if math.isnan(loss) else 'infinite'} at iteration {iteration}, so training stops; "
                "earlier snapshots are intact. Check for a base_lr that is too high, unscaled pixel values, and NaN "
                "in the data"
            )
        self._recent_losses.append(loss)
        is_near_chance = abs(loss - self._chance_loss) < 0.02 * self._chance_loss
        self._chance_iteration_count = self._chance_iteration_count + 1 if is_near_chance else 0
        if self._chance_iteration_count == CHANCE_WINDOW:
            logger.warning(
                f"The loss has stayed near {self._chance_loss:.4g}, the chance level, for {CHANCE_WINDOW} iterations. "
                "If it does not decrease, check the weight fillers (deep nets need msra), base_lr and the labels."
            )

    def log_progress(self, iteration: int) -> None:
        last_iteration, last_time = self._last_display
        elapsed = time.perf_counter() - last_time
        self._last_display = iteration, last_time + elapsed
        speed = f"{(iteration - last_iteration) / elapsed:g} iter/s, {elapsed:g}s/{self._display_interval} iters"
        logger.info(f"Iteration {iteration} ({speed}), loss = {self.smoothed_loss:g}")


def _compute_chance_loss(graph: Graph) -> float:
    """Return the total softmax loss of `graph` for uniform predictions."""
    losses = [(node, node.layer.axis) for node in graph.nodes if isinstance(node.layer, SoftmaxWithLoss)]
    return sum(node.loss_weights[0] * math.log(graph.blobs[node.bottoms[0]].shape[axis]) for node, axis in losses)


class OutputAverager:
    """Accumulates the mean loss and the mean outputs over test batches."""

    def __init__(self) -> None:
        self._batch_count = 0
        self._loss_sum: Tensor | float = 0
        self._output_sums: dict[str, Tensor] = {}

    def add_batch(self, loss: Tensor, outputs: Mapping[str, Tensor]) -> None:
        for name, total in self._output_sums.items():
            if total.shape != outputs[name].shape:
                raise CaffeError(
                    f'cannot average output "{name}": its shape is {tuple(outputs[name].shape)}; expected '
                    f"{tuple(total.shape)}, as in earlier batches. Add a Silence layer to discard it"
                )
        self._batch_count += 1
        self._loss_sum = self._loss_sum + loss
        self._output_sums = {name: output + self._output_sums.get(name, 0) for name, output in outputs.items()}

    @property
    def loss(self) -> float:
        return float(self._loss_sum) / max(self._batch_count, 1)

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {name: total / self._batch_count for name, total in self._output_sums.items()}
