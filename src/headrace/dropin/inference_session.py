"""The subclass. A Headrace session serves what it can, and the client's own is loaded only for the rest."""

import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from onnxruntime import OrtValue, SessionOptions
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as OrtSession

from headrace.backends.ort.inherited import Inherited, copier
from headrace.backends.ort.settings import CPU, CUDA, TENSORRT
from headrace.device.stream import no_capture
from headrace.device.tensor import Tensor
from headrace.dropin import choice, values
from headrace.dropin.accelerator import Accelerator, log
from headrace.dropin.binding import IOBinding, after_default_stream
from headrace.dropin.outline import Outline
from headrace.dropin.standby import Standby
from headrace.dropin.twin import open_twin, reopen_twin
from headrace.dropin.wishes import Wishes, check_wishes
from headrace.errors import InputError
from headrace.fingerprints import stamp
from headrace.serving.runner import Feed
from headrace.session.session import Session

T = TypeVar("T")
_VALUES = frozenset({np.ndarray, list})
_NAME_LISTS = (type(None), list, tuple)
_SHRINK = "memory.enable_memory_arena_shrinkage"
_ASYNC_THREADS = 4
_OF_THE_OUTLINE = ("_inputs_meta", "_outputs_meta", "_overridable_initializers", "_model_meta")
_OF_THE_OWN_SESSION = ("_sess", "_input_meminfos", "_output_meminfos", "_input_epdevices")


