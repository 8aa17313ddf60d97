"""ONNX Runtime as an engine.

A change of shape frees memory and plans that a captured graph still points to, so each graph gets a session of its
own. They are made from the graph as a first session optimised it, over one copy of its weights, which keeps them
quick to make and small.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from headrace.backends.ort import anchor
from headrace.backends.ort.fp16 import in_fp16
from headrace.backends.ort.instance import OrtInstance, our_errors, run_on_host, translate
from headrace.backends.ort.on_cpu import OnCpu
from headrace.backends.ort.optimised import Optimised, saving
from headrace.backends.ort.settings import Settings
from headrace.backends.ort.tuning import tuning
from headrace.backends.protocol import Call, Instance, Traits, Tuning
from headrace.device.device import Device
from headrace.device.pool import Pools
from headrace.device.stream import Stream, no_capture
from headrace.errors import ClosedError, EngineError, HeadraceError, ModelError
from headrace.models.onnx import screen
from headrace.models.onnx.load import DTYPES, Source, plain_reason, read, signature, weight_bytes
from headrace.models.onnx.rewriter import Rewriter, declared_axes, with_small_weights
from headrace.models.onnx.specialise import Specialised
from headrace.models.onnx.suit import suit

_LEVELS = ort.GraphOptimizationLevel
_LEAVE_WEIGHTS_ALONE = "TransposeOptimizer"
"""This one changes a weight under its old name, which would then be replaced by the shared copy."""
_TYPES = {f"tensor({onnx.TensorProto.DataType.Name(kind).lower()})": dtype for kind, dtype in DTYPES.items()}


class OrtBackend:
    """A model on ONNX Runtime: one session for any shape, and the means to make one for each bucket."""

    def __init__(
        self, model: object, device: Device, pools: Pools, options: Mapping[str, Any], *, instances: bool
    ) -> None:
        self._source, proto = read(model)
        self._device, self._settings = device, Settings(options)
        if self._settings.inherited is not None:
            self._settings.inherited.check(proto)
        self._optimised: Optimised | None = None
        self._first: OrtInstance | None = None
        self._without_search: OrtInstance | None = None
        self._creating = threading.Lock()
        self._operators: frozenset[str] = frozenset()
        """Of the graph that runs."""
        stream, obstacle = device.stream(), None
        loaded = in_fp16(self._source) if self._settings.fp16 else (self._source, proto)
        if self._settings.tensorrt is not None:
            obstacle = "TensorRT is not known to be safe to capture"
        elif instances or self._settings.fixed_dimensions:  # which makes a build pay on the CPU too
            obstacle = self._optimise(loaded[0], stream, pools)
        if self._first is None:
            self._first = OrtInstance(self._open_original(*loaded, stream), stream, {})
        self._rewriter = Rewriter(self._graph)
        self.traits = self._read_traits(proto, self._first, obstacle)
        self._cpu = OnCpu(self._source, self._settings, (*self.traits.inputs, *self.traits.outputs))
        self.shared: Instance = self._first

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
                    self._first = self._open(
                        optimised, optimised.model.clone(), stream, self._settings.session_options()
                    )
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
        stream: Stream,
        options: Any,
        level: Any = _LEVELS.ORT_DISABLE_ALL,
        **provider: str,
    ) -> OrtInstance:
        """A session over the shared weights. `model` is changed."""
        names = suit(model)
        options.graph_optimization_level = min(level, options.graph_optimization_level, key=int)
        optimised.lend_weights(model, options)
        session = self._create_anchored(ir.to_proto(model), options, stream, **provider)
        session.weights = optimised  # it borrows them
        instance = OrtInstance(session, stream, names)
        instance.find_host_values({str(value.name) for value in model.graph.inputs if value.uses()})
        return instance

    def _create_anchored(self, proto: onnx.ModelProto, options: Any, stream: Stream, **defaults: str) -> Any:
        wait = (lambda: None) if stream.device.driver.is_host else stream.synchronize
        create = partial(self._settings.create, anchor.with_anchor(proto), options, stream, **defaults)
        return anchor.create_anchored(create, options, wait)

    def _graph(self) -> ir.Model:
        if self._optimised is not None:
            return self._optimised.model
        self._source.require_unchanged()
        return with_small_weights(ir.from_proto(read(self._source.content)[1]), self._source)

    def _read_traits(self, proto: onnx.ModelProto, first: OrtInstance, obstacle: str | None) -> Traits:
        inputs, outputs = signature(proto.graph)
        inferred = {output.name: _TYPES.get(output.type) for output in first.session.get_outputs()}
        outputs = tuple(replace(spec, dtype=inferred[first.names.get(spec.name, spec.name)]) for spec in outputs)
        on_gpu, optimised = not self._device.driver.is_host, self._optimised
        copies = 1 if on_gpu or optimised is None else 2  # the CPU's session for any shape packs its own
        traits = Traits(inputs, outputs, copies * weight_bytes(proto), plain_reason=plain_reason((*inputs, *outputs)))
        if traits.plain_reason is not None:
            return traits
        try:
            running = ir.from_proto(proto) if optimised is None else optimised.model
        except ir.serde.SerdeError as error:
            return replace(traits, plain_reason=f"its graph could not be read ({error.__cause__})")
        first.find_host_values({str(value.name) for value in running.graph.inputs if value.uses()})
        first.obstacle = obstacle or screen.capture_obstacle(running) or first.obstacle
        self._operators = frozenset(node.op_type for node in running.graph)
        is_random = screen.is_random(running)
        return replace(
            traits,
            axes=declared_axes(inputs),
            capture_obstacle=first.obstacle,
            made_on_the_cpu=frozenset() if optimised is None else optimised.made_on_the_cpu,
            replans=on_gpu and optimised is not None and screen.has_convolution(running),
            is_random=is_random,
            is_seeded=screen.is_seeded(running),
            compiles=self._settings.fixed_dimensions and first.obstacle is None,
            folds=True,
            rewriter=None if is_random or (optimised is None and obstacle is not None) else self._rewriter,
        )

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        if (first := self._first) is None:
            raise ClosedError("the session is closed")
        return run_on_host(first.session, feed, outputs, self._cpu.bfloat16, first.names)

    rehearse = run

    def run_on_cpu(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        return (self.run if self._device.driver.is_host else self._cpu.run)(feed, outputs)

    def other_calls(self) -> dict[str, Call]:
        searches = self.traits.replans and not self._settings.sets("cudnn_conv_algo_search")
        return {"without cuDNN's search": self._run_without_search} if searches else {}

    def _run_without_search(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        with self._creating, our_errors():
            if (optimised := self._optimised) is None:
                raise ClosedError("the session is closed")
            if (instance := self._without_search) is None:
                model, stream, options = (
                    optimised.model.clone(),
                    self._device.stream(),
                    self._settings.session_options(),
                )
                instance = self._open(optimised, model, stream, options, cudnn_conv_algo_search="DEFAULT")
                self._without_search = instance
        return run_on_host(instance.session, feed, outputs, self._cpu.bfloat16, instance.names)

    def tuning(self) -> Tuning:
        return tuning(self._device.driver.is_host, self._operators)

    def instance(self, stream: Stream, rewritten: Specialised | None = None) -> Instance:
        if (optimised := self._optimised) is None:
            raise EngineError(f"there is only one instance of the engine: {self.traits.capture_obstacle}")
        model = (optimised if rewritten is None else rewritten).model.clone()
        obstacle = self.traits.capture_obstacle if rewritten is None else screen.capture_obstacle(model)
        options = self._settings.session_options()
        options.add_session_config_entry("optimization.disable_specified_optimizers", _LEAVE_WEIGHTS_ALONE)
        if self._device.driver.is_host:
            options.enable_cpu_mem_arena &= self._settings.fixed_dimensions  # it never gives back its first megabyte
            options.add_session_config_entry("session.disable_prepacking", "1")  # which would copy the weights
        elif obstacle is None:
            options.enable_mem_pattern = False  # it would allocate the working memory a second time
            options.intra_op_num_threads = 1  # nothing runs on the CPU, so it needs no thread pool
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        # Fixed shapes let the engine fuse more. That rounds differently, which a quantizer would turn into whole steps.
        fuses = rewritten is not None and not any("Quantize" in operator for operator in self._operators)
        fuses = fuses and not screen.has_constant_output(model)  # It would fold that, and then keep it on the CPU.
        level = _LEVELS.ORT_ENABLE_EXTENDED if fuses else _LEVELS.ORT_DISABLE_ALL
        with our_errors():
            instance = self._open(optimised, model, stream, options, level, arena_extend_strategy="kSameAsRequested")
        if rewritten is not None and not self._device.driver.is_host:  # it has no arithmetic on shapes left
            obstacle = obstacle or instance.cpu_operator()
        instance.obstacle = obstacle or instance.obstacle
        return instance

    def trim(self) -> None:
        """The engine shrinks its arena only at the end of a run, so this starts one that stops before any kernel."""
        if (driver := self._device.driver).is_host:
            return
        options = ort.RunOptions()
        options.terminate, options.log_severity_level = True, 4
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{driver.index}")
        feed = {
            spec.name: np.zeros([dim if isinstance(dim, int) else 1 for dim in spec.dims or ()], spec.dtype)
            for spec in self.traits.inputs
            if spec.required
        }
        with no_capture, suppress(Exception):  # it reports that it was stopped
            if (first := self._first) is not None:
                first.session.run(None, feed, options)

    def close(self) -> None:
        self._cpu.close()
        self._rewriter.close()
        with self._creating:
            self._first = self._without_search = self._optimised = None
        del self.shared
