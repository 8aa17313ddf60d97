"""What a model is cut into. Steps pass values to each other by name, and no two values share one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

from headrace.shapes.specs import Array, DType, Shape

Signature = Mapping[str, tuple[DType, Shape]]
"""The type and shape of each value that a piece takes, as one request had them."""
SEEDS = "headrace.seeds"
"""The input from which a piece computes its noise."""


class Kind(Enum):
    """How a piece runs. Each value is what `explain` says."""

    CAPTURED = "captured"
    EAGER = "not captured"
    HOST = "on the host"


@dataclass(eq=False)
class Piece:
    """Part of the graph, as a model of its own."""

    kind: Kind
    inputs: tuple[str, ...]
    sizes: tuple[str, ...]
    """Small values that decide shapes in it. The host reads them, and gives it an input of each length."""
    outputs: tuple[str, ...]
    nodes: int
    reason: str
    """What ends a captured piece, or why another is not captured."""
    model: Callable[[Signature], bytes]
    seeds: Shape | None = None
    """The shape of its input `SEEDS`, if it has one."""
    noise: str | None = None
    """Names a random operator in it."""
    labels: frozenset[str] = frozenset()
    """The outputs that follow from an ArgMax, if it has others by which it can be checked closely."""


@dataclass(eq=False)
class Block:
    """Steps in order: the whole model, a branch or the body of a loop."""

    inputs: tuple[str, ...]
    steps: list["Step"]
    outputs: tuple[str, ...]

    def pieces(self) -> Iterator[Piece]:
        """Those of the blocks within it too."""
        for step in self.steps:
            if isinstance(step, Piece):
                yield step
            else:
                for block in step.blocks:
                    yield from block.pieces()


@dataclass(eq=False)
class Branch:
    """An `If`. The host reads the condition, and runs the first block if it holds and otherwise the second."""

    reason: str
    condition: str
    blocks: tuple[Block, Block]
    outputs: tuple[str, ...]


@dataclass(eq=False)
class Loop:
    """A `Loop`, whose one block has the inputs and outputs that ONNX gives a body."""

    reason: str
    limit: str | None
    condition: str | None
    initial: tuple[str, ...]
    blocks: tuple[Block]
    outputs: tuple[str, ...]
    shapes: tuple[Shape, ...]
    """Of the turn's number and of the condition. The engine gives a body a vector of one where it declares that."""


Step = Piece | Branch | Loop


@dataclass
class Cut:
    """A model as steps."""

    main: Block
    constants: dict[str, Array]
    """Those that the host needs: a loop's limit or first values, or an output."""
    whole: Callable[[], bytes]
    """The model as it was read, whatever has become of its files since."""

    def only_piece(self) -> Piece | None:
        """That of a model which was cut only for its noise, so that the host has nothing to read."""
        first, *others = self.main.steps
        if others or not isinstance(first, Piece) or first.sizes:
            return None
        return first if set(first.outputs) >= set(self.main.outputs) else None


def length_input(size: str, index: int) -> str:
    """The name of the input whose length is this element of a size."""
    return f"{size}[{index}]"
