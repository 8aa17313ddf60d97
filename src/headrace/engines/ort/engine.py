"""ONNX Runtime as an engine.

A change of shape frees memory and plans that a captured graph still points to, so each graph gets a session of its
own. They are made from the graph as a first session optimised it, over one copy of its weights, which keeps them
quick to make and small.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort

from headrace.device.device import Device
from headrace.device.pool import Pools
from headrace.device.stream import Stream, no_capture
from headrace.engines.onnx.axes import shares_statistics, trace_axes
from headrace.engines.ort import anchor
from headrace.engines.ort.fixed import FixedInstance
from headrace.engines.ort.halved import halved
from headrace.engines.ort.instance import OrtInstance, our_errors, run_on_host, translate
from headrace.engines.ort.on_cpu import OnCpu
from headrace.engines.ort.optimised import Optimised, saving
from headrace.engines.ort.settings import Settings
from headrace.engines.protocol import Instance, Traits
from headrace.errors import ClosedError, EngineError, HeadraceError, ModelError
from headrace.models.onnx import screen
from headrace.models.onnx.load import DTYPES, Source, plain_reason, read, signature, weight_bytes

_LEVELS = ort.GraphOptimizationLevel
_TYPES = {f"tensor({onnx.TensorProto.DataType.Name(kind).lower()})": dtype for kind, dtype in DTYPES.items()}


class OrtEngine:
    """A model on ONNX Runtime: one session for any shape, and the means to make one for each bucket."""

    def __init__(
        self, model: object, device: Device, pools: Pools, options: Mapping[str, Any], *, instances: bool
    ) -> None:
        self._source, proto = read(model)
        self._device, self._settings = device, Settings(options)
        if self._settings.inherited is not None:
            self._settings.inherited.check(proto)
        self._optimised: Optimised | None = None
        self._session: Any = None
        self._names: Mapping[str, str] = {}
        """What the session for any shape calls an output, where that differs."""
        self.operators: frozenset[str] = frozenset()
        """Of the graph that runs."""
        stream, obstacle = device.stream(), None
        loaded = halved(self._source) if self._settings.fp16 else (self._source, proto)
        if self._settings.tensorrt is not None:
            obstacle = "TensorRT is not known to be safe to capture"
        elif instances or self._settings.fixed_dimensions:  # which makes a build pay on the CPU too
            obstacle = self._optimise(loaded[0], stream, pools)
        if self._session is None:
            self._session = self._open_original(*loaded, stream)
        self.traits = self._read_traits(proto, obstacle)
        self._always_waits = self.traits.capture_obstacle is not None
        self._cpu = OnCpu(self._source, self._settings, (*self.traits.inputs, *self.traits.outputs))
        self.shared: Instance = OrtInstance(self._session, stream, self._always_waits, self._names)

    def _optimise(self, source: Source, stream: Stream, pools: Pools) -> str | None:
        """Returns why nothing can be captured. A model that fails here may still load as it is."""
        options, is_host = self._settings.session_options(), self._device.driver.is_host
        if is_host:  # the next level changes the layout of tensors, which the passes cannot follow
            options.graph_optimization_level = min(
                options.graph_optimization_level, _LEVELS.ORT_ENABLE_EXTENDED, key=int
            )
        options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            with self._loading(), saving(options) as files:
                with no_capture:  # its end waits for the whole device, as its start does
                    self._settings.create(source.content, options, stream)
                optimised = Optimised(*files)
                optimised.upload(pools)
                if not is_host:
                    self._session = self._open(optimised, optimised.model, self._settings.session_options(), stream)
                    self._names = optimised.names
        except ModelError as error:
            return f"the optimised graph could not be kept ({error.__cause__})"
        self._optimised = optimised
        return optimised.obstacle

    def _open_original(self, source: Source, proto: onnx.ModelProto, stream: Stream) -> Any:
        options = self._settings.session_options()
        with self._loading():
            if self._settings.tensorrt is not None or source.weight_files:
                # It must load by its path, so it has no anchor. Freeing weights from outside the arena waits too.
                options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
            elif not self._device.driver.is_host:
                return self._create_anchored(proto, options, stream)
            return self._settings.create(source.content, options, stream)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except HeadraceError:
            raise
        except Exception as error:
            if not isinstance(translated := translate(error), EngineError):
                raise translated from error
            raise ModelError(f"ONNX Runtime cannot load {self._source.label}: {error}") from error

    def _open(
        self,
        optimised: Optimised,
        model: ir.Model,
        options: Any,
        stream: Stream,
        level: Any = _LEVELS.ORT_DISABLE_ALL,
        **defaults: str,
    ) -> Any:
        """A session over the shared weights."""
        options.graph_optimization_level = min(level, options.graph_optimization_level, key=int)
        optimised.lend_weights(model, options)
        session = self._create_anchored(ir.to_proto(model), options, stream, **defaults)
        session.weights = optimised  # it borrows them
        return session

    def _create_anchored(self, proto: onnx.ModelProto, options: Any, stream: Stream, **defaults: str) -> Any:
        wait = (lambda: None) if stream.device.driver.is_host else stream.synchronize
        create = partial(self._settings.create, anchor.with_anchor(proto), options, stream, **defaults)
        return anchor.create_anchored(create, options, wait)

    def _read_traits(self, proto: onnx.ModelProto, obstacle: str | None) -> Traits:
        inputs, outputs = signature(proto.graph)
        inferred = {output.name: _TYPES.get(output.type) for output in self._session.get_outputs()}
        outputs = tuple(replace(spec, dtype=inferred[self._names.get(spec.name, spec.name)]) for spec in outputs)
        on_gpu = not self._device.driver.is_host
        copies = 1 if on_gpu or self._optimised is None else 2  # the CPU's session for any shape packs its own
        traits = Traits(inputs, outputs, copies * weight_bytes(proto), plain_reason=plain_reason((*inputs, *outputs)))
        if traits.plain_reason is not None:
            return traits
        try:
            running = ir.from_proto(proto) if self._optimised is None else self._optimised.model
        except ir.serde.SerdeError as error:
            return replace(traits, plain_reason=f"its graph could not be read ({error.__cause__})")
        obstacle, host_inputs = obstacle or screen.capture_obstacle(running), set()
        if on_gpu:
            session = self._session
            host_inputs = _on_host(session.get_inputs(), session.get_input_memory_infos())
            host_inputs &= {value.name for value in running.graph.inputs if value.uses()}
            host_outputs = _on_host(session.get_outputs(), session.get_output_memory_infos()) - {anchor.NAME}
            for name in sorted(host_inputs | host_outputs):
                obstacle = obstacle or f"the engine handles {name!r} on the CPU"
        self.operators = frozenset(node.op_type for node in running.graph)
        is_random = screen.is_random(running)
        return replace(
            traits,
            axes=tuple(trace_axes(proto)),
            capture_obstacle=obstacle,
            host_inputs=frozenset(host_inputs),
            replans=on_gpu and self._optimised is not None and screen.has_convolution(running) and not is_random,
            is_random=is_random,
            shares_statistics=shares_statistics(proto),
            compiles=self._settings.fixed_dimensions and obstacle is None,
        )

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        if (session := self._session) is None:
            raise ClosedError("the session is closed")
        return run_on_host(session, feed, outputs, self._cpu.bfloat16, self._names)

    def run_on_cpu(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        return (self.run if self._device.driver.is_host else self._cpu.run)(feed, outputs)

    def instance(self, stream: Stream) -> Instance:
        create = partial(self._instance, stream)
        return FixedInstance(create, self.traits.inputs) if self._settings.fixed_dimensions else create({})

    def _instance(self, stream: Stream, sizes: Mapping[str, int]) -> OrtInstance:
        if (optimised := self._optimised) is None:
            raise EngineError(f"there is only one instance of the engine: {self.traits.capture_obstacle}")
        options = self._settings.session_options()
        for name, size in sizes.items():
            options.add_free_dimension_override_by_name(name, size)
        if self._device.driver.is_host:
            # That arena never gives back its first megabyte, which would fill as the instance serves other shapes.
            options.enable_cpu_mem_arena &= self._settings.fixed_dimensions
            options.add_session_config_entry("session.disable_prepacking", "1")  # which would copy the weights
        elif not self._always_waits:
            options.enable_mem_pattern = False  # it would allocate the working memory a second time
            options.intra_op_num_threads = 1  # nothing runs on the CPU, so it needs no thread pool
        level = _LEVELS.ORT_ENABLE_EXTENDED if sizes else _LEVELS.ORT_DISABLE_ALL
        with our_errors():
            session = self._open(
                optimised, optimised.model, options, stream, level, arena_extend_strategy="kSameAsRequested"
            )
        return OrtInstance(session, stream, self._always_waits, optimised.names)

    def close(self) -> None:
        self._cpu.close()
        self._session = self._optimised = None
        del self.shared


def _on_host(values: Sequence[Any], memories: Sequence[Any]) -> set[str]:
    pairs = zip(values, memories, strict=True)
    return {value.name for value, memory in pairs if memory is None or memory.name != "Cuda"}
