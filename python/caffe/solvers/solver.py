"""The training loop of `caffe train`, and pycaffe's solver classes."""

import math
from collections.abc import Callable, Iterator
from typing import ClassVar

import torch

from caffe.core.graph import Graph
from caffe.core.weights import load_weights, share_weights
from caffe.errors import add_error_location
from caffe.executors.fused import FastExecutor
from caffe.formats.caffemodel import append_initial_weights_notes
from caffe.formats.prototxt import read_directive
from caffe.formats.solverstate import CONTINUATION_VERSION
from caffe.formats.upgrade import read_solver
from caffe.layer_types.base import require
from caffe.net import Net
from caffe.proto import caffe_pb2 as pb
from caffe.solvers import distributed
from caffe.solvers.captured_step import Executor
from caffe.solvers.early_stopping import EarlyStopping
from caffe.solvers.monitor import OutputAverager, log_outputs
from caffe.solvers.settings import read_patience, read_test_nets, read_train_net, validate_settings
from caffe.solvers.snapshots import Snapshots
from caffe.solvers.step_runner import StepRunner
from caffe.solvers.training_data import configure_sampling, load_data_onto_device
from caffe.system import runtime
from caffe.system.atomic_write import StrPath
from caffe.system.input_files import split_path_list
from caffe.system.log import logger
from caffe.system.memory import require_memory
from caffe.system.memory_format import to_channels_last


