"""`headrace tune`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from headrace.cli import flags
from headrace.cli.feeds import blaming, in_words, samples
from headrace.cli.terminal import show, table, working
from headrace.shapes.specs import format_bytes
from headrace.stored.plan import Plan
from headrace.tune import tuner
from headrace.writing import check_target


def tune(
    model: flags.Model,
    shapes: flags.Shapes = None,
    values: flags.Values = None,
    inputs: flags.Samples = None,
    seconds: Annotated[float, Option("--seconds", metavar="N", help="The budget.")] = 60,
    goal: Annotated[str, Option("--goal", metavar="GOAL", help="latency or throughput.")] = "latency",
    allow: Annotated[
        list[str] | None, Option("--allow", metavar="PRECISION", help="Let it choose fp16 or bf16. Repeatable.")
    ] = None,
    tolerance: flags.Tolerance = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write the plan, as .json.")] = None,
    cache_dir: Annotated[
        Path | None, Option("--cache-dir", metavar="FOLDER", help="Keep the plan here, not in the user's cache.")
    ] = None,
    device: flags.DeviceName = "auto",
    buckets: flags.Buckets = None,
    graphs: flags.Graphs = None,
    options: flags.EngineOptions = None,
    as_json: flags.Json = False,
) -> None:
    """Find the settings that run a model fastest here.

    Each candidate is checked against the engine's own result and timed against the default. The plan goes into the
    cache, where a later session finds it; one with a lower precision, only if its options ask for that. What
    --bucket, --graphs and --option set is not searched.

    \b
    Examples:
      headrace tune resnet.onnx --shape batch=32 --seconds 30
      headrace tune encoder.onnx --inputs short.npz --inputs long.npz --goal throughput -o plan.json
      headrace tune ocr.onnx --shape x=6x3x48x320 --allow fp16 --tolerance 0.05
    """
    tuner.refuse_bundle(model)
    if output is not None:
        check_target(output, [".json"], model, *inputs or ())
    keywords: dict[str, Any] = {
        "buckets": flags.buckets(buckets),
        "graphs": "auto" if graphs is None else graphs,
        "options": flags.engine_options(options) or None,
    }
    feeds = samples(model, inputs, shapes, values)
    with working("Tuning", seconds) as done, blaming(feeds[0], is_made_up=not inputs):
        plan = tuner.tune(
            model,
            feeds,
            seconds=seconds,
            goal=goal,
            allow=allow or (),
            tolerance=tolerance,
            progress=lambda spent, name: done(spent, f"Trying {name}"),
            device=device,
            cache_dir=cache_dir,
            **keywords,
        )
    if output is not None:
        plan.save(output)
    others = f", and {len(plan.shapes) - 1} more" * (len(plan.shapes) > 1)
    show(
        json.loads(plan.encode()),
        f"{model} for {goal}\nwith {in_words(feeds[0])}{others}\n\n{in_a_table(plan)}",
        as_json,
    )


def in_a_table(plan: Plan) -> str:
    rows: list[tuple[str, ...]] = [("candidate", "µs", "speed-up", "noise", "memory", "free after", "verdict")]
    for row in plan.candidates:
        figures = ["-"] * 4
        if row["microseconds"] is not None:
            figures = [f"{row['microseconds']:,.1f}", f"{row['speedup']:.2f}x", f"{row['noise']:.0%}"]
            figures.append(format_bytes(row["bytes"]))
        free = "-" if row["free_bytes"] is None else format_bytes(row["free_bytes"])
        rows.append((row["name"], *figures, free, " ".join(row["verdict"].split())))
    settings = ", ".join(f"{name}={value!r}" for name, value in plan.keywords.items())
    outcome = f"The plan {f'sets {settings}' if settings else 'keeps the defaults'}."
    if any(row["verdict"].startswith("not tried") for row in plan.candidates):
        outcome += " The budget left candidates untried; raise --seconds."
    return f"{table(rows, right=range(1, 6))}\n\n{outcome}"
