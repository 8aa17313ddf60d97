"""Results as a table, printed row by row, and as JSON."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from benchmarks.machine import Machine, versions
from benchmarks.results import Result

VERDICTS = {None: Text(), True: Text("met", "green"), False: Text("MISSED", "bold red")}


class Report:
    def __init__(self, machine: Machine, path: Path | None) -> None:
        self.results: list[Result] = []
        self._path = path
        self._about = {**asdict(machine), "cores": os.cpu_count(), "versions": versions()}
        self._console = Console(markup=False, highlight=False)
        self._console.print(f"On {machine.description}", style="bold")
        self._console.print(", ".join(" ".join(pair) for pair in versions().items()), soft_wrap=True)
        if not machine.gpu:
            self._console.print("These are CPU figures. Targets that are set for a GPU are left out.")
        elif not machine.torch:
            self._console.print("PyTorch with CUDA is not installed, so its peers are left out.")
        self._save()  # a bad path should fail before the first row, not after it

    def add(self, result: Result) -> None:
        if not self.results or self.results[-1].suite != result.suite:
            self._print([["", "", "", "", "", ""], [result.suite.upper(), "median", "", "p99", "target", ""]], "bold")
        self.results.append(result)
        self._save()
        self._console.print(f"{result.name} ({result.seconds:.0f} s)", style="bold")
        self._print(
            [
                [f"  {f.name}", _number(f.value), f.unit, _number(f.p99), f.target or "", VERDICTS[f.met]]
                for f in result.figures
            ]
        )
        for note in result.notes:
            self._console.print(f"  {note}", style="dim", soft_wrap=True)
        for error in result.errors:
            self._console.print(f"  FAILED {error}", style="bold red", soft_wrap=True)

    def summarize(self) -> None:
        verdicts = [figure.met for result in self.results for figure in result.figures]
        failed = sum(bool(result.errors) for result in self.results)
        self._console.print(f"\nTargets met: {verdicts.count(True)}, missed: {verdicts.count(False)}. ", end="")
        self._console.print(f"Rows failed: {failed}.")

    def _print(self, lines: Sequence[Sequence[str | Text]], style: str = "") -> None:
        # Fixed widths line up tables that are printed minutes apart.
        table = Table.grid(
            Column(width=34),
            Column(width=10, justify="right"),
            Column(width=5),
            Column(width=10, justify="right"),
            Column(width=8, justify="right"),
            Column(width=6),
            padding=(0, 1),
        )
        for line in lines:
            table.add_row(*line, style=style)
        self._console.print(table)

    def _save(self) -> None:
        if self._path:
            document = {"machine": self._about, "rows": [asdict(result) for result in self.results]}
            self._path.write_text(json.dumps(document, indent=1, default=str) + "\n")


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 or value.is_integer() else f"{value:.{1 if abs(value) >= 20 else 2}f}"
