"""Watching drivers: the race checker and the timeline. Names load on first use, since `import headrace` loads this."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.check.checker import Checker, check
    from headrace.check.timeline import trace

__all__ = ["Checker", "check", "for_the_process", "trace"]

_HOMES = {"Checker": "checker", "check": "checker", "trace": "timeline"}

for_the_process: "Checker | None" = None
"""The checker that HEADRACE_CHECK started."""

if os.environ.get("HEADRACE_CHECK", "").lower() not in ("", "0", "false", "no", "off"):
    from headrace.check.checker import Checker
    from headrace.check.watch import watch

    watch.add(for_the_process := Checker(logs=True))


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'headrace.check' has no attribute {name!r}")
    return getattr(import_module(f"headrace.check.{_HOMES[name]}"), name)
