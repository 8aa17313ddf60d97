"""Trying one candidate after another beside the default session, in this process."""

import gc
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.device.scratch import Scratch
from headrace.errors import HeadraceError
from headrace.runtime.request import on_host
from headrace.runtime.route import Route
from headrace.serving.warmup import studied
from headrace.session.session import Session
from headrace.shapes.axes import Axis
from headrace.shapes.compare import OTHER_KERNELS, agree, difference, is_exact
from headrace.tune.guards import overrun
from headrace.tune.score import Score, compare
from headrace.tune.space import Facts, Keywords
from headrace.tune.timing import interleave

_ROUNDS = 12
_BURST, _BURST_BYTES, _LEAST_BURST = 64, 128 << 20, 8
_MOST_SETTLING_PASSES = 32


@dataclass(frozen=True)
class Job:
    """What is tuned: the model, its device, the feeds to time, the goal and the caller's keywords."""

    model: Any
    device: Any
    feeds: Sequence[Mapping[str, Any]]
    goal: str
    given: Keywords
    cache_dir: Any = False
    """For compiled code, which the plan's sessions then need not compile again."""


@dataclass(frozen=True)
class Outcome:
    """What came of one candidate: its score, or why it has none."""

    score: Score | None
    fault: str | None = None
    free_bytes: int | None = None
    """On the device, after the candidate was closed."""
    is_unsafe: bool = False
    """Whether it may have damaged its process."""


class _RejectedError(Exception):
    """A candidate that failed a check."""


class _OverrunError(_RejectedError):
    """A candidate that wrote outside its buffers."""


