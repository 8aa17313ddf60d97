"""Third-party models match eager PyTorch over changing shapes."""

import numpy as np
import pytest

from tests.engines.torch.modules import check
from tests.models import floats

pytestmark = pytest.mark.parametrize("device", ["seeded", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def tokens(batch, length, seed=0):
    """Every other feed has no padding, for which Transformers takes a shortcut."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, length + 1, (batch, 1)) if seed % 2 else np.full((batch, 1), length)
    ids = rng.integers(1, 1000, (batch, length))
    return {"input_ids": ids, "attention_mask": (np.arange(length) < lengths).astype(np.int64)}


def test_a_transformers_encoder(open_model, where):
    transformers = pytest.importorskip("transformers")
    if where == "cpu":
        model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=2)
    else:  # with no download
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        model = transformers.BertModel(transformers.BertConfig(vocab_size=1000, **sizes)).eval().to(where)
    session = open_model(model, tokens(2, 5), buckets={"input_ids:0": [4], "input_ids:1": [8, 16]})
    assert [spec.name for spec in session.outputs] == ["last_hidden_state", "pooler_output"]
    session.warmup(tokens(3, 6), tokens(3, 12))
    feeds = [tokens(*size, seed) for seed, size in enumerate([(1, 3), (4, 16), (2, 9), (3, 8), (4, 8), (5, 20)])]
    grown = check(session, model, feeds, where, 1e-4)
    assert (grown["replays"], grown["padded"]) == (5, 3), session.explain()
    assert "'input_ids:1' is padded to 8, 16: 'attention_mask' masks it" in session.explain()


def test_torchvision_resnet(open_model, where):
    model = pytest.importorskip("torchvision").models.resnet18().eval().to(where)

    def images(batch, side):
        return {"x": floats(batch, 3, side, side, seed=batch)}

    session = open_model(model, images(2, 64), buckets={"x:0": [2, 4]})
    session.warmup(images(3, 64), images(1, 64), images(3, 96))
    feeds = [images(*size) for size in [(1, 64), (4, 96), (3, 64), (2, 64), (5, 48), (3, 96)]]
    grown = check(session, model, feeds, where, 1e-3)
    assert (grown["replays"], grown["padded"]) == (5, 3), session.explain()
