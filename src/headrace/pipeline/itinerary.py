"""For one choice of outputs: which stages run, on which stream, and where each one's outputs must go."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.device.device import Device
from headrace.pipeline.wiring import Stage
from headrace.session.intake import Want
from headrace.session.session import Session


class Leg(NamedTuple):
    stage: Stage
    want: Want
    branch: int | None
    """The stream's number, or None for a stage that runs on the host."""
    alone: bool = False
    """No other stage on a device touches its values, so any of its session's routes may take it."""


class Itinerary(NamedTuple):
    names: tuple[str, ...]
    """Empty for the default: the values that no later stage reads."""
    to_device: bool
    legs: list[Leg]
    branches: list[Device]

    @property
    def occupies_a_thread(self) -> bool:
        return any(leg.branch is None for leg in self.legs)


def _device(stage: Stage) -> Device | None:
    step = stage.step
    return step.device if isinstance(step, Session) and step._router.plain_reason is None else None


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


def plan_itinerary(stages: Sequence[Stage], names: tuple[str, ...], to_device: bool) -> Itinerary:
    legs, branches = [], list[Device]()
    tips: dict[Stage, int] = {}
    for stage, want in reversed(_wants(stages, names, to_device).items()):
        if (device := _device(stage)) is None:
            legs.append(Leg(stage, want, None))
            continue
        # A stage continues its source's stream, where order costs nothing; a second reader starts a branch.
        source = next((s for s in stage.sources if s in tips and _device(s) is device), None)
        if source is None:
            branches.append(device)
        tips[stage] = len(branches) - 1 if source is None else tips.pop(source)
        legs.append(Leg(stage, want, tips[stage], not want.device and not any(map(_device, stage.sources))))
    return Itinerary(names, to_device, legs, branches)
