"""`headrace explain`."""

from collections.abc import Sequence
from time import perf_counter
from typing import Annotated, Any

import numpy as np
from typer import Option

from headrace.cli import flags
from headrace.cli.feeds import Feed, describe, prepare
from headrace.cli.terminal import show, table, working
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
    keywords["cache_dir"] = False  # what made-up inputs show must not become a real session's evidence
    with working("Building"), Session(model, device, graphs=True, cold="device", **keywords) as session:
        traits, policy = session._router.traits, session._router.policy
        feed = prepare(session, inputs, shapes, values)[0]
        batch = next((axis for axis in traits.axes if axis.obstacle is None), None)
        # An axis that nobody named is tested only once it has had two sizes.
        session.warmup(feed, *([_resized(feed, batch)] if batch and not buckets else []))
        deadline = perf_counter() + _SECONDS
        for _ in range(_REQUESTS):
            session.run(feed)
            if perf_counter() > deadline:
                break
        explanation, stats = session.explain(), session.stats()
    signature = [("input", spec) for spec in session.inputs if spec.required] + [("output", s) for s in session.outputs]
    parts = [str(model), table((kind, spec.name, str(spec)) for kind, spec in signature)]
    if traits.axes:
        parts.append("\n".join(_axis_in_words(policy.label(axis), axis) for axis in traits.axes))
    parts.append(explanation)
    if session.device.driver.is_host and traits.plain_reason is None:
        parts.append(_ON_CPU)
    data = {
        "model": str(model),
        "device": session.device.name,
        "inputs": _signature(session.inputs),
        "outputs": _signature(session.outputs),
        "request": describe(feed),
        "axes": [{"inputs": axis.inputs, "obstacle": axis.obstacle} for axis in traits.axes],
        "capture_obstacle": traits.plain_reason or session._router.promoter.obstacle,
        "explain": explanation,
        "stats": stats,
    }
    show(data, "\n\n".join(parts), as_json)


def _resized(feed: Feed, axis: Axis) -> Feed:
    """With one row, or with two if it has one."""
    resized = dict(feed)
    rows = [0, 0] if all(feed[name].shape[at] == 1 for name, at in axis.inputs) else [0]
    for name, at in axis.inputs:
        if feed[name].shape[at]:
            resized[name] = np.take(resized[name], rows, at)
    return resized


def _axis_in_words(label: str, axis: Axis) -> str:
    if axis.obstacle is None:
        return f"Axis {label} has independent rows."
    return f"Axis {label} can be padded only if --bucket names it: {axis.obstacle}."


def _signature(specs: Sequence[Spec]) -> dict[str, dict[str, Any]]:
    return {
        spec.name: {"dtype": spec.dtype.name if spec.dtype else "str" if spec.is_text else None, "dims": spec.dims}
        for spec in specs
    }
