"""What our ONNX Runtime sessions take over from one that a client made."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from headrace.errors import InputError
from headrace.models.onnx.load import graphs, locations


@dataclass(frozen=True)
class Inherited:
    """The options of a client's own session, for those that the drop-in makes beside it."""

    copy_options: Callable[[], Any]
    """Gives a new `SessionOptions` each time. Its entries and dimension overrides cannot be listed, only copied."""
    given_options: Any = None
    """The client's own object. A started session's copy has forgotten the external weights that it held."""
    tensorrt: Mapping[str, str] | None = None
    """That provider's options, if it comes before CUDA's."""
    cuda: Mapping[str, str] | None = None
    """That provider's options. A library sets them for all its users, so they do not count as a choice of engine."""
    on_model: Callable[[onnx.ModelProto], object] = lambda model: None
    """Is shown the model as it was read, which saves the drop-in reading it too."""
    on_session: Callable[[str | bytes, Any], object] = lambda model, session: None
    """Is shown each session, with the path or the bytes that it was made from."""

    def session_options(self) -> Any:
        options = self.copy_options()
        options.optimized_model_filepath = ""  # the file is the client's
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL  # a capture follows one thread
        return options

    def check(self, model: onnx.ModelProto) -> None:
        self.on_model(model)
        if (name := self._supplied_weight(model)) is not None:
            raise InputError(f"the program supplies the weight {name!r}, and may change it")
        if self.tensorrt is not None and not is_on(self.tensorrt.get("trt_engine_cache_enable")):  # noqa: SIM102
            if not any(node.op_type == "EPContext" for node in model.graph.node):
                raise InputError("without trt_engine_cache_enable, TensorRT would compile the model twice")

    def _supplied_weight(self, model: onnx.ModelProto) -> str | None:
        """Options tell what they hold only by refusing the same name again."""
        if self.given_options is None:
            return None
        options, array = _copy(self.given_options), np.zeros(1, np.uint8)
        value = ort.OrtValue.ortvalue_from_numpy(array)
        weights = [tensor for graph in graphs(model.graph) for tensor in graph.initializer]
        name = None
        try:
            for name in {tensor.name for tensor in weights}:
                options.add_initializer(name, value)
                options.add_external_initializers([name], [value])
            for name in (
                locations(weights) if hasattr(options, "add_external_initializers_from_files_in_memory") else ()
            ):
                options.add_external_initializers_from_files_in_memory([name], [array], [array.nbytes])
        except Exception:  # its exceptions share no base class
            return name
        return None


def copier(options: Any) -> Callable[[], Any]:
    """Gives copies of the options as they are now. The client may go on to change its object for another session."""
    return partial(_copy, _copy(options))


def _copy(options: Any) -> Any:
    """Only a session gives out a copy. This one is never started."""
    empty = onnx.ModelProto(ir_version=9, opset_import=[{"version": 18}], graph={"name": "empty"})
    return ort.capi._pybind_state.InferenceSession(options, empty.SerializeToString(), False, False).session_options


def is_on(option: object) -> bool:
    """Whether a provider's switch or address is set."""
    return str(option).lower() not in ("none", "", "0", "false")
