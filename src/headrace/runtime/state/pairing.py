"""Which output becomes which input of the next step."""

import re
from collections.abc import Mapping, Sequence

from headrace.errors import InputError
from headrace.shapes.specs import Spec, format_names

Pairs = dict[str, str | None]
"""For each carried input its output, or None if only a feed ever sets it."""
_IN_TIME = {"past", "present", "prev", "previous", "old", "new", "next", "updated", "init", "initial", "final"}
_IN_PLACE = {"in", "out", "input", "output"}
"""These also tell `audio_in` from `audio_out`, so they count only beside a word for a state."""
_STATES = {"state", "states", "cache", "cached", "caches", "hidden", "cell", "memory", "mem", "kv", "h", "c"}


def find_pairs(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Pairs:
    by_stem: dict[object, list[Spec]] = {}
    for output in outputs:
        by_stem.setdefault(_stem(output.name), []).append(output)
    pairs: Pairs = {}
    for spec in inputs:
        matches = [output for output in by_stem.get(_stem(spec.name), ()) if _fits(spec, output)]
        if spec.required and len(matches) == 1 and _is_state(spec.name, matches[0].name):
            pairs[spec.name] = matches[0].name
    if not pairs:
        raise InputError(
            "no output is named as the next value of an input; pass carry={input: output}. "
            f"The inputs are {_names(inputs)}, and the outputs are {_names(outputs)}"
        )
    # A decoder that is exported apart from its first step reads a cross-attention cache, and does not return it.
    return {s.name: pairs.get(s.name) for s in inputs if s.name in pairs or s.name.startswith("past_key_values")}


def check_pairs(carry: object, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Pairs:
    if not isinstance(carry, Mapping) or not carry:
        raise InputError(
            f"carry={carry!r} is not valid; use a dict that gives inputs ({_names(inputs)}) "
            f"their outputs ({_names(outputs)})"
        )
    for name, source in carry.items():
        if (spec := next((spec for spec in inputs if spec.name == name), None)) is None:
            raise InputError(f"carry names {name!r}, which is not an input; the inputs are {_names(inputs)}")
        if (output := next((output for output in outputs if output.name == source), None)) is None:
            raise InputError(f"carry names {source!r}, which is not an output; the outputs are {_names(outputs)}")
        if not _fits(spec, output):
            valid = _names([output for output in outputs if _fits(spec, output)])
            raise InputError(
                f"input {name!r} is {spec}, and cannot carry output {source!r}, which is {output}; "
                + (f"it can carry {valid}" if valid else "no output suits it")
            )
    return {spec.name: carry[spec.name] for spec in inputs if spec.name in carry}


def _names(specs: Sequence[Spec]) -> str:
    return format_names([spec.name for spec in specs], 16)


def _words(name: str) -> list[str]:
    name = re.sub(r"(past|present)_key_values", r"\1", name)
    name = re.sub(r"^(h|c|state)_?[nN0]$", r"\1", name)  # as a recurrent layer's are called
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)]


def _stem(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if word not in _IN_TIME and word not in _IN_PLACE)


def _is_state(*names: str) -> bool:
    return any(word in _IN_TIME or word in _STATES for name in names for word in _words(name))


def _fits(spec: Spec, output: Spec) -> bool:
    if spec.dtype is None or output.dtype is None or spec.dtype != output.dtype:
        return False
    if spec.dims is None or output.dims is None:
        return True
    return len(spec.dims) == len(output.dims) and all(
        one == other
        for one, other in zip(spec.dims, output.dims, strict=True)
        if isinstance(one, int) and isinstance(other, int)
    )
