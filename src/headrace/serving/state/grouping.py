"""Which of the steps that are ready share a launch."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from headrace.runtime.state.carry import Carry
from headrace.runtime.state.stack import Rules, Stack
from headrace.serving.router import Router
from headrace.serving.state.permit import StepPermit
from headrace.serving.state.step import Step
from headrace.serving.state.store import Store
from headrace.shapes.buckets import ladder

_MOST_BYTES = 512 << 20
"""Of a launch's inputs. The engine's working memory is a few times that."""
Launch = tuple[Sequence[Step], Stack | None]


class Grouping:
    """The permits of one router's carries, and the limits on a launch."""

    def __init__(self, router: Router, store: Store, most_rows: int) -> None:
        self._router, self._store, self._most_rows = router, store, most_rows
        self._permits: dict[Carry, StepPermit] = {}

    def add(self, carry: Carry) -> None:
        self._permits[carry] = StepPermit(self._router, carry)

    def launches(self, steps: Sequence[Step]) -> Iterator[Launch]:
        permits, alike = self._permits, defaultdict[Hashable, list[Step]](list)
        shared = {carry: permit.shared for carry, permit in list(permits.items())}
        for step in steps:
            if step.key is None or step.extra or permits[carry := step.state._carry].refusal:
                yield [step], None
            else:
                key: tuple[Hashable, ...] = (step.held[0], step.key, step.want)
                for index in shared[carry]:
                    key += (step.values[index].tobytes(),)
                alike[key].append(step)
        # A thousand steps are usually of two or three kinds, so only one of each is looked at more closely.
        groups: dict[Hashable, tuple[Rules, list[Step]]] = {}
        for (_, _, want, *values), same in alike.items():  # type: ignore[misc]
            first, permit = same[0], permits[carry := same[0].state._carry]
            shapes, rules = first.held[0].shapes, None
            if not first.want.device and set(first.want.names).isdisjoint(carry.outputs):
                rules = permit.rules(first.values, shapes, partial(self._store.read, first.held))
            relative = rules and rules.key([*(value.shape for value in first.values), *shapes])
            if rules is None or relative is None or permit.shared != shared[carry]:
                yield from (([step], None) for step in same)
            else:
                groups.setdefault((carry, relative, want, *values), (rules, []))[1].extend(same)  # type: ignore[has-type]
        for rules, group in groups.values():
            yield from self._stacks(rules, group)

    def _stacks(self, rules: Rules, steps: list[Step]) -> Iterator[Launch]:
        """The longest states go together, so that a group which must be split is padded less."""
        if rules.lengths:
            steps.sort(key=lambda step: -step.held[0].nbytes)
        while steps:
            first, form = steps[0], steps[0].held[0]
            rows = form.shapes[0][rules.axes[len(first.values)] or 0]
            room = min(_MOST_BYTES, self._router.budget.largest_request) // (form.nbytes + first.nbytes)
            most = max(1, min(self._most_rows // rows, 1 << room.bit_length() >> 1))
            part, steps = steps[:most], steps[most:]
            # Each size has a graph, so there are few. Without graphs, the rows that fill one up would only cost.
            count = min(most, ladder(len(part), 1)) if self._router.table.by_shape else len(part)
            stack = Stack(rules, [step.values for step in part], form.shapes, count) if len(part) > 1 else None
            if stack is None or stack.hides_a_whole_row():
                yield from (([step], None) for step in part)
            else:
                yield part, stack

    def explain(self) -> Iterator[str]:
        for permit in list(self._permits.values()):
            if permit.refusal is not None:
                yield f"Steps of states are not merged: {permit.refusal}."
            else:
                yield from permit.reasons or ["Steps of states are not merged yet: that starts when two are ready."]
