"""The captured executor: forward, backward, clipping and update as one function without host synchronization."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from caffe.errors import CaffeError, summarize_error
from caffe.executors.fused import FastExecutor, GradientCallback
from caffe.executors.inspecting import InspectingExecutor
from caffe.solvers.tracing import Outputs, State, TracedStep
from caffe.solvers.updater import Updater, match_layout
from caffe.system import runtime
from caffe.system.cuda_graphs import WARM_UP_CALLS, record_cuda_graph
from caffe.system.float32 import use_ieee_float32
from caffe.system.log import logger
from caffe.system.memory_format import to_channels_last

type Executor = FastExecutor | InspectingExecutor

MAX_PENDING_ITERATIONS = 100  # bounds how late a NaN or an invalid label is reported when `display` is rare
# Compilation removes kernel launches and passes over memory. These estimate its cost and its gains on an H100.
COMPILE_SECONDS = 60
SAVED_SECONDS_PER_OPERATOR = 1.5e-6
SAVED_SECONDS_PER_ELEMENT = 4e-12


class CapturedStep:
    """Enqueues training iterations on the device. `collect_results` returns their results and raises their errors.

    On CUDA the traced step is replayed as a CUDA graph. Its batches and random numbers are those of the fast executor.
    """

    def __init__(self, executor: FastExecutor, updater: Updater, should_compile: bool | None) -> None:
        """Trace one training step of `executor` and `updater`.

        `should_compile` selects compilation; None compiles only if `max_iter` amortizes the compilation time.
        """
        self._executor = executor
        self._updater = updater
        self._device = executor.device
        self._blobs = [*(learnable.blob for learnable in updater.learnables), *updater.history]
        self._state = self._create_state()
        self._scalars = torch.zeros(2, device=self._device)
        self._traced = TracedStep(executor.graph, self._run_step, self._blobs, self._state, self._scalars)
        self.is_compiled = self._is_compilation_profitable() if should_compile is None else should_compile
        self._function: Callable[..., tuple[Tensor, Outputs]] = self._traced.function
        self._replay: Callable[[], tuple[Tensor, Outputs]] = self._call_function
        self._pending: dict[int, Tensor] = {}
        self._submitted_count = 0
        self.outputs: Outputs = {}  # of the last iteration

    @property
    def name(self) -> str:
        return "compiled" if self.is_compiled else "captured"

    @property
    def is_full(self) -> bool:
        return len(self._pending) >= MAX_PENDING_ITERATIONS

    def submit_iteration(self, iteration: int, rate: float, bias_correction: float) -> None:
        """Enqueue `iteration` with the learning `rate` and Adam's `bias_correction`.

        No other code may access the net's parameters until `collect_results` is called.
        """
        if not self._pending:
            self._state.copy_from_blobs(self._blobs)
        self._set_inputs(self._traced.produce_inputs())
        for scalar, value in zip(self._scalars, (rate, bias_correction), strict=True):
            scalar.fill_(value)
        with use_ieee_float32(self._device), torch.no_grad():
            if self._submitted_count == WARM_UP_CALLS and self._device.type == "cuda":
                self._replay = record_cuda_graph(self._call_function, self._device, "The step") or self._replay
            should_compile = self.is_compiled and not self._submitted_count
            report, self.outputs = self._run_compiled_step() if should_compile else self._replay()
        self._pending[iteration] = report.clone()
        self._submitted_count += 1
        graph = self._executor.graph
        graph.set_pass_count(graph.nodes[0].pass_count + self._updater.settings.iter_size)

    def collect_results(self) -> Iterator[tuple[int, float, float]]:
        """Wait for the enqueued iterations, and yield (iteration, loss, gradient norm) for each, in order.

        Raises CaffeError on reaching an iteration in which a label or an index was out of range.
        """
        if not self._pending:
            return
        pending, self._pending = self._pending, {}
        self._state.bind_blobs(self._blobs)  # increments the blobs' versions
        reports = torch.stack(list(pending.values())).tolist()
        for iteration, (loss, gradient_norm, *checks) in zip(pending, reports, strict=True):
            for format_error, has_failed, value in zip(self._traced.checks, checks[::2], checks[1::2], strict=True):
                if has_failed:
                    raise CaffeError(format_error(value))
            yield iteration, loss, gradient_norm

    def _create_state(self) -> State:
        weights = [to_channels_last(param.blob.read(self._device)).clone() for param in self._updater.learnables]
        history = [
            match_layout(weights[index % len(weights)], blob.read(self._device)).clone()
            for index, blob in enumerate(self._updater.history)
        ]
        bfloat16_memories = {blob.values for blob in self._executor.get_bfloat16_blobs()}
        dtype = runtime.PRECISIONS[self._executor.precision]
        bfloat16_indices = [index for index, blob in enumerate(self._blobs) if blob.values in bfloat16_memories]
        state = State([*weights, *history], {index: weights[index].to(dtype) for index in bfloat16_indices})
        state.bind_blobs(self._blobs)
        return state

    def _run_step(self, rate: Tensor, bias_correction: Tensor) -> tuple[Tensor, Tensor, Outputs]:
        loss, outputs = accumulate_gradients(self._executor, self._updater.settings.iter_size)
        gradient_norm = self._updater.compute_gradient_norm(self._device)
        self._updater.apply_update(rate, bias_correction, gradient_norm, self._device, store_updates=False)
        return loss, gradient_norm, outputs

    def _is_compilation_profitable(self) -> bool:
        """Return whether the estimated time saved over `max_iter` iterations exceeds COMPILE_SECONDS.

        The estimate uses only the net and the solver settings, not timings, so that seeded runs are reproducible.
        """
        graph = self._executor.graph
        settings = self._updater.settings
        activation_count = sum(blob.count for blob in graph.blobs.values()) * settings.iter_size
        element_count = activation_count + 5 * graph.parameters.element_count
        operator_count = len(self._traced.function.graph.nodes)
        saved_seconds = element_count * SAVED_SECONDS_PER_ELEMENT + operator_count * SAVED_SECONDS_PER_OPERATOR
        return settings.max_iter * saved_seconds > COMPILE_SECONDS

    def _set_inputs(self, inputs: list[list[Tensor]]) -> None:
        """Copy `inputs` into the traced input tensors, because a CUDA graph reads fixed addresses."""
        for targets, sources in zip(self._traced.inputs, inputs, strict=True):
            for target, source in zip(targets, sources, strict=True):
                if target.shape != source.shape or target.dtype != source.dtype:
                    raise InputChangedError(f"a batch is {_format_type(source)}; expected {_format_type(target)}")
                target.copy_(source)

    def _call_function(self) -> tuple[Tensor, Outputs]:
        return self._function(self._state.values, self._state.bfloat16_copies, self._traced.inputs, self._scalars)

    def _run_compiled_step(self) -> tuple[Tensor, Outputs]:
        logger.info("Compiling the training step. The result is cached, so later runs of this net start sooner.")
        torch.compiler.reset()
        self._function = torch.compile(self._traced.function, fullgraph=True, dynamic=False)
        try:
            return self._call_function()
        except torch._dynamo.exc.TorchDynamoException as error:  # raised before any weight has changed
            logger.warning(f"The step runs without compilation, which failed: {summarize_error(error)}")
            self._function = self._traced.function
            self.is_compiled = False
            return self._call_function()


class InputChangedError(Exception):
    """The shape or dtype of a batch differs from that of the traced input."""


def accumulate_gradients(
    executor: Executor, pass_count: int, on_gradient: GradientCallback | None = None
) -> tuple[Tensor, Outputs]:
    """Run `pass_count` forward and backward passes on `executor`; return the mean loss and the last outputs.

    A FastExecutor calls `on_gradient` in the last pass.
    """
    passes = [executor.run(backward=True) for _ in range(pass_count - 1)]
    if isinstance(executor, FastExecutor):
        passes.append(executor.run(backward=True, on_gradient=on_gradient))
    else:
        passes.append(executor.run(backward=True))
    return torch.stack([loss for loss, _ in passes]).mean(), passes[-1][1]


def _format_type(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}"
