"""Which of the steps that are ready share a launch."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter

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


def _split(steps: Sequence[Step], keys: Sequence[Hashable]) -> Iterable[Sequence[Step]]:
    if keys.count(keys[0]) == len(keys):
        return [steps]
    parts = defaultdict[Hashable, list[Step]](list)
    for key, step in zip(keys, steps, strict=True):
        parts[key].append(step)
    return parts.values()


class Grouping:
    """The permits of one router's carries, and the limits on a launch."""

    def __init__(self, router: Router, store: Store, most_rows: int) -> None:
        self._router, self._store, self._most_rows = router, store, most_rows
        self._permits: dict[Carry, StepPermit] = {}

    def add(self, carry: Carry) -> None:
        self._permits[carry] = StepPermit(self._router, carry)

    def launches(self, steps: Sequence[Step]) -> Iterator[Launch]:
        """A thousand steps are usually of two or three sorts, so only one of each is looked at closely."""
        groups: dict[Hashable, tuple[Rules, list[Step]]] = {}
        for alike in _split(steps, [(step.held[0], step.kind, id(step.want), not step.extra) for step in steps]):
            kind, want, shapes = alike[0].kind, alike[0].want, alike[0].held[0].shapes
            permit, is_plain = self._permits[kind.carry], kind.key is not None and not alike[0].extra
            if permit.refusal or not is_plain or want.device or not set(want.names).isdisjoint(kind.carry.outputs):
                yield from (([step], None) for step in alike)
                continue
            shared = permit.shared
            pick = itemgetter(*shared) if shared else len
            for same in _split(alike, [pick(step.fed) for step in alike]):
                rules = permit.rules(same[0].values, shapes, partial(self._store.read, same[0].held))
                relative = rules and rules.key([*kind.shapes, *shapes])
                if rules is None or relative is None or permit.shared != shared:
                    yield from (([step], None) for step in same)
                else:
                    groups.setdefault((kind.carry, relative, want, pick(same[0].fed)), (rules, []))[1].extend(same)
        for rules, group in groups.values():
            yield from self._stacks(rules, group)

    def _stacks(self, rules: Rules, steps: list[Step]) -> Iterator[Launch]:
        """The longest states go together, so that a group which must be split is padded less."""
        if rules.lengths:
            steps.sort(key=lambda step: -step.held[0].nbytes)
        while steps:
            first, form = steps[0], steps[0].held[0]
            rows = form.shapes[0][rules.axes[len(first.fed)] or 0]
            room = min(_MOST_BYTES, self._router.budget.largest_request) // (form.nbytes + first.kind.nbytes)
            most = max(1, min(self._most_rows // rows, 1 << room.bit_length() >> 1))
            part, steps = steps[:most], steps[most:]
            # Each size has a graph, so there are few. Without graphs, the rows that fill one up would only cost.
            count = min(most, ladder(len(part), 1)) if self._router.table.by_shape else len(part)
            kinds, fed = [step.kind for step in part], [step.fed for step in part]
            stack = Stack(rules, kinds, fed, form.shapes, count) if len(part) > 1 else None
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
