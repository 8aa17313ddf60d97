"""The `merge` and `queue` keywords, checked."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from headrace.errors import InputError
from headrace.runtime.options import is_within

Merge = bool | Mapping[str, float]
_LARGEST_BATCH = 1 << 16
_LARGEST_BATCH_OF_STATES = 512
_LONGEST_WAIT = 60


class Limits(NamedTuple):
    """How far merging goes."""

    longest_wait: float = 0.002
    """The most seconds that a request waits for company while the device is busy."""
    largest_batch: int = 64
    """The most rows in a merged launch."""


def check_merge(merge: object) -> Limits | None:
    if isinstance(merge, bool):
        return Limits() if merge else None
    if not isinstance(merge, Mapping) or set(merge) - set(Limits._fields):
        raise InputError(f"merge={merge!r} is not valid; use True, False or a dict such as {Limits()._asdict()}")
    wait, batch = Limits(**merge)
    if not is_within(wait, Real, 0, _LONGEST_WAIT):
        raise InputError(f"merge['longest_wait'] is {wait!r}; use a number of seconds from 0 to {_LONGEST_WAIT}")
    if not is_within(batch, Integral, 2, _LARGEST_BATCH):
        raise InputError(f"merge['largest_batch'] is {batch!r}; use a number of rows from 2 to {_LARGEST_BATCH:,}")
    return Limits(float(wait), int(batch))


def for_states(limits: Limits | None, merge: Merge) -> Limits | None:
    """Streams come by the thousand, each with very little work, so by default more of them share a launch."""
    is_given = isinstance(merge, Mapping) and "largest_batch" in merge
    return limits if limits is None or is_given else limits._replace(largest_batch=_LARGEST_BATCH_OF_STATES)


def check_queue(queue: Any) -> int | None:
    if queue is not None and not is_within(queue, Integral, 1):
        raise InputError(f"queue={queue!r} is not valid; use the number of requests that may be in flight, 1 or more")
    return queue and int(queue)
