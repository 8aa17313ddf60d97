"""Headrace in each of gunicorn's workers, with its metrics on a port of that worker's own."""

import itertools
import json
import os

from prometheus_client import REGISTRY, start_http_server

import headrace as hr
from headrace.prometheus import Collector

threads = 4  # they share the worker's session


def pre_fork(server, worker):
    """A worker that replaces another takes over its slot, and so its port."""
    taken = {other.slot for other in server.WORKERS.values()}
    worker.slot = next(slot for slot in itertools.count() if slot not in taken)


def post_fork(server, worker):
    hr.install(**json.loads(os.environ.get("INSTALL_KEYWORDS", "{}")))
    REGISTRY.register(Collector())
    start_http_server(int(os.environ.get("METRICS_PORT", 9400)) + worker.slot, "127.0.0.1")


def post_worker_init(worker):
    """Load the model before the worker takes requests."""
    import app

    app.session()
