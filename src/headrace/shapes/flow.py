"""What a model's structure says about the values that are carried from one step to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Update = int | Literal["keep", "replace"]
"""What a step does to a carried value. A number is the axis along which it appends."""
Branch = Mapping[str, bool]
"""The values of the boolean inputs that lead to a branch. It is empty for the main graph."""


@dataclass(frozen=True)
class Flow:
    """A value with no entry here is replaced by each step, which is always right."""

    updates: Mapping[str, Sequence[tuple[Branch, Update]]] = field(default_factory=dict)
    """By carried input."""
    tables: Sequence[tuple[Branch, str, range]] = ()
    """Each input that is looked up in a table, such as a position, with the values that the table has."""
    longest: int | None = None
    """The rows of the shortest table that the model looks up positions in which it counts itself."""
