"""What a caller asks for."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from headrace.device.memory import Lent
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import InputError
from headrace.shapes.specs import format_names


class Want(NamedTuple):
    """The outputs of a request, in the caller's order, and where each is wanted."""

    names: tuple[str, ...]
    host: tuple[str, ...]
    device: tuple[str, ...]


def choose_outputs(available: Sequence[str], outputs: Iterable[str] | None, to: str) -> Want:
    if to not in ("host", "device"):
        raise InputError(f"to={to!r} is not valid; use 'host' or 'device'")
    asked = [outputs] if isinstance(outputs, str) else list(() if outputs is None else outputs)
    if unknown := [name for name in asked if name not in available]:
        raise InputError(f"there is no output {unknown[0]!r}; the outputs are {format_names(list(available))}")
    names = tuple(dict.fromkeys(asked or available))
    return Want(names, names, ()) if to == "host" else Want(names, (), names)


class Request:
    """The values of the model's required inputs, in its order, and how the caller wants them run."""

    __slots__ = ("blocks", "caller_stream", "is_host_to_host", "on_device", "values", "want")

    def __init__(
        self,
        values: list[Any],
        want: Want,
        on_device: Sequence[int] = (),
        caller_stream: Stream | None = None,
        blocks: bool = True,
    ) -> None:
        """`on_device` indexes the tensors among the values. A caller that `blocks` finishes the request at once."""
        self.values, self.want, self.on_device = values, want, on_device
        self.caller_stream, self.blocks = caller_stream, blocks
        self.is_host_to_host = not on_device and not want.device and caller_stream is None


def on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def snapshot(values: list[Any]) -> list[Any]:
    """The caller may overwrite its arrays as soon as we return. A tensor is read later, once, unless it is lent."""
    return [_kept(value) if isinstance(value, Tensor) else value.copy() for value in values]


def _kept(tensor: Tensor) -> Any:
    return tensor.numpy() if isinstance(tensor.memory, Lent) else tensor
