"""A session with a model's signature and metadata, and with neither its operators nor its weights.

It answers the getters with ONNX Runtime's own objects, and refuses a malformed request in ONNX Runtime's own words, so
neither needs the client's session to be loaded.
"""

from contextlib import suppress
from typing import Any

import onnx
import onnxruntime as ort
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as OrtSession

from headrace.backends.ort.settings import CPU, FATAL_ONLY
from headrace.models.onnx.load import graphs

_ACCEPTED = "headrace.accepted"
"""The node at which every well-formed request stops."""
_METADATA = ("producer_name", "domain", "model_version", "doc_string", "metadata_props")


class Outline:
    """Watches a Headrace session open. Its first session of the engine is made as the client's would have been."""

    def __init__(self, model: str | bytes) -> None:
        self._model = model
        self._proto = onnx.ModelProto()
        self._scalars: set[str] = set()
        self.session: Any = None
        """None if no session was made from the model as the client gave it."""
        self.provider_options: dict[str, dict[str, str]] = {}
        self.has_loop = False
        """Whether values decide how long a run takes."""

    def read_model(self, model: onnx.ModelProto) -> None:
        if self._proto.ir_version:  # those that follow are pieces of the first
            return
        self._proto = onnx.ModelProto(
            ir_version=9,
            opset_import=[{"version": 18}],
            graph={"name": model.graph.name, "doc_string": model.graph.doc_string},
            **{field.name: value for field, value in model.ListFields() if field.name in _METADATA},
        )
        self._scalars = {value.name for value in model.graph.input if value.type.tensor_type.HasField("shape")}
        nodes = (node for graph in graphs(model.graph) for node in graph.node if node.op_type != "If")
        self.has_loop = any(field.HasField("g") for node in nodes for field in node.attribute)

    def read_session(self, model: str | bytes, session: Any) -> None:
        """The engine knows more sizes after optimising than the file declares, and clients compute with them."""
        if self.session is not None or model != self._model:
            return
        with suppress(Exception):  # as for a value that is no tensor; the client's own session then describes itself
            self._describe(session)

    def _describe(self, session: Any) -> None:
        required, optional = session.get_inputs(), session.get_overridable_initializers()
        graph = self._proto.graph
        graph.input.extend(self._declare(argument) for argument in (*required, *optional))
        graph.output.extend(self._declare(argument) for argument in session.get_outputs())
        graph.node.extend(_unreachable(graph))
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, FATAL_ONLY
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = outline = OrtSession(self._proto.SerializeToString(), options, [CPU])
        inputs = outline.get_inputs()
        outline._inputs_meta, outline._overridable_initializers = inputs[: len(required)], inputs[len(required) :]
        self.provider_options = session.get_provider_options()

    def _declare(self, argument: Any) -> onnx.ValueInfoProto:
        """The engine gives the same empty shape for a scalar and for an unknown rank."""
        kind = TensorProto.DataType.Value(argument.type.removeprefix("tensor(").removesuffix(")").upper())
        shape = argument.shape or ([] if argument.name in self._scalars else None)
        return helper.make_tensor_value_info(argument.name, kind, shape)

    def refusal(self, names: Any, feed: Any, run_options: Any) -> Exception | None:
        """What ONNX Runtime would raise for this `run` before its first operator, if anything."""
        try:
            self.session.run(names, feed, run_options if getattr(run_options, "terminate", False) else None)
        except Exception as error:
            if _ACCEPTED not in str(error):
                return error.with_traceback(None)
        return None


def _unreachable(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Makes each output from an element of an empty sequence, about whose shape the engine can infer nothing."""
    inputs = {value.name for value in graph.input}
    outputs = {value.name: value.type.tensor_type.elem_type for value in graph.output if value.name not in inputs}
    return [
        helper.make_node("SequenceEmpty", [], ["headrace.empty"]),
        helper.make_node("Constant", [], ["headrace.zero"], value_int=0),
        helper.make_node("SequenceAt", ["headrace.empty", "headrace.zero"], ["headrace.nothing"], _ACCEPTED),
        *(helper.make_node("Cast", ["headrace.nothing"], [name], to=kind) for name, kind in outputs.items()),
    ]
