"""An ONNX model that may run on PyTorch's kernels.

ONNX Runtime still loads the model, optimises its graph and gives the answers that every program is checked against. It
does that on the GPU where it can, and otherwise on the CPU.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from headrace.backends.fused.kernels import Fuser
from headrace.backends.lowered import loading
from headrace.backends.lowered.supported import missing
from headrace.backends.ort.backend import OrtBackend
from headrace.backends.protocol import Call, Instance, Rivals, Tuning
from headrace.device.device import Device
from headrace.device.pool import Pools
from headrace.device.stream import Stream
from headrace.errors import ClosedError, DeviceError, EngineError
from headrace.models.onnx import screen

if TYPE_CHECKING:
    from headrace.backends.lowered.model import LoweredModel

_ADVICE = (
    "PyTorch's build for this GPU is not installed. With it, this model's buckets would take less memory, and its busy "
    "ones would be compiled into fewer kernels."
)
_STAYS = "It stays on ONNX Runtime's kernels, since PyTorch's cannot run it: {}."
_BUILD_SECONDS = 0.25


class LoweredBackend(OrtBackend):
    """With `only_torch`, it runs on PyTorch from the start. Otherwise the buckets' measurements decide."""

    def __init__(
        self,
        model: object,
        device: Device,
        pools: Pools,
        options: Mapping[str, Any],
        *,
        instances: bool,
        only_torch: bool,
        has_provider: bool,
        compiles: bool | None,
    ) -> None:
        """`has_provider` is whether ONNX Runtime can use the device. `compiles` is the user's option."""
        front = device if has_provider else Device("cpu")
        super().__init__(model, front, pools if has_provider else front.own, options, instances=instances or only_torch)
        self._target, self.only_torch = device, False
        self._lowered: LoweredModel | None = None
        self._fuser: Fuser | None = None
        self._advice: str | None = None
        self.traits = replace(self.traits, explain=self._explain, added_weight_bytes=self._added_weight_bytes)
        if not has_provider and self._optimised is not None:  # The CPU's two copies are one on the device.
            self.traits = replace(self.traits, weight_bytes=self.traits.weight_bytes // 2)
        traits, optimised = self.traits, self._optimised
        lack: str | None
        if optimised is None or traits.plain_reason is not None:
            lack = traits.plain_reason or traits.capture_obstacle or "it is given no graphs"
        else:
            lack = missing(optimised.model)
            if lack is not None and (only_torch or compiles) and missing(optimised.model, but_noise=True) is None:
                self._leave_to_pieces(lack, has_provider)
                return
        if lack is not None and not has_provider:
            self.close()
            raise DeviceError(
                f"PyTorch's kernels cannot run this model ({lack}), and onnxruntime cannot use {device.name}; "
                + ("use engine='migraphx'" if device.driver.kind == "hip" else "install Headrace's `cuda` extra")
                + ", or pass device='cpu'"
            )
        if lack is not None or optimised is None:
            self._advice = _STAYS.format(lack)
            return
        if not (only_torch or loading.may_use_a_gpu() or device.driver.is_host):
            self._advice = _ADVICE
            return
        self._fuser = None if compiles is False else Fuser(device, self._settings.uses_tf32, self.lowered)
        engines = (_Lowered(self),) if only_torch else (_Own(self), _Lowered(self))
        # With no GPU answer of the engine's to show what TF32 does to this model, a check can take that for a fault.
        exact = [_Lowered(self, is_exact=True)] if not has_provider and self._settings.uses_tf32 else []
        rivals = Rivals(engines, self._fuser, bool(compiles), exact)
        self.traits = replace(traits, rivals=rivals, compiles=only_torch or bool(compiles))
        if only_torch:
            self.only_torch, self.shared = True, self.lowered().shared()
            replans = not device.driver.is_host and screen.has_convolution(optimised.model)
            obstacle = screen.capture_obstacle(optimised.model)
            self.traits = replace(self.traits, replans=replans, capture_obstacle=obstacle)

    def _leave_to_pieces(self, lack: str, has_provider: bool) -> None:
        """A cut replaces the model's noise, and its pieces are lowered. ONNX Runtime runs it only whole."""
        self.traits = replace(self.traits, compiles=True, made_on_the_cpu=frozenset())
        self._advice = _STAYS.format(lack)
        if not has_provider:
            self.lowered().leave_to_reference(f"PyTorch's kernels lack {lack}. It has only the CPU")
            self.only_torch, self.shared = True, self.lowered().shared()

    def lowered(self) -> "LoweredModel":
        from headrace.backends.lowered.model import LoweredModel

        with self._creating:
            if self._optimised is None:
                raise ClosedError("the session is closed")
            if self._lowered is None:
                self._lowered = LoweredModel(self._optimised, self._target, self._reference, self._settings.uses_tf32)
            return self._lowered

    def _reference(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        """On the GPU, a new shape of a convolution would take the engine seconds."""
        try:
            return (self.run_on_cpu if self.traits.replans else self.run)(feed, outputs)
        except EngineError:  # Some operators and types exist only on the GPU, and it tolerates more inputs.
            return self.run(feed, outputs)

    def other_calls(self) -> dict[str, Call]:
        if self.only_torch:
            return {}
        if self.traits.rivals is None:
            return super().other_calls()
        # This is quicker than the engine without cuDNN's search, which also logs a warning for each convolution.
        return {"on PyTorch's kernels": self._run_lowered} if self.traits.replans and loading.is_ready() else {}

    def _run_lowered(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        return self.lowered().any_shape.run_on_host(feed, outputs)

    def _explain(self) -> str | None:
        return self._advice if (lowered := self._lowered) is None else lowered.explain()

    def _added_weight_bytes(self) -> int:
        """Where ONNX Runtime has only the CPU, `weight_bytes` stands for a copy that the lowering makes."""
        own = 0 if (lowered := self._lowered) is None else lowered.weights.nbytes
        return own if self._device is self._target else max(0, own - self.traits.weight_bytes)

    def tuning(self) -> Tuning:
        found = Tuning() if self.only_torch else super().tuning()
        if self.traits.rivals is not None and not self.only_torch:
            found.other_engine = "torch"
        if self._fuser is not None:
            found.compiling_engine = "torch"
        return found

    def instance(self, stream: Stream, rewritten: Any = None) -> Instance:
        return (self._lowered_instance if self.only_torch else super().instance)(stream, rewritten)

    def _lowered_instance(self, stream: Stream, rewritten: Any, is_exact: bool = False) -> Instance:
        lowered, source = self.lowered(), rewritten or self._optimised
        assert source is not None
        instance = lowered.instance(source.model, stream, is_exact)
        instance.obstacle = screen.capture_obstacle(source.model) or instance.obstacle
        return instance

    def trim(self) -> None:
        super().trim()
        if (lowered := self._lowered) is not None:
            lowered.trim()

    def close(self) -> None:
        if self._fuser is not None:
            self._fuser.close()
        super().close()
        lowered, self._lowered = self._lowered, None
        if lowered is not None:
            lowered.close()


class _Own:
    """ONNX Runtime's kernels."""

    name = "ONNX Runtime's kernels"

    def __init__(self, backend: LoweredBackend) -> None:
        self._backend = backend
        self.price = 4 * loading.IMPORT_SECONDS if backend.traits.replans else _BUILD_SECONDS

    def is_ready(self) -> bool:
        return True

    def prepare(self) -> Future[None]:
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def instance(self, stream: Stream, rewritten: Any) -> Instance:
        return self._backend.instance(stream, rewritten)


class _Lowered:
    """PyTorch's kernels, one or a few for each operator."""

    def __init__(self, backend: LoweredBackend, is_exact: bool = False) -> None:
        self._backend, self._is_exact = backend, is_exact
        self.name = "PyTorch's kernels" + " without TF32" * is_exact

    @property
    def price(self) -> float:
        return _BUILD_SECONDS if loading.is_imported() else loading.IMPORT_SECONDS

    def is_ready(self) -> bool:
        return self._backend.only_torch or loading.is_ready()

    def prepare(self) -> Future[None]:
        return loading.import_in_background()

    def instance(self, stream: Stream, rewritten: Any) -> Instance:
        return self._backend._lowered_instance(stream, rewritten, self._is_exact)
