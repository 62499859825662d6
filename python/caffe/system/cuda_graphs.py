"""Recording and replay of CUDA graphs, which launch a fixed sequence of kernels in one call."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from caffe.errors import summarize_error
from caffe.system.log import logger

WARM_UP_CALLS = 3  # kernel selection and compilation cannot happen while a CUDA graph is recorded
MAX_GRAPH_COUNT = 4  # per function; each graph keeps the memory of its intermediate tensors
MAX_TRACKED_SHAPE_COUNT = 64

type TensorFunction = Callable[[Sequence[Tensor]], list[Tensor]]

_recording_lock = threading.Lock()  # a process can record only one graph at a time


def record_cuda_graph[T](function: Callable[[], T], device: torch.device, description: str) -> Callable[[], T] | None:
    """Record the kernels that `function` launches on `device`, and return a function that replays them.

    Each replay overwrites and returns the same result. If the recording fails, log a warning that starts with
    `description`, and return None.
    """
    gc.collect()  # freeing an earlier CUDA graph would invalidate the recording
    try:
        # thread_local: prefetching threads pin memory during the recording. `torch.cuda.stream` restores the current
        # stream after a failure.
        with _recording_lock, torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()):
            cuda_graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(cuda_graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                result = function()
    except RuntimeError as error:
        logger.warning(f"{description} runs without a CUDA graph, which failed: {summarize_error(error)}")
        return None

    def replay_graph() -> T:
        cuda_graph.replay()
        return result

    return replay_graph


@dataclass(frozen=True)
class _Recording:
    inputs: list[Tensor]
    replay: Callable[[], list[Tensor]]


class CapturedFunction:
    """A pure `function` of tensors on the CUDA `device`, replayed as a CUDA graph for input shapes that recur.

    An instance is thread-safe. Only the first MAX_GRAPH_COUNT recurring shapes are recorded.
    """

    def __init__(self, function: TensorFunction, device: torch.device) -> None:
        self._function = function
        self._device = device
        self._lock = threading.Lock()
        self._call_counts: OrderedDict[object, int] = OrderedDict()
        self._recordings: dict[object, _Recording] = {}
        self._has_failed = False

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # Replays on two streams would overwrite each other's tensors, so each stream has its own recording.
        key = torch.get_device_module(self._device).current_stream(self._device), *(tensor.shape for tensor in inputs)
        with self._lock:
            if recording := self._recordings.get(key) or self._record_recurring_call(key, inputs):
                for target, tensor in zip(recording.inputs, inputs, strict=True):
                    target.copy_(tensor)
                return [output.clone() for output in recording.replay()]
            return self._function(inputs)

    def _record_recurring_call(self, key: object, inputs: Sequence[Tensor]) -> _Recording | None:
        call_count = self._call_counts[key] = self._call_counts.get(key, 0) + 1
        if len(self._call_counts) > MAX_TRACKED_SHAPE_COUNT:
            self._call_counts.popitem(last=False)
        if call_count <= WARM_UP_CALLS or self._has_failed or len(self._recordings) == MAX_GRAPH_COUNT:
            return None
        with torch.inference_mode(False):  # a later call may be outside the caller's inference mode
            recorded_inputs = [tensor.clone() for tensor in inputs]
        if replay := record_cuda_graph(lambda: self._function(recorded_inputs), self._device, "The net"):
            self._recordings[key] = _Recording(recorded_inputs, replay)
        self._has_failed = replay is None
        return self._recordings.get(key)
