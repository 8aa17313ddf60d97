"""`headrace explain`."""

from collections.abc import Sequence
from time import perf_counter
from typing import Annotated, Any

from typer import Option

from headrace.cli import flags
from headrace.cli.feeds import describe, prepare
from headrace.cli.terminal import show, table, working
from headrace.serving.warmup import studied
from headrace.session.session import Session
from headrace.shapes.axes import Axis
from headrace.shapes.specs import Spec

_REQUESTS, _SECONDS = 200, 1
_ON_CPU = (
    "These are the CPU's times, on the routes that a GPU would take. A session on the CPU makes the engine's own "
    "call,\nand a GPU can refuse a graph if it lacks an operator."
)


def explain(
    model: flags.Model,
    shapes: flags.Shapes = None,
    values: flags.Values = None,
    inputs: flags.Inputs = None,
    device: flags.DeviceName = "auto",
    buckets: flags.Buckets = None,
    lossy: Annotated[bool, Option("--lossy", help="Pad the --bucket axes even if that changes results.")] = False,
    options: flags.EngineOptions = None,
    as_json: flags.Json = False,
) -> None:
    """Say what can be padded and captured, and why not.

    It builds the model for one request and runs that for a moment, to show where the time goes.

    \b
    Examples:
      headrace explain model.onnx
      headrace explain encoder.onnx --bucket sequence_length=64,128
      headrace explain ocr.onnx --shape x=1x3x48x300 --bucket x:3=320,640 --lossy
    """
    keywords = {"buckets": flags.buckets(buckets), "lossy": lossy, "options": flags.engine_options(options)}
    keywords["cache_dir"] = False  # what made-up inputs show must not guide a real session
    with working("Building"), Session(model, device, graphs=True, cold="device", **keywords) as session:
        traits, feed = session.router.traits, prepare(session, inputs, shapes, values)[0]
        session.warmup(feed)
        padding = session.router.table.declared if traits.plain_reason else studied(session.router, feed)
        deadline = perf_counter() + _SECONDS
        for _ in range(_REQUESTS):
            session.run(feed)
            if perf_counter() > deadline:
                break
        explanation, stats = session.explain(), session.stats()
    signature = [("input", spec) for spec in session.inputs if spec.required] + [("output", s) for s in session.outputs]
    parts = [str(model), table((kind, spec.name, str(spec)) for kind, spec in signature)]
    if padding.axes and session.router.warm_up_pieces is None:  # each piece has axes of its own
        parts.append("\n".join(_axis_in_words(padding.label(axis), axis) for axis in padding.axes))
    parts.append(explanation)
    if session.device.driver.is_host and traits.plain_reason is None:
        parts.append(_ON_CPU)
    data = {
        "model": str(model),
        "device": session.device.name,
        "inputs": _signature(session.inputs),
        "outputs": _signature(session.outputs),
        "request": describe(feed),
        "axes": [{"inputs": axis.inputs, "obstacle": axis.obstacle, "no_rule": axis.no_rule} for axis in padding.axes],
        "capture_obstacle": traits.plain_reason or session.router.table.limits.obstacle,
        "explain": explanation,
        "stats": stats,
    }
    show(data, "\n\n".join(parts), as_json)


def _axis_in_words(label: str, axis: Axis) -> str:
    if axis.obstacle is None:
        return f"Axis {label} has independent rows."
    if axis.no_rule is None:
        return f"Axis {label} can be padded with masks, which it needs because {axis.obstacle}."
    return f"Axis {label} cannot be padded without changing results: {axis.no_rule}."


def _signature(specs: Sequence[Spec]) -> dict[str, dict[str, Any]]:
    return {
        spec.name: {"dtype": spec.dtype.name if spec.dtype else "str" if spec.is_text else None, "dims": spec.dims}
        for spec in specs
    }