class Bench:
    """The default session, and the checks and timing of each candidate against it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._default = self._open(job.given)
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def _open(self, keywords: Keywords) -> Session:
        cache_dir: Any = self._job.cache_dir if (keywords.get("options") or {}).get("compile") else False
        session = Session(self._job.model, self._job.device, cache_dir=cache_dir, **keywords)
        session.router.scheduler.challenges.only_urgent = True  # so that no kernels change while they are timed
        return session

    def _prepare(self) -> None:
        default, router = self._default, self._default.router
        self._feeds = [
            {name: on_host(value) for name, value in router.intake.convert(feed, None)[0].items()}
            for feed in self._job.feeds
        ]
        nbytes = max(sum(getattr(value, "nbytes", 0) for value in feed.values()) for feed in self._feeds)
        burst = max(_LEAST_BURST, min(_BURST, _BURST_BYTES // max(1, nbytes))) if self._job.goal == "throughput" else 1
        self._pass = self._feeds * -(-burst // len(self._feeds))
        traits = router.traits
        is_comparable = not (traits.is_random or traits.keeps_cache)
        if is_comparable:
            names = default._everything.names
            run = router.backend.rehearse
            self._expected = [dict(zip(names, run(feed, names), strict=True)) for feed in self._feeds]
            is_comparable = not (traits.opaque and traits.opaque.obstacle)
        if is_comparable:
            self._settle(default)
            if router.options.lossy:  # the caller has chosen another answer than the engine's
                self._expected = [default.run(feed) for feed in self._feeds]
        self._builds_fail = is_comparable and _failed_build(default) is not None
        self.facts = Facts(
            tuning=router.backend.tuning(),
            is_host=default.device.driver.is_host,
            axes=self._axes(),
            is_staged=traits.plain_reason is None,
            captures=traits.plain_reason is None
            and (traits.capture_obstacle is None or router.table.limits.obstacle is None),
            is_comparable=is_comparable,
            request_bytes=nbytes,
        )

    def _axes(self) -> tuple[Axis, ...]:
        router = self._default.router
        if router.traits.plain_reason is not None or router.traits.rewriter is None:
            return router.traits.axes
        return tuple(studied(router, self._feeds[0]).axes)

    def _call(self, session: Session) -> Callable[[Sequence[Any]], object]:
        results = session.map if self._job.goal == "throughput" else lambda feeds: map(session.run, feeds)
        return lambda feeds: deque(results(feeds), 0)

    def _settle(self, session: Session) -> None:
        """Until traffic adds no more lanes."""
        session.warmup(*self._feeds)
        call, before = self._call(session), None
        for _ in range(_MOST_SETTLING_PASSES):
            call(self._pass)
            session.warmup()
            now = sum(len(bucket.programs) for bucket in session.router.table.built), session.stats()["lanes"]
            if now == before:
                break
            before = now

    def attempt(self, keywords: Keywords, tolerance: float | None, seconds: float) -> Outcome:
        """Everything that the candidate held is free on return, so the next starts from the same memory."""
        device = self._default.device
        score, fault, is_unsafe = None, None, False
        try:
            score = self._score(keywords, tolerance, seconds)
        except _RejectedError as error:
            fault, is_unsafe = str(error), isinstance(error, _OverrunError)
        except MemoryError as error:
            fault = f"it ran out of memory: {error}"
        except HeadraceError as error:
            fault = f"it failed: {error}"
        gc.collect()  # an error's traceback holds engine sessions
        device.trim()
        used, total = device.driver.memory()
        return Outcome(score, fault, total - used, is_unsafe)

    def _score(self, keywords: Keywords, tolerance: float | None, seconds: float) -> Score:
        device = self._default.device
        with self._open(keywords) as session:
            self._settle(session)
            if not self._builds_fail and (reason := _failed_build(session)):
                raise _RejectedError(reason)
            with device.scratch(synchronous=True) as scratch:
                self._check_guards(session, scratch)
            self._check_results(session, tolerance)
            contenders = {"default": self._call(self._default), "candidate": self._call(session)}
            rounds = [interleave(contenders, [self._pass], seconds / _ROUNDS, rounds=1) for _ in range(_ROUNDS)]
            self._check_results(session, tolerance)
            stats, used = session.stats(), device.driver.memory()[0]
        # What closing frees includes the engine's own working memory, which the session cannot count.
        nbytes = max(stats["device_bytes"], used - device.driver.memory()[0]) + stats["pinned_bytes"]
        default, candidate = ([float(np.median(times[side])) for times in rounds] for side in contenders)
        return Score(float(np.median(candidate)) * 1e6 / len(self._pass), *compare(candidate, default), nbytes)

    def _check_guards(self, session: Session, scratch: Scratch) -> None:
        router, seen = session.router, set()
        for feed in self._feeds if self.facts.captures else ():
            plan = router.plan_for(values := [feed[name] for name in router.intake.names])
            if plan.split is None and plan.bucket not in seen and plan.routes[True] is Route.REPLAY:
                seen.add(plan.bucket)
                if what := overrun(router, plan, values, scratch):
                    raise _OverrunError(f"it wrote into the guard bytes round {what}")

    def _check_results(self, session: Session, tolerance: float | None) -> None:
        slack = 1 if self.facts.is_host else OTHER_KERNELS
        for results, expected in zip(session.map(self._feeds), self._expected, strict=True):
            for name, wanted in expected.items():
                if (share := _excess(results[name], wanted, tolerance, slack)) is not None:
                    raise _RejectedError(f"it disagrees with the engine on {name!r}, by {share:.2g} of its size")

    def close(self) -> None:
        self._default.close()


def _failed_build(session: Session) -> str | None:
    return next(
        (
            b.reason or f"its build failed: {b.refusal}"
            for b in session.router.table.buckets.values()
            if b.failures or (b.refusal and not b.key.masked)
        ),
        None,
    )


def _excess(actual: Any, expected: Any, tolerance: float | None, slack: float) -> float | None:
    """The difference, if it is more than is allowed. A result may be a sequence or a map, and may hold strings."""
    if isinstance(expected, dict):
        actual, expected = ([list(side), np.array(list(side.values()), np.float32)] for side in (actual, expected))
    if isinstance(expected, list):
        if len(actual) != len(expected):
            return np.inf
        return next(
            filter(None, (_excess(*pair, tolerance, slack) for pair in zip(actual, expected, strict=True))), None
        )
    actual, expected = np.asarray(actual), np.asarray(expected)
    if expected.dtype.kind in "OU":
        return None if np.array_equal(actual, expected) else np.inf
    share = difference(actual, expected)
    is_close = agree(actual, expected, slack) if tolerance is None or is_exact(expected) else share <= tolerance
    return None if is_close else share or np.inf
