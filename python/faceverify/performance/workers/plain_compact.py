"""The compact net's aligned recipe in handwritten PyTorch on the CPU, in channels-last layout.

`plain_compact.py PRECISION INPUT_SIZE CLASSES BATCH_SIZE` logs in Caffe's format until it is terminated. It does less
than `caffe train`: its batch is in memory and is not augmented, and AdamW's update is cheaper than Muon's.
"""

import itertools
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from faceverify.models.compact import ALIGNED_RECIPE, EMBEDDING_SIZE, STEM_WIDTH


def build_convolution(input_count: int, output_count: int, kernel_size: int = 3, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(input_count, output_count, kernel_size, stride, (kernel_size - 1) // 2, bias=False)
    return [convolution, nn.BatchNorm2d(output_count)]


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*build_convolution(width, width), nn.ReLU(True), *build_convolution(width, width))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs + self.branch(inputs)).relu_()


def build_encoder(input_size: int) -> nn.Sequential:
    """Return the compact net's encoder for images of `input_size` pixels, which must be a multiple of 16."""
    width = STEM_WIDTH
    layers = [*build_convolution(3, width, kernel_size=4, stride=2), nn.ReLU(True)]
    for stage in ALIGNED_RECIPE.stages:
        layers += [*build_convolution(width, stage.channel_count, stage.kernel_size, stride=2), nn.ReLU(True)]
        width = stage.channel_count
        layers += [ResidualBlock(width) for _ in range(stage.block_count)]
    side = input_size >> (1 + len(ALIGNED_RECIPE.stages))
    embedding = nn.Linear(width * side**2, EMBEDDING_SIZE, bias=False)
    return nn.Sequential(
        *layers, nn.Dropout(0.2), nn.Flatten(), embedding, nn.BatchNorm1d(EMBEDDING_SIZE, affine=False)
    )


def main(precision: str, *sizes: str) -> None:
    input_size, class_count, batch_size = map(int, sizes)
    encoder = build_encoder(input_size).to(memory_format=torch.channels_last)
    class_vectors = nn.Parameter(0.01 * torch.randn(class_count, EMBEDDING_SIZE))
    optimizer = torch.optim.AdamW([*encoder.parameters(), class_vectors], fused=True)
    images = torch.randn(batch_size, input_size, input_size, 3).permute(0, 3, 1, 2)
    labels = torch.randint(class_count, (batch_size,))
    margins = 0.35 * F.one_hot(labels, class_count)
    for iteration in itertools.count():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            cosines = F.linear(F.normalize(encoder(images)), F.normalize(class_vectors))
        loss = F.cross_entropy(32 * (cosines.float() - margins), labels)
        loss.backward()
        optimizer.step()
        print(f"Iteration {iteration} ({precision}), loss = {loss.item():g}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
