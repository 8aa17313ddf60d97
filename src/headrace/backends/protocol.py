"""What a session needs from an engine. A backend is the adapter that provides it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from headrace.device.graph import Graph
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.shapes.axes import Axis
from headrace.shapes.flow import Flow
from headrace.shapes.specs import Array, DType, Shape, Spec

Call = Callable[[Mapping[str, Any], Sequence[str]], list[Any]]
"""Runs a feed from host to host, and returns the named outputs."""
Trials = Sequence[tuple[str, object]]
"""Options of an engine, each with a value to try."""


class Opaque(Protocol):
    """A model that is arbitrary code, so that what it does on a shape is known only once it has run that shape.

    Only requests may use the backend's `run` and shared instance, and they must do so in the order they came.
    Its `run_on_cpu` is a rehearsal, and each other instance is for one graph.
    """

    example: dict[str, Array]
    obstacle: str | None
    """Why no graph may serve. Any run can set it."""

    def notice_changes(self) -> None:
        """Set the obstacle if the user has changed the model in a way that its graphs would miss."""

    def caller_stream(self) -> Any:
        """The stream that this thread's own calls of the model would use, if the device has such."""


class Fit(Protocol):
    """How one request runs on a rewritten model."""

    @property
    def sizes(self) -> Array | None:
        """The value of the model's extra input, if it has one."""

    @property
    def output_shapes(self) -> Mapping[str, Shape | None]:
        """The corner of each output that is real; None if all of it is."""


class Rewritten(Protocol):
    """The model for one bucket. It gives the original's answer, whatever the padding holds."""

    @property
    def masks(self) -> int: ...

    @property
    def size_inputs(self) -> Mapping[str, tuple[Shape, DType]]:
        """The inputs that follow the original's."""

    def fit(self, true_shapes: Mapping[str, Shape]) -> Fit | None:
        """None if it must not serve a request of these shapes."""


class Rewriter(Protocol):
    """For a model whose graph can be read. Its methods raise RewriteError, which costs only speed."""

    @property
    def guards(self) -> tuple[str, ...]:
        """The small inputs whose values decide a branch or a size."""

    def study(self, shapes: Mapping[str, Shape], guards: Mapping[str, Array]) -> list[Axis]: ...

    def flow(self, carry: Mapping[str, str]) -> Flow:
        """For a state, in which each of these inputs carries an output."""

    def rewrite(
        self,
        shapes: Mapping[str, Shape],
        padded: Collection[tuple[str, int]],
        guards: Mapping[str, Array],
        sample: Mapping[str, Shape],
    ) -> tuple[Rewritten, str | None]:
        """For the bucket `shapes`, and with what still rules out a capture. `sample` is a request that it must fit."""

    def keep_in(self, stores: Sequence[Any]) -> None:
        """Before any rewriting: look for each in these caches, and write new ones to the first."""

    def discard(
        self, shapes: Mapping[str, Shape], padded: Collection[tuple[str, int]], guards: Mapping[str, Array]
    ) -> bool:
        """After a bucket's rewriting has failed its check. True if it came from a cache; the next is then made anew."""


class Kernels(Protocol):
    """One set of kernels that a bucket's graph could hold."""

    name: str

    @property
    def price(self) -> float:
        """About the seconds of background work that a bucket on them would take."""

    def is_ready(self) -> bool: ...

    def prepare(self) -> Future[None]:
        """Start the part of that work which needs no device of ours, such as an import or a compile."""

    def instance(self, stream: Stream, rewritten: Any) -> "Instance": ...


class FusedKernels(Kernels, Protocol):
    """Those of one bucket alone."""

    @property
    def has_won(self) -> bool:
        """Whether they have been timed as quicker, perhaps by an earlier process."""

    def note_win(self) -> None: ...


class Fuser(Protocol):
    """A compiler that makes fewer kernels of a bucket's many."""

    def keep_in(self, store: Any) -> None: ...
    def kernels(self, rewritten: Any) -> FusedKernels: ...


class Compiler(Protocol):
    """For an engine that takes minutes over a program, and whose programs can be wrong."""

    @property
    def obstacle(self) -> str | None:
        """Why nothing can be captured from now on. Any new program can bring that about."""

    def prepare(self, rewritten: Any, feed: Mapping[str, Array]) -> Future[None]:
        """Compile and check, on another thread, what an instance needs for this request."""

    def would_compile(self, feed: Mapping[str, Any]) -> bool:
        """Whether the shared instance would have to, for these shapes."""

    def recalls(self) -> bool:
        """True once, after a wrong program has cast doubt on those that serve already."""

    def stop(self) -> None:
        """The session is closing, so no request may go on waiting for a compile."""


class Refusals(Protocol):
    """For an engine that does not take every operator. Pieces are cut round those, and run on another."""

    in_model: str | None
    """The first of them."""

    def of(self, node: Any, on_data: bool) -> str | None:
        """Why it does not take this node, whose inputs may depend on a request's values."""

    def settle(self, is_cut: bool) -> None:
        """Once it is known whether the model runs in pieces. Raises ModelError if it then has no way to run."""


