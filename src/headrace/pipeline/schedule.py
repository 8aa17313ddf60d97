"""For one choice of outputs: which stages run, on which stream, and where each one's outputs must go."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.device.device import Device
from headrace.pipeline.chain import Chain
from headrace.pipeline.wiring import Stage
from headrace.runtime.request import Want, choose_outputs
from headrace.runtime.route import Route, State, choose
from headrace.session.session import Session

_LONGEST_CHAIN = 64
"""Each of its stages nests one call."""


class Task(NamedTuple):
    """A stage, with what is wanted of it."""

    stage: Stage
    want: Want
    branch: int | None
    """The stream's number, or None for a stage that runs on the host."""
    alone: bool = False
    """No other stage on a device touches its values, so any of its session's routes may take it."""


class Schedule(NamedTuple):
    """The tasks of a request, in order."""

    names: tuple[str, ...]
    """Empty for the default: the values that no later stage reads."""
    to_device: bool
    tasks: list[Task]
    branches: list[Device]
    occupies_a_thread: bool
    chain: Chain | None


def _device(stage: Stage) -> Device | None:
    step = stage.step
    return (
        step.device
        if isinstance(step, Session) and choose(step.router.table.limits, State.COLD) is not Route.PLAIN
        else None
    )


def _wants(stages: Sequence[Stage], names: tuple[str, ...], to_device: bool) -> dict[Stage, Want]:
    host, device = (set(), set(names)) if to_device else (set(names), set())
    mentioned: set[str] = set()
    wants = {}
    for stage in reversed(stages):
        if not names:
            (device if to_device else host).update(stage.outputs.keys() - mentioned)
        needed = tuple(name for name in stage.outputs if name in host or name in device)
        mentioned.update(stage.outputs, stage.reads.values())
        if _device(stage) is None:
            want = Want(needed, needed, ())
        else:
            want = Want(needed, tuple(n for n in needed if n in host), tuple(n for n in needed if n in device))
        host.difference_update(needed)
        device.difference_update(needed)
        if needed or stage.is_function:
            wants[stage] = want
            (host if _device(stage) is None else device).update(stage.reads.values())
    return wants


def plan_schedule(stages: Sequence[Stage], names: tuple[str, ...], to_device: bool) -> Schedule:
    tasks, branches = [], list[Device]()
    tips: dict[Stage, int] = {}
    for stage, want in reversed(_wants(stages, names, to_device).items()):
        if (device := _device(stage)) is None:
            tasks.append(Task(stage, want, None))
            continue
        # A stage continues its source's stream, where order costs nothing; a second reader starts a branch.
        source = next((s for s in stage.sources if s in tips and _device(s) is device), None)
        if source is None:
            branches.append(device)
        tips[stage] = len(branches) - 1 if source is None else tips.pop(source)
        tasks.append(Task(stage, want, tips[stage], not want.device and not any(map(_device, stage.sources))))
    on_host = any(task.branch is None for task in tasks)
    reads = any(isinstance(step := task.stage.step, Session) and step.router.reads_between_pieces for task in tasks)
    chain = None if on_host or reads or len(branches) > 1 else _chain(tasks, names, to_device)
    return Schedule(names, to_device, tasks, branches, on_host or reads, chain)


def _chain(tasks: list[Task], names: tuple[str, ...], to_device: bool) -> Chain | None:
    """For distinct sessions of which only the first reads the feed and only the last gives results."""
    if not 1 < len(tasks) == len({task.stage.step for task in tasks}) <= _LONGEST_CHAIN:
        return None
    read: set[tuple[Stage, str]] = set()
    for index, (stage, *_) in enumerate(tasks[1:], 1):
        for name, source in stage.reads.items():
            makers = [task.stage for task in tasks[:index] if source in task.stage.outputs]
            if bool(makers) != stage.inputs[name].required:
                return None
            read.update((maker, source) for maker in makers[-1:])
    last = tasks[-1].want.names
    if any((task.stage, name) not in read for task in tasks[:-1] for name in task.want.names) or set(names) - set(last):
        return None
    return Chain([task.stage for task in tasks], choose_outputs(last, names, "device" if to_device else "host"))
