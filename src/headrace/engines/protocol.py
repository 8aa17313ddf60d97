"""What a session needs from an engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

from headrace.device.graph import Graph
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.shapes.axes import Axis
from headrace.shapes.specs import Array, Spec


class Opaque(Protocol):
    """A model that is arbitrary code, so that what it does on a shape is known only once it has run that shape.

    Only requests may use the engine's `run` and shared instance, and they must do so in the order they came.
    Its `run_on_cpu` is a rehearsal, and each other instance is for one graph.
    """

    example: dict[str, Array]
    obstacle: str | None
    """Why no graph may serve. Any run can set it."""

    def notice_changes(self) -> None:
        """Set the obstacle if the user has changed the model in a way that its graphs would miss."""

    def rehearse(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        """As the engine's `run`, but it leaves the model's state and all generators as they were."""


@dataclass(frozen=True)
class Traits:
    """What can be told about a model without running it."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    weight_bytes: int = 0
    """Of all the copies that the engine keeps on the device."""
    axes: tuple[Axis, ...] = ()
    plain_reason: str | None = None
    """Why only the engine's own call will do."""
    capture_obstacle: str | None = None
    host_inputs: frozenset[str] = frozenset()
    """Inputs that the engine reads on the host."""
    replans: bool = False
    """Whether a change of shape is likely to be slow on the device."""
    builds_each_shape: bool = False
    """Whether a new shape on the device waits for a compiler, so that timing others tells nothing."""
    is_random: bool = False
    """Whether each run advances a generator, so that only the user's requests may run it."""
    shares_statistics: bool = False
    """Whether rows meet in a minimum or maximum: repeating one is harmless, but other fills and splitting are not."""
    compiles: bool = False
    """Whether a graph holds other kernels than the engine's own call, so that a build pays on the CPU too."""
    opaque: Opaque | None = None

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(spec.name for spec in self.outputs))

    @cached_property
    def may_keep_state(self) -> bool:
        """Whether a run that nobody asked for, or one on a copy of the model, could change a result."""
        return self.is_random or self.opaque is not None

    @cached_property
    def needs_order(self) -> bool:
        """Whether requests must run in the order they came, which worker threads would lose."""
        return self.opaque is not None


class Instance(Protocol):
    """The model, ready to run on one stream. One thread uses it at a time."""

    stream: Stream

    def run(self, inputs: Mapping[str, Tensor | Array], outputs: Sequence[str]) -> list[Tensor]:
        """Run in the stream's order, with outputs that the engine allocates."""

    def bind(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Callable[[], None]:
        """A call that queues one run over these tensors, fit for capture. The instance then runs no other shape."""

    def capture(self, run: Callable[[], None]) -> Graph:
        """Record a warm call from `bind`."""


@runtime_checkable
class Reusable(Protocol):
    """An instance that can serve another shape once its graphs are gone."""

    def vacate(self) -> None:
        """Give back its working memory, and wait. The tensors that it was first bound to must still be there."""


class Engine(Protocol):
    traits: Traits
    shared: Instance
    """Takes any shape, and so must never be captured."""

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        """The engine's own call, from host to host, on the shared instance."""

    def run_on_cpu(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]: ...

    def instance(self, stream: Stream) -> Instance: ...
    def close(self) -> None: ...
