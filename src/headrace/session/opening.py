"""From a session's arguments to its router."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from headrace.backends import PROGRAM_SUFFIX, opener, programs_option
from headrace.backends.identity import PROGRAMS_DEPEND_ON
from headrace.device.device import Device
from headrace.errors import HeadraceError, InputError
from headrace.serving.pieces import Recipe, in_pieces
from headrace.serving.router import Router
from headrace.session.history import History
from headrace.session.planning import Setup, cached_plan, follow, read_plan
from headrace.shapes.specs import Shape
from headrace.stored.bundle import Unpacked, is_bundle
from headrace.stored.cache import DEFAULT_MIB, Cache, open_cache
from headrace.stored.identity import Loaded, content, machine, model_digest
from headrace.stored.keywords import rereadable

log = logging.getLogger("headrace")


def open_router(model: Any, device: Device, *, plan: Any, cache_dir: Any, **given: Any) -> Router:
    given = rereadable(given)
    if not isinstance(given["options"], Mapping | None):
        raise InputError(f"options={given['options']!r} is not valid; use a dict of the engine's options")
    unplanned, cache = Setup(given), open_cache(cache_dir)
    unplanned.options()
    if is_bundle(model):
        return _open_bundle(Path(model), device, plan, cache, given)
    if isinstance(model, bytearray | memoryview) or hasattr(model, "SerializeToString"):
        model = content(model)  # the caller may change it before it is hashed
    loaded = Loaded(model)
    if plan is not None:
        setup = follow(*read_plan(plan, model_digest(model, cache)), model, device, given)
        return _open(loaded, device, setup, cache)
    if cache is not None and (found := cached_plan(cache, model, device, given)) is not None:
        try:
            return _open(loaded, device, follow(found, "the cached plan", model, device, given), cache)
        except HeadraceError as error:
            unplanned.notes.append(f"The cached plan is not used: {error}.")
            log.warning("%s", unplanned.notes[0])
    return _open(loaded, device, unplanned, cache)


def _open_bundle(path: Path, device: Device, plan: Any, cache: Cache | None, given: dict[str, Any]) -> Router:
    with ExitStack() as on_failure:
        bundle = Unpacked(path)
        on_failure.callback(bundle.close)
        own = bundle.plan, f"the plan in the bundle {str(path)!r}"
        setup = follow(*(own if plan is None else read_plan(plan, bundle.plan.model)), bundle.model, device, given)
        here = machine(device)
        fits = all(bundle.plan.machine.get(key) == here.get(key) for key in PROGRAMS_DEPEND_ON)
        has_programs = any(bundle.programs.glob(f"*.{PROGRAM_SUFFIX}"))
        if has_programs and not fits:
            setup.notes.append("The bundle's programs are for other hardware or libraries, and are compiled again.")
            log.warning("%s", setup.notes[-1])
        programs = bundle.programs if fits and has_programs else None
        unpacked = Cache(bundle.folder.path, path.stat().st_size + (DEFAULT_MIB << 20))
        router = _open(Loaded(bundle.model, bundle.plan.model, path), device, setup, cache, programs, unpacked)
        router.ends.append(bundle.close)
        if programs is not None:  # those of further shapes join them
            router.scheduler.on_learning.append(unpacked.trim)
        on_failure.pop_all()
    return router


def _open(
    loaded: Loaded,
    device: Device,
    setup: Setup,
    cache: Cache | None,
    programs: Path | None = None,
    unpacked: Cache | None = None,
) -> Router:
    """`unpacked` is a bundle's folder, and `programs` the part of it that the engine can use here."""
    keywords = setup.keywords
    settings = dict(keywords["options"] or {})
    # Compiled programs hold the weights, and specialised graphs hold constants folded from small ones.
    # Those of a model given as bytes must reach no disk unasked.
    is_file = isinstance(loaded.model, str | os.PathLike)
    option = programs_option(keywords["engine"], loaded.model, device, settings)
    if option is not None and settings.get(option) is None:
        if is_file:
            settings[option] = programs or (cache and cache.programs())
        elif cache is not None:
            setup.notes.append(
                "The compiled programs of a model given as bytes are not cached, since they hold its weights; "
                f"to keep them for the next start, set options[{option!r}] to a folder."
            )
    backend = opener(keywords["engine"], loaded.model, device, settings, keywords["example"])
    router = Router(backend, device, setup.options())
    stores = [store for store in (cache, unpacked) if store is not None and is_file]

    def resume(router: Router, loaded: Loaded, samples: Sequence[tuple[Shape, ...]] = ()) -> None:
        """Start building what a plan names, and what earlier sessions used."""
        if router.traits.rewriter is not None:
            router.traits.rewriter.keep_in(stores)
        if (rivals := router.traits.rivals) and rivals.fuser is not None and cache is not None and is_file:
            rivals.fuser.keep_in(cache)
        if not (router.table.limits.plain or router.table.limits.direct):
            router.prebuilder.expect(samples)
            if cache is not None and not router.traits.opaque:
                router.ends.append(History(router, cache, loaded, keywords).close)
            router.prebuilder.start()

    try:
        samples = setup.samples(router.traits.inputs) if router.traits.plain_reason is None else []
        recipe = Recipe(loaded.model, keywords["engine"], settings, lambda piece, model: resume(piece, Loaded(model)))
        pieces = in_pieces(router, recipe)
        if (refusals := router.traits.refusals) is not None:
            refusals.settle(is_cut=pieces is not None)
        if pieces is None:
            resume(router, loaded, samples)
        else:
            router, whole = pieces, router
            whole.close()  # first, so that the weights are on the device once
            pieces.open_first(setup.shapes)
        router.notes += setup.notes
        if option is not None and cache is not None:
            router.ends.append(cache.trim)
            cache.trim()  # the last process may not have lived to
    except BaseException:
        router.close()
        raise
    return router
