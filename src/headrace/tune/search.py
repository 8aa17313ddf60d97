"""Spending a budget on candidates: each is the best so far with one more change."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from headrace.errors import HeadraceError
from headrace.tune.bench import Bench, Job, Outcome
from headrace.tune.score import LEAST_NOISE, Score
from headrace.tune.space import PRECISIONS, Change, Facts, Keywords
from headrace.tune.worker import LostError, UnsendableError, Worker

Row = dict[str, Any]
Progress = Callable[[float, str], object]

LOW_PRECISION_TOLERANCE = 1e-2
_PATIENCE = 600
"""Seconds beyond the budget, for the default alone."""
_TIMING_SHARE, _SHORTEST_TIMING, _LONGEST_TIMING = 1 / 50, 0.05, 2
_RESIDUE = 0.01
"""The share of free memory that may stay taken, by the kernels that libraries load, before a worker is replaced."""
log = logging.getLogger("headrace")


class Search:
    """One run of the tuner: its budget, its bench, and a row for each candidate."""

    def __init__(self, job: Job, folder: Path, seconds: float, tolerance: float | None, progress: Progress) -> None:
        self._job, self._folder, self._seconds, self._tolerance = job, folder, seconds, tolerance
        self._progress, self._started = progress, perf_counter()
        self._timing = min(max(seconds * _TIMING_SHARE, _SHORTEST_TIMING), _LONGEST_TIMING)
        self._worker: Worker | None = None
        self._here: Bench | None = None
        self._note = ""
        self._level = 0
        """Free device memory after the worker's first trial."""
        self.rows: list[Row] = []

    def start(self) -> Facts:
        self._progress(0, "default")
        try:
            self._worker = Worker(self._job, self._folder, self._seconds + _PATIENCE)
        except LostError as error:
            raise HeadraceError(f"tune() cannot run the model even with the default settings: {error}") from None
        except UnsendableError as error:
            log.warning("The model cannot go to a worker (%s), so a candidate that crashes ends this process.", error)
            self._here, self._note = Bench(self._job), "; tuned in the caller's process"
        self._start_seconds = self._spent
        bench = self._here or self._worker
        assert bench is not None
        return bench.facts

    @property
    def _spent(self) -> float:
        return perf_counter() - self._started

    def keep_default(self, why: str) -> None:
        self._add("default", {}, Outcome(None), f"chosen: {why}")

    def run(self, changes: Sequence[Change]) -> Keywords:
        """The keywords to add to the caller's own."""
        outcome, usual = self._attempt("default", {}, self._seconds + _PATIENCE)
        if outcome.score is None:
            raise HeadraceError(f"tune() cannot measure the default settings: {outcome.fault}")
        # It was timed against a twin of itself, so a difference that held from round to round is noise too.
        bias = abs(outcome.score.ratio - 1)
        default = replace(outcome.score, ratio=1, noise=bias if bias > outcome.score.noise else LEAST_NOISE)
        first = best = self._add("default", {}, replace(outcome, score=default), "")
        best_score, reserve = default, 0.0
        for change in changes:
            if change.is_moot(best["keywords"]):
                continue
            keywords = change.onto(best["keywords"])
            name = change.name if best is first else f"{best['name']}, {change.name}"
            left = self._seconds - self._spent - (0 if self._worker or self._here else self._start_seconds)
            # The winner is built once more: this one, or the best so far, in a new worker if this one is stopped.
            timeout = min(left / 2, left - (reserve and reserve + self._start_seconds))
            if timeout < usual:
                self._add(name, keywords, Outcome(None), "not tried: the budget ran out")
                continue
            outcome, took = self._attempt(name, keywords, timeout)
            row = self._add(name, keywords, outcome, _verdict(outcome, best_score))
            if outcome.score is not None and outcome.score.beats(best_score):
                best["verdict"], best, best_score, reserve = "bettered", row, outcome.score, took
        if best is not first:
            outcome, _ = self._attempt(best["name"], best["keywords"], max(self._seconds - self._spent, 3 * reserve))
            best["verdict"] = "best of the search"
            best = self._add(f"{best['name']} (again)", best["keywords"], outcome, _verdict(outcome, default))
            if outcome.score is None or not outcome.score.beats(default):
                best = first
            elif not outcome.score.is_faster_than(default):
                self._note = ": as fast, in less memory" + self._note
        best["verdict"] = "chosen" + self._note
        return dict(best["keywords"])

    def _attempt(self, name: str, keywords: Keywords, timeout: float) -> tuple[Outcome, float]:
        self._progress(self._spent, name)
        is_lowered = any(keywords.get("options", {}).get(precision) for precision in PRECISIONS)
        tolerance = LOW_PRECISION_TOLERANCE if is_lowered and self._tolerance is None else self._tolerance
        trial, began = (Change(name, keywords).onto(self._job.given), tolerance, self._timing), self._spent
        try:
            if self._here is not None:
                return self._here.attempt(*trial), self._spent - began
            self._worker = self._worker or Worker(self._job, self._folder, self._start_seconds + _PATIENCE)
            began = self._spent
            outcome = self._worker.attempt(*trial, timeout)
        except HeadraceError as error:  # the worker is gone, or its device is
            outcome = Outcome(None, str(error) if isinstance(error, LostError) else f"it failed: {error}", None, True)
        self._level = self._level or outcome.free_bytes or 0
        has_leaked = outcome.free_bytes is not None and outcome.free_bytes < self._level * (1 - _RESIDUE)
        if (outcome.is_unsafe or has_leaked) and self._worker is not None:
            self._level = 0
            self._worker.close()
            self._worker = None
        return outcome, self._spent - began

    def _add(self, name: str, keywords: Keywords, outcome: Outcome, verdict: str) -> Row:
        score = outcome.score
        row = {
            "name": name,
            "keywords": keywords,
            "microseconds": score and round(score.microseconds, 2),
            "speedup": score and round(1 / score.ratio, 4),
            "noise": score and round(score.noise, 4),
            "bytes": score and score.nbytes,
            "free_bytes": outcome.free_bytes,
            "verdict": verdict,
        }
        self.rows.append(row)
        return row

    def close(self) -> None:
        if bench := self._worker or self._here:
            bench.close()


def _verdict(outcome: Outcome, best: Score) -> str:
    if outcome.score is None:
        return f"dropped: {outcome.fault}"
    return "slower" if best.is_faster_than(outcome.score) else "no gain beyond the noise"
