"""MIGraphX as an engine. It compiles a program for each shape, so ONNX Runtime on the CPU answers meanwhile."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from headrace.backends.migraphx.check import Leeway
from headrace.backends.migraphx.gate import Gate
from headrace.backends.migraphx.guarded import GuardedInstance
from headrace.backends.migraphx.instance import MOST_PROGRAMS, MigraphxInstance, run_from_host
from headrace.backends.migraphx.library import HAS_BF16, KEEPS_64_BITS, USES_OUR_STREAM, load
from headrace.backends.migraphx.model import Model, shapes_of
from headrace.backends.migraphx.narrowing import narrowing
from headrace.backends.migraphx.refusals import Refusals
from headrace.backends.migraphx.settings import check_settings
from headrace.backends.migraphx.store import Store
from headrace.backends.migraphx.substitute import Substitute
from headrace.backends.ort.inherited import Inherited
from headrace.backends.protocol import Backend, Call, Instance, Traits, Tuning
from headrace.device.device import Device
from headrace.device.pool import Pools
from headrace.device.stream import Stream
from headrace.errors import ClosedError, DeviceError
from headrace.models.onnx import screen
from headrace.models.onnx.load import read, weight_bytes
from headrace.models.onnx.rewriter import Rewriter, declared_axes, with_small_weights
from headrace.models.onnx.specialise import Specialised


def open_migraphx(model: object, device: Device, pools: Pools, options: Mapping[str, Any], is_wanted: bool) -> Backend:
    """Or PyTorch's backend, if the graph alone shows that MIGraphX must not have it."""
    backend = MigraphxBackend(model, device, pools, options, is_wanted)
    if (torch := backend.substitute.hand_over(backend.traits.refusals)) is None:
        return backend
    backend.close()
    return torch


class MigraphxBackend:
    """A model on MIGraphX, with the programs that have been compiled for it."""

    def __init__(
        self, model: object, device: Device, pools: Pools, options: Mapping[str, Any], is_wanted: bool
    ) -> None:
        """Unless MIGraphX `is_wanted`, the model goes straight to its substitute."""
        options = dict(options)
        inherited = {"inherited": options.pop("inherited")} if isinstance(options.get("inherited"), Inherited) else {}
        settings, library = check_settings(options, device), load()
        if settings.bf16 and library.version < HAS_BF16:
            raise DeviceError(f"options['bf16'] needs MIGraphX 2.13 (ROCm 7.0), not {library.name}; use 'fp16'")
        source, proto = read(model)
        self._model = parsed = Model(library, source, proto)
        ir.external_data.set_base_dir(parsed.graph.graph, parsed.weights_folder or "")
        self.substitute = substitute = Substitute(parsed, library.name, device, pools, inherited)
        for client in inherited.values():  # The drop-in describes the model by this session.
            client.check(proto)
            substitute.cpu.load()
        refusals = Refusals(parsed, substitute) if is_wanted else None
        if not is_wanted:
            substitute.take_over("this piece's shapes follow its values, and each would need a compile", warns=False)
        elif not device.driver.is_host and (loss := narrowing(parsed.graph, library.version >= KEEPS_64_BITS)):
            substitute.take_over(loss)
        self._rewriter = Rewriter(lambda: with_small_weights(parsed.graph, source))
        self._obstacle: str | None = None
        """What no rewriting removes."""
        if library.version < USES_OUR_STREAM and not device.driver.is_host:
            self._obstacle = f"{library.name} may work on a stream of its own; graphs need 2.16 (ROCm 7.13) or later"
        self._device, self._pool = device, pools.device
        self._store = Store(library, settings, device)
        is_rough = settings.fp16 or settings.bf16 or parsed.quantises
        leeway = lambda: Leeway(is_rough, self.traits.may_flip)  # noqa: E731
        self._gate = Gate(parsed, self._rewriter, self._store, substitute, self._pool, leeway)
        is_used = substitute.reason is None
        self.traits: Traits = Traits(
            parsed.inputs,
            parsed.outputs,
            MOST_PROGRAMS * weight_bytes(parsed.proto) * is_used,
            axes=declared_axes(parsed.inputs),
            capture_obstacle=substitute.obstacle or self._obstacle or screen.capture_obstacle(parsed.graph),
            replans=is_used,
            builds_each_shape=True,
            is_random=screen.is_random(parsed.graph),
            is_seeded=screen.is_seeded(parsed.graph),
            rewriter=self._rewriter if is_used else None,
            compiler=self._gate if is_used else None,
            refusals=refusals,
            explain=substitute.explain,
        )
        self._shared, self._closed = self._guarded(device.stream()), False
        self.shared: Instance = self._shared

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        if self._closed:
            raise ClosedError("the session is closed")
        return run_from_host(self.shared, self._pool, feed, outputs)

    def rehearse(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        """The builder's thread calls this, so it starts no compile."""
        return (self.run if self._gate.has_passed(shapes_of(feed)) else self.run_on_cpu)(feed, outputs)

    def run_on_cpu(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
        return self.substitute.cpu.run(feed, outputs)

    def other_calls(self) -> dict[str, Call]:
        return {}

    def tuning(self) -> Tuning:
        return Tuning(("fp16", "bf16"), last=[] if self._device.driver.is_host else [("exhaustive_tune", True)])

    def instance(self, stream: Stream, rewritten: Specialised | None = None) -> Instance:
        """The gate has prepared it."""
        if (torch := self.substitute.torch) is not None:
            return torch.instance(stream, rewritten)
        if rewritten is None:
            return self._guarded(stream)
        # The serialised graph is a copy of the weights, so no instance keeps it.
        load = lambda shapes: self._store.program(self._gate.model_for(rewritten), shapes)  # noqa: E731
        return MigraphxInstance(load, stream, self._pool, self._obstacle)

    def _guarded(self, stream: Stream) -> GuardedInstance:
        programs = MigraphxInstance(partial(self._store.program, self._model), stream, self._pool, self._obstacle)
        return GuardedInstance(programs, self._gate, self.substitute, self._pool)

    def trim(self) -> None:
        """A MIGraphX program's working memory goes only with the program."""
        if (torch := self.substitute.torch) is not None:
            torch.trim()

    def close(self) -> None:
        self._closed = True
        self._store.close()
        self._rewriter.close()
        self._shared.close()
        self.substitute.close()
