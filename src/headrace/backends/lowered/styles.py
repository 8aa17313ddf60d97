"""How operators are spelled for each use, as keywords of `Style`. Nothing here imports PyTorch."""

ANY_SHAPE = {"cudnn": False}
"""cuDNN would plan for each new shape, which takes longer than the run."""
CAPTURED = {"channels_last": True}


def fused_style(is_host: bool) -> dict[str, bool]:
    return {"compiled": True, "channels_last": not is_host}
