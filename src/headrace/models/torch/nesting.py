"""Dicts and lists of tensors among a model's inputs. Inside Headrace each tensor is an input, named by its path."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from headrace.errors import InputError


class Nesting:
    """The containers of an example, and the strings in it, such as the "modality" that sentence-transformers adds."""

    def __init__(self, example: Mapping[str, Any]) -> None:
        self._members: dict[str, list[Any]] = {}
        """Each container's keys, by its path."""
        self._kinds: dict[str, type] = {}
        self.strings: dict[str, str] = {}
        self.names = list(example)
        self.leaves: dict[str, Any] = {}
        for name, value in example.items():
            self._read(name, value)

    def _read(self, path: str, value: Any) -> None:
        if path in self.leaves or path in self._members or path in self.strings:
            raise InputError(f"two inputs of the example would be named {path!r}; rename one")
        if isinstance(value, str):
            self.strings[path] = value
        elif isinstance(value, Mapping) or (isinstance(value, list | tuple) and all(map(_is_member, value))):
            self._kinds[path] = dict if isinstance(value, Mapping) else type(value)
            self._members[path] = [key for key, _ in _items(value)]
            for key, member in _items(value):
                self._read(f"{path}.{key}", member)
        else:
            self.leaves[path] = value

    @property
    def is_flat(self) -> bool:
        return not self._members and not self.strings

    def flatten(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """A feed may be laid out as the example is, or name each tensor by its path."""
        return dict(pair for name, value in feed.items() for pair in self._flat(name, value))

    def _flat(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if path in self._members and isinstance(value, Mapping | list | tuple):
            for key, member in _items(value):
                yield from self._flat(f"{path}.{key}", member)
        elif path not in self.strings:
            yield path, value
        elif not isinstance(value, str) or value != self.strings[path]:
            raise InputError(
                f"input {path!r} is {value!r:.80}, but the example fixed it as {self.strings[path]!r}; open a "
                "session for each value"
            )

    def nest(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The containers are new each time, since a model may add to them."""
        return {name: self._nested(name, inputs) for name in self.names}

    def _nested(self, path: str, inputs: Mapping[str, Any]) -> Any:
        if (kind := self._kinds.get(path)) is None:
            return self.strings[path] if path in self.strings else inputs[path]
        members = {key: self._nested(f"{path}.{key}", inputs) for key in self._members[path]}
        if kind is dict:
            return members
        return kind(*members.values()) if hasattr(kind, "_fields") else kind(members.values())

    def without_strings(self, result: Any) -> Any:
        """A model that adds its outputs to the dict that it was given returns the example's strings too."""
        if not self.strings or not isinstance(result, Mapping):
            return result
        given = self.strings.values()
        return {key: value for key, value in result.items() if not (isinstance(value, str) and value in given)}


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def _is_member(value: object) -> bool:
    """Unlike a number in a nested list, which is part of one tensor."""
    if isinstance(value, list | tuple):
        return all(map(_is_member, value))
    return isinstance(value, torch.Tensor | np.ndarray | Mapping)
