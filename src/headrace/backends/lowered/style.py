"""The choices of spelling that change a lowered graph's speed, and not its answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Style:
    """How operators are spelled in PyTorch."""

    cudnn: bool = True
    channels_last: bool = False
    """Whether two-dimensional convolutions keep their images and filters with the channels innermost."""
    compiled: bool = False
    """Whether the graph is meant for Inductor, which fuses plain arithmetic itself."""
    sdpa: bool = True
    """Whether attention is one kernel where its masks allow, or two products and a softmax."""
    merge_qkv: bool = True
    """Whether the products of one input by several weights are one product."""
    unroll_depthwise: bool = False
    """Whether a small depthwise convolution is a sum of shifted products, which Inductor fuses with its neighbours."""
    pointwise_as_matmul: bool = False
    """Whether a convolution with a filter of one element is a matrix product, which adds its bias itself."""
