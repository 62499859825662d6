"""CB-VGG in handwritten PyTorch, in bfloat16 and channels-last layout, with its data resident on the GPU.

`plain_torch.py MODE WIDTH FC INPUT_SIZE CLASSES BATCH_SIZE DISPLAY` logs in Caffe's format until it is terminated. MODE
is `compiled` or `graph` for training with torch.compile or a CUDA graph, or `features` for compiled forward passes.
"""

import itertools
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RESIDENT_BATCH_COUNT = 16
WARM_UP_STEPS = 3


class CBVGG(nn.Module):
    def __init__(self, width: float, fc_size: int, input_size: int, class_count: int) -> None:
        super().__init__()
        a, b, c, d = (round(outputs * width) for outputs in (64, 128, 256, 512))
        self.blocks_1_to_4 = nn.Sequential(
            build_block(3, a, a), build_block(a, b, b), build_block(b, c, c, c), build_block(c, d, d, d)
        )
        self.block_5 = build_block(d, d, d, d)
        self.branch = nn.Conv2d(d, d, 3, stride=2, padding=1)
        self.fc6, self.fc7 = nn.Linear(2 * d * (input_size // 32) ** 2, fc_size), nn.Linear(fc_size, fc_size)
        self.fc8, self.dropout = nn.Linear(fc_size, class_count), nn.Dropout(0.5)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight)
        nn.init.normal_(self.fc8.weight, std=0.001)

    def compute_features(self, images: Tensor) -> Tensor:
        pool4 = self.blocks_1_to_4(images)
        concatenated = torch.cat([self.branch(pool4).relu(), self.block_5(pool4)], dim=1).flatten(1)
        return self.fc7(self.dropout(self.fc6(concatenated).relu())).relu()

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        # A CUDA graph cannot capture the autocast cache.
        with torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False):
            return F.cross_entropy(self.fc8(self.dropout(self.compute_features(images))), labels)


def build_block(*channels: int) -> nn.Sequential:
    pairs = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(inplace=True)) for a, b in itertools.pairwise(channels)]
    return nn.Sequential(*itertools.chain(*pairs), nn.MaxPool2d(2))


def create_training_step(net: CBVGG, images: Tensor, batch_size: int, should_compile: bool) -> Callable[[], Tensor]:
    """Return a function that runs one CB-VGG solver update of `net`, with gradient clipping, and returns the loss.

    Each update samples `batch_size` of `images`. If `should_compile` is true, `net` is compiled with torch.compile.
    """
    labels = torch.randint(net.fc8.out_features, (len(images),), device=images.device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4, fused=True)
    compute_loss = torch.compile(net) if should_compile else net

    def run_step() -> Tensor:
        indices = torch.randint(len(images), (batch_size,), device=images.device)
        optimizer.zero_grad()
        loss = compute_loss(images[indices].permute(0, 3, 1, 2), labels[indices])
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 10)
        optimizer.step()
        return loss.detach()

    return run_step


def capture_cuda_graph(run_step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            run_step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = run_step()

    def replay_graph() -> Tensor:
        graph.replay()
        return loss

    return replay_graph


def create_inference_step(net: CBVGG, images: Tensor) -> Callable[[], Tensor]:
    compute_features = torch.compile(net.eval().requires_grad_(False).bfloat16().compute_features)
    return lambda: compute_features(images.permute(0, 3, 1, 2))


def main(mode: str, width: str, *sizes: str) -> None:
    fc, input_size, class_count, batch_size, display = map(int, sizes)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.benchmark = True
    with device:
        net = CBVGG(float(width), fc, input_size, class_count)
        images = torch.randn(RESIDENT_BATCH_COUNT * batch_size, input_size, input_size, 3, dtype=torch.bfloat16)
    net.to(memory_format=torch.channels_last)
    if mode == "features":
        run_step = create_inference_step(net, images[:batch_size])
    else:
        run_step = create_training_step(net, images, batch_size, should_compile=mode == "compiled")
    if mode == "graph" and device.type == "cuda":
        run_step = capture_cuda_graph(run_step)
    for iteration in itertools.count():
        output = run_step()
        if iteration % display == 0:
            print(f"Iteration {iteration} ({mode}), loss = {output.float().mean().item():g}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
