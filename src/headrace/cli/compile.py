"""`headrace compile`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

from typer import Option

from headrace.backends import is_code, programs_option
from headrace.backends.folder import PrivateFolder
from headrace.cli import flags
from headrace.cli.feeds import Feed, blaming, samples
from headrace.cli.terminal import show, table, working
from headrace.device.device import Device
from headrace.errors import InputError
from headrace.session.planning import follow, read_plan
from headrace.session.session import Session
from headrace.shapes.specs import format_bytes
from headrace.stored import bundle
from headrace.stored.identity import machine, model_digest
from headrace.stored.keywords import PLANNED, check_harmless, chosen
from headrace.stored.plan import Plan
from headrace.tune.tuner import tune
from headrace.writing import check_target


def compile_bundle(
    model: flags.Model,
    output: Annotated[Path, Option("--output", "-o", metavar="BUNDLE", help="The file to write.")],
    plan_file: flags.PlanFile = None,
    seconds: Annotated[float, Option("--seconds", help="To tune for, without --plan. 0 keeps the defaults.")] = 30,
    goal: Annotated[Literal["latency", "throughput"], Option("--goal", help="What to tune for.")] = "latency",
    inputs: flags.Samples = None,
    shapes: flags.Shapes = None,
    values: flags.Values = None,
    device: flags.DeviceName = "auto",
    buckets: flags.Buckets = None,
    options: flags.EngineOptions = None,
    as_json: flags.Json = False,
) -> None:
    """Write a model, its plan and its compiled programs as one file.

    \b
    Examples:
      headrace compile model.onnx -o model.headrace --inputs small.npz --inputs large.npz
      headrace compile model.onnx -o model.headrace --plan plan.json
    """
    if is_code(model) or bundle.is_bundle(model):
        raise InputError(f"{str(model)!r} is not an ONNX model, and a bundle holds nothing else")
    if not seconds >= 0:
        raise InputError(f"--seconds is {seconds:g}; use 0 or more")
    digest, where = model_digest(model), Device(device)
    suffixes = [".headrace"] if output.suffix.lower() in (".onnx", ".pt2") else [output.suffix.lower()]
    check_target(output, suffixes, plan_file, *bundle.model_files(model).values(), *inputs or ())
    given = chosen({"buckets": flags.buckets(buckets), "options": flags.engine_options(options)})
    check_harmless(given.get("options", {}))
    plan = Plan(digest, machine(where), goal, {}) if plan_file is None else _read(plan_file, digest, where)
    feeds = samples(model, inputs, shapes, values) if inputs or shapes or not plan.shapes else []
    for sample in plan.shapes:
        if sample not in map(_shapes, feeds):
            feeds += samples(model, None, [f"{name}={list(shape)}" for name, shape in sample.items()], values)[:1]
    with blaming(feeds[0], is_made_up=not inputs), closing(PrivateFolder()) as programs:
        if plan_file is None and seconds:
            with working("Tuning"):
                plan = tune(model, feeds, seconds=seconds, goal=goal, device=where, cache_dir=False, **given)
        keywords = chosen(follow(plan, "the plan", model, where, PLANNED | given).keywords)
        distinct = {repr(_shapes(feed)): _shapes(feed) for feed in feeds}
        plan = replace(plan, machine=machine(where), keywords=keywords, shapes=list(distinct.values()))
        with working("Compiling"):
            _build(model, where, keywords, feeds, programs.path)
            sizes = bundle.write(output, model, plan, programs.path)
            if keywords.get("options", {}).get("compile"):  # Fused code is machine code, so it stays in this cache.
                with Session(output, where) as session:
                    session.warmup(*feeds)
    data = {"model": str(model), "device": where.name, "file": str(output), "keywords": plan.keywords, "members": sizes}
    rows = table(((f"  {name}", format_bytes(size)) for name, size in sizes.items()), range(1, 2))
    show(data, f"Compiled for {where.name} ({where.description}) and wrote {output}:\n{rows}", as_json)


def _read(path: Path, digest: str, device: Device) -> Plan:
    (plan, label), here = read_plan(path, digest), machine(device)["device"]
    if (there := plan.machine.get("device", here)) != here:
        raise InputError(f"{label} was made on other hardware ({there}, not {here}); tune here, or leave out --plan")
    return plan


def _shapes(feed: Feed) -> dict[str, Any]:
    return {name: array.shape for name, array in feed.items()}


def _build(model: Path, device: Device, keywords: dict[str, Any], feeds: list[Feed], programs: Path) -> None:
    options = {key: value for key, value in keywords.get("options", {}).items() if key != "compile"}
    keywords = keywords | {"options": options}
    if option := programs_option(keywords.get("engine", "auto"), model, device, options):
        keywords = keywords | {"options": options | {option: programs}}
    with TemporaryDirectory(dir=programs) as cache:  # its cap must not cost the bundle a compiled program
        with Session(model, device, cache_dir=cache, **keywords) as session:
            session.warmup(*feeds)
        for graph in Path(cache).glob("programs/*.json"):
            graph.rename(programs / graph.name)
