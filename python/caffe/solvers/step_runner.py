"""Execution of training iterations, either eagerly or through a captured step."""

from collections.abc import Callable

from torch import Tensor

from caffe.errors import CaffeError, summarize_error
from caffe.executors.fused import FastExecutor
from caffe.proto import caffe_pb2 as pb
from caffe.solvers import distributed
from caffe.solvers.captured_step import CapturedStep, Executor, InputChangedError, accumulate_gradients
from caffe.solvers.lr_policy import LearningRateSchedule
from caffe.solvers.monitor import LossMonitor, log_outputs
from caffe.solvers.updater import Updater
from caffe.system import runtime
from caffe.system.log import logger

# The fields of SolverParameter whose values are constants of a captured step.
_TRACED_FIELDS = (
    "momentum",
    "momentum2",
    "delta",
    "rms_decay",
    "weight_decay",
    "regularization_type",
    "clip_gradients",
    "iter_size",
    "snapshot_diff",
)


class StepRunner:
    """Runs and logs training iterations. Execution is eager unless `set_executor` requests a captured step."""

    def __init__(self, settings: pb.SolverParameter, executor: Executor) -> None:
        self._settings = settings
        self.executor = executor
        self.updater = Updater(settings, executor.graph.parameters.learnables)
        self.schedule = LearningRateSchedule(settings)
        self.monitor = LossMonitor(settings, executor.graph, iteration=0)
        self.gradient_callbacks: list[Callable[[], object]] = []
        self.captured_step: CapturedStep | None = None
        self._capture_mode: str | None = None  # "auto", "captured" or "compiled"; None selects eager execution
        self._traced_settings: list[object] = []
        self._displayed_rates: dict[int, float] = {}  # has an entry if the current iteration is displayed

    def set_executor(self, executor: FastExecutor, mode: str) -> None:
        """Switch to `executor`. `mode` is "auto", "fast", "captured" or "compiled"; see `Solver.use_fast_executor`."""
        is_eager = mode == "fast" or (mode == "auto" and executor.device.type != "cuda")
        self._capture_mode = None if is_eager else mode
        self.captured_step = None
        self.executor = executor
        self.updater.matmul_dtype = runtime.PRECISIONS[executor.precision]

    @property
    def executor_name(self) -> str:
        """The executor that a resumed run should use."""
        return self.captured_step.name if self.captured_step else self._capture_mode or self.executor.name

    def restore_state(self, state: pb.SolverState) -> None:
        """Restore the learning-rate schedule and reset the loss monitor to the iteration of `state`."""
        self.schedule.current_step = state.current_step
        self.monitor = LossMonitor(self._settings, self.executor.graph, state.iter)
        self.captured_step = None  # it was traced with a different seed

    def run_iteration(self, iteration: int, is_displayed: bool) -> None:
        """Run or enqueue `iteration`, and log its loss and outputs if `is_displayed`.

        Call `collect_results` before reading the parameters.
        """
        rate = self.schedule.compute_rate(iteration)
        bias_correction = self.updater.rule.get_bias_correction(self._settings, iteration)
        self._displayed_rates = {iteration: rate} if is_displayed else {}
        if self.captured_step and self._list_traced_settings() != self._traced_settings:
            self.collect_results()
            self.captured_step = None
        if self._capture_mode and not self.captured_step and isinstance(self.executor, FastExecutor):
            self._capture_step(self.executor)
        if self.captured_step:
            try:
                self.captured_step.submit_iteration(iteration, rate, bias_correction)
            except InputChangedError as error:
                self._fall_back_to_eager(str(error))
            else:
                if is_displayed or self.captured_step.is_full:
                    self.collect_results()
                return
        self._run_eager_step(iteration, rate, bias_correction)

    def apply_update(self, iteration: int, is_displayed: bool) -> None:
        """Run the update of `iteration` on the current diffs, and log its learning rate if `is_displayed`."""
        rate = self.schedule.compute_rate(iteration)
        self._displayed_rates = {iteration: rate} if is_displayed else {}
        self._log_rate(iteration)
        self._update_weights(rate, self.updater.rule.get_bias_correction(self._settings, iteration))

    def collect_results(self) -> None:
        """Wait for the enqueued iterations, then validate and log their results."""
        if self.captured_step:
            for iteration, loss, gradient_norm in self.captured_step.collect_results():
                self._record_iteration(iteration, loss, self.captured_step.outputs)
                self.updater.log_clipping(gradient_norm)

    def _run_eager_step(self, iteration: int, rate: float, bias_correction: float) -> None:
        self.executor.graph.debug_info = iteration in self._displayed_rates and self._settings.debug_info
        if distributed.solver_count() == 1:
            loss, outputs = accumulate_gradients(self.executor, self._settings.iter_size)
        else:
            reducer = distributed.GradientReducer(self.updater.learnables, runtime.get_current_device())
            on_gradient = reducer.mark_gradient_final if self._settings.layer_wise_reduce else None
            loss, outputs = accumulate_gradients(self.executor, self._settings.iter_size, on_gradient)
            reducer.finish_reductions()
        self._record_iteration(iteration, distributed.average_loss(loss), outputs)
        for callback in self.gradient_callbacks:
            callback()
        self._update_weights(rate, bias_correction)

    def _update_weights(self, rate: float, bias_correction: float) -> None:
        device = runtime.get_current_device()
        gradient_norm = self.updater.compute_gradient_norm(device).item()
        self.updater.log_clipping(gradient_norm)
        store_updates = self._settings.snapshot_diff or not isinstance(self.executor, FastExecutor)
        self.updater.apply_update(rate, bias_correction, gradient_norm, device, store_updates=store_updates)

    def _record_iteration(self, iteration: int, loss: float, outputs: dict[str, Tensor]) -> None:
        """Validate `loss`, and write Caffe's log lines for `iteration` in Caffe's order."""
        self.monitor.record_loss(loss, iteration)
        if iteration in self._displayed_rates:
            self.monitor.log_progress(iteration)
            log_outputs("Train", self.executor.graph, outputs)
        self._log_rate(iteration)

    def _log_rate(self, iteration: int) -> None:
        self.schedule.log_step(iteration)
        if iteration in self._displayed_rates:
            logger.info(f"Iteration {iteration}, lr = {self._displayed_rates[iteration]:g}")

    def _capture_step(self, executor: FastExecutor) -> None:
        """Trace the step of `executor` into `captured_step`, or fall back to eager execution if tracing fails."""
        if reason := self._find_fallback_reason():
            self._fall_back_to_eager(reason)
            return
        self._traced_settings = self._list_traced_settings()
        should_compile = None if self._capture_mode == "auto" else self._capture_mode == "compiled"
        try:
            self.captured_step = CapturedStep(executor, self.updater, should_compile)
        except CaffeError:
            raise
        except RuntimeError as error:  # out of memory, or an operator that PyTorch cannot trace
            self._fall_back_to_eager(summarize_error(error))
        else:
            logger.info(f"The training step is {self.captured_step.name}.")

    def _list_traced_settings(self) -> list[object]:
        return [*(getattr(self._settings, name) for name in _TRACED_FIELDS), len(self.gradient_callbacks)]

    def _find_fallback_reason(self) -> str | None:
        for node in self.executor.graph.nodes:
            if not node.layer.is_traceable:
                return f'the {node.layer.type} layer "{node.name}" cannot be traced'
        if any(learnable.blob.values.has_live_view for learnable in self.updater.learnables):
            return "a script holds the `data` array of a parameter"
        if distributed.solver_count() > 1:
            return f"training is distributed over {distributed.solver_count()} processes"
        if self._settings.snapshot_diff or self.gradient_callbacks:
            return "snapshot_diff or an on_gradients_ready callback requires the gradients"
        return None

    def _fall_back_to_eager(self, reason: str) -> None:
        self.collect_results()
        self._capture_mode = self.captured_step = None
        logger.info(f"The training step runs eagerly, because {reason}.")
