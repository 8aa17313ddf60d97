"""Every error that Headrace raises."""


class HeadraceError(Exception):
    """The base of all errors below."""


class InputError(HeadraceError, ValueError):
    """An array, a name or an option that cannot be used as given."""


class ModelError(HeadraceError):
    """A model that cannot be loaded."""


class EngineError(HeadraceError):
    """The engine failed on a request. Its own exception is the `__cause__`."""


class DeviceError(HeadraceError):
    """A device that is missing, or a driver call that failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """Device or pinned memory ran out, even after the pools gave back what was idle."""


class CaptureError(DeviceError):
    """Work that could not be recorded as a graph."""


class CaptureInterruptedError(CaptureError):
    """A capture spoiled from outside, as by another thread's device-wide wait. A retry may succeed."""


class RewriteError(HeadraceError):
    """A model that could not be rewritten for a bucket. No caller sees it: requests take another route."""

    blames_sample = False
    """Whether the sample request's sizes are the cause, as when a pool leaves nothing of it. Other buckets may work."""


class ClosedError(HeadraceError):
    """A session used after `close()`, or a device used in a forked child."""


class BusyError(HeadraceError):
    """A request that found the queue full, from a caller who chose not to wait. Nothing of it was started."""


class RaceError(HeadraceError):
    """Two accesses to the same bytes, at least one a write, with nothing to order them. Only `check()` raises it."""
