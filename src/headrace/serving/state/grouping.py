"""Which of the steps that are ready share a launch."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from headrace.runtime.state.carry import Carry, Kind
from headrace.runtime.state.forms import Form
from headrace.runtime.state.stack import Rules, Stack
from headrace.serving.router import Router
from headrace.serving.state.permit import StepPermit
from headrace.serving.state.step import Step
from headrace.serving.state.store import Store
from headrace.shapes.buckets import ladder

_MOST_BYTES = 512 << 20
"""Of a launch's inputs. The engine's working memory is a few times that."""
_MOST_SORTS = 4096
T = TypeVar("T")
Launch = tuple[Sequence[Step], Stack | None]


def _split(items: Sequence[T], *columns: Sequence[Hashable]) -> Iterable[Sequence[T]]:
    """Into those that are equal in every column, which is usually all of them."""
    if not (mixed := [column for column in columns if column.count(column[0]) < len(column)]):
        return [items]
    parts = defaultdict[Hashable, list[T]](list)
    for key, item in zip(zip(*mixed, strict=True), items, strict=True):
        parts[key].append(item)
    return parts.values()


def _alone(steps: Iterable[Step]) -> Iterator[Launch]:
    return (([step], None) for step in steps)


class Grouping:
    """The permits of one router's carries, and the limits on a launch."""

    def __init__(self, router: Router, store: Store, most_rows: int) -> None:
        self._router, self._store, self._most_rows = router, store, most_rows
        self._permits: dict[Carry, StepPermit] = {}
        self._sorts: dict[Hashable, object] = {}

    def add(self, carry: Carry) -> None:
        self._permits[carry] = StepPermit(self._router, carry)

    def launches(self, steps: Sequence[Step]) -> Iterator[Launch]:
        is_plain = [step.kind.key is not None and not step.extra for step in steps]
        for alike in _split(steps, [step.kind.carry for step in steps], [step.want for step in steps], is_plain):
            first, permit = alike[0], self._permits[carry := alike[0].kind.carry]
            returns_state = not set(first.want.names).isdisjoint(carry.outputs)
            if permit.refusal or first.kind.key is None or first.extra or first.want.device or returns_state:
                yield from _alone(alike)
                continue
            shared = permit.shared
            for same in _split(alike, *[[step.fed[index] for step in alike] for index in shared]):
                sample = next((step for step in same if step.home.form.nbytes), same[0])
                rules = permit.rules(sample.values, sample.home.form.shapes, partial(self._store.read, sample.home))
                yield from _alone(same) if rules is None or permit.shared != shared else self._by_shape(rules, same)

    def _by_shape(self, rules: Rules, steps: Sequence[Step]) -> Iterator[Launch]:
        forms, kinds = [step.home.form for step in steps], [step.kind for step in steps]
        groups = defaultdict[object, list[Step]](list)
        for same in _split(steps, forms, kinds):
            groups[self._sort(rules, same[0].home.form, same[0].kind)] += same
        for sort, group in groups.items():
            yield from _alone(group) if sort is None else self._stacks(rules, group)

    def _sort(self, rules: Rules, form: Form, kind: Kind) -> object:
        """Stands for the rules' key, which is slow both to make and to hash."""
        if (known := (id(rules), form, kind)) not in self._sorts:
            if len(self._sorts) >= _MOST_SORTS:
                self._sorts.clear()
            key = rules.key([*kind.shapes, *form.shapes])
            self._sorts[known] = key and self._sorts.setdefault(key, object())
        return self._sorts[known]

    def _stacks(self, rules: Rules, steps: list[Step]) -> Iterator[Launch]:
        """The longest states go together, so that a group which must be split is padded less."""
        if rules.lengths:
            steps.sort(key=lambda step: -step.home.form.nbytes)
        while steps:
            first, form = steps[0], steps[0].home.form
            rows = form.shapes[0][rules.axes[len(first.fed)] or 0]
            room = min(_MOST_BYTES, self._router.budget.largest_request) // (form.nbytes + first.kind.nbytes)
            most = max(1, min(self._most_rows // rows, 1 << room.bit_length() >> 1))
            part, steps = steps[:most], steps[most:]
            # Each size has a graph, so there are few. Without graphs, the rows that fill one up would only cost.
            count = min(most, ladder(len(part), 1)) if self._router.table.by_shape else len(part)
            kinds, fed = [step.kind for step in part], [step.fed for step in part]
            stack = Stack(rules, kinds, fed, form.shapes, count) if len(part) > 1 else None
            if stack is None or stack.hides_a_whole_row():
                yield from _alone(part)
            else:
                yield part, stack

    def explain(self) -> Iterator[str]:
        for permit in list(self._permits.values()):
            if permit.refusal is not None:
                yield f"Steps of states are not merged: {permit.refusal}."
            else:
                yield from permit.reasons or ["Steps of states are not merged yet: that starts when two are ready."]
