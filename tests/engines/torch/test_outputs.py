"""A model whose outputs differ from its example's."""

import pytest

import headrace as hr
from tests.engines.torch.modules import rows
from tests.models import assert_same

CALLS = [
    lambda session, feed: session.run(feed),
    lambda session, feed: session.run(feed, to="device"),
    lambda session, feed: session.submit(feed).result(60),
    lambda session, feed: list(session.map([feed])),
    lambda session, feed: hr.Pipeline([session]).run(feed),
]


@pytest.mark.parametrize("keywords", [{"graphs": "auto"}, {"graphs": False}, {}, {"buckets": {"x:0": [4]}}], ids=str)
def test_more_outputs_are_an_error_and_the_session_goes_on(open_model, keywords):
    session = open_model(lambda x: [{"twice": row * 2} for row in x], rows(1), **keywords)
    session.warmup(rows(1))
    for call in CALLS:
        with pytest.raises(hr.EngineError, match=r"output_1_twice.*its example did not"):
            call(session, rows(3))
        assert_same(session.run(rows(1)), {"output_0_twice": rows(1)["x"][0] * 2})
