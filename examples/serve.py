"""Serve an ONNX model over HTTP: `python examples/serve.py model.onnx`. Needs `aiohttp`.

POST /run takes a JSON object of nested lists by input name, and answers with one by output name.
GET /stats gives the session's counts.
"""

import argparse
import json
from functools import partial

from aiohttp import web

import headrace as hr

as_json = partial(json.dumps, default=lambda array: array.tolist())


def make_app(session: hr.Session) -> web.Application:
    async def run(request: web.Request) -> web.Response:
        try:
            feed = json.loads(await request.read())
            # Waiting for room would stop the whole event loop, so a full queue is the client's to retry.
            outputs = await session.submit(feed, block=False)
        except hr.BusyError as error:
            return web.json_response({"error": str(error)}, status=503, headers={"Retry-After": "1"})
        except (ValueError, RecursionError, hr.EngineError) as error:  # bad JSON, InputError, an index out of range
            return web.json_response({"error": str(error)}, status=400)
        return web.json_response(outputs, dumps=as_json)

    async def stats(_: web.Request) -> web.Response:
        return web.json_response(session.stats())

    app = web.Application()
    app.add_routes([web.post("/run", run), web.get("/stats", stats)])
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", nargs="+", default=["auto"])
    parser.add_argument("--queue", type=int, help="requests in flight, past which the answer is 503")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    with hr.Session(arguments.model, arguments.device, merge=True, queue=arguments.queue) as session:
        web.run_app(make_app(session), host=arguments.host, port=arguments.port)
