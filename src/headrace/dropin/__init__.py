"""ONNX Runtime's `InferenceSession`, with its requests served by a Headrace session where that is safe.

The rest of the package loads only on Linux, so this file imports it late.
"""

import logging
import sys
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.device.device import Device

__all__ = ["install", "summaries", "uninstall"]


def install(
    device: "str | Device | None" = None, *, models: Mapping[str, Mapping[str, Any]] | None = None, **keywords: Any
) -> None:
    """From now on, `onnxruntime.InferenceSession` makes Headrace's sessions. Another call replaces these arguments.

    device: overrides the providers that clients ask for.
    models: for each pattern such as "*_rec*.onnx", a `device` and keywords for the models whose file name matches.
    keywords: those of `Session`, but for `options`, `example`, `plan`, `merge` and `queue`. They apply to
        every model.
    """
    if not _is_linux():
        _warn_once(sys.platform)
        return
    from headrace.dropin import swap, wishes

    swap.swap_in(wishes.check_wishes(device, models, **keywords))


def uninstall() -> None:
    """Undo `install`. Sessions that exist stay as they are."""
    _warn_once.cache_clear()
    if _is_linux():
        from headrace.dropin import swap

        swap.swap_out()


def summaries() -> list[dict[str, Any]]:
    """The `model`, `stats` and `explain` of the latest drop-in sessions, alive or not, oldest first."""
    if not _is_linux():
        return []
    from headrace.dropin.accelerator import recent

    return [{"model": each.label, "stats": each.stats(), "explain": each.explain()} for each in list(recent)]


def _is_linux() -> bool:
    return sys.platform == "linux"


@cache
def _warn_once(platform: str) -> None:
    logging.getLogger("headrace").warning("Headrace needs Linux, so on %s the program runs as it is.", platform)
