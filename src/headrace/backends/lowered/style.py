"""The choices of spelling that change a lowered graph's speed, and not its answer. This imports no PyTorch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Style:
    """How operators are spelled in PyTorch."""

    cudnn: bool = True
    channels_last: bool = False
    """Whether two-dimensional convolutions keep their images and filters with the channels innermost."""
    compiled: bool = False
    """Whether the graph is meant for Inductor, which fuses plain arithmetic itself."""


ANY_SHAPE = Style(cudnn=False)
"""cuDNN would plan for each new shape, which takes longer than the run."""
CAPTURED = Style(channels_last=True)


def fused_style(is_host: bool) -> Style:
    return Style(channels_last=not is_host, compiled=True)
