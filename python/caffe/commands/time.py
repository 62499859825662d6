"""The `caffe time` command."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np

from caffe.commands.launcher import get_gpu_ids, select_device
from caffe.core.graph import Graph
from caffe.executors.fused import FastExecutor
from caffe.net import Net
from caffe.proto import caffe_pb2 as pb
from caffe.system import runtime
from caffe.system.log import logger
from caffe.system.timer import Timer


def run(args: argparse.Namespace) -> None:
    """Time each layer of `args.model` on the inspecting executor, then the complete net on the fast executor."""
    select_device(get_gpu_ids(args.gpu))
    runtime.configure_kernels(deterministic=False)
    graph = Graph.from_file(args.model, pb.Phase.Value(args.phase or "TRAIN"), args.level or 0, args.stage)
    has_loss = any(graph.loss_weights.values())
    for node in graph.nodes:
        node.needs_backward = True  # Caffe times the weight gradients even if the net has no loss
    net = Net(graph)
    if args.weights:
        net.copy_from(args.weights)
    _time_layers(net, args.iterations)

    executor = FastExecutor(graph, runtime.get_current_device(), args.precision or "float32")

    def run_iteration() -> None:
        net.clear_param_diffs()
        executor.run(backward=has_loss)

    run_iteration()  # warm-up
    mean_ms = sum(_measure_ms(run_iteration) for _ in range(args.iterations)) / args.iterations
    passes = "forward and backward" if has_loss else "forward"
    logger.info(f"Fast executor in {executor.precision}, {passes}: {mean_ms:g} ms.")
    logger.info("*** Benchmark ends ***")


def _time_layers(net: Net, iterations: int) -> None:
    executor = net.executor
    logger.info(f"Initial loss: {executor.run(backward=True)[0].item():g}")
    logger.info("*** Benchmark begins ***")
    logger.info(f"Testing for {iterations} iterations.")
    indices = range(len(net.layers))
    forward_ms, backward_ms = np.zeros((2, len(indices)))
    for iteration in range(1, iterations + 1):
        forward = [_measure_ms(partial(executor.forward, index, index)) for index in indices]
        backward = [_measure_ms(partial(executor.backward, index, index)) for index in reversed(indices)]
        forward_ms += forward
        backward_ms += backward[::-1]
        logger.info(f"Iteration: {iteration} forward-backward time: {sum(forward + backward):g} ms.")
    logger.info("Average time per layer: ")
    for index, node in enumerate(net.graph.nodes):
        logger.info(f"{node.name:>10}\tforward: {forward_ms[index] / iterations:g} ms.")
        logger.info(f"{node.name:>10}\tbackward: {backward_ms[index] / iterations:g} ms.")
    total_ms = forward_ms.sum() + backward_ms.sum()
    logger.info(f"Average Forward pass: {forward_ms.sum() / iterations:g} ms.")
    logger.info(f"Average Backward pass: {backward_ms.sum() / iterations:g} ms.")
    logger.info(f"Average Forward-Backward: {total_ms / iterations:g} ms.")
    logger.info(f"Total Time: {total_ms:g} ms.")


def _measure_ms(function: Callable[[], object]) -> float:
    timer = Timer()
    timer.start()
    function()
    return timer.ms
