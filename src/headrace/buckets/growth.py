"""A decoder's cache, which is a little longer at each step, and the mask that grows with it.

On the ladder alone, a sequence would leave each of the small buckets before it was built, and at every rung the mask
would move up one step before the cache. So the two are padded together, and not to less than `_LEAST`.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from headrace.backends.protocol import Traits
from headrace.buckets.bucket import Member
from headrace.errors import InputError, RewriteError
from headrace.runtime.state.pairing import find_pairs
from headrace.shapes.specs import Shape

_LEAST = 64


class Growth:
    """The growing axes of one model. It reads the graph when first asked, which must be after a study."""

    def __init__(self, traits: Traits) -> None:
        self._traits, self._specs = traits, [spec for spec in traits.inputs if spec.required]

    @cached_property
    def _members(self) -> list[Member]:
        members: set[Member] = set()
        with suppress(InputError, RewriteError):
            if (rewriter := self._traits.rewriter) is not None:
                pairs = {name: out for name, out in find_pairs(self._specs, self._traits.outputs).items() if out}
                updates = rewriter.flow(pairs).updates
                for index, spec in enumerate(self._specs):
                    members.update((index, way) for _, way in updates.get(spec.name, ()) if isinstance(way, int))
                    dims = enumerate(spec.dims or () if spec.name in pairs else ())
                    members.update((index, axis) for axis, dim in dims if "past" in str(dim))
        return sorted(members)

    def least(self, shapes: Sequence[Shape]) -> list[Shape] | None:
        """The shapes that a bucket for these should hold as well."""
        if not self._members or not (past := max(shapes[index][axis] for index, axis in self._members)):
            return None
        totals = {past + shape[1] for shape in shapes if len(shape) > 1}  # some input holds the step's new tokens
        masks = {
            (index, len(shape) - 1): shape[-1]
            for index, shape in enumerate(shapes)
            if len(shape) > 1 and shape[-1] in totals
        }
        least, size = list(map(list, shapes)), max(_LEAST, past, *masks.values())
        for index, axis in (*self._members, *masks):
            least[index][axis] = size
        return list(map(tuple, least))
