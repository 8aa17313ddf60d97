"""Whether the steps of different states may share a launch, and whether their lengths may differ.

The graph must show independent rows, and an experiment must agree, as for any request. A length may differ only if a
second experiment shows that the model's own mask hides whatever pads a shorter state.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from headrace.buckets.builder import Steps
from headrace.buckets.evidence import Experiment
from headrace.buckets.padding import Padding, has_values
from headrace.errors import EngineError, HeadraceError
from headrace.runtime.pending import Results
from headrace.runtime.state.carry import Carry
from headrace.runtime.state.stack import Rules
from headrace.serving.router import Router
from headrace.serving.state.lengths import Lengths
from headrace.shapes.axes import Axis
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
        lengths = Lengths(carry, sample, batch, self._run).hidden(exact)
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

    def _run(self, sample: Sequence[Any]) -> Results:
        """The outputs that a step uses."""
        carry, backend = self._carry, self._router.backend
        names = [*carry.wants["host"].names, *carry.written(sample).values()]
        feed = dict(zip(self._names, sample, strict=True))
        try:
            return dict(zip(names, backend.run_on_cpu(feed, names), strict=True))
        except EngineError:  # some operators and types exist only on the GPU
            return dict(zip(names, backend.rehearse(feed, names), strict=True))
