"""Which value each stage's inputs read, and the wirings that are refused."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.errors import InputError
from headrace.session.session import Session
from headrace.shapes.specs import Spec, format_names

Step = Session | Callable[..., Any]


@dataclass(eq=False)
class Stage:
    """One step of a pipeline, with the values that it reads and makes."""

    step: Step
    label: str
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    """Empty for a function, whose outputs are known only once it has run."""
    reads: dict[str, str] = field(default_factory=dict)
    """For each input, the name of the value that it takes."""
    sources: list["Stage"] = field(default_factory=list)
    """The earlier stages that make, or may make, those values."""

    @property
    def is_function(self) -> bool:
        return not isinstance(self.step, Session)


def wire(steps: Iterable[Step], connect: Mapping[str, str]) -> tuple[list[Stage], dict[str, Spec]]:
    """The stages, and the inputs left for the feed. One that a function may supply is not `required`."""
    stages = [_stage(number, step) for number, step in enumerate(steps, 1)]
    if not stages:
        raise InputError("a pipeline needs at least one stage")
    fed: dict[str, list[tuple[Stage, Spec]]] = {}
    for index, stage in enumerate(stages):
        for name, spec in stage.inputs.items():
            renames = name in connect and _comes_before(stages, index, connect[name])
            read = stage.reads[name] = connect[name] if renames else name
            makers = _makers(stages[:index], read)
            stage.sources += makers
            if len(makers) == 1 and not makers[0].is_function:
                _check_types(makers[0], "gives", makers[0].outputs[read], stage, spec)
            elif not renames and all(maker.is_function for maker in makers):
                fed.setdefault(name, []).append((stage, replace(spec, required=spec.required and not makers)))
    for name, source in connect.items():
        _check_connection(stages, name, source)
    for readers in fed.values():
        typed = [(stage, spec) for stage, spec in readers if spec.required and not stage.is_function]
        for stage, spec in typed[1:]:
            _check_types(typed[0][0], "wants", typed[0][1], stage, spec)
    _check_one_graph(stages, [[stage for stage, _ in readers] for readers in fed.values()])
    return stages, {name: max((spec for _, spec in readers), key=lambda s: s.required) for name, readers in fed.items()}


def _stage(number: int, step: Step) -> Stage:
    if isinstance(step, Session):
        if len(step.devices) > 1:
            raise InputError(f"stage {number} is a session on several devices; make one pipeline for each device")
        inputs, outputs = ({spec.name: spec for spec in specs} for specs in (step.inputs, step.outputs))
        return Stage(step, f"stage {number} (the session that gives {format_names(list(outputs), 2)})", inputs, outputs)
    if not callable(step):
        raise InputError(f"stage {number} is a {type(step).__name__}; a stage is a Session or a function")
    label = f"stage {number} ({getattr(step, '__name__', type(step).__name__)})"
    inputs = {}
    with suppress(ValueError):  # some built-in functions have no signature
        for name, parameter in inspect.signature(step).parameters.items():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                inputs[name] = Spec(name, None, None, required=parameter.default is parameter.empty)
    if not inputs:
        raise InputError(f"{label} has no named parameters; they say which values it takes")
    return Stage(step, label, inputs, {})


def _makers(earlier: list[Stage], name: str) -> list[Stage]:
    """The nearest session that gives `name`, and every function after it."""
    makers: list[Stage] = []
    for stage in reversed(earlier):
        if name in stage.outputs:
            return [*makers, stage]
        if stage.is_function:
            makers.append(stage)
    return makers


def _comes_before(stages: list[Stage], index: int, name: str) -> bool:
    """A function is trusted to give a name only if no session does."""
    declaring = [number for number, stage in enumerate(stages) if name in stage.outputs]
    return declaring[0] < index if declaring else any(stage.is_function for stage in stages[:index])


def _check_types(first: Stage, verb: str, given: Spec, second: Stage, wanted: Spec) -> None:
    if second.is_function:
        return
    fits = str(given.dtype) == str(wanted.dtype) and given.is_text == wanted.is_text
    if fits and given.dims is not None and wanted.dims is not None:
        sizes = [(a, b) for a, b in zip(given.dims, wanted.dims, strict=False) if type(a) is type(b) is int]
        fits = len(given.dims) == len(wanted.dims) and all(a == b for a, b in sizes)
    if not fits:
        raise InputError(
            f"{first.label} {verb} {given.name!r} as {given}, but {second.label} wants {wanted.name!r} as {wanted}"
        )


def _check_connection(stages: list[Stage], name: str, source: str) -> None:
    readers = [stage for stage in stages if name in stage.inputs]
    if not readers:
        known = "; ".join(f"{stage.label} takes {format_names(list(stage.inputs))}" for stage in stages)
        raise InputError(f"connect names the input {name!r}, which no stage has: {known}")
    reader = readers[-1]
    index = stages.index(reader)
    if _comes_before(stages, index, source):
        return
    later = next((stage for stage in stages[index:] if source in stage.outputs), None)
    if later is None:
        known = "".join(f"; {stage.label} gives {format_names(list(stage.outputs))}" for stage in stages[:index])
        raise InputError(f"input {name!r} of {reader.label} is unconnected: no earlier stage gives {source!r}{known}")
    downstream = {reader}
    for stage in stages[index:]:
        if downstream.intersection(stage.sources):
            downstream.add(stage)
    cause = "that makes a cycle" if later in downstream else "put that stage first"
    raise InputError(f"input {name!r} of {reader.label} is connected to {source!r} of {later.label}; {cause}")


def _check_one_graph(stages: list[Stage], sharing: list[list[Stage]]) -> None:
    """A stage that shares no value with the rest has almost surely lost its connection to a misspelt name."""
    groups = [{stage, *stage.sources} for stage in stages] + [set(group) for group in sharing]
    reached = {stages[0]}
    while more := [group for group in groups if group & reached and group - reached]:
        reached = reached.union(*more)
    for index, stage in enumerate(stages):
        if stage not in reached:
            raise InputError(
                f"input {format_names(list(stage.inputs))} of {stage.label} is unconnected: it shares no name with "
                f"{stages[index - 1].label}; say connect={{input: output}}"
            )
