"""A model that keeps a preallocated cache in place gets graphs, and only requests write that cache."""

from functools import partial

import numpy as np
import pytest
import torch

import headrace as hr
from tests.engines.torch.modules import Wrapped, eager, rows
from tests.models import assert_same


def append(self, x):
    self.seen.index_copy_(0, torch.arange(len(x), device=x.device) + self.length, x)
    self.length.add_(len(x))
    return x + self.seen.sum(0)


def log(where, room):
    return Wrapped(append, seen=torch.zeros(room, 4, device=where), length=torch.tensor(0, device=where))


@pytest.mark.parametrize("keywords", [{}, {"lanes": 3, "merge": True, "buckets": {"x:0": [4]}, "staging": "mapped"}])
def test_graphs_and_eager_runs_fill_the_cache_in_order_to_its_last_row(open_model, where, keywords):
    feeds = [rows(size, seed) for seed, size in enumerate([1, 3, 1, 1, 2, 1, 5, 1, 3, 1, 2, 1])]
    model, reference = (log(where, 22) for _ in range(2))
    session = open_model(model, rows(1), **keywords)
    session.warmup(rows(1))
    futures = [session.submit(feed) for feed in feeds[:6]]
    session.warmup(rows(3))
    for results, feed in zip([future.result() for future in futures] + [*session.map(feeds[6:])], feeds, strict=True):
        assert_same(results, eager(reference, feed, where))
    session.warmup(rows(7))  # for which the cache has no room left
    assert model.length == 22 and torch.equal(model.seen, reference.seen)
    assert session.stats()["replays"] >= 8 and session.stats()["buckets"] >= 3, session.explain()


def test_requests_on_different_streams_follow_each_other(open_model, device, where):
    session, reference = open_model(log(where, 40), rows(1)), log(where, 40)
    session.warmup(rows(1))
    feeds = [rows(size, seed) for seed, size in enumerate([1, 2, 1, 1, 3, 1, 4])]
    each = [session.run(feed, to="device", stream=device.stream()) for feed in feeds]
    for results, expected in reversed([*zip(each, [eager(reference, feed, where) for feed in feeds], strict=True)]):
        assert_same(results, expected)


def test_a_pipelines_warm_up_leaves_the_cache_alone(open_model, where):
    session, reference = open_model(model := log(where, 9), rows(1)), log(where, 9)
    with hr.Pipeline([session, open_model(lambda output: {"y": output * 2}, {"output": rows(1)["x"]})]) as pipeline:
        pipeline.warmup(rows(1))
        assert model.length == 0
        for feed in (rows(1, seed) for seed in range(5)):
            assert_same(pipeline.run(feed), {"y": 2 * eager(reference, feed, where)["output"]})


def test_a_write_that_the_example_did_not_show_ends_graphs(open_model, where):
    def body(self, x):
        if len(x) > 2:
            self.other.copy_(x[0])
        return append(self, x)

    model = Wrapped(body, **{name: getattr(log(where, 9), name) for name in ("seen", "length")})
    model.other = torch.zeros(4, device=where)
    session = open_model(model, rows(1))
    session.warmup(rows(1), rows(3))
    assert "No graph is captured: it changes its own tensors in place" in session.explain()
    assert not model.other.any() and model.length == 0


def test_a_compiled_model_writes_the_cache_only_for_requests(open_model, where, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    session, reference = open_model(model := log(where, 4), rows(1), options={"compile": True}), log(where, 4)
    session.warmup(rows(1))
    for feed in (rows(1, seed) for seed in range(4)):
        assert_same(session.run(feed), eager(reference, feed, where))
    assert model.length == session.stats()["replays"] == 4


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_transformers_static_cache(open_model, where, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{family}Config")(vocab_size=64, initializer_range=0.3, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().to(where)
    cache = transformers.StaticCache(config, max_cache_len=16)
    cache.early_initialization(1, 2, 8, torch.float32, torch.device(where))

    def step(input_ids):
        return model(input_ids, past_key_values=cache, use_cache=True).logits

    def generate(run, prompt):
        cache.reset()
        tokens = [np.array([prompt])]
        for _ in range(16 - len(prompt)):
            tokens.append(run({"input_ids": tokens[-1]})["output"][:, -1:].argmax(-1))
        return np.concatenate(tokens, 1).tolist()

    session = open_model(step, example := {"input_ids": np.ones((1, 1), np.int64)})
    session.warmup(example)
    for prompt in ([5, 9, 2], [7, 7, 30, 1, 4]):
        assert generate(session.run, prompt) == generate(lambda feed: eager(step, feed, where), prompt)
    assert session.stats()["replays"] == 22, session.explain()
