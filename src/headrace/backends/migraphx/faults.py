"""Why a program may not serve. Callers see both as an EngineError."""

from headrace.errors import EngineError


class Refused(EngineError):
    """A compile that would fail in the same way again."""


class Wrong(Refused):
    """A program whose answers are not ONNX Runtime's."""
