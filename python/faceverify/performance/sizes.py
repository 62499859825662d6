"""The workload sizes of the benchmark cases."""

from dataclasses import dataclass

from faceverify.config import NetShape

_FULL_NET = NetShape()
_SMALL_NET = NetShape(width=0.25, fc=1024, input_size=64, classes=10_000)
_COMPACT_NET = NetShape(input_size=64)  # only its input size applies to the compact net
_TINY_NET = NetShape(width=0.125, fc=32, input_size=64, classes=100)


@dataclass(frozen=True)
class RunSizes:
    """The workload of a training or inference run, which logs every `display` iterations and stops at `iterations`."""

    iterations: int
    display: int = 1
    image_count: int = 300
    batch_size: int = 120
    shape: NetShape = _FULL_NET


@dataclass(frozen=True)
class BenchmarkSizes:
    """The workload sizes of all benchmark cases. The recorded results were measured with the defaults."""

    name: str = "full"
    net: NetShape = _FULL_NET
    cpu_training: RunSizes = RunSizes(iterations=6)
    bvlc_iterations: int = 2
    compact_training: RunSizes = RunSizes(iterations=15, image_count=1000, batch_size=256, shape=_COMPACT_NET)
    streaming: RunSizes = RunSizes(iterations=200, image_count=1000)
    gpu_training: RunSizes = RunSizes(iterations=900, display=50, image_count=6000)
    small_training: RunSizes = RunSizes(iterations=9000, display=500, image_count=6000, shape=_SMALL_NET)
    cpu_image_count: int = 96
    float32_image_count: int = 32
    gpu_image_count: int = 30_000
    cpu_batch_size: int = 40
    gpu_inference: RunSizes = RunSizes(iterations=900, display=50, batch_size=160)
    forward_batch_sizes: tuple[int, ...] = (1, 32)
    dimension: int = 300
    lmnn_point_count: int = 3000
    large_lmnn_point_count: int = 50_000
    mining_point_count: int = 100_000
    faiss_anchor_count: int = 10_000
    command_image_counts: tuple[int, ...] = (100, 1000)
    feature_dimensions: tuple[int, ...] = (64, 4096)
    image_sizes: tuple[int, ...] = (250, 4000)


_TINY_TRAINING = RunSizes(iterations=3, image_count=40, batch_size=4, shape=_TINY_NET)
TINY_SIZES = BenchmarkSizes(
    name="tiny",
    net=_TINY_NET,
    cpu_training=_TINY_TRAINING,
    compact_training=_TINY_TRAINING,
    streaming=_TINY_TRAINING,
    gpu_training=_TINY_TRAINING,
    small_training=_TINY_TRAINING,
    cpu_image_count=80,
    float32_image_count=80,
    gpu_image_count=400,
    cpu_batch_size=2,
    gpu_inference=RunSizes(iterations=150, display=50, batch_size=2, shape=_TINY_NET),
    forward_batch_sizes=(1,),
    dimension=20,
    lmnn_point_count=100,
    large_lmnn_point_count=200,
    mining_point_count=500,
    faiss_anchor_count=250,
    command_image_counts=(100,),
    feature_dimensions=(8,),
    image_sizes=(250,),
)
