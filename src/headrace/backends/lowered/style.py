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
