"""`headrace run`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from headrace.check import trace
from headrace.check.observer import Work
from headrace.check.watch import watch
from headrace.cli import flags
from headrace.cli.feeds import describe
from headrace.cli.files import as_arrays, read_feed, write_arrays
from headrace.cli.terminal import show, table, working
from headrace.session.session import Session
from headrace.shapes.specs import format_shape
from headrace.writing import check_target


def run(
    model: flags.Model,
    inputs: Annotated[Path, Argument(metavar="INPUTS", help="An .npz with an array for each input, or one .npy.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .npz to write.")],
    only: Annotated[list[str] | None, Option("--only", metavar="OUTPUT", help="Keep this output. Repeatable.")] = None,
    device: flags.DeviceName = "auto",
    options: flags.EngineOptions = None,
    plan: flags.PlanFile = None,
    timeline: flags.Trace = None,
    as_json: flags.Json = False,
) -> None:
    """Run a model once, from file to file.

    \b
    Examples:
      headrace run model.onnx image.npy -o scores.npz
      headrace run encoder.onnx tokens.npz -o hidden.npz --only last_hidden_state
    """
    check_target(output, [".npz"], model, inputs, plan)
    flags.check_trace(timeline, model, inputs, plan)
    keywords: dict[str, Any] = {"options": flags.engine_options(options), "plan": plan}
    with working("Running"), Session(model, device, graphs=False, cold="device", **keywords) as session:
        feed = read_feed(inputs, session.inputs)
        with trace(timeline) if timeline else nullcontext(), watch.on_host(Work("request")):
            arrays = as_arrays(session.run(feed, only))
        # The format has no name for bfloat16, and float32 holds it exactly.
        arrays |= {name: array.astype(np.float32) for name, array in arrays.items() if str(array.dtype) == "bfloat16"}
        write_arrays(output, arrays)
    rows = table((f"  {name}", str(array.dtype), format_shape(array.shape)) for name, array in arrays.items())
    data = {"model": str(model), "device": session.device.name, "file": str(output), "outputs": describe(arrays)}
    show(data, f"Ran on {session.device.name} and wrote {output}:\n{rows}", as_json)
