"""The models made in code, as PyTorch modules with the same weights. Inputs are positional, in the model's order."""

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.workloads import FEATURES, RESNET_BLOCKS, Workload


class _Twin(torch.nn.Module):
    def __init__(self, model: bytes, device: str) -> None:
        super().__init__()
        self.weights: dict[str, Tensor] = {}
        for initializer in onnx.load_from_string(model).graph.initializer:
            weight = torch.tensor(onnx.numpy_helper.to_array(initializer), device=device)
            # Tensor cores want channels last, and a convolution follows the layout of its weight.
            layout = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
            self.weights[initializer.name] = weight.to(memory_format=layout)

    def dense(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def conv(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        return functional.conv2d(x, weight, self.weights[f"{name}.bias"], stride, weight.shape[-1] // 2)


class Ranker(_Twin):
    def forward(self, *inputs: Tensor) -> Tensor:
        embedded = functional.embedding(torch.cat(inputs[FEATURES:], 1), self.weights["embedding"])
        x = self.dense("dense0", torch.cat([*inputs[:FEATURES], embedded.flatten(1)], 1)).relu_()
        return self.dense("dense2", self.dense("dense1", x).relu_()).sigmoid_()


class ResNet(_Twin):
    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.conv("stem", x, 2).relu_(), 3, 2, 1)
        for index, (_, stride) in enumerate(RESNET_BLOCKS):
            y = self.conv(f"block{index}.second", self.conv(f"block{index}.first", x, stride).relu_())
            x = y.add_(self.conv(f"block{index}.skip", x, stride) if stride > 1 else x).relu_()
        return self.dense("dense0", x.mean((2, 3)))


class Upscale(_Twin):
    def forward(self, x: Tensor) -> Tensor:
        return functional.pixel_shuffle(self.conv("second", self.conv("first", x).relu_()), 2).contiguous()


TWINS = {"ranker": Ranker, "resnet": ResNet, "upscale": Upscale}


def twin(workload: Workload, device: str) -> torch.nn.Module:
    assert isinstance(workload.model, bytes)
    return TWINS[workload.name](workload.model, device).eval()
