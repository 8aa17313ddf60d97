"""The rule for Reshape: a factor keeps its rows if it keeps its place in memory."""

from headrace.engines.onnx.axes.dims import Dim, Factor, Symbol, constant, factors, product, quotient, symbols
from headrace.engines.onnx.axes.groups import Groups
from headrace.engines.onnx.axes.step import AS_NUMBER, CannotJudge, Step, Tensor

_REGROUPS = "regroups its rows"


def reshape(step: Step) -> list[Tensor]:
    source = step.shape(0)
    target: list[Dim] = []
    for axis, size in enumerate(step.sizes(1)):
        if size is None:
            step.block(source[axis : axis + 1], _REGROUPS)  # the unknown size may be 0, which copies this one
        target.append(source[axis] if size == 0 and not step.attribute("allowzero") else step.or_computed(size))
    before = factors(*source)
    if constant(before) == 0 and symbols(source + target):
        raise CannotJudge
    _tie_ends(step, before, factors(*target))
    if -1 in target:
        target[target.index(-1)] = _remainder(step, source, [dim for dim in target if dim != -1])
    target = _in_memory_order(step.groups, before, target)
    _block_moved(step, before, factors(*target))
    return [step.fold(target, lambda values: values.reshape(target))]


def _places(groups: Groups, parts: list[Factor], symbol: Symbol) -> list[int]:
    """Where the symbol's group occurs."""
    group = groups.of(symbol)
    return [
        place
        for place, part in enumerate(parts)
        if not isinstance(part, int) and (part == symbol or (group is not None and groups.of(part) == group))
    ]


def _tie_ends(step: Step, before: list[Factor], after: list[Factor]) -> None:
    """Ties one input's axes to another's, as in `mask.reshape(ids.shape[0], 1, -1)`."""
    for direction in (1, -1):
        olds, news = ([part for part in parts[::direction] if part != 1] for parts in (before, after))
        for old, new in zip(olds, news, strict=False):
            if isinstance(old, int) or isinstance(new, int):
                if old != new:
                    break
            elif not _places(step.groups, after, old) and not _places(step.groups, before, new):
                step.groups.tie(old, new, step.where)
            elif not _places(step.groups, [old], new):
                break


def _remainder(step: Step, source: list[Dim], named: list[Dim]) -> Dim:
    """What -1 stands for."""
    if (exact := quotient(factors(*source), factors(*named))) is not None:
        return exact
    # A group on both sides cancels out whenever it is padded, as its members are then equal.
    left = [symbol for symbol in symbols(source) if not _places(step.groups, factors(*named), symbol)]
    step.block([product(left)], _REGROUPS)
    return step.groups.computed(left[0] if len(left) == 1 else None)


def _in_memory_order(groups: Groups, before: list[Factor], target: list[Dim]) -> list[Dim]:
    """Orders each dimension's factors as the source has them. A wrong guess is caught by `_block_moved`."""
    ordered: list[Dim] = []
    for dim in target:
        parts: list[Factor] = []
        spare = constant(factors(dim))
        places = [(min(_places(groups, before, symbol), default=0), symbol) for symbol in symbols([dim])]
        for place, symbol in sorted(places, key=lambda pair: pair[0]):
            gap = quotient([constant(before[:place])], [constant(factors(*ordered) + parts)])
            if isinstance(gap, int) and gap > 0 and spare % gap == 0:
                parts.append(gap)
                spare //= gap
            parts.append(symbol)
        ordered.append(product([*parts, spare]))
    return ordered


def _block_moved(step: Step, before: list[Factor], after: list[Factor]) -> None:
    for part in before + after:
        if isinstance(part, int):
            continue
        old, new = _places(step.groups, before, part), _places(step.groups, after, part)
        if not old:
            step.block([product([part])], AS_NUMBER)
        # The element count is the same on both sides, so equal outer sizes imply equal inner ones, and vice versa.
        elif not (
            len(old) == len(new) == 1
            and 1 in (quotient(before[: old[0]], after[: new[0]]), quotient(before[old[0] + 1 :], after[new[0] + 1 :]))
        ):
            step.block([product([part])], _REGROUPS)
