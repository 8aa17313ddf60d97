"""The subclass. It is a whole ONNX Runtime session, and a Headrace session beside it serves what it can of `run`."""

import logging
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as OrtSession

from headrace.backends.ort.inherited import Inherited
from headrace.backends.ort.settings import CUDA, MIGRAPHX, TENSORRT
from headrace.device.stream import no_capture
from headrace.dropin import choice
from headrace.dropin.accelerator import Accelerator, log
from headrace.dropin.twin import open_twin
from headrace.errors import InputError
from headrace.fingerprints import stamp
from headrace.serving.runner import Feed
from headrace.session.session import Session

_VALUES = frozenset({np.ndarray, list})
_NAME_LISTS = (type(None), list, tuple)
_SHRINK = "memory.enable_memory_arena_shrinkage"
_ASYNC_THREADS = 4


class InferenceSession(OrtSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession`, faster on an NVIDIA GPU.

    headrace: a dict of what `install` takes: `device`, which overrides `providers`, and keywords of `Session`.
    cache_dir: as `Session`'s.
    """

    _wishes: choice.Wishes | None = choice.Wishes(None, {})
    """None makes this a plain session."""
    _asked: Sequence[str] = ()
    """The providers of a try that failed, after which ONNX Runtime tries again with others."""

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
        self._wishes = self._wishes if headrace is None else choice.check_wishes(**headrace)
        if cache_dir is not None and (wishes := self._wishes) is not None:
            self._wishes = choice.check_wishes(wishes.device, **{**wishes.keywords, "cache_dir": cache_dir})
        label = f"<{len(path_or_bytes):,} bytes>" if isinstance(path_or_bytes, bytes) else str(path_or_bytes)
        self._accelerator = Accelerator(label)
        weakref.finalize(self, self._accelerator.close_later).atexit = False
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)

    def _create_inference_session(self, providers: Any, provider_options: Any, disabled_optimizers: Any = None) -> None:
        """The constructor, `set_providers` and the fallback to the CPU all come through here."""
        accelerator, wishes = self._accelerator, self._wishes
        accelerator.step_aside("Headrace is not installed" if wishes is None else "its providers could not be set")
        if wishes is None or (named := choice.named_providers(providers, provider_options)) is None:
            super()._create_inference_session(providers, provider_options, disabled_optimizers)
            return
        if (replaced := choice.replacement(named, self._sess_options, wishes.device)) is not None:
            named, providers, provider_options = replaced, list(replaced.items()), None
        model = str(Path(os.fsdecode(self._model_path)).absolute()) if self._model_path else self._model_bytes
        on_gpu = not named.keys().isdisjoint((CUDA, TENSORRT, MIGRAPHX))
        self._asked = self._asked or list(named)
        loaded, loaded_ns = stamp(model) if on_gpu or wishes.keywords else None, time.time_ns()
        with no_capture if on_gpu else nullcontext():  # creating the provider waits for the whole device
            super()._create_inference_session(providers, provider_options, disabled_optimizers)
        choice.require_device(self, wishes.device)
        active, asked, self._asked = OrtSession.get_providers(self), self._asked, ()
        if (fallback := choice.fallback(active, asked)) is not None:
            accelerator.decline(fallback, logging.WARNING)
        elif disabled_optimizers or self._read_config_from_model:
            accelerator.decline("the program disables optimizers or reads its options from the model")
        elif (obstacle := choice.obstacle(active, named, self._sess_options, wishes)) is not None:
            accelerator.decline(obstacle)
        else:
            copy_options = partial(getattr, self._sess, "session_options")  # each read is a new copy
            inherited = Inherited(copy_options, self._sess_options_initial)
            in_use = {name: named.get(name, {}) for name in active}
            self._output_order = [output.name for output in OrtSession.get_outputs(self)]
            accelerator.prepare(partial(open_twin, model, loaded, loaded_ns, in_use, inherited, wishes))

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        accelerator = self._accelerator
        if accelerator.session is None and accelerator.opener is None:
            return super().run(output_names, input_feed, run_options)
        if (session := self._session_for(output_names, input_feed, run_options)) is None:
            return super().run(output_names, input_feed, run_options)
        try:
            results = session.run(input_feed, output_names or None)
            return [results[name] for name in output_names or self._output_order]
        except Exception as error:
            failure = error.with_traceback(None)
        # Outside the handler, so that a bad request raises ONNX Runtime's error and nothing of ours.
        accelerator.passed_on["requests that Headrace refused or failed"] += 1
        outputs = super().run(output_names, input_feed, run_options)
        if not isinstance(failure, InputError) and accelerator.session is session:
            accelerator.give_up(failure)
        return outputs

    def run_async(
        self, output_names: Any, input_feed: Any, callback: Callable[..., Any], user_data: Any, run_options: Any = None
    ) -> None:
        pass_on = partial(super().run_async, output_names, input_feed, callback, user_data, run_options)
        if self._session_for(output_names, input_feed, run_options) is None:
            pass_on()
            return
        if not all(type(value) is np.ndarray and value.flags.c_contiguous for value in input_feed.values()):
            # ONNX Runtime copies these before it returns, so the caller may already be refilling them.
            self._accelerator.passed_on["run_async requests with lists or strided arrays"] += 1
            pass_on()
            return
        self._validate_input(list(input_feed))
        names, feed = list(output_names or ()), dict(input_feed)

        def work() -> None:
            try:
                results, message = InferenceSession.run(self, names, feed, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            try:
                callback(results, user_data, message)
            except Exception:
                log.exception("A run_async callback failed.")

        accelerator = self._accelerator
        accelerator.async_threads = accelerator.async_threads or ThreadPoolExecutor(_ASYNC_THREADS, "headrace-async")
        try:
            accelerator.async_threads.submit(work)
        except RuntimeError:  # executors close when the main thread ends, and other threads may go on
            self._accelerator.passed_on["run_async requests after the main thread ended"] += 1
            pass_on()

    def _session_for(self, names: Any, feed: Any, run_options: Any) -> Session | None:
        accelerator = self._accelerator
        if type(feed) is not dict or type(names) not in _NAME_LISTS or not _VALUES.issuperset(map(type, feed.values())):
            accelerator.passed_on["requests with values other than arrays and lists"] += 1
            return None
        session = accelerator.session or accelerator.open()
        if session is None or run_options is None or (reason := _needs_own_run(session, run_options)) is None:
            return session
        accelerator.passed_on[reason] += 1
        return None

    def warmup(self, *feeds: Feed) -> None:
        """As `Session.warmup`. It does nothing for a model that is left to ONNX Runtime."""
        if (session := self._accelerator.open()) is not None:
            session.warmup(*feeds)

    def explain(self) -> str:
        """The route of each shape, and what was left to ONNX Runtime and why."""
        return self._accelerator.explain()

    def stats(self) -> dict[str, int]:
        """As `Session.stats`, with `passed_on`. It is empty if Headrace never took the model."""
        return self._accelerator.stats()


def _needs_own_run(session: Session, run_options: Any) -> str | None:
    if getattr(run_options, "terminate", True):
        return "requests that were told to terminate"
    if choice.config_entry(run_options.get_run_config_entry, _SHRINK):
        return "requests that shrink the arena"
    if not all(spec.required for spec in session.inputs):
        return "requests whose RunOptions may hold a LoRA adapter"
    if session.router.traits.capture_obstacle is not None:
        return "requests whose RunOptions may stop a long run"
    return None
