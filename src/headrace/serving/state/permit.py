"""Whether the steps of different states may share a launch, and whether their lengths may differ.

The graph must show independent rows, and an experiment must agree, as for any request. A length may differ only if a
second experiment shows that the model's own mask hides whatever lies before a state's first position.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.buckets.builder import Steps
from headrace.buckets.evidence import Experiment
from headrace.buckets.padding import Padding, has_values
from headrace.errors import EngineError, HeadraceError
from headrace.runtime.pending import Results
from headrace.runtime.state.carry import Carry
from headrace.runtime.state.forms import with_size
from headrace.runtime.state.stack import Length, Rules
from headrace.serving.router import Router
from headrace.shapes.axes import Axis
from headrace.shapes.compare import agree, is_exact
from headrace.shapes.specs import Array, Shape, format_names

_MOST_VERDICTS = 16


class StepPermit:
    """The decisions for one carry: one for each value of the inputs that decide a branch."""

    def __init__(self, router: Router, carry: Carry) -> None:
        self._router, self._carry, self._names = router, carry, (*carry.intake.names, *carry.names)
        self._rules: dict[tuple[bytes, ...], Rules | None] = {}
        self._asked = self._due = 0
        self.reasons: list[str] = []
        """What was decided, for `explain`."""
        self.refusal: str | None = None
        traits, guards = router.traits, list[str]()
        if traits.rewriter is None or carry.order is None:
            self.refusal = traits.plain_reason or "the model draws random numbers, or its structure cannot be read"
        else:
            try:
                guards = list(traits.rewriter.guards)
            except HeadraceError as error:
                self.refusal = str(error)
            if carried := [name for name in guards if name in carry.names]:
                self.refusal = f"{carried[0]!r} decides a branch or a size, and each state has its own"
        self._guards = guards
        fed = list(enumerate(carry.intake.required))
        self._deciding = [index for index, spec in fed if spec.name in guards or index in carry.switches]
        fixed = [index for index, spec in fed if all(isinstance(dim, int) for dim in spec.dims or ())]
        self.shared = sorted({*self._deciding, *fixed})
        """The fed inputs that must be equal in the steps of a launch. A verdict may add to them."""

    def rules(self, fed: list[Array], shapes: Sequence[Shape], read: Callable[[], list[Array]]) -> Rules | None:
        """For a step with these fed values and carried shapes. The first such step starts the experiments."""
        key = tuple([fed[index].tobytes() for index in self._deciding])
        if key not in self._rules and len(self._rules) < _MOST_VERDICTS:
            self._asked += 1
            if self._asked > self._due and has_values([*shapes, *(value.shape for value in fed)]):
                steps = self._test(key, [*fed, *read()])
                self._rules[key] = None
                if self._router.device.driver.is_host:  # it takes only as long as a few steps
                    deque(steps, 0)
                else:
                    self._router.scheduler.add_job(steps)
        return self._rules.get(key)

    def _test(self, key: tuple[bytes, ...], sample: list[Array]) -> Steps:
        try:
            self._rules[key] = self._decide(sample)
        except HeadraceError:  # the step may have been a bad one, so a later one is tried, ever more rarely
            self._due = 2 * self._asked - 1
            del self._rules[key]
        yield None

    def _decide(self, sample: list[Array]) -> Rules | None:
        router, carry, named = self._router, self._carry, dict(zip(self._names, sample, strict=True))
        assert router.traits.rewriter is not None
        exact = self._run(sample)
        guards = {name: named[name] for name in self._guards}
        axes = router.traits.rewriter.study({name: array.shape for name, array in named.items()}, guards)
        padding = Padding(router.intake.required, axes, router.options)
        rows = next((axis for axis in axes if self._spans_states(axis, sample)), None)
        if rows is None or rows.obstacle is not None:
            why = f"{padding.label(rows)}: {rows.obstacle}" if rows else "the carried values have no batch axis"
            self.reasons.append(f"Steps of states are not merged: {why}.")
            return None
        padding = Padding(router.intake.required, [rows], replace(router.options, named={}))
        candidate = padding.rows()
        assert candidate is not None
        verdict = Experiment(router.backend, padding, candidate, [named[name] for name in router.intake.names]).judge()
        if not verdict.splits:
            why = "a row gave another result alone than beside others" if verdict.pads else verdict.reason
            self.reasons.append(f"Steps of states are not merged: {candidate.label}: {why}.")
            return None
        batch = [dict(rows.inputs).get(name) for name in self._names]
        self.shared = sorted({*self.shared, *(index for index, axis in enumerate(batch) if axis is None)})
        lengths = [length for length in self._lengths(sample, batch) if self._is_hidden(length, sample, exact)]
        masks = format_names([self._names[length.mask] for length in lengths])
        growing = [i for i, update in enumerate(carry.updates(sample), len(carry.intake.names)) if type(update) is int]
        self.reasons.append(
            f"Steps of states are merged along {candidate.label}: {verdict.reason}."
            + (f" Their lengths may differ under {masks}." if lengths else "")
            + " Their caches must be equally long, since no mask of the model was shown to hide a later start."
            * any(all(index not in length.axes for length in lengths) for index in growing)
        )
        return Rules(batch, dict(rows.outputs), lengths)

    def _spans_states(self, axis: Axis, sample: list[Array]) -> bool:
        """Whether every carried value has this axis, and gets it back in the same place."""
        carry, inputs, outputs = self._carry, dict(axis.inputs), dict(axis.outputs)
        written = carry.written(sample).items() if axis.obstacle is None else ()
        return all(name in inputs for name in carry.names) and all(
            outputs.get(output) == inputs[carry.names[index]] for index, output in written
        )

    def _lengths(self, sample: list[Array], batch: Sequence[int | None]) -> Iterator[Length]:
        """The likely ones: that of a growing cache, and that of a kept one, each with the inputs that are as long."""
        carry, first = self._carry, len(self._carry.intake.names)
        specs, updates = [*carry.intake.required, *carry.specs], dict(enumerate(carry.updates(sample), first))
        free = {
            index: [axis for axis, dim in enumerate(spec.dims or ()) if not isinstance(dim, int) and axis != rows]
            for index, (spec, rows) in enumerate(zip(specs, batch, strict=True))
            if rows is not None
        }
        growing = {index: update for index, update in updates.items() if isinstance(update, int)}
        kept = {index: free[index][0] for index, update in updates.items() if update == "keep" and free[index]}
        taken: set[int] = set()
        for axes in (kept, growing):
            sizes = {sample[index].shape[axis] for index, axis in axes.items()}
            for mask in range(first) if len(sizes) == 1 else ():
                array = sample[mask]
                if len(free.get(mask, ())) != 1 or mask in taken or not np.isin(array, (0, 1)).all():
                    continue
                size = array.shape[free[mask][0]]
                if axes is growing and size > min(sizes):
                    yield Length({**axes, mask: free[mask][0]}, mask)
                elif axes is kept and size in sizes:
                    alike = {
                        i: at[0]
                        for i, at in free.items()
                        if i < first and len(at) == 1 and specs[i].dims[at[0]] == specs[mask].dims[free[mask][0]]  # type: ignore[index]
                    }
                    taken.update(alike)
                    yield Length(axes | alike, mask)

    def _is_hidden(self, length: Length, sample: list[Array], exact: Results) -> bool:
        """Zeros and noise before the start must change nothing, and the same noise must show once it is unmasked."""
        if any(map(is_exact, exact.values())):  # a label stays the same under an error that changes the next one
            return False
        try:
            trials = [self._padded_agrees(length, sample, exact, *trial) for trial in ((1, 0, 0), (7, 3, 0), (7, 3, 1))]
        except EngineError:
            return False
        return trials == [True, True, False]

    def _padded_agrees(
        self, length: Length, sample: list[Array], exact: Results, pad: int, noise: float, mask: int
    ) -> bool:
        padded, random, first = list(sample), np.random.default_rng(0), len(self._carry.intake.names)
        for index, axis in length.axes.items():
            shape = with_size(sample[index].shape, axis, pad)
            start = np.full(shape, mask) if index == length.mask else noise * random.standard_normal(shape)
            start = start * (index == length.mask or not is_exact(sample[index]))
            padded[index] = np.concatenate([start.astype(sample[index].dtype), sample[index]], axis)
        results = self._run(padded)
        for index, name in self._carry.written(sample).items():
            if (axis_of := length.axes.get(first + index)) is not None:
                results[name] = results[name][(*[slice(None)] * axis_of, slice(pad, None))]
        return all(agree(results[name], array) for name, array in exact.items())

    def _run(self, sample: Sequence[Any]) -> Results:
        """The outputs that a step uses."""
        carry, backend = self._carry, self._router.backend
        names = [*carry.wants["host"].names, *carry.written(sample).values()]
        feed = dict(zip(self._names, sample, strict=True))
        try:
            return dict(zip(names, backend.run_on_cpu(feed, names), strict=True))
        except EngineError:  # some operators and types exist only on the GPU
            return dict(zip(names, backend.rehearse(feed, names), strict=True))
