"""The web service and its load test, on loopback."""

import asyncio

import pytest

from tests.models import GEMM, floats, lane_streams, model, open_session
from tests.watched import open_device, stalled

test_utils = pytest.importorskip("aiohttp.test_utils")

from examples.serve import make_app  # noqa: E402
from examples.serve_load import draw_cases, load  # noqa: E402


def serve(session, visit):
    async def main():
        async with test_utils.TestClient(test_utils.TestServer(make_app(session), host="127.0.0.1")) as client:
            return await visit(client)

    with session:
        return asyncio.run(main())


def test_under_load_requests_are_merged_or_refused_and_every_answer_is_right():
    session, cases = open_session(GEMM, open_device("threads"), merge=True, queue=8), draw_cases(GEMM, 50)
    session.warmup(cases[0][0])

    async def visit(client):
        with stalled(*lane_streams(session)):
            loading = asyncio.create_task(load(client.port, cases, 200, 16))
            while not (session.stats()["refused"] or loading.done()):
                await asyncio.sleep(0.005)
        figures, stats = await loading, await (await client.get("/stats")).json()
        assert figures["right"] == stats["requests"] == 200
        assert figures["refused"] == stats["refused"] > 0 and stats["merged"]
        with pytest.raises(AssertionError, match="Not equal"):
            await load(client.port, [(cases[0][0], cases[1][1])], 1, 1)

    serve(session, visit)


def test_bad_input_is_a_400_and_the_next_request_works():
    lookup = model("(int64[n] x) => (float[n, 3] y) { y = Gather(table, x) }", table=floats(10, 3))
    bodies = [b"", b"\xff", b"[" * 100_000, b"[1]", b"{}", b'{"z": [1]}']
    bodies += [b'{"x": %s}' % x for x in (b"[1.5]", b"[[1], 2]", b"null", b'"a"', b"{}", b"[99]", b"[%d]" % 2**70)]

    async def visit(client):
        for body in bodies:
            response = await client.post("/run", data=body)
            assert response.status == 400 and (await response.json())["error"], body[:20]
        assert await (await client.post("/run", json={"x": [2]})).json() == {"y": floats(10, 3)[2:3].tolist()}

    serve(open_session(lookup, open_device("late"), merge=True), visit)
