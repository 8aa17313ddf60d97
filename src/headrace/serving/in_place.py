"""A PyTorch model that keeps a cache in place. Its owner resets and reads that cache with PyTorch, between requests."""

from typing import Any

from headrace.device.stream import Stream
from headrace.runtime.pending import Pending
from headrace.runtime.request import Want
from headrace.serving.router import Router
from headrace.serving.runner import Streams
from headrace.serving.spread import Start


def on_pytorchs_stream(router: Router) -> Start:
    """Starts each request in the order of the stream that a call of the model would have run on."""
    opaque, adopt = router.traits.opaque, Streams(router.device).adopt
    assert opaque is not None

    def start(feed: Any, want: Want, caller_stream: Stream | None, blocks: bool) -> Pending:
        return router.start(feed, want, caller_stream or adopt(opaque.caller_stream()), blocks)

    return start
