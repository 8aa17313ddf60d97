"""A decoder's cache, which is a little longer at each step, and the mask that grows with it.

On the ladder alone, a sequence would leave each of the small buckets before it was built, and at every rung the mask
would move up one step before the cache. So the two are padded together, and not to less than `_LEAST`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from headrace.backends.protocol import Traits
from headrace.buckets.bucket import Member
from headrace.errors import InputError, RewriteError
from headrace.runtime.state.pairing import find_pairs
from headrace.shapes.specs import Shape

_LEAST = 64
RoundUp = Callable[[tuple[Shape, ...] | None], tuple[tuple[Shape, ...], tuple[Member, ...]]]
"""From the shapes that a bucket should hold as well, to its shapes and masked axes."""


class Growth:
    """The growing axes of one model. It reads the graph when first asked, which must be after a study."""

    def __init__(self, traits: Traits, is_auto: bool) -> None:
        """Sizes that the user has named are left as they are."""
        self._is_auto = is_auto
        self._traits, self._specs = traits, [spec for spec in traits.inputs if spec.required]

    @cached_property
    def _members(self) -> list[Member]:
        members: set[Member] = set()
        with suppress(InputError, RewriteError):
            if self._is_auto and (rewriter := self._traits.rewriter) is not None:
                pairs = {name: out for name, out in find_pairs(self._specs, self._traits.outputs).items() if out}
                updates = rewriter.flow(pairs).updates
                for index, spec in enumerate(self._specs):
                    members.update((index, way) for _, way in updates.get(spec.name, ()) if isinstance(way, int))
                    dims = enumerate(spec.dims or () if spec.name in pairs and not updates.get(spec.name) else ())
                    members.update((index, axis) for axis, dim in dims if "past" in str(dim))
        return sorted(members)

    def keys(
        self, shapes: tuple[Shape, ...], round_up: RoundUp
    ) -> Iterator[tuple[tuple[Shape, ...], tuple[Member, ...]]]:
        """The shapes and masked axes of a bucket, and then of a smaller one for a model with few positions."""
        if not self._members or not (past := max(shapes[index][axis] for index, axis in self._members)):
            yield round_up(None)
            return
        totals = {past + shape[1] for shape in shapes if len(shape) > 1}  # some input holds the step's new tokens
        masks = [(index, len(shape) - 1) for index, shape in enumerate(shapes) if shape[1:] and shape[-1] in totals]
        total = max([past + 1, *(shapes[index][axis] for index, axis in masks)])
        for size in (max(_LEAST, total), total):
            padded, masked = round_up(_with_sizes(shapes, dict.fromkeys((*self._members, *masks), size)))
            # With its new entry the cache is then as long as the mask, which suits both kernels and tables.
            shorter = {(i, a): max(shapes[i][a], padded[i][a] - 1) for i, a in self._members if (i, a) in masked}
            yield _with_sizes(padded, shorter), masked


def _with_sizes(shapes: tuple[Shape, ...], sizes: Mapping[Member, int]) -> tuple[Shape, ...]:
    resized = list(map(list, shapes))
    for (index, axis), size in sizes.items():
        resized[index][axis] = size
    return tuple(map(tuple, resized))
