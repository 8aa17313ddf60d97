from typing import Any

from headrace.device.numpy_staging import clone as clone
from headrace.device.numpy_staging import copy as copy
from headrace.device.numpy_staging import gather as gather
from headrace.device.numpy_staging import inspect as inspect

def submit(
    entry_points: bytes, stream: int, events: list[int], steps: list[tuple[Any, ...]], event: int, nanoseconds: int
) -> tuple[int, int, int, bool]: ...
