"""What `explain` and `stats` say of a model's pieces."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count

from headrace.models.onnx.cut import Block, Branch, Kind, Piece
from headrace.serving.pieces.members import Members
from headrace.serving.router import Router

_SUMMED = ("builds", "building", "buckets")
_LARGEST = ("lanes", "cpu_runs")


def with_pieces(own: dict[str, int], pieces: Sequence[dict[str, int]]) -> dict[str, int]:
    """The pieces share their pools and their limit with the whole, so its counts of copies and bytes cover them."""
    summed = {key: own[key] + sum(each[key] for each in pieces) for key in _SUMMED}
    return own | summed | {key: max(each[key] for each in (own, *pieces)) for key in _LARGEST}


def describe(main: Block, members: Members, of_one: Callable[[Router], str]) -> Iterator[str]:
    numbers = count(1)

    def block(each: Block, indent: str) -> Iterator[str]:
        for step in each.steps:
            if isinstance(step, Piece):
                yield f"{indent}Piece {next(numbers)}, of {step.nodes:,} node{'s' * (step.nodes != 1)}, {_role(step)}"
                yield from (f"{indent}  {line}" for line in _details(step, members, of_one))
                continue
            titles = ("Where its condition holds", "Otherwise") if isinstance(step, Branch) else ("On each turn",)
            yield f"{indent}{step.reason[:1].upper()}{step.reason[1:]}, so the host runs it."
            for title, inner in zip(titles, step.blocks, strict=True):
                yield f"{indent}  {title}:" + " nothing is computed." * (not inner.steps)
                yield from block(inner, f"{indent}    ")

    return block(main, "")


def _role(piece: Piece) -> str:
    if piece.kind is Kind.CAPTURED:
        return f"is captured. It ends because {piece.reason}." if piece.reason else "is captured."
    return f"{'runs' if piece.kind is Kind.HOST else 'is'} {piece.kind.value}: {piece.reason}."


def _details(piece: Piece, members: Members, of_one: Callable[[Router], str]) -> Iterator[str]:
    if piece.noise is not None:
        yield f"{piece.noise} draws random numbers, which the piece computes from fresh seeds for each request."
    if not (forms := list(members.by_piece.get(piece, {}).values())):
        yield "No request has reached it."
    for member in forms:
        if piece.kind is Kind.CAPTURED:
            yield from of_one(member.router).splitlines()[1:]
        elif (fallback := member.router.fallback) is not None and (ways := fallback.explain()) is not None:
            yield ways
