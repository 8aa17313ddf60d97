"""Watching drivers: the race checker and the timeline. It imports only the standard library."""

import os

from headrace.check.checker import Checker, check
from headrace.check.timeline import trace
from headrace.check.watch import watch

__all__ = ["check", "for_the_process", "trace"]

for_the_process: Checker | None = None
"""The checker that HEADRACE_CHECK started."""

if os.environ.get("HEADRACE_CHECK", "").lower() not in ("", "0", "false", "no", "off"):
    watch.add(for_the_process := Checker(logs=True))
