"""ONNX Runtime as an engine.

A change of shape frees memory and plans that a captured graph still points to, so each graph gets a session of its
own. Creating one holds the GIL; they are made from the graph as the first session optimised it, over one copy of its
weights, which keeps them quick to make and small.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from headrace.device.device import Device, copy
from headrace.device.pool import Pools
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.engines.folder import PrivateFolder
from headrace.engines.onnx import screen
from headrace.engines.onnx.axes import shares_statistics, trace_axes
from headrace.engines.onnx.model import DTYPES, Source, plain_reason, read, signature, weight_bytes
from headrace.engines.ort import anchor
from headrace.engines.ort.fixed import FixedInstance
from headrace.engines.ort.halved import halved
from headrace.engines.ort.instance import OrtInstance, our_errors, run_on_host, translate
from headrace.engines.ort.on_cpu import OnCpu
from headrace.engines.ort.settings import Settings
from headrace.engines.protocol import Instance, Traits
from headrace.errors import ClosedError, EngineError, HeadraceError, ModelError
from headrace.shapes.layout import Layout

_COMPILED = "TensorRT is not known to be safe to capture"


class OrtEngine:
    def __init__(
        self, model: object, device: Device, pools: Pools, options: Mapping[str, Any], *, instances: bool
    ) -> None:
        self._source, proto = read(model)
        self._device, self._pools, self._settings = device, pools, Settings(options)
        if self._settings.inherited is not None:
            self._settings.inherited.check(proto)
        self._is_compiled = self._settings.tensorrt is not None  # such a graph cannot be saved for more instances
        instances |= self._settings.fixed_dimensions  # which makes a build pay on the CPU too
        self._folder = PrivateFolder() if instances and not self._is_compiled else None
        self._weights: dict[str, Any] | None = None
        self.operators: frozenset[str] = frozenset()
        """Of the graph that runs."""
        stream = device.stream()
        loaded = halved(self._source) if self._settings.fp16 else (self._source, proto)
        self._session = self._first_session(*loaded, stream)
        self.traits = self._read_traits(proto)
        self._always_waits = self.traits.capture_obstacle is not None
        self._cpu = OnCpu(self._source, self._settings, (*self.traits.inputs, *self.traits.outputs))
        self.shared: Instance = OrtInstance(self._session, stream, self._always_waits)

    def _first_session(self, source: Source, proto: onnx.ModelProto, stream: Stream) -> Any:
        options = self._settings.session_options()
        if self._folder is not None:
            options.optimized_model_filepath = str(self._optimised)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        try:
            if self._is_compiled or source.weight_files:
                # It must load by its path, so it has no anchor. Freeing weights from outside the arena waits too.
                options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
            elif self._folder is not None:
                return self._create_anchored(anchor.with_anchor(proto), options, stream)
            return self._settings.create(source.content, options, stream)
        except HeadraceError:
            raise
        except Exception as error:
            if not isinstance(translated := translate(error), EngineError):
                raise translated from error
            raise ModelError(f"ONNX Runtime cannot load {self._source.label}: {error}") from error

    def _create_anchored(self, model: str | bytes, options: Any, stream: Stream, **defaults: str) -> Any:
        wait = (lambda: None) if stream.device.driver.is_host else stream.synchronize
        return anchor.create_anchored(lambda: self._settings.create(model, options, stream, **defaults), options, wait)

    @property
    def _optimised(self) -> Path:
        assert self._folder is not None
        return self._folder.path / "model.onnx"

    def _prepare_optimised(self) -> onnx.ModelProto:
        """Exporters leave stale sizes on outputs. A plain run ignores them, but a bound one is refused."""
        optimised = onnx.load(self._optimised, load_external_data=False)
        for value in (*optimised.graph.output, *optimised.graph.value_info):
            for dim in value.type.tensor_type.shape.dim:
                dim.ClearField("dim_value")
        is_anchored = any(value.name == anchor.NAME for value in optimised.graph.output)
        self._optimised.write_bytes(optimised.SerializeToString() if is_anchored else anchor.with_anchor(optimised))
        return optimised

    def _read_traits(self, proto: onnx.ModelProto) -> Traits:
        inputs, outputs = signature(proto.graph)
        by_name = {f"tensor({onnx.TensorProto.DataType.Name(kind).lower()})": dtype for kind, dtype in DTYPES.items()}
        inferred = {output.name: by_name.get(output.type) for output in self._session.get_outputs()}
        outputs = tuple(replace(spec, dtype=inferred[spec.name]) for spec in outputs)
        copies = 1 if self._folder is None else 2  # the first session's, and the one that the others share
        traits = Traits(inputs, outputs, copies * weight_bytes(proto), plain_reason=plain_reason((*inputs, *outputs)))
        if traits.plain_reason is not None:
            return traits
        running = proto if self._folder is None else self._prepare_optimised()
        obstacle, host_inputs = _COMPILED if self._is_compiled else screen.capture_obstacle(running), set()
        if not self._device.driver.is_host:
            session = self._session
            host_inputs = _on_host(session.get_inputs(), session.get_input_memory_infos())
            host_inputs &= screen.consumed_names(running)
            host_outputs = _on_host(session.get_outputs(), session.get_output_memory_infos()) - {anchor.NAME}
            for name in sorted(host_inputs | host_outputs):
                obstacle = obstacle or f"the engine handles {name!r} on the CPU"
        self.operators = frozenset(node.op_type for node in running.graph.node)
        is_random = screen.is_random(running)
        uses_cudnn = not self._device.driver.is_host and not self._is_compiled
        return replace(
            traits,
            axes=tuple(trace_axes(proto)),
            capture_obstacle=obstacle,
            host_inputs=frozenset(host_inputs),
            replans=screen.has_convolution(running) and not is_random and uses_cudnn,
            is_random=is_random,
            shares_statistics=shares_statistics(proto),
            compiles=self._settings.fixed_dimensions and obstacle is None,
        )

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        if (session := self._session) is None:
            raise ClosedError("the session is closed")
        return run_on_host(session, feed, outputs, self._cpu.bfloat16)

    def run_on_cpu(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        return (self.run if self._device.driver.is_host else self._cpu.run)(feed, outputs)

    def share_weights(self) -> None:
        if self._weights is not None:
            return
        graph = onnx.load(self._optimised, load_external_data=False).graph
        large = [t for t in graph.initializer if t.external_data and t.data_type in DTYPES]
        large = [t for t in large if t.data_type != onnx.TensorProto.BFLOAT16]  # its DLPack import lacks the type
        layout = Layout([tuple(t.dims) for t in large], [DTYPES[t.data_type] for t in large])
        memory, weights = self._pools.device.take(layout.size), {}
        for initializer, place in zip(large, layout.places, strict=True):
            tensor = Tensor(self._device, memory, place.shape, place.dtype, place.offset)
            copy(tensor, onnx.numpy_helper.to_array(initializer, str(self._optimised.parent))).synchronize()
            weights[initializer.name] = ort.OrtValue.from_dlpack(tensor)
        self._device.own.pinned.trim()
        self._weights = weights

    def instance(self, stream: Stream) -> Instance:
        create = partial(self._instance, stream)
        return FixedInstance(create, self.traits.inputs) if self._settings.fixed_dimensions else create({})

    def _instance(self, stream: Stream, sizes: Mapping[str, int]) -> OrtInstance:
        options, levels = self._settings.session_options(), ort.GraphOptimizationLevel
        most = levels.ORT_ENABLE_EXTENDED if sizes else levels.ORT_DISABLE_ALL  # the layout is already chosen
        options.graph_optimization_level = min(most, options.graph_optimization_level, key=int)
        for name, size in sizes.items():
            options.add_free_dimension_override_by_name(name, size)
        if self._device.driver.is_host:
            # That arena never gives back its first megabyte, which would fill as the instance serves other shapes.
            options.enable_cpu_mem_arena &= self._settings.fixed_dimensions
        elif not self._always_waits:
            options.enable_mem_pattern = False  # it would allocate the working memory a second time
            options.intra_op_num_threads = 1  # nothing runs on the CPU, so it needs no thread pool
        for name, value in (self._weights or {}).items():
            options.add_initializer(name, value)
        with our_errors():
            session = self._create_anchored(
                str(self._optimised), options, stream, arena_extend_strategy="kSameAsRequested"
            )
        session.weights = self._weights  # it borrows them
        return OrtInstance(session, stream, self._always_waits)

    def close(self) -> None:
        self._cpu.close()
        self._session = self._weights = None
        del self.shared
        if self._folder is not None:
            self._folder.remove()


def _on_host(values: Sequence[Any], memories: Sequence[Any]) -> set[str]:
    pairs = zip(values, memories, strict=True)
    return {value.name for value, memory in pairs if memory is None or memory.name != "Cuda"}
