"""The preallocated tensors that a model writes in place, as a decoder does its static cache.

Only requests may write them. Every other run has blanks in their place: zeros, as after a reset. A copy would not do,
since a cache that is nearly full has no room for a run that nobody asked for, and a GPU does not survive that index.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

Storages = Mapping[int, Any]
"""By the key of the cache's own storage."""


def key_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def blanks_for(cache: Storages) -> Storages:
    return {key: torch.zeros(s.nbytes(), dtype=torch.uint8, device=s.device) for key, s in cache.items()}


@contextmanager
def standing_in(blanks: Storages, twins: Iterable[Any]) -> Iterator[None]:
    """Point a double's tensors at the blanks. The caller has the double to itself."""
    moved = [(twin, twin.data) for twin in twins if key_of(twin) in blanks] if blanks else []
    try:
        for twin, own in moved:
            blank = blanks[key_of(own)].untyped_storage()
            twin.data = own.new_empty(0).set_(blank, own.storage_offset(), own.shape, own.stride())
        yield
    finally:
        for twin, own in moved:
            twin.data = own
