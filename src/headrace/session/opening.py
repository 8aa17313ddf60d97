"""From a session's arguments to its router."""

from typing import Any

from headrace.device.device import Device
from headrace.session.options import check_options
from headrace.session.router import Router


def open_router(
    model: Any, device: Device, *, engine: str, options: Any, example: Any, plan: Any, cache_dir: Any, **keywords: Any
) -> Router:
    return Router(model, device, check_options(**keywords), engine, options or {}, example)