class InferenceSession(OrtSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession`, faster on a GPU.

    headrace: a dict of what `install` takes: `device`, which overrides `providers`, and keywords of `Session`.
    cache_dir: as `Session`'s.
    """

    _wishes: Wishes | None = Wishes(None, {})
    """None makes this a plain session."""
    _asked: Sequence[str] = ()
    """The providers of a try that failed, after which ONNX Runtime tries again with others."""
    _standby: Standby | None = None
    """None where this object has loaded the client's session itself."""
    _sess_options: Any

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        headrace: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | Literal[False] | None = None,
        **kwargs: Any,
    ) -> None:
        self._wishes = self._wishes if headrace is None else check_wishes(**headrace)
        if cache_dir is not None and (wishes := self._wishes) is not None:
            self._wishes = replace(wishes, keywords={**wishes.keywords, **check_wishes(cache_dir=cache_dir).keywords})
        label = f"<{len(path_or_bytes):,} bytes>" if isinstance(path_or_bytes, bytes) else str(path_or_bytes)
        self._accelerator = Accelerator(label)
        weakref.finalize(self, self._accelerator.close_later).atexit = False
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Whatever else needs the client's own session, the base class's methods included, reaches it through here."""
        if name not in _OF_THE_OWN_SESSION or self._standby is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._standby.load(), name)

    def _create_inference_session(self, providers: Any, provider_options: Any, disabled_optimizers: Any = None) -> None:
        """The constructor, `set_providers` and the fallback to the CPU all come through here."""
        accelerator, self._standby = self._accelerator, None
        accelerator.step_aside(
            "Headrace is not installed" if self._wishes is None else "its providers could not be set"
        )
        if self._wishes is None or (named := choice.named_providers(providers, provider_options)) is None:
            super()._create_inference_session(providers, provider_options, disabled_optimizers)
            return
        model = str(Path(os.fsdecode(self._model_path)).absolute()) if self._model_path else self._model_bytes
        wishes = self._wishes.for_model(model if isinstance(model, str) else None)
        options = SessionOptions() if self._sess_options is None else self._sess_options
        device = wishes.device or choice.gpu_without_provider(named, options)
        wishes = replace(wishes, device=device, migraphx=choice.migraphx_options(named))
        chosen = choice.choose(named, options, wishes.device, self._enable_fallback)
        if list(chosen.providers.items()) != list(named.items()):
            providers, provider_options = list(chosen.providers.items()), None
        named = chosen.providers
        self._asked = self._asked or chosen.asked
        self._outline = Outline(model)

        def obstacle(active: Sequence[str]) -> str | None:
            if disabled_optimizers or self._read_config_from_model:
                return "the program disables optimizers or reads its options from the model"
            return choice.obstacle(active, named, options, wishes)

        failure, expected = None, choice.expected(named, options)
        if expected and TENSORRT not in expected and obstacle(expected) is None:
            try:
                self._stand_in(model, options, {name: named.get(name, {}) for name in expected}, wishes)
            except Exception as error:  # the client's session may load all the same, or else has its own error
                accelerator.step_aside("its providers could not be set")
                failure = error.with_traceback(None)
        on_gpu = not named.keys() <= {CPU, choice.AZURE}
        loaded = stamp(model) if on_gpu or wishes.keywords else None, time.time_ns()
        if self._standby is None:
            with no_capture if on_gpu else nullcontext():  # creating the provider waits for the whole device
                super()._create_inference_session(providers, provider_options, disabled_optimizers)
            choice.require_device(self, wishes.device)
        active, asked, self._asked = OrtSession.get_providers(self), self._asked, ()
        self._output_order = [output.name for output in OrtSession.get_outputs(self)]
        fallback = choice.fallback(active, asked)
        if self._standby is not None:
            if fallback is not None:
                log.warning("%s: %s.", accelerator.label, fallback)
        elif fallback is not None:
            accelerator.decline(fallback)
        elif (reason := obstacle(active)) is not None:
            accelerator.decline(reason, matters=choice.is_wanted(active, wishes))
        elif failure is not None:
            accelerator.give_up(failure)
        else:  # TensorRT has compiled the model by now, and our session finds it in that provider's cache
            in_use = {name: named.get(name, {}) for name in active if name != choice.AZURE}
            accelerator.prepare(partial(reopen_twin, model, *loaded, in_use, self._inherited(options), wishes))
        if chosen.is_host_first:
            self._providers = sorted(active, key=lambda name: name not in (CPU, choice.AZURE))

    def _inherited(self, options: Any) -> Inherited:
        outline = self._outline
        return Inherited(copier(options), options, on_model=outline.read_model, on_session=outline.read_session)

    def _stand_in(self, model: str | bytes, options: Any, providers: choice.Providers, wishes: Wishes) -> None:
        """Open Headrace's session alone, and fill in what the base class would have read from the client's."""
        inherited, outline = self._inherited(options), self._outline
        standby = Standby(model, inherited.copy_options, providers)
        in_use = {name: given for name, given in providers.items() if name != choice.AZURE}
        reopen = partial(reopen_twin, model, standby.stamp, standby.time_ns, in_use, inherited, wishes)
        self._accelerator.adopt(open_twin(model, in_use, inherited, wishes), reopen)
        described = outline.session
        if described is None or options.optimized_model_filepath:  # the program expects that file to be written
            described = standby.load()
        self.__dict__.update({name: getattr(described, name) for name in _OF_THE_OUTLINE})
        self._providers, self._fallback_providers, self._profiling_start_time_ns = list(providers), [CPU], 0
        shown = standby.session.get_provider_options() if standby.session else outline.provider_options
        self._provider_options = choice.shown_options(shown, providers)
        self._sess_options, self._standby = inherited.copy_options(), standby
        for name in _OF_THE_OWN_SESSION:
            self.__dict__.pop(name, None)

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        def ours(session: Session) -> list[Any]:
            if type(output_names) not in _NAME_LISTS:
                raise InputError("the names are in no list")
            if type(input_feed) is dict and _VALUES.issuperset(map(type, input_feed.values())):
                results = session.run(input_feed, output_names or None)
            else:
                results = _run_on_values(session, input_feed, output_names)
            return [results[name] for name in output_names or self._output_order]

        return self._serve(ours, InferenceSession._run_on_own_session, run_options, output_names, input_feed)

    def _run_on_own_session(self, output_names: Any, input_feed: Any, run_options: Any) -> Any:
        """A server's malformed request must not cost it a second copy of the weights."""
        if self._standby is not None and self._standby.session is None:
            has_ort_values = isinstance(input_feed, Mapping) and OrtValue in map(type, input_feed.values())
            if (
                not has_ort_values
                and (refusal := self._outline.refusal(output_names, input_feed, run_options)) is not None
            ):
                raise refusal
        return OrtSession.run(self, output_names, input_feed, run_options)

    def run_with_ort_values(self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
        def ours(session: Session) -> list[Any]:
            feed = input_dict_ort_values
            if type(output_names) not in _NAME_LISTS or not isinstance(feed, dict):
                raise InputError("the names are in no list, or the values in no dict")
            if not all(isinstance(value, OrtValue) for value in feed.values()):
                raise InputError("a value is no OrtValue")
            results = _run_on_values(session, feed, output_names)
            return [values.to_ort_value(session.device, results[name]) for name in output_names or self._output_order]

        return self._serve(ours, OrtSession.run_with_ort_values, run_options, output_names, input_dict_ort_values)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if isinstance(iobinding, IOBinding) and self._standby is not None and iobinding._standby is self._standby:
            self._serve(iobinding._run, lambda _, options: iobinding._run_on_own_session(options), run_options)
        else:
            self._accelerator.pass_on("requests with a binding of ONNX Runtime's own")
            super().run_with_iobinding(iobinding, run_options)

    def _serve(self, ours: Callable[[Session], T], theirs: Callable[..., T], run_options: Any, *request: Any) -> T:
        """`theirs` is a method of this object, which takes the request and the options."""
        accelerator = self._accelerator
        if (session := accelerator.session or (accelerator.opener and accelerator.open())) is None:
            accelerator.pass_on("requests")
            return theirs(self, *request, run_options)
        if run_options is not None and (reason := self._needs_own_run(session, run_options)) is not None:
            accelerator.pass_on(reason)
            return theirs(self, *request, run_options)
        try:
            outputs = ours(session)
            if run_options is not None and choice.config_entry(run_options.get_run_config_entry, _SHRINK):
                accelerator.shrink(session)
            return outputs
        except Exception as error:
            failure = error.with_traceback(None)
        # Outside the handler, so that a bad request raises ONNX Runtime's error and nothing of ours.
        accelerator.pass_on("requests that Headrace refused or failed")
        outputs = theirs(self, *request, run_options)
        if not isinstance(failure, InputError) and accelerator.session is session:
            accelerator.give_up(failure)
        return outputs

    def _needs_own_run(self, session: Session, run_options: Any) -> str | None:
        if getattr(run_options, "terminate", True):
            return "requests that were told to terminate"
        if self._overridable_initializers:
            return "requests whose RunOptions may hold a LoRA adapter"
        if self._outline.has_loop:
            return "requests whose RunOptions may stop a long run"
        arenas = {"cpu:0"} if self._sess_options.enable_cpu_mem_arena else set()
        arenas |= {f"gpu:{session.device.driver.index}"} if CUDA in self._providers else set()
        shrunk = choice.config_entry(run_options.get_run_config_entry, _SHRINK)
        return "requests that shrink an unknown arena" if shrunk and not arenas.issuperset(shrunk.split(";")) else None

    def run_async(
        self, output_names: Any, input_feed: Any, callback: Callable[..., Any], user_data: Any, run_options: Any = None
    ) -> None:
        accelerator = self._accelerator
        pass_on = partial(super().run_async, output_names, input_feed, callback, user_data, run_options)
        is_known = type(output_names) in _NAME_LISTS and isinstance(input_feed, dict)
        if not is_known or accelerator.open() is None:
            accelerator.pass_on("requests that Headrace refused or failed")
            pass_on()
            return
        self._validate_input(list(input_feed))
        names, feed = list(output_names or ()), {name: _as_read_now(value) for name, value in input_feed.items()}

        def work() -> None:
            try:
                results, message = InferenceSession.run(self, names, feed, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            try:
                callback(results, user_data, message)
            except Exception:
                log.exception("A run_async callback failed.")

        accelerator.async_threads = accelerator.async_threads or ThreadPoolExecutor(_ASYNC_THREADS, "headrace-async")
        try:
            accelerator.async_threads.submit(work)
        except RuntimeError:  # executors close when the main thread ends, and other threads may go on
            accelerator.pass_on("run_async requests after the main thread ended")
            pass_on()

    def warmup(self, *feeds: Feed) -> None:
        """As `Session.warmup`. It does nothing for a model that is left to ONNX Runtime."""
        if (session := self._accelerator.open()) is not None:
            session.warmup(*feeds)

    def explain(self) -> str:
        """The route of each shape, and what was left to ONNX Runtime and why."""
        account = self._accelerator.explain()
        if self._standby is not None and self._standby.session is not None:
            account += "\nThe program has needed ONNX Runtime's own session, which holds the weights a second time."
        return account

    def stats(self) -> dict[str, int]:
        """As `Session.stats`, with `passed_on`. It is empty for a model that the program runs on the CPU."""
        return self._accelerator.stats()


def _run_on_values(session: Session, feed: Any, names: Any) -> dict[str, Any]:
    if not isinstance(feed, dict) or (converted := values.as_feed(session.device, feed)) is None:
        raise InputError("only ONNX Runtime can use this feed")
    stream = None
    if Tensor in map(type, converted.values()):
        after_default_stream(stream := session.device.stream())
    return session.run(converted, names or None, stream=stream)


def _as_read_now(value: Any) -> Any:
    """ONNX Runtime copies lists and strided arrays before `run_async` returns, so the caller may refill them."""
    if isinstance(value, np.ndarray):
        return np.asarray(value, order="C")
    return deepcopy(value) if isinstance(value, list) else value
