"""The keywords of a session that a plan may set, and that tell cache entries apart."""

from collections.abc import Iterator, Mapping
from typing import Any

from headrace.backends.harmless import HARMLESS_OPTIONS
from headrace.errors import InputError
from headrace.stored import documents

PLANNED: dict[str, Any] = {
    "engine": "auto",
    "options": None,
    "buckets": "auto",
    "pad": None,
    "lossy": False,
    "graphs": "auto",
    "cold": "auto",
    "lanes": None,
    "memory_limit": None,
    "staging": "copied",
    "staging_threads": None,
}
"""With their defaults."""


def check_harmless(options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if (valid := HARMLESS_OPTIONS.get(key)) is None:
            raise InputError(
                f"a plan cannot set the engine option {key!r}; if it is spelt right, give it in Session's `options`"
            )
        if type(value) not in (bool, int, str) or value not in valid:
            choices = f"0 to {valid[-1]}" if isinstance(valid, range) else ", ".join(map(repr, valid))
            raise InputError(f"options[{key!r}] is {value!r:.80}; use {choices}")


def rereadable(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A bucket's sizes may come as an iterator, and are read more than once."""
    if not isinstance(buckets := keywords.get("buckets"), Mapping):
        return dict(keywords)
    return {**keywords, "buckets": {name: list(s) if isinstance(s, Iterator) else s for name, s in buckets.items()}}


def chosen(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not at their defaults."""

    def is_default(value: Any, default: Any) -> bool:
        is_empty = default is None and isinstance(value, Mapping) and not value
        return is_empty or (type(value) is type(default) and value == default)

    return {key: value for key, value in keywords.items() if key in PLANNED and not is_default(value, PLANNED[key])}


def describe(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """In JSON's types, and whether that says everything about them."""
    unreadable = []

    def other(value: Any) -> str:
        if isinstance(value, float) or hasattr(type(value), "__members__"):
            return repr(value)
        unreadable.append(value)
        return type(value).__name__

    described = documents.plain(chosen(keywords), other)
    if isinstance(example := keywords.get("example"), Mapping):
        described["example"] = {str(name): list(getattr(value, "shape", ())) for name, value in example.items()}
    return described, not unreadable
