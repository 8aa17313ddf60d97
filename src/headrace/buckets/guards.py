"""Small inputs whose values decide a branch or a size, such as a sample rate. They are part of a bucket's key."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.buckets.bucket import Guards
from headrace.runtime.request import on_host
from headrace.shapes.specs import Array, Shape, Spec

MOST_VALUES = 16
"""An input that takes more is data, and a graph for each of its values would not pay."""


class GuardInputs:
    """A session's guards, and the values that each has had."""

    def __init__(self, specs: Sequence[Spec], names: Sequence[str]) -> None:
        self._specs = specs
        self.seen: dict[int, set[bytes]] = {index: set() for index, spec in enumerate(specs) if spec.name in names}
        self.dropped: list[str] = []

    def read(self, values: Sequence[Any]) -> Guards:
        return tuple([(index, on_host(values[index]).tobytes()) for index in self.seen])

    def note(self, guards: Guards) -> Guards:
        """Returns those that are still guards."""
        seen = self.seen
        for index, value in guards:
            if index in seen:
                seen[index].add(value)
                if len(seen[index]) > MOST_VALUES:
                    self.seen = seen = {other: values for other, values in seen.items() if other != index}
                    self.dropped.append(self._specs[index].name)
        return tuple(guard for guard in guards if guard[0] in seen)

    def arrays(self, guards: Guards, shapes: Sequence[Shape]) -> dict[str, Array]:
        specs = self._specs
        return {specs[at].name: np.frombuffer(data, specs[at].dtype).reshape(shapes[at]) for at, data in guards}
