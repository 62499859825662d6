"""The `caffe test` command."""

import argparse

from caffe.commands.launcher import get_gpu_ids, select_device
from caffe.core.graph import Graph
from caffe.core.weights import load_weights
from caffe.executors.fused import FastExecutor
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.monitor import OutputAverager, format_outputs
from caffe.system import runtime
from caffe.system.log import logger


def run(args: argparse.Namespace) -> None:
    """Run `args.model` for `args.iterations` batches, and log its outputs and their means."""
    select_device(get_gpu_ids(args.gpu))
    graph = Graph.from_file(args.model, pb.Phase.Value(args.phase or "TEST"), args.level or 0, args.stage)
    load_weights(graph, args.weights)
    executor = FastExecutor(graph, runtime.get_current_device(), args.precision or "float32")
    logger.info(f"Running for {args.iterations} iterations, in {executor.precision}.")
    averager = OutputAverager()
    for batch in range(args.iterations):
        loss, outputs = executor.run()
        averager.add_batch(loss, outputs)
        for name, output in outputs.items():
            for value in output.flatten().tolist():
                logger.info(f"Batch {batch}, {name} = {value:g}")
    logger.info(f"Loss: {averager.loss:g}")
    for line in format_outputs(graph, averager.outputs):
        logger.info(line)
