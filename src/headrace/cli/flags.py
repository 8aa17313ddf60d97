"""Arguments that several commands share."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from headrace.errors import InputError
from headrace.writing import check_target

Model = Annotated[Path, Argument(metavar="MODEL", help="An .onnx file, or a bundle.")]
DeviceName = Annotated[str, Option("--device", metavar="DEVICE", help="auto, cpu, cuda:N or hip:N.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on stdout.")]
Trace = Annotated[Path | None, Option("--trace", metavar="FILE", help="Write a timeline for Perfetto, as .json.")]
Graphs = Annotated[bool | None, Option("--graphs/--no-graphs", help="Capture even on the CPU, or not even on a GPU.")]
PlanFile = Annotated[Path | None, Option("--plan", metavar="FILE", help="A plan from `headrace tune`.")]
Inputs = Annotated[
    Path | None, Option("--inputs", metavar="FILE", help="An .npy or .npz, in place of inputs made from the signature.")
]
Tolerance = Annotated[
    float | None, Option("--tolerance", metavar="SHARE", help="The difference allowed, as a share of the values' size.")
]
Samples = Annotated[
    list[Path] | None, Option("--inputs", metavar="FILE", help="A sample request, as .npy or .npz. Repeatable.")
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=SIZE", help="INPUT=1x3x48x320, DIMENSION=8 or INPUT:AXIS=320. Repeatable."),
]
Values = Annotated[
    list[str] | None, Option("--value", metavar="INPUT=NUMBER", help="Fill an input with one number. Repeatable.")
]
Buckets = Annotated[
    list[str] | None,
    Option("--bucket", metavar="AXIS=SIZES", help="Pad an axis to sizes such as 1,8,32, or to auto. Repeatable."),
]
EngineOptions = Annotated[
    list[str] | None,
    Option("--option", metavar="KEY=VALUE", help="An option of the engine, such as use_tf32=0. Repeatable."),
]


def check_trace(path: Path | None, *sources: Path | None) -> None:
    if path is not None:
        check_target(path, [".json"], *sources)


def pairs(flag: str, given: list[str] | None, example: str) -> Iterator[tuple[str, str]]:
    seen = set()
    for text in given or ():
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name or not value:
            raise InputError(f"{flag} {text!r} needs a name and a value, as in {flag} {example}")
        if name in seen:
            raise InputError(f"{flag} gives {name!r} twice")
        seen.add(name)
        yield name, value


def sizes(flag: str, name: str, text: str) -> tuple[int, ...]:
    """Takes 1x3, 1,3, (1, 3) and [1, 3]."""
    inner = text.strip("[]()").strip().removesuffix(",")
    words = [word.strip() for word in re.split(r"[xX,\u00d7]", inner)] if inner else []
    for word in words:
        if not re.fullmatch(r"[0-9]{1,12}", word):
            raise InputError(f"{flag} gives {name!r} the size {word!r} in {text!r}; use whole numbers, as in 1,3,48")
    return tuple(map(int, words))


def buckets(given: list[str] | None) -> Any:
    named = pairs("--bucket", given, "batch_size=1,8,32")
    return {name: text if text == "auto" else sizes("--bucket", name, text) for name, text in named} or "auto"


def engine_options(given: list[str] | None) -> dict[str, Any]:
    return {key: _typed(text) for key, text in pairs("--option", given, "use_tf32=0")}


def _typed(text: str) -> Any:
    return json.loads(text.lower()) if re.fullmatch(r"-?(0|[1-9][0-9]{0,18})|true|false", text.lower()) else text
