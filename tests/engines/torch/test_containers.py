"""Models that take a dict or a list of tensors."""

from collections import namedtuple

import numpy as np
import pytest
import torch

import headrace as hr
from tests.models import assert_same, floats

Pair = namedtuple("Pair", "left right")


def from_dict(features):
    features["y"] = features["a"] - 2 * features["b"]
    return features


def from_list(parts: list[torch.Tensor]):
    return parts[0] - 2 * parts[1]


def from_tree(tree, scale):
    return (tree["pair"].left - 2 * tree["pair"].right) * scale


def from_one(features: "dict[str, torch.Tensor]"):
    return features["a"] - 2 * features["a"].flip(0)


CASES = {
    "flat for a dict": (from_dict, lambda a, b: {"a": a, "b": b}, "y"),
    "flat for a list": (from_list, lambda a, b: {"a": a, "b": b}, "output"),
    "a dict": (from_dict, lambda a, b: {"features": {"b": b, "a": a, "kind": "text"}}, "y"),
    "a list": (from_list, lambda a, b: {"parts": [a, b]}, "output"),
    "a tree": (from_tree, lambda a, b: {"tree": {"pair": Pair(a, b)}, "scale": np.float32(1)}, "output"),
    "one for a dict": (from_one, lambda a, b: {"a": a}, "output"),
}


@pytest.mark.parametrize(("model", "feed", "output"), CASES.values(), ids=CASES)
def test_each_layout_replays(open_model, model, feed, output):
    session = open_model(model, example := feed(floats(2, 4), floats(2, 4, seed=1)))
    session.warmup(example)
    a = floats(2, 4, seed=2)
    b = a[::-1] if model is from_one else floats(2, 4, seed=3)
    assert_same(session.run(feed(a, b), output), {output: a - 2 * b})
    assert session.stats()["replays"] == 1


def test_a_path_names_a_tensor_in_feeds_and_buckets(open_model):
    session = open_model(from_list, {"parts": [floats(2, 4), floats(2, 4, seed=1)]}, buckets={"parts.0:0": [8]})
    feed = {"parts.0": floats(5, 4), "parts.1": floats(5, 4, seed=1)}
    session.warmup(feed)
    assert_same(session.run(feed), {"output": feed["parts.0"] - 2 * feed["parts.1"]})
    assert session.stats()["padded"] == 1


@pytest.mark.parametrize(
    ("features", "words"),
    [({"kind": "image"}, "fixed it as 'text'"), ({"c": floats(1)}, "no input 'features.c'")],
)
def test_a_feed_unlike_the_example_is_refused(open_model, features, words):
    example = {"a": floats(2, 4), "b": floats(2, 4), "kind": "text"}
    with pytest.raises(hr.InputError, match=words):
        open_model(from_dict, {"features": example}).run({"features": example | features})


def test_a_sentence_transformer_takes_what_its_tokenizer_gives(where):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=where).eval()
    first, second = ["A cat is asleep.", "It rains."], ["The wheel is turning.", "Hello"]
    with hr.Session(model, where, example=model.preprocess(first), graphs=True) as session:
        session.warmup(model.preprocess(first))
        result = session.run(model.preprocess(second), "sentence_embedding")
        assert_same(result, {"sentence_embedding": model.encode(second)})
        assert session.stats()["replays"] == 1, session.explain()
