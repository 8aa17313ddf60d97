"""A WSGI application that runs a model through ONNX Runtime's own API. POST a feed as JSON.

MODEL=model.onnx gunicorn --config gunicorn.conf.py --workers 4 --preload app:application
"""

import json
import os
from functools import cache

import onnxruntime


@cache
def session():
    """Made in each worker, never at import: CUDA cannot be used in a process that was forked after it started."""
    return onnxruntime.InferenceSession(os.environ["MODEL"])


def application(environ, start_response):
    feed = json.loads(environ["wsgi.input"].read())
    names = [output.name for output in session().get_outputs()]
    outputs = {name: array.tolist() for name, array in zip(names, session().run(names, feed), strict=True)}
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(outputs).encode()]
