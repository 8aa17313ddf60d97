"""A session's keywords, checked."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from headrace.errors import InputError

MOST_LANES = 32
MOST_STAGING_THREADS = 16
LARGEST_BUCKET = 1 << 24
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}

Buckets = Literal["auto"] | Mapping[str, Iterable[int] | Literal["auto"]] | None
Graphs = bool | Literal["auto", "warmup"]
Cold = Literal["auto", "device"]
Staging = Literal["copied", "mapped"]


@dataclass(frozen=True)
class Options:
    """The keywords that a session's parts read."""

    named: dict[str, tuple[int, ...] | None]
    """Sorted sizes for each axis that the user named; None stands for the ladder."""
    auto: bool
    pad: Mapping[str, Any]
    lossy: bool
    graphs: Graphs
    cold: Cold
    lanes: int | None
    memory_limit: int | None
    staging: Staging
    staging_threads: int | None


def check_options(
    buckets: Buckets,
    pad: object,
    lossy: object,
    graphs: Graphs,
    cold: Cold,
    lanes: object,
    memory_limit: object,
    staging: Staging,
    staging_threads: Any,
) -> Options:
    if not isinstance(buckets, Mapping):
        _one_of("buckets", buckets, "auto", None, also="or a dict of sizes by dimension name or 'input:axis'")
    if not isinstance(pad, Mapping | None):
        raise InputError(f"pad={pad!r} is not valid; use a dict that gives an input's name a number or 'edge'")
    _one_of("lossy", lossy, True, False)
    _one_of("graphs", graphs, "auto", "warmup", True, False)
    _one_of("cold", cold, "auto", "device")
    if lanes not in (None, "auto") and not is_within(lanes, Integral, 1, MOST_LANES):
        raise InputError(f"lanes={lanes!r} is not valid; use 'auto' or a number from 1 to {MOST_LANES}")
    _one_of("staging", staging, "copied", "mapped")
    if staging_threads is not None and not is_within(staging_threads, Integral, 1, MOST_STAGING_THREADS):
        raise InputError(
            f"staging_threads={staging_threads!r} is not valid; use None or a number from 1 to {MOST_STAGING_THREADS}"
        )
    return Options(
        {key: _sizes(key, sizes) for key, sizes in buckets.items()} if isinstance(buckets, Mapping) else {},
        buckets == "auto",
        dict(pad or {}),
        bool(lossy),
        graphs,
        cold,
        int(lanes) if isinstance(lanes, Integral) else None,
        _bytes(memory_limit),
        staging,
        None if staging_threads is None else int(staging_threads),
    )


def _one_of(keyword: str, value: object, *valid: object, also: str = "") -> None:
    if not any(type(value) is type(choice) and value == choice for choice in valid):
        raise InputError(f"{keyword}={value!r} is not valid; use {', '.join(map(repr, valid))} {also}".strip())


def is_within(value: Any, kind: Any, least: float, most: float = math.inf) -> bool:
    """Whether it is a number of this kind, which a bool is not, between these two inclusive."""
    return isinstance(value, kind) and not isinstance(value, bool) and bool(least <= value <= most)


def _sizes(key: str, sizes: Any) -> tuple[int, ...] | None:
    if isinstance(sizes, str) and sizes == "auto":
        return None
    listed = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    if not listed or not all(is_within(size, Integral, 1, LARGEST_BUCKET) for size in listed):
        raise InputError(
            f"buckets[{key!r}] is {sizes!r}; use 'auto' or a list of whole numbers from 1 to {LARGEST_BUCKET:,}"
        )
    return tuple(sorted(set(map(int, listed))))


def _bytes(limit: object) -> int | None:
    if limit is None:
        return None
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmg])i?)?b?\s*", str(limit).lower())
    if match is None or not float(match[1]):
        raise InputError(f"memory_limit={limit!r} is not valid; use a number of bytes or a size such as '512MiB'")
    return int(float(match[1]) * _UNITS[match[2] or ""])