@dataclass(frozen=True)
class Rivals:
    """The kernels that a backend can run one model on."""

    engines: Sequence[Kernels]
    """The first is the backend's own, and the last is the one that the fuser builds on."""
    fuser: Fuser | None
    compiles_at_once: bool
    last_resorts: Sequence[Kernels] = ()
    """For a bucket that fails its check on every engine."""


@dataclass(frozen=True)
class Traits:
    """What can be told about a model without running it."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    weight_bytes: int = 0
    """Of all the copies that the engine keeps on the device."""
    axes: tuple[Axis, ...] = ()
    """As declared. Which of them move together, and whether they can be padded, takes a request to tell."""
    plain_reason: str | None = None
    """Why only the engine's own call will do."""
    capture_obstacle: str | None = None
    """Why the model as it is cannot be captured. A rewriting for one bucket may remove that."""
    made_on_the_cpu: frozenset[str] = frozenset()
    """The values whose operators the engine lacks on the device."""
    may_flip: frozenset[str] = frozenset()
    """The outputs of a piece in which rounding can change a few elements wholly, as it can the best of some scores."""
    replans: bool = False
    """Whether a change of shape is likely to be slow on the device."""
    builds_each_shape: bool = False
    """Whether a new shape on the device waits for a compiler, so that timing others tells nothing."""
    is_random: bool = False
    """Whether each run advances a generator, so that only the user's requests may run it."""
    is_seeded: bool = False
    """Whether it promises one sequence of random numbers, so that only one instance may run it."""
    keeps_cache: bool = False
    """Whether its graphs write state in place. They then share one lane, and only requests may replay them."""
    compiles: bool = False
    """Whether a graph holds other kernels than the engine's own call, so that a build pays on the CPU too."""
    folds: bool = False
    """Whether a rewriting makes its graph quicker even where there is nothing to pad or resolve."""
    added_weight_bytes: Callable[[], int] = lambda: 0
    """What its instances have put on the device beyond `weight_bytes`, and share."""
    kind: str = "an ONNX model"
    """What a message calls the model."""
    rewriter: Rewriter | None = None
    opaque: Opaque | None = None
    rivals: Rivals | None = None
    compiler: Compiler | None = None
    refusals: Refusals | None = None
    explain: Callable[[], str | None] = lambda: None
    """A sentence on the choice of kernels, if there is something to say."""
    flatten: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None
    """Names each tensor of a feed that holds dicts or lists of them."""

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


@dataclass
class Tuning:
    """What the tuner should try of the engine's options on one model. It takes the groups in this order."""

    precisions: Sequence[str] = ()
    """The lower ones that it has. Each is an option of that name."""
    first: Trials = ()
    other_engine: str | None = None
    """It takes none of these options."""
    for_buckets: Trials = ()
    """They matter only where an axis is dynamic and its buckets are captured."""
    likely: Trials = ()
    unlikely: Trials = ()
    last: Trials = ()
    """The least likely, and any that can take a compiler minutes, when nothing else is left to lose the time."""
    last_for_graphs: Trials = ()
    """As `last`, but they matter only where the model is captured."""
    compiling_engine: str | None = None
    """One to try at the very end, with its `compile` option and no other."""
    is_compute_bound: bool = False
    """Whether its kernels probably outweigh a request's copies, so that saving those can wait."""


class Instance(Protocol):
    """The model, ready to run on one stream. One thread uses it at a time."""

    stream: Stream
    host_inputs: frozenset[str]
    """The inputs that it reads on the host, which it is given as arrays."""
    obstacle: str | None
    """Why it cannot be captured, where only loading the model showed that."""

    def run(self, inputs: Mapping[str, Tensor | Array], outputs: Sequence[str]) -> list[Tensor]:
        """Run in the stream's order, with outputs that the engine allocates."""

    def bind(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Callable[[], None]:
        """A call that queues one run over these tensors, fit for capture. The instance then runs no other shape."""

    def capture(self, run: Callable[[], None]) -> Graph:
        """Record a warm call from `bind`."""

    def graph_bytes(self) -> int | None:
        """The device memory that its captures took outside a shared pool, if the engine tells."""


class CacheKeeper(Protocol):
    """An instance of a model that `keeps_cache`. At first its runs write to a stand-in for that."""

    def use_cache(self) -> None:
        """From now on its bound calls write the model's own cache, so they may only be captured."""


class Backend(Protocol):
    """One model on one engine and device."""

    traits: Traits
    shared: Instance
    """Takes any shape, and so must never be captured."""

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        """The engine's own call, from host to host, on the shared instance."""

    def rehearse(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        """As `run`, for a run that no user asked for: it leaves a model's own state as it was."""

    def run_on_cpu(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]: ...

    def other_calls(self) -> dict[str, Call]:
        """Further settings of the engine that may be quicker on a new shape, each with its description."""

    def tuning(self) -> Tuning: ...

    def instance(self, stream: Stream, rewritten: Any = None) -> Instance:
        """Of the model as it is, or of what its rewriter made."""

    def trim(self) -> None:
        """Give back the working memory that the shared instance is not using, if the engine can."""

    def close(self) -> None: ...
