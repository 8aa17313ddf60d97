"""What a model's structure says about its dynamic axes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    """Dynamic input axes that the model's operators tie together, such as the batch of every input."""

    inputs: tuple[tuple[str, int], ...]
    """Each member as (input name, axis), in the model's order of inputs."""
    outputs: tuple[tuple[str, int], ...]
    """Where the axis comes out. Complete only when there is no obstacle."""
    obstacle: str | None
    """Why a row of this axis may depend on the other rows or on their number; None when it cannot."""
    no_rule: str | None = None
    """Why padding on this axis cannot be masked, naming the operator; None when it can."""
