"""`onnxruntime.IOBinding` for a session that Headrace serves.

ONNX Runtime's own binding belongs to a loaded session, and does not tell what is bound to it. So this one keeps a list.
Whatever it does not understand is bound again on the client's own session, which accepts or refuses it.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from operator import index as as_index
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import IOBinding as OrtBinding

from headrace.backends.ort.settings import CPU
from headrace.device.device import LEASE_FROM, Device
from headrace.device.native_batch import open_batch
from headrace.device.stream import Stream, no_capture
from headrace.device.tensor import Tensor
from headrace.drivers.cuda import CudaDriver
from headrace.dropin import values
from headrace.dropin.choice import first_working
from headrace.dropin.values import Value
from headrace.errors import InputError
from headrace.models.onnx.load import DTYPES, ELEMENT_TYPES
from headrace.runtime.request import on_host
from headrace.session.session import Session

Method = TypeVar("Method", bound=Callable[..., Any])


class Bound(NamedTuple):
    """One input or output: the call that bound it, and what that means to us."""

    method: str
    arguments: tuple[Any, ...]
    value: Value | None = None
    allocate_on_device: bool | None = None
    """For an output with no memory yet."""

    @property
    def is_foreign(self) -> bool:
        """Whether only ONNX Runtime can use it."""
        return self.value is None and self.allocate_on_device is None


def _unless_plain(method: Method) -> Method:
    theirs = getattr(OrtBinding, method.__name__)

    @wraps(method)
    def either(self: "IOBinding", *arguments: Any, **keywords: Any) -> Any:
        return (theirs if self._standby is None else method)(self, *arguments, **keywords)

    return cast("Method", either)


class IOBinding(OrtBinding):  # type: ignore[misc]
    """For any session that Headrace does not serve, this is its base class and nothing more."""

    _standby: Any = None

    def __init__(self, session: Any) -> None:
        accelerator = getattr(session, "_accelerator", None)
        if accelerator is None or session._standby is None or (served := accelerator.open()) is None:
            super().__init__(session)
            return
        self._owner = session  # whose end would close the one that serves
        self._standby, self._outline = session._standby, session._outline
        self._device: Device = served.device
        self._stream = served.device.stream()
        self._inputs: dict[str, Bound] = {}
        self._outputs: dict[str, Bound] = {}
        self._input_names, self._output_names = served.router.intake.specs, served.router.traits.output_names
        self._is_on_gpu = first_working(session.get_providers()) != CPU
        """As the client sees it."""
        self._read_on_host = served.router.backend.shared.host_inputs

    def __getattr__(self, name: str) -> Any:
        """A program that reaches for the engine's own binding gets it, and keeps it from then on."""
        if self._standby is None or name not in ("_iobinding", "_session"):
            raise AttributeError(f"'IOBinding' object has no attribute {name!r}")
        self.__dict__.update(vars(self._on_own_session()), _standby=None)
        return object.__getattribute__(self, name)

    @_unless_plain
    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        is_array = isinstance(arr_on_cpu, np.ndarray) and arr_on_cpu.dtype in ELEMENT_TYPES
        value = np.asarray(arr_on_cpu, order="C") if is_array else None
        self._bind_input(name, Bound("bind_cpu_input", (arr_on_cpu,), value))

    @_unless_plain
    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        arguments = device_type, device_id, element_type, shape, buffer_ptr
        self._bind_input(name, self._by_address("bind_input", arguments))

    @_unless_plain
    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind_input(name, Bound("bind_ortvalue_input", (ortvalue,), values.from_ort_value(self._device, ortvalue)))

    @_unless_plain
    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            on_device = values.is_on(self._device, device_type, device_id)
            is_known = on_device or device_type == "cpu"
            bound = Bound("bind_output", (device_type, device_id), None, on_device if is_known else None)
        else:
            bound = self._by_address("bind_output", (device_type, device_id, element_type, shape, buffer_ptr))
        self._outputs[name] = self._accepted(name, bound, self._output_names)

    @_unless_plain
    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = self._accepted(name, self._as_output(ortvalue), self._output_names)

    @_unless_plain
    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    @_unless_plain
    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    @_unless_plain
    def synchronize_inputs(self) -> None:
        """The program may have written them on any stream."""
        if self._device.driver.kind == "cuda":
            with no_capture:
                cast("CudaDriver", self._device.ledger.driver).wait_for_device()

    @_unless_plain
    def synchronize_outputs(self) -> None:
        """A run returns only once they are written."""

    @_unless_plain
    def get_outputs(self) -> Any:
        return self._with_outputs().get_outputs()

    @_unless_plain
    def get_outputs_as_ortvaluevector(self) -> Any:
        return self._with_outputs().get_outputs_as_ortvaluevector()

    @_unless_plain
    def copy_outputs_to_cpu(self) -> Any:
        found = [bound.value for bound in self._outputs.values()]
        if any(value is None or value.dtype.kind not in "bfiu" for value in found):
            return self._on_own_session().copy_outputs_to_cpu()
        return [value.numpy() if isinstance(value, Tensor) else np.array(value) for value in found]

    def _by_address(self, method: str, arguments: tuple[Any, ...]) -> Bound:
        kind, index, element_type, shape, address = arguments
        try:
            dtype = DTYPES[element_type] if isinstance(element_type, int) else np.dtype(element_type)
            shape, address = tuple(map(as_index, shape)), as_index(address)
        except (KeyError, TypeError, ValueError):
            return Bound(method, arguments)
        if element_type is None or dtype not in ELEMENT_TYPES or address <= 0 or min(shape, default=0) < 0:
            return Bound(method, arguments)
        value = values.at_address(self._device, kind, index, dtype, shape, address)
        return Bound(method, (kind, index, element_type, shape, address), value)

    def _as_output(self, ortvalue: Any) -> Bound:
        return Bound("bind_ortvalue_output", (ortvalue,), values.from_ort_value(self._device, ortvalue))

    def _bind_input(self, name: str, bound: Bound) -> None:
        """ONNX Runtime copies a value at once if it is not where the model reads it, and otherwise only at the run."""
        value = (bound := self._accepted(name, bound, self._input_names)).value
        if self._is_on_gpu and value is not None and isinstance(value, Tensor) == (name in self._read_on_host):
            if isinstance(value, Tensor):
                after_default_stream(self._stream)  # as the engine's own copy is, and optimum counts on it
                value = self._device.download(value, self._stream)
            else:
                value = value.copy() if value.nbytes < LEASE_FROM else self._device.upload(value)
            bound = Bound("bind_cpu_input", (), value)
        self._inputs[name] = bound

    def _accepted(self, name: str, bound: Bound, names: Any) -> Bound:
        """Raises what ONNX Runtime would."""
        if isinstance(name, str) and name in names and not bound.is_foreign:
            return bound
        _bind(OrtBinding(self._standby.load()), [(name, bound)])
        return Bound(bound.method, bound.arguments)

    def _with_outputs(self) -> Any:
        """A binding of the engine's, which turns addresses into its values without touching them."""
        return _bind(OrtBinding(self._outline.session or self._standby.load()), self._outputs.items())

    def _on_own_session(self) -> Any:
        return _bind(OrtBinding(self._standby.load()), [*self._inputs.items(), *self._outputs.items()])

    def _run_on_own_session(self, run_options: Any) -> None:
        self._standby.load().run_with_iobinding(binding := self._on_own_session(), run_options)
        for (name, bound), made in zip(list(self._outputs.items()), binding.get_outputs(), strict=True):
            if bound.value is None:
                self._outputs[name] = self._as_output(made)

    def _run(self, session: Session) -> None:
        """Outputs are written after all inputs have been read, so they may share memory."""
        feed = {name: bound.value for name, bound in self._inputs.items()}
        outputs, stream = self._outputs, self._stream
        if not outputs or any(bound.is_foreign for bound in (*self._inputs.values(), *outputs.values())):
            raise InputError("only ONNX Runtime can use this binding")
        to_device = any(bound.allocate_on_device or isinstance(bound.value, Tensor) for bound in outputs.values())
        if to_device or Tensor in map(type, feed.values()):
            after_default_stream(stream)
            results = session.run(feed, outputs, to="device" if to_device else "host", stream=stream)
        else:
            results = session.run(feed, outputs)
        pairs = [(bound.value, results[name]) for name, bound in outputs.items()]
        fits = all(target is None or (target.shape, target.dtype) == (made.shape, made.dtype) for target, made in pairs)
        if to_device:  # even for a misfit, since the program may free its inputs once we return
            _copy_on_device([(target if fits else None, made) for target, made in pairs], stream, session)
        if not fits:
            raise InputError("an output does not fit the memory that is bound to it")
        for name, bound in list(outputs.items()):
            if bound.value is None:  # later runs write to the same memory, as ONNX Runtime's do
                result = results[name] if bound.allocate_on_device else on_host(results[name])
                outputs[name] = self._as_output(values.to_ort_value(self._device, result))
            elif not isinstance(bound.value, Tensor):
                bound.value[...] = on_host(results[name])


def after_default_stream(stream: Stream) -> None:
    """ONNX Runtime does not promise this order, but is slow enough to start that programs get away with assuming it."""
    for handle in stream.device.driver.default_streams[:1]:
        stream.wait(Stream(stream.device, handle, owner=stream).record())


def _copy_on_device(pairs: list[tuple[Value | None, Tensor]], stream: Stream, session: Session) -> None:
    """Each result to its target if that is a tensor, with one wait for the request and the copies together."""
    batch = open_batch(stream)
    for target, result in pairs:
        result.memory.uses[stream] = None
        if isinstance(target, Tensor) and (size := result.nbytes):
            batch.copy(target.address, result.address, size)
    done = batch.submit(True)
    for _, result in pairs:
        result.memory.uses[stream] = done
    session.router.pools.wait(done)
    if (ready := pairs[0][1].ready) is not None:
        ready.synchronize()  # done by now, but it may carry the request's error


def _bind(binding: Any, bounds: Iterable[tuple[str, Bound]]) -> Any:
    for name, bound in bounds:
        getattr(binding, bound.method)(name, *bound.arguments or [on_host(bound.value)])
    return binding
