"""`headrace bench`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from headrace.backends import engine_for, open_backend
from headrace.backends.protocol import Backend
from headrace.check import trace
from headrace.check.observer import Work
from headrace.check.watch import watch
from headrace.cli import flags
from headrace.cli.feeds import Feed, describe, in_words, prepare
from headrace.cli.files import as_arrays
from headrace.cli.floor import Floor
from headrace.cli.plot import check_plot, write_plot
from headrace.cli.terminal import printable, show, table, working
from headrace.device.device import PINNED_LIMIT
from headrace.device.pool import Pools
from headrace.errors import HeadraceError, InputError
from headrace.session.session import Session
from headrace.shapes.compare import difference, is_exact
from headrace.stored import bundle
from headrace.tune.timing import Timing, take_turns

Runner = Callable[[Feed], Mapping[str, Any]]

MOST_SECONDS = 3600
_TRACED_CALLS = 10
_ENGINES = {"onnxruntime": "ONNX Runtime", "migraphx": "MIGraphX", "torch": "PyTorch"}
_LABELS = {**_ENGINES, "headrace": "Headrace", "floor": "Floor"}
_ROUTES = {"replays": "replay", "eager_runs": "eager", "cold_runs": "cold", "plain_runs": "plain"}
_ROUNDING, _COARSE_ROUNDING = 1e-4, 1e-2
"""The coarse one is for 16-bit results, and for GPUs, which multiply in TF32."""


def bench(
    model: flags.Model,
    shapes: flags.Shapes = None,
    values: flags.Values = None,
    inputs: flags.Inputs = None,
    seconds: Annotated[float, Option("--seconds", metavar="N", help="How long to measure, in all.")] = 3,
    plot: Annotated[Path | None, Option("--plot", metavar="FILE", help="Draw a .png, .svg or .pdf.")] = None,
    tolerance: flags.Tolerance = None,
    device: flags.DeviceName = "auto",
    buckets: flags.Buckets = None,
    graphs: flags.Graphs = None,
    options: flags.EngineOptions = None,
    timeline: flags.Trace = None,
    as_json: flags.Json = False,
) -> None:
    """Time the plain engine, Headrace and the floor.

    Results are compared first, and the exit code is 1 if they disagree. The floor is a pinned upload, the model's
    graph and a pinned download, with no work on the host.

    \b
    Examples:
      headrace bench encoder.onnx --shape batch_size=8 --shape sequence_length=128
      headrace bench ocr.onnx --shape x=1x3x48x320 --plot ocr.png
      headrace bench model.onnx --inputs request.npz --json
    """
    if not 0 < seconds <= MOST_SECONDS:
        raise InputError(f"--seconds is {seconds:g}; use more than 0 and at most {MOST_SECONDS}")
    if tolerance is not None and not 0 <= tolerance <= 1:
        raise InputError(f"--tolerance is {tolerance:g}; use a share from 0 to 1, such as 0.01")
    if plot is not None:
        check_plot(plot, model, inputs)
    flags.check_trace(timeline, model, inputs)
    settings, sizes = flags.engine_options(options), flags.buckets(buckets)
    with ExitStack() as stack:
        with working("Building and checking"):
            captures: Any = "auto" if graphs is None else graphs
            source = stack.enter_context(closing(bundle.Unpacked(model))).model if bundle.is_bundle(model) else model
            keywords: dict[str, Any] = {"buckets": sizes, "graphs": captures, "cold": "device", "options": settings}
            session = Session(model, device, cache_dir=False, **keywords)
            feeds = prepare(stack.enter_context(session), inputs, shapes, values)
            session.warmup(feeds[0])
            route = _route(session, feeds[0])
            pools = stack.enter_context(closing(Pools(session.device, 1 << 62, PINNED_LIMIT)))
            kind = engine_for("auto", source, session.device, settings)
            engine = open_backend(kind, source, session.device, pools, settings, instances=route == "replay")
            plain = _plain_runner(stack.enter_context(closing(engine)))
            coarse = not session.device.driver.is_host
            contenders: dict[str, Callable[[Feed], object]] = {kind: plain, "headrace": session.run}
            differs_by = None
            if not engine.traits.is_random:
                differs_by = _compare(f"Headrace and {_LABELS[kind]}", session.run, plain, feeds, tolerance, coarse)
            no_floor = _why_no_floor(route, engine, graphs, session)
            if no_floor is None:
                floor = stack.enter_context(closing(Floor(session.device.stream(), feeds[0], plain(feeds[0]))))
                try:
                    floor.capture(engine, feeds[0])
                    _compare(f"its graph and {_LABELS[kind]}", floor.run, plain, feeds, tolerance, coarse)
                    contenders["floor"] = floor.launch
                except HeadraceError as error:
                    no_floor = str(error)
        with working("Measuring", seconds) as done:
            timings = take_turns(contenders, feeds, seconds, done)
        explanation = session.explain()
        if timeline is not None:
            _trace(timeline, contenders, feeds[0])
    where = f"on {session.device.name} ({session.device.description})\nwith {in_words(feeds[0])}"
    if plot is not None:
        write_plot(plot, printable(f"{model.name} {where}"), {_LABELS[name]: t for name, t in timings.items()})
    data = {
        "model": str(model),
        "device": session.device.name,
        "device_description": session.device.description,
        "inputs": describe(feeds[0]),
        "route": route,
        "difference": differs_by,
        "engine": kind,
        "plain": asdict(timings[kind]),
        "onnxruntime": asdict(timings[kind]),  # the earlier name of "plain", which scripts may read
        **{name: asdict(timings[name]) if name in timings else None for name in ("headrace", "floor")},
        "no_floor": no_floor,
        "speedup": timings[kind].median_us / timings["headrace"].median_us,
        "explain": explanation,
    }
    show(data, f"{model} {where}\n\n{_in_words(timings, kind, route, differs_by, no_floor)}", as_json)


def _trace(path: Path, contenders: Mapping[str, Callable[[Feed], object]], feed: Feed) -> None:
    """Apart from the measurement, which tracing would slow."""
    with trace(path):
        for name, call in contenders.items():
            for _ in range(_TRACED_CALLS):
                with watch.on_host(Work(_LABELS[name])):
                    call(feed)


def _route(session: Session, feed: Feed) -> str:
    before = session.stats()
    session.run(feed)
    after = session.stats()
    return next((route for count, route in _ROUTES.items() if after[count] > before[count]), "eager")


def _plain_runner(engine: Backend) -> Runner:
    names = list(dict.fromkeys(spec.name for spec in engine.traits.outputs))
    return lambda feed: dict(zip(names, engine.run(feed, names), strict=True))


def _why_no_floor(route: str, engine: Backend, graphs: bool | None, session: Session) -> str | None:
    if route == "replay":
        return None
    if reason := engine.traits.plain_reason or engine.traits.capture_obstacle:
        return f"the model cannot be captured as one graph, because {reason}"
    if graphs is False:
        return "--no-graphs was given"
    if graphs is None and session.device.driver.is_host:
        return "on the CPU there are no copies or launches to save, so Headrace makes the engine's own call"
    return "this request was not captured; `headrace explain` says why"


def _compare(
    who: str, run: Runner, plain: Runner, feeds: Sequence[Feed], tolerance: float | None, coarse: bool
) -> float:
    """The largest difference, or an error if rounding does not explain it."""
    largest = 0.0
    for feed in feeds:
        actual, expected = as_arrays(run(feed)), as_arrays(plain(feed))
        for name in {**expected, **actual}:
            got, wanted = actual.get(name), expected.get(name)
            disagrees = f"{who} disagree on output {name!r}"
            if got is None or wanted is None or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                raise HeadraceError(f"{disagrees}, in its shape or type")
            rounding = _COARSE_ROUNDING if coarse or wanted.itemsize <= 2 else _ROUNDING
            allowed = tolerance if tolerance is not None else 0 if is_exact(wanted) else rounding
            share = float(not np.array_equal(got, wanted)) if wanted.dtype.kind == "U" else difference(got, wanted)
            if share > allowed:
                raise HeadraceError(f"{disagrees}, by {share:.2g} of its size; --tolerance allows {allowed:g}")
            largest = max(largest, share)
    return largest


def _in_words(
    timings: Mapping[str, Timing], kind: str, route: str, differs_by: float | None, no_floor: str | None
) -> str:
    rows = [("", "median µs", "p99 µs", "calls", "speed-up")]
    for name, timing in timings.items():
        speedup = timings[kind].median_us / timing.median_us
        figures = f"{timing.median_us:,.1f}", f"{timing.p99_us:,.1f}", f"{timing.calls:,}", f"{speedup:.2f}x"
        rows.append((_LABELS[name], *figures))
    lines = [table(rows, right=range(1, 5)), ""]
    if differs_by is None:
        lines.append("Results were not compared, because the model draws random numbers.")
    else:
        lines.append(f"Results agree {f'within {differs_by:.2g} of their size' if differs_by else 'exactly'}.")
    if no_floor is None:
        ratio = timings["headrace"].median_us / timings["floor"].median_us
        lines.append(f"Headrace takes the {route} route, in {ratio:.2f} times the floor.")
    else:
        lines += [f"Headrace takes the {route} route.", f"There is no floor: {no_floor}."]
    return "\n".join(lines)
