"""The benchmark cases. A `measure_NAME` function takes a BenchmarkContext and returns the entries of case NAME."""

import importlib
import json
import os
import time

from caffe.system.parallel import count_available_cores
from caffe.system.temporary_files import create_temporary_directory
from faceverify.performance.context import BenchmarkContext, BenchmarkInputs
from faceverify.performance.results import Result
from faceverify.performance.runner import NotMeasuredError, try_measurement
from faceverify.performance.sizes import BenchmarkSizes
from faceverify.performance.suite import CASES
from faceverify.storage.provenance import collect_provenance

GPU_QUERY = "import json, torch; print(json.dumps({'gpu': torch.cuda.is_available() and torch.cuda.get_device_name()}))"


def measure_case(name: str, inputs: BenchmarkInputs, sizes: BenchmarkSizes) -> Result:
    """Run the case `name` on `inputs` with the workload `sizes`, in a temporary directory.

    Return its provenance and its entries, whose metrics are rounded to 6 significant digits.
    """
    case = CASES[name]
    start_time = time.perf_counter()
    provenance = collect_provenance("torch", "numpy", "numba") | {"size": sizes.name}
    if (core_count := count_available_cores()) != os.cpu_count():
        provenance["hardware"] = f"{provenance['hardware']}, {core_count} used"
    measure = getattr(importlib.import_module(f"{__name__}.{case.module}"), f"measure_{name}")

    def measure_entries(context: BenchmarkContext) -> Result:
        if case.uses_gpu:
            if not (gpu_name := context.run_python("-c", GPU_QUERY).json_output["gpu"]):
                raise NotMeasuredError(f"PyTorch detects no GPU; the case {name} requires one")
            provenance["hardware"] = f"{provenance['hardware']}, {gpu_name}"
        entries = json.loads(json.dumps(measure(context)), parse_float=lambda text: float(f"{float(text):.6g}"))
        return {"seconds": round(time.perf_counter() - start_time), "entries": entries}

    with create_temporary_directory() as work_directory:
        result = try_measurement(measure_entries, BenchmarkContext(inputs, sizes, work_directory, case.uses_gpu))
    return provenance | result
