"""A training job for spawned processes, which cannot import a test module."""

import json
from pathlib import Path

import torch

from caffe.commands.train import train_on_current_device
from caffe.layer_types.pooling import Pooling
from caffe.solvers import distributed


def train_with_recorded_events(args):
    """Train with one bucket per parameter, and write the order of the backward steps and all-reduces to a file."""
    events = []
    all_reduce, forward = torch.distributed.all_reduce, Pooling.forward

    def record_all_reduce(tensor, async_op=False):
        if async_op:
            events.append(tensor.numel())
        return all_reduce(tensor, async_op=async_op)

    def record_backward(*arguments):
        (top,) = forward(*arguments)
        if top.requires_grad:
            top.register_hook(lambda gradient: events.append("pool"))
        return [top]

    distributed.BUCKET_BYTES = 1
    torch.distributed.all_reduce = record_all_reduce
    Pooling.forward = record_backward
    train_on_current_device(args)
    Path(f"events{distributed.solver_rank()}.json").write_text(json.dumps(events))
