"""A benchmark row, and the figures and verdicts that measuring it yields."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import headrace as hr
from benchmarks.machine import Machine


@dataclass
class Figure:
    name: str
    value: float  # the median, where there are samples
    unit: str
    p99: float | None = None
    samples: int | None = None
    target: str | None = None
    met: bool | None = None


@dataclass
class Result:
    suite: str
    name: str
    judged: bool = True  # false on the CPU for a row whose targets are set for a GPU
    seconds: float = 0.0
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # for the JSON only

    def add(
        self, name: str, value: float, unit: str = "", *, least: float | None = None, most: float | None = None
    ) -> None:
        figure = Figure(name, float(value), unit)
        if self.judged and least is not None:
            figure.target, figure.met = f">= {least:.4g}", bool(value >= least)
        if self.judged and most is not None:
            figure.target, figure.met = f"<= {most:.4g}", bool(value <= most)
        self.figures.append(figure)

    def time(self, name: str, seconds: np.ndarray) -> float:
        """Report the median and p99 of some timings, and return the median."""
        median, p99 = np.percentile(seconds, [50, 99]).tolist()
        self.figures.append(Figure(name, median * 1e6, "us", p99 * 1e6, len(seconds)))
        return median

    def rate(self, name: str, seconds: np.ndarray, work: float, unit: str) -> float:
        """Report `work` over the median and p99 timings, and return the former."""
        median, p99 = (work / np.percentile(seconds, [50, 99])).tolist()
        self.figures.append(Figure(name, median, unit, p99, len(seconds)))
        return median

    def describe(self, session: hr.Session) -> None:
        """Keep the session's own account, which is the first thing to read when a target is missed."""
        self.details |= {"stats": session.stats(), "explain": str(session.explain())}

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Record a failure and go on, so that it does not cost the other figures."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.errors.append(f"{what}: {type(error).__name__}: {error}")


@dataclass(frozen=True)
class Row:
    name: str
    measure: Callable[[Machine, Result], None]
    needs_gpu: bool = False
    judged_on_cpu: bool = False
