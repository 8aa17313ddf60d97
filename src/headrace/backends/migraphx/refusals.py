"""The operators of a model that MIGraphX must not be given, and what becomes of the model."""

import onnx_ir as ir

from headrace.backends.migraphx.model import Model
from headrace.backends.migraphx.substitute import Substitute, log
from headrace.errors import ModelError


class Refusals:
    """Pieces are cut round them. A model that is not cut needs PyTorch."""

    def __init__(self, model: Model, substitute: Substitute) -> None:
        """Raises ModelError for an operator or a type that no engine on the device has."""
        self._model, self._substitute = model, substitute
        self.in_model = (lack := model.lack()) or model.misreading()
        if self.in_model is not None:
            substitute.take_over(self.in_model, warns=False)
        self._has_torch, self._explanation = substitute.torch is not None, substitute.explain()
        if lack is not None and not self._has_torch:
            raise self._error()

    def of(self, node: ir.Node, on_data: bool) -> str | None:
        return self._model.refusal_of(node, on_data)

    def settle(self, is_cut: bool) -> None:
        if self.in_model is None:
            return
        if is_cut:
            where = "PyTorch's kernels" if self._has_torch else "the CPU"
            log.warning("%s. The model is cut into pieces, and that part runs on %s.", self._complaint(), where)
        elif self._has_torch:
            log.warning("%s", self._explanation)
        else:
            raise self._error()

    def _complaint(self) -> str:
        return f"{self._substitute.name} cannot run {self._model.source.label}: {self.in_model}"

    def _error(self) -> ModelError:
        return ModelError(f"{self._complaint()}; {self._substitute.fix}")