class Solver:
    """Training loop for a solver prototxt. The nets run on the inspecting executor until `use_fast_executor`.

    Parameters
    ----------
    path : str or path-like
        Solver prototxt. Its `# early_stopping:` and `# sampling:` directives apply even if `settings` is passed.
    settings : SolverParameter, optional
        Settings that replace the fields of `path`.

    Attributes
    ----------
    net : Net
        Training net.
    test_nets : list of Net
        One net per `test_iter` value. They share the weights of `net`.
    iter : int
        Number of completed iterations.
    param : SolverParameter
        Settings in effect.
    snapshot_requested, stop_requested : bool
        Flags that a signal handler or a callback may set. They are processed between iterations.
    is_stopped : bool
        Whether a stop request ended the last call of `step` or `solve`.

    Raises
    ------
    CaffeError
        If the settings, a net or a weights file is invalid.
    """

    forced_type: ClassVar[str | None] = None  # overrides the `type` field

    def __init__(self, path: StrPath, settings: pb.SolverParameter | None = None) -> None:
        self.param = settings = settings or read_solver(path)
        settings.type = self.forced_type or settings.type
        with add_error_location(path):
            validate_settings(settings)
            patience = read_patience(path, settings)
            train_source = read_train_net(settings)
            test_sources = read_test_nets(settings)
        if settings.random_seed >= 0:
            runtime.set_random_seed(settings.random_seed)
        self._is_root = distributed.solver_rank() == 0
        self.net = Net(Graph(*train_source, shard=(distributed.solver_rank(), distributed.solver_count())))
        with add_error_location(path):
            configure_sampling(self.net.graph, read_directive(path, "sampling"))
        self.test_nets = [Net(Graph(*source)) for source in test_sources]
        self._test_executors: list[Executor] = [net.executor for net in self.test_nets]
        self._runner = StepRunner(settings, self.net.executor)
        self._snapshots = Snapshots(settings, self.net.graph, self._runner.updater.history, saves_best=bool(patience))
        self._early_stopping = None
        if patience:
            has_loss = any(self.test_nets[0].graph.loss_weights.values())
            require(has_loss, f'{path}: "# early_stopping:" requires a loss layer in the first test net; it has none')
            blobs = [learnable.blob for learnable in self.net.graph.parameters.learnables]
            self._early_stopping = EarlyStopping(patience, settings.test_interval, blobs)
        if settings.snapshot and self._is_root:
            self._snapshots.require_writable()
        for net in self.test_nets:
            net.share_with(self.net)
        for weights in settings.weights:
            self.load_weights(weights)

        self.iter = 0
        self.snapshot_requested = self.stop_requested = self.is_stopped = False
        self._last_snapshot_iteration = -1
        self._start_callbacks: list[Callable[[], object]] = []
        self.report_progress: Callable[[], object] = lambda: None  # per iteration; must not access the parameters
        self._set_seed(runtime.generate_seed())
        logger.info("Solver scaffolding done.")

    @property
    def lr(self) -> float:
        """The learning rate of the next update."""
        return self._runner.schedule.peek_rate(self.iter)

    def use_fast_executor(self, precision: str, executor: str = "auto") -> str:
        """Switch all nets to the fast executor, which updates their parameters but does not fill their blobs.

        Parameters
        ----------
        precision : {"float32", "bfloat16", "auto"}
            Requested compute precision.
        executor : {"auto", "fast", "captured", "compiled"}
            "fast" runs the layers eagerly; "captured" and "compiled" replay a traced step. "auto" is "fast" on a
            CPU. On a GPU it is "compiled" if `max_iter` amortises the compilation time, and otherwise "captured".

        Returns
        -------
        str
            Resolved precision.
        """
        device = runtime.get_current_device()
        self._runner.set_executor(FastExecutor(self.net.graph, device, precision), executor)
        self._test_executors = [FastExecutor(net.graph, device, precision) for net in self.test_nets]
        return self._runner.executor.precision

    def load_weights(self, paths: str) -> None:
        """Initialise the nets for fine-tuning from `paths`, a comma-separated list of caffemodel files."""
        for path in split_path_list(paths):
            logger.info(f"Finetuning from {path}")
            self.net.copy_from(path)
            if not self.net.inputs:
                self.net.graph.data_notes = append_initial_weights_notes(self.net.graph.data_notes, path)
            for net in self.test_nets:
                if net.params.keys() - self.net.params.keys():  # layers that only the test net has
                    load_weights(net.graph, path)

    def add_callback(
        self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object] | None = None
    ) -> None:
        """Register functions that are called in every iteration.

        Parameters
        ----------
        on_start : callable
            Called before the forward pass.
        on_gradients_ready : callable, optional
            Called between the backward pass and the update. It prevents capturing the step.
        """
        self._start_callbacks.append(on_start)
        if on_gradients_ready:
            self._runner.gradient_callbacks.append(on_gradients_ready)

    def share_weights(self, net: Net) -> None:
        """Make `net` share the parameters of the training net's layers with the same names."""
        net.share_with(self.net)

    def step(self, iters: int) -> None:
        """Run training iterations with their scheduled tests and snapshots, without early stopping.

        Parameters
        ----------
        iters : int
            Number of iterations.

        Raises
        ------
        CaffeError
            If the data is invalid or the loss is not finite.
        """
        self._run_iterations(iters, early_stopping=None)

    def apply_update(self) -> None:
        """Update the weights from the parameters' current diffs, and increment `iter`.

        Clipping, `iter_size`, weight decay and momentum apply as in `step`. No pass, test or snapshot runs, and the
        diffs then hold the updates, so call `net.clear_param_diffs()` before the next backward pass.
        """
        self._runner.apply_update(self.iter, is_displayed=self._is_due(self.param.display))
        self.iter += 1

    def solve(self, resume_file: StrPath | None = None) -> None:
        """Train until `max_iter`, a stop request or early stopping.

        Parameters
        ----------
        resume_file : str or path-like, optional
            Solverstate to restore first.

        Raises
        ------
        CaffeError
            If memory is insufficient, the data is invalid, the loss is not finite or a snapshot cannot be written.
        """
        settings = self.param
        early_stopping = self._early_stopping
        if resume_file is not None:
            self.restore(resume_file)
        self._prepare_training()
        logger.info(f"Solving {self.net.graph.name}")
        logger.info(f"Learning Rate Policy: {settings.lr_policy}")
        self._run_iterations(settings.max_iter - self.iter, early_stopping)
        if early_stopping and not self.is_stopped and self.iter >= settings.max_iter:
            self._run_tests()
            self._process_requests()  # an interrupted test has not evaluated the final weights
        if early_stopping and not self.is_stopped:
            self._finish_with_best_weights(early_stopping)
            return
        if settings.snapshot_after_train and self._last_snapshot_iteration != self.iter:
            self.snapshot()
        if self.is_stopped:
            if early_stopping and early_stopping.best and settings.snapshot_after_train and self._is_root:
                with early_stopping.use_best_weights():
                    self._snapshots.write_best_weights()
            logger.info("Optimization stopped early.")
            return
        if self._is_due(settings.display):
            loss, _ = self._runner.executor.run()
            self._runner.monitor.record_loss(distributed.average_loss(loss), self.iter)
            logger.info(f"Iteration {self.iter}, loss = {self._runner.monitor.smoothed_loss:g}")
        if self._is_due(settings.test_interval):
            self._run_tests()
        logger.info("Optimization Done.")

    def snapshot(self) -> None:
        """Write the caffemodel and the solverstate of the current iteration under `snapshot_prefix`.

        Raises
        ------
        CaffeError
            If a parameter is not finite.
        """
        runner = self._runner
        runner.collect_results()
        self._last_snapshot_iteration = self.iter
        if self._is_root:
            continuation = pb.Continuation(
                version=CONTINUATION_VERSION,
                seed=self._seed,
                passes=self.net.graph.nodes[0].pass_count,
                executor=runner.executor_name,
                precision=runner.executor.precision,
                deterministic=torch.are_deterministic_algorithms_enabled(),
                best=self._early_stopping.best if self._early_stopping else None,
            )
            state = pb.SolverState(iter=self.iter, current_step=runner.schedule.current_step, continuation=continuation)
            self._snapshots.write_snapshot(state)

    def restore(self, state_file: StrPath) -> pb.Continuation:
        """Restore the weights, the update history, the iteration, the seed and the data position of a snapshot.

        Parameters
        ----------
        state_file : str or path-like
            Solverstate, in binary or HDF5 format.

        Returns
        -------
        Continuation
            Execution settings of the run that wrote `state_file`; empty if BVLC Caffe wrote it.

        Raises
        ------
        CaffeError
            If the snapshot is corrupt or does not match the net and the solver type.
        """
        logger.info(f"Restoring previous solver status from {state_file}")
        settings = self.param
        state = self._snapshots.read_snapshot(state_file)
        self.iter = state.iter
        self._runner.restore_state(state)
        has_continuation = state.HasField("continuation")
        if has_continuation:
            self._set_seed(state.continuation.seed)
        if self._early_stopping:
            self._early_stopping.best = state.continuation.best if state.continuation.HasField("best") else None
        self.net.graph.set_pass_count(state.continuation.passes if has_continuation else self.iter * settings.iter_size)
        for net, batch_count in zip(self.test_nets, settings.test_iter, strict=True):
            test_count = math.ceil(self.iter / settings.test_interval) - (0 if settings.test_initialization else 1)
            net.graph.set_pass_count(max(test_count, 0) * batch_count)
        return state.continuation

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _set_seed(self, seed: int) -> None:
        """Seed the nets of every process from the `seed` of rank 0."""
        self._seed = int(distributed.broadcast_tensor(torch.tensor(seed, device=runtime.get_current_device())))
        for index, net in enumerate([self.net, *self.test_nets]):
            net.graph.set_seed(self._seed + index)

    def _prepare_training(self) -> None:
        """Check the memory and the snapshot destination, upload the data, and broadcast the weights of rank 0."""
        device = runtime.get_current_device()
        training_bytes = self._estimate_training_bytes()
        require_memory(training_bytes, device, "training")
        if device.type == "cuda":  # tracing duplicates the state, and the backward pass exceeds the lower bound
            pass_count = (self.param.max_iter - self.iter) * self.param.iter_size
            load_data_onto_device(self.net.graph, device, pass_count, reserved_bytes=4 * training_bytes)
        if self.param.snapshot_after_train and self._is_root:
            self._snapshots.require_writable()
        if distributed.solver_count() > 1:
            for learnable in self.net.graph.parameters.learnables:
                learnable.blob.write(to_channels_last(distributed.broadcast_tensor(learnable.blob.read(device))))

    def _estimate_training_bytes(self) -> int:
        """Return a lower bound on the memory for the weights, the update history and the gradients or activations."""
        graph = self.net.graph
        trained_count = sum(learnable.blob.count for learnable in graph.parameters.learnables if learnable.spec.lr_mult)
        trained_nodes = [node for node in graph.nodes if node.layer.blobs and node.needs_backward]
        saved_names = {name for node in trained_nodes for name in node.bottoms}
        activation_count = sum(graph.blobs[name].count for name in saved_names)
        state_bytes = 4 * (graph.parameters.element_count + trained_count * self._runner.updater.rule.history_count)
        itemsize = runtime.PRECISIONS[self._runner.executor.precision].itemsize
        return state_bytes + itemsize * max(trained_count, activation_count)

    def _run_iterations(self, iteration_count: int, early_stopping: EarlyStopping | None) -> None:
        settings = self.param
        self._runner.monitor.reset_average()
        self.is_stopped = False
        for _ in range(iteration_count):
            if not self._runner.captured_step:
                self.net.clear_param_diffs()
            if self._is_due(settings.test_interval) and (self.iter or settings.test_initialization):
                self._run_tests()
                self._process_requests()
                if self.is_stopped or (early_stopping and early_stopping.should_stop(self.iter)):
                    break
            self.report_progress()
            for callback in self._start_callbacks:
                self._runner.collect_results()  # the callback may read or write the parameters
                callback()
            self._runner.run_iteration(self.iter, is_displayed=self._is_due(settings.display))
            self.iter += 1
            if self._is_due(settings.snapshot):
                self.snapshot()
            self._process_requests()
            if self.is_stopped:
                break
        self._runner.collect_results()

    def _finish_with_best_weights(self, early_stopping: EarlyStopping) -> None:
        """Restore the best weights, and write them to the final snapshot and to PREFIX_best.caffemodel."""
        if self.iter < self.param.max_iter:
            logger.info(f"Iteration {self.iter}, stopping early: the test loss has stopped decreasing")
        if best := early_stopping.best:
            logger.info(f"Restoring the weights of iteration {best.iter}, whose test loss was {best.loss:g}")
        early_stopping.restore_best_weights()
        if self.param.snapshot_after_train or self._last_snapshot_iteration == self.iter:
            self.snapshot()
            if self._is_root:
                self._snapshots.write_best_weights()
        logger.info("Optimization Done.")

    def _process_requests(self) -> None:
        """Write a snapshot if `snapshot_requested`, and stop if `stop_requested`, is set in any process."""
        requests = [self.snapshot_requested, self.stop_requested]
        if distributed.solver_count() > 1:
            flags = torch.tensor(requests, device=runtime.get_current_device()).int()
            requests = distributed.all_reduce_sum(flags).tolist()
        should_snapshot, should_stop = requests
        if should_snapshot:
            self.snapshot_requested = False
            self.snapshot()
        if should_stop:
            self.stop_requested = False
            self.is_stopped = True

    def _run_tests(self) -> None:
        """Evaluate the test nets on rank 0, and record the first net's loss for early stopping."""
        self._runner.collect_results()
        losses = list(self._evaluate_test_nets()) if self._is_root else []
        if self._early_stopping:
            loss = torch.tensor(losses[0] if losses else math.nan, device=runtime.get_current_device())
            self._early_stopping.record_loss(distributed.broadcast_tensor(loss).item(), self.iter)

    def _evaluate_test_nets(self) -> Iterator[float]:
        """Log each test net's mean outputs and yield its mean loss, until a stop is requested."""
        for index, executor in enumerate(self._test_executors):
            logger.info(f"Iteration {self.iter}, Testing net (#{index})")
            share_weights(executor.graph, self.net.graph)
            executor.graph.debug_info = self.param.debug_info
            averager = OutputAverager()
            for _ in range(self.param.test_iter[index]):
                if self.stop_requested:
                    logger.info("Test interrupted.")
                    return
                averager.add_batch(*executor.run())
            if self.param.test_compute_loss:
                logger.info(f"Test loss: {averager.loss:g}")
            log_outputs("Test", executor.graph, averager.outputs)
            yield averager.loss


