"""A program for test_hugging_face.py, since optimum needs libraries of its own. It prints what it finds, as JSON."""

import json
import shutil
import sys
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import transformers
from optimum.exporters.onnx import onnx_export_from_model

import headrace as hr
from benchmarks import clients
from tests.dropin.compare import replayed_share, until_replayed

FOLDER, TARGET = Path(sys.argv[1]), json.loads(sys.argv[2])
ON_GPU = TARGET["device"] != "cpu"


def exported(model, task):
    """The real architecture through the real exporter, but small and with random weights."""
    onnx_export_from_model(model.eval(), folder := FOLDER / task, task=task, do_validation=False)
    return folder


def compare(open_client, requests, models=1, tolerance=0, names_device=not ON_GPU):
    expected = list(map(open_client(), requests))
    hr.install(**TARGET if names_device else {})
    try:
        call = open_client()
        for results in until_replayed(lambda: list(map(call, requests)), models):
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(result, wanted, atol=tolerance, strict=True)
        return replayed_share(lambda: list(map(call, requests)), models)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    finally:
        hr.uninstall()


transformers.set_seed(0)
gpt2 = transformers.GPT2Config(vocab_size=300, n_embd=32, n_layer=2, n_head=2, initializer_range=0.5, eos_token_id=1)
t5 = transformers.T5Config(300, 32, 16, 64, 1, num_heads=2, initializer_factor=4, decoder_start_token_id=0)
bert = transformers.BertConfig(30522, 32, 1, 2, 64, initializer_range=0.5, num_labels=1)
causal = exported(transformers.GPT2LMHeadModel(gpt2), "text-generation-with-past")
seq2seq = exported(transformers.T5ForConditionalGeneration(t5), "text2text-generation-with-past")
ranker = exported(transformers.BertForSequenceClassification(bert), "text-classification")
for name in ("tokenizer.json", "tokenizer_config.json"):
    shutil.copy(clients.minilm_folder() / name, ranker)

prompts = [np.random.default_rng(size).integers(2, 300, (1, size)) for size in (7, 8)]
texts = [["A cat is asleep.", "It rains."], ["The river turns the wheel.", "Hello"]]
pairs = [[("Who sleeps?", text) for text in batch] for batch in texts]
found = {}
for how, binds in (("with binding", True), ("without", False)):  # it binds by default on a GPU, and not on the CPU
    keywords, run = {"new_tokens": 5, "use_io_binding": binds}, partial(compare, names_device=True)
    if ON_GPU and binds:
        keywords |= {"provider": "CUDAExecutionProvider", "provider_options": {"use_tf32": 0}}
    found[f"causal, {how}"] = run(partial(clients.causal, causal, **keywords), prompts)
    found[f"seq2seq, {how}"] = run(partial(clients.seq2seq, seq2seq, **keywords), prompts, models=2)
tolerance = 2e-2 if ON_GPU else 1e-5
found["encoder"] = compare(partial(clients.sentence_transformer, clients.minilm_folder()), texts, 1, tolerance)
found["cross-encoder"] = compare(partial(clients.cross_encoder, ranker), pairs, 1, tolerance)
print(json.dumps(found))