class SGDSolver(Solver):
    """Solver that uses SGD regardless of the `type` field. The parameters are those of `Solver`."""

    forced_type = "SGD"


class NesterovSolver(Solver):
    """Solver that uses Nesterov regardless of the `type` field. The parameters are those of `Solver`."""

    forced_type = "Nesterov"


class AdaGradSolver(Solver):
    """Solver that uses AdaGrad regardless of the `type` field. The parameters are those of `Solver`."""

    forced_type = "AdaGrad"


class RMSPropSolver(Solver):
    """Solver that uses RMSProp regardless of the `type` field. The parameters are those of `Solver`."""

    forced_type = "RMSProp"


class AdaDeltaSolver(Solver):
    """Solver that uses AdaDelta regardless of the `type` field. The parameters are those of `Solver`."""

    forced_type = "AdaDelta"


class AdamSolver(Solver):
    """Solver that uses Adam regardless of the `type` field. The parameters are those of `Solver`."""

    forced_type = "Adam"


def get_solver(path: StrPath) -> Solver:
    """Create a solver of the `type` that a solver prototxt specifies.

    Parameters
    ----------
    path : str or path-like
        Solver prototxt.

    Returns
    -------
    Solver

    Raises
    ------
    CaffeError
        If the settings, a net or a weights file is invalid.
    """
    return Solver(path)
